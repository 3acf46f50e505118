"""`save_checkpoint` and `load_checkpoint`: one file with the weights and the optimizer's state."""

import importlib
import io
import pickle
import warnings
from typing import Any

import numpy as np

from orcalike.errors import ModelError, OrcalikeWarning
from orcalike.held_model import HeldModel
from orcalike.model.dialects import dialect_of
from orcalike.training import checkpoint_file
from orcalike.training.messages import Bookmark

_NUMPY_NAMES = ("_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar")


def to_bytes(held: HeldModel) -> bytes:
    held.built_copy()
    checkpoint = checkpoint_file.Checkpoint(
        learned=held.learned,
        bookmark=Bookmark(epoch=0, pass_number=0),
        seed=held.recipe.seed,
        first_pass=0,
        layers=held.layer_classes,
        callbacks=[],
        data="",
    )
    return checkpoint_file.to_bytes(checkpoint)


def is_ours(content: bytes) -> bool:
    return content.startswith(b"PK")


def restore(held: HeldModel, content: bytes, name: str) -> None:
    try:
        found = checkpoint_file.from_bytes(content, name)
    except checkpoint_file.DamagedCheckpoint as error:
        raise ModelError(f"{name} is damaged ({error}).") from None
    try:
        held.become(found.learned, found.seed, found.layers)
    except ModelError:
        raise ModelError(f"{name} is from a different model or optimizer.") from None


def restore_orcas(content: bytes, name: str, model: Any) -> None:
    """Orca wrote a pickle. Only NumPy's arrays are let out of it, so it can run no code."""
    try:
        state = _ArraysOnly(io.BytesIO(content)).load()
        model.set_weights(state["weights"])
    except Exception as error:
        raise ModelError(f"{name} is no checkpoint of this model ({error}).") from None
    dialect, values = dialect_of(model), state.get("optimizer_weights") or []
    if not dialect.is_compiled(model):
        return
    dialect.build_optimizer(optimizer := model.optimizer, model.trainable_variables)
    # Orca's optimizers list all of one slot first; later ones go weight by weight.
    same_order = hasattr(optimizer, "get_weights") or len(values) <= 1 + len(
        model.trainable_weights
    )
    if same_order and list(map(np.shape, values)) == [v.shape for v in optimizer.variables()]:
        optimizer.set_weights(values)
    else:
        warnings.warn(
            f"The optimizer state in {name} does not fit this optimizer, which starts afresh.",
            OrcalikeWarning,
            stacklevel=1,
        )


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        homes = ("numpy", "numpy._core.multiarray", "numpy._core.numeric")
        home = module.replace("numpy.core", "numpy._core")
        if home not in homes or name not in _NUMPY_NAMES:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return getattr(importlib.import_module(home), name)
