"""`save_checkpoint` and `load_checkpoint`: one file with the weights and the optimizer's state."""

import importlib
import io
import pickle
from typing import Any

import numpy as np

from orcalike.driver.models.store import ModelStore
from orcalike.errors import ModelError, reported_as, warn
from orcalike.patches.keras.api import keras_api_of
from orcalike.state import checkpoint as checkpoint_format
from orcalike.state.position import TrainingPosition

_NUMPY_NAMES = ("_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar")


def to_bytes(store: ModelStore) -> bytes:
    store.built_copy()
    start = TrainingPosition(epoch=0, pass_number=0)
    checkpoint = store.checkpoint(position=start, first_pass=0, callbacks=[], data="")
    return checkpoint_format.to_bytes(checkpoint)


def is_ours(content: bytes) -> bool:
    return content.startswith(b"PK")


def restore(store: ModelStore, content: bytes, name: str) -> None:
    found = checkpoint_format.from_bytes(content, name)
    try:
        store.restore(found)
    except ModelError:
        raise ModelError(f"{name} is from a different model or optimizer.") from None


def restore_orcas(content: bytes, name: str, model: Any) -> None:
    """Orca wrote a pickle. Only NumPy's arrays are let out of it, so it can run no code."""
    with reported_as(ModelError, f"{name} is not a checkpoint of this model", Exception):
        state = _ArraysOnly(io.BytesIO(content)).load()
        model.set_weights(state["weights"])
    api, values = keras_api_of(model), state.get("optimizer_weights") or []
    if not api.is_compiled(model):
        return
    api.build_optimizer(optimizer := model.optimizer, model.trainable_variables)
    # Orca's optimizers list all of one slot first; later ones go weight by weight.
    has_one_slot = len(values) <= 1 + len(model.trainable_weights)
    same_order = hasattr(optimizer, "get_weights") or has_one_slot
    if same_order and list(map(np.shape, values)) == [v.shape for v in optimizer.variables()]:
        optimizer.set_weights(values)
    else:
        warn(f"The optimizer state in {name} does not fit this optimizer, which starts afresh.")


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that creates NumPy arrays and refuses every other class."""

    def find_class(self, module: str, name: str) -> Any:
        homes = ("numpy", "numpy._core.multiarray", "numpy._core.numeric")
        home = module.replace("numpy.core", "numpy._core")
        if home not in homes or name not in _NUMPY_NAMES:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return getattr(importlib.import_module(home), name)
