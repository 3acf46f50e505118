"""TensorFlow, imported at first use: it takes seconds, and many processes never need it."""

import contextlib
import functools
import gc
import importlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

# TensorFlow and the two Keras packages ship no types to check against, so these only name them.
Tensor: TypeAlias = Any
Variable: TypeAlias = Any
Model: TypeAlias = Any
Callback: TypeAlias = Any


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For large imports, which make no garbage but set off many searches for it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def native_stderr_to(file: IO[Any]) -> Iterator[None]:
    """Redirects file descriptor 2, which C++ code and new child processes write to."""
    screen = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(screen, 2)
        os.close(screen)


@functools.cache
def _import_quietly() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The driver builds the model too, and must not take a whole GPU from a worker on its node.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # Its notices on CPU features and on a missing GPU do not heed that variable.
    with tempfile.TemporaryFile() as notices, native_stderr_to(notices), without_collections():
        module = importlib.import_module("tensorflow")
        module.config.list_physical_devices()
        return module


class _LazyTensorFlow:
    """Stands for the `tensorflow` module, and imports it when an attribute is first used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__internal__":  # tools probe for such names
            raise AttributeError(name)
        value = getattr(_import_quietly(), name)
        setattr(self, name, value)
        return value


tf: Any = _LazyTensorFlow()
