"""Checks that a library still has the private names that orcalike relies on."""

import inspect
import pkgutil
import sys
from collections.abc import Mapping

from orcalike.errors import OrcalikeError

# Maps a module, or a class or function written as `module:name`, to its names, parted by spaces.
PrivateNames = Mapping[str, str]


def check_private_names(names: PrivateNames, kind: type[OrcalikeError]) -> None:
    """Raises `kind` at once, because a patch of a name that has gone would silently do nothing."""
    for home, wanted in names.items():
        package = home.replace(":", ".").partition(".")[0]
        try:
            missing = sorted(set(wanted.split()) - _names_of(pkgutil.resolve_name(home)))
        except (AttributeError, ImportError):
            if package not in sys.modules:
                raise
            missing = wanted.split()
        if missing:
            raise kind(
                f"orcalike relies on `{home.replace(':', '.')}.{missing[0]}`, which {package} "
                f"{sys.modules[package].__version__} does not have. Upgrade orcalike, or install "
                f"a version of {package} that docs/install.md lists as tested."
            )


def _names_of(home: object) -> set[str]:
    """Includes the attributes of a class's instances, which only its methods mention."""
    methods = [value for base in getattr(home, "__mro__", ()) for value in vars(base).values()]
    code = [inspect.unwrap(one).__code__ for one in (home, *methods) if inspect.isfunction(one)]
    return {*dir(home), *(name for one in code for name in one.co_names)}
