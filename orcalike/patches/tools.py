"""Changes an attribute for the length of a block, and checks that private names still exist."""

import contextlib
import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any

from orcalike.errors import OrcalikeError
from orcalike.utils.context_variables import holding

# Maps a module, or a class or function written as `module:name`, to its names, parted by spaces.
PrivateNames = Mapping[str, str]
Place = tuple[Any, str]  # a module or a class, and the name of a function in it
Handlers = Mapping[Place, Callable[..., Any] | None]

_calls = ContextVar[Handlers]("calls")  # what this thread calls in place of each function
_wrapping_lock = threading.Lock()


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
def overriding_each(
    targets: Iterable[object], name: str, handler: Callable[..., Any]
) -> Iterator[None]:
    """Calls `handler(target, method, ...)` in place of that method of each target."""
    with contextlib.ExitStack() as stack:
        for target in targets:
            call = functools.partial(handler, target, getattr(target, name))
            stack.enter_context(overriding(target, name, call))
        yield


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


@contextlib.contextmanager
def intercepting(handlers: Handlers | None) -> Iterator[None]:
    """In this thread alone, calls `handler(function, ...)` in place of each function.

    That function includes the handlers of outer blocks. A handler of `None` suspends those, and
    `intercepting(None)` suspends all.
    """
    calls = {} if handlers is None else dict(_calls.get({}))
    with _wrapping_lock:
        for place, handler in (handlers or {}).items():
            calls[place] = handler and functools.partial(handler, calls.get(place) or _wrap(place))
    with holding(_calls, calls):
        yield


@functools.cache
def _wrap(place: Place) -> Callable[..., Any]:
    """Returns the original. The wrapper stays, since other threads may be intercepting too."""
    original = getattr(*place)

    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (_calls.get({}).get(place) or original)(*args, **kwargs)

    setattr(*place, dispatch)
    return original


class CallingInstead:
    """Stands for a callable object, since Python looks `__call__` up on the class alone."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self._original = original
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
