"""Changes an attribute for the length of a block, and checks that private names still exist."""

import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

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


@contextlib.contextmanager
def with_entry(mapping: MutableMapping[str, Any], name: str, value: object) -> Iterator[None]:
    before = {name: mapping[name]} if name in mapping else {}
    mapping[name] = value
    try:
        yield
    finally:
        if before:
            mapping.update(before)
        else:
            mapping.pop(name, None)


def overriding(target: object, name: str, value: object) -> contextlib.AbstractContextManager[None]:
    """Shadows an attribute of one object, out of sight of Keras's attribute tracking."""
    return with_entry(vars(target), name, value)


@contextlib.contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces what a module or a class has. It raises if the name has gone."""
    before = inspect.getattr_static(owner, name)
    is_inherited = name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
