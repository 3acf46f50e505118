"""Serializes the user's functions and callbacks for the workers."""

import contextlib
import functools
import importlib
import io
import os
import site
import sys
import sysconfig
import threading
import types
import uuid
from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle

from orcalike.errors import ShippingError
from orcalike.patches.cloudpickle import Pickler, loading_classes_into
from orcalike.patches.keras.names import REGISTRIES, registries
from orcalike.shipping.captures import describe_unserializable, find_path
from orcalike.utils.checks import global_names, type_name
from orcalike.utils.context_variables import holding

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)
T = TypeVar("T")
_THIS_PROCESS = uuid.uuid4().hex
_lock = threading.RLock()
_copied_classes = ContextVar[MutableMapping[str, type] | None]("copied_classes", default=None)


@dataclass(frozen=True)
class SerializedCode(Generic[T]):
    """User code as bytes, which processes can pass on without importing what it needs."""

    payload: bytes
    import_paths: tuple[str, ...]
    sender: str

    @classmethod
    def of_payload(cls, payload: bytes) -> "SerializedCode[T]":
        """For one from a file. Loading it leaves the classes of this process as they are."""
        return cls(payload, (), _THIS_PROCESS)

    @functools.cached_property
    def loaded(self) -> T:
        """The value, opened once for each copy of this object."""
        return self.load()

    def __reduce__(self) -> tuple[Any, ...]:
        return SerializedCode, (self.payload, self.import_paths, self.sender)

    @property
    def is_from_this_process(self) -> bool:
        return self.sender == _THIS_PROCESS

    def load(self, *, registers: bool = False) -> T:
        """Code from elsewhere registers its objects with Keras. Ours may add the missing ones."""
        copies = _copied_classes.get()
        if self.is_from_this_process:
            with _lock, loading_classes_into({} if copies is None else copies):
                value, registered = cloudpickle.loads(self.payload)
        else:
            sys.path.extend(path for path in self.import_paths if path not in sys.path)
            value, registered = cloudpickle.loads(self.payload)
        if registers or copies is not None or not self.is_from_this_process:
            for module, entries in registered.items():
                by_name, by_object = registries(importlib.import_module(module))
                by_name.update(entries | by_name if self.is_from_this_process else entries)
                by_object.update({entry: name for name, entry in entries.items()})
        return value


def loading_as_a_worker(
    classes: MutableMapping[str, type],
) -> contextlib.AbstractContextManager[None]:
    """For a worker in the user's process, whose model and callbacks must know the same classes."""
    return holding(_copied_classes, classes)


def serialize(value: T, names: dict[str, Any]) -> SerializedCode[T]:
    """Pickles `value`. `names` holds its parts under the names that the user knows them by.

    The user's own modules go by value: workers then need no copy of them, and a warm worker
    never runs an old version.
    """
    try:
        try:
            with _lock, _by_value(_user_modules()):
                payload = _dumps(value)
        except _Refused as refusal:
            if refusal.advice is not None:
                raise
            payload = _dumps(value)  # workers that can import the module need none of its globals
    except _Refused as refusal:
        raise ShippingError(_explain(refusal, names)) from refusal.__cause__
    return SerializedCode(payload, tuple(os.path.abspath(path) for path in sys.path), _THIS_PROCESS)


def as_it_is_now(function: Any) -> Any:
    """A copy of a script's or notebook's function that no later assignment or cell changes."""
    if type(function) is not types.FunctionType or function.__module__ != "__main__":
        return function
    live = function.__globals__
    names = {"__name__": "__main__"}
    registered = [entry for entries in _registered().values() for entry in entries.values()]

    def rebound(original: Any) -> Any:
        is_helper = type(original) is types.FunctionType and original.__globals__ is live
        if not is_helper or original in registered:
            return original
        used = global_names(original.__code__)
        new = {name: live[name] for name in used if name in live and name not in names}
        names.update(new)  # first, since functions may call each other
        names.update({name: rebound(value) for name, value in new.items()})
        parts = original.__name__, original.__defaults__, original.__closure__
        copy = types.FunctionType(original.__code__, names, *parts)
        copy.__kwdefaults__ = original.__kwdefaults__
        copy.__dict__ = original.__dict__
        return copy

    return rebound(function)


def _registered() -> dict[str, dict[str, Any]]:
    modules = filter(None, map(sys.modules.get, REGISTRIES))
    return {module.__name__: registries(module)[0] for module in modules}


class _Refused(Exception):
    """An object that cannot be sent to the workers, with advice if its kind is known."""

    def __init__(self, culprit: object, advice: tuple[str, str] | None) -> None:
        self.culprit = culprit
        self.advice = advice


class _Pickler(Pickler):
    """A cloudpickle that refuses TensorFlow's and Spark's objects, and notes what it has seen."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.latest: object = None
        self.definitions: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        advice = describe_unserializable(value)
        if advice is not None:
            raise _Refused(value, advice)
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, type | types.FunctionType):
            self.definitions.add(id(value))
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    probe = _Pickler(io.BytesIO())
    try:
        probe.dump(value)
    except _Refused:
        raise
    except Exception as error:
        raise _Refused(probe.latest, None) from error
    # A class that is sent by value does not run its decorator again, so its name is sent too.
    registered = {}
    for module_name, known in _registered().items():
        used = {name: entry for name, entry in known.items() if id(entry) in probe.definitions}
        if used:
            registered[module_name] = used
    output = io.BytesIO()
    _Pickler(output).dump((value, registered))
    return output.getvalue()


def _explain(refusal: _Refused, names: dict[str, Any]) -> str:
    what, remedy = refusal.advice or (
        f"a {type_name(refusal.culprit)}",
        f"It cannot be pickled ({refusal.__cause__}). Create it inside the function that uses it.",
    )
    for name, root in names.items():
        path = find_path(root, refusal.culprit)
        if path is not None:
            path = name + path if path.startswith("[") else path
            where = f"`{name}` holds `{path}`, which is" if path else f"`{name}` is"
            break
    else:
        where = f"`{'` or `'.join(names)}` holds"
    return f"{where} {what} and cannot be sent to the workers. {remedy}"


@functools.cache
def is_user_file(file: str) -> bool:
    """Whether a source file is neither Python's, nor an installed package's, nor ours."""
    return not file.startswith(_INSTALLED) and "site-packages" not in file


def is_users(definition: Any) -> bool:
    """The same for a function or a class, also on a worker that has got it by value."""
    if isinstance(definition, types.FunctionType):
        return is_user_file(definition.__code__.co_filename)
    module = definition.__module__
    if module == "__main__" or module not in sys.modules:  # also a script that `runpy` has run
        return True
    file = getattr(sys.modules[module], "__file__", None)
    return file is not None and is_user_file(file)


def _user_modules() -> list[types.ModuleType]:
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType and name == module.__name__ != "__main__"
        if (file := vars(module).get("__file__")) and file.endswith(".py") and is_user_file(file)
    ]


@contextlib.contextmanager
def _by_value(modules: list[types.ModuleType]) -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    added = [module for module in modules if module.__name__ not in already]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
