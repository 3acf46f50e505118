"""Runs a model forward."""

from collections.abc import Callable
from typing import Any

import numpy as np

from orcalike.errors import ModelError
from orcalike.model.inspection import check_row_per_row
from orcalike.model.keras_api import keras_api_of
from orcalike.model.lazy_tf import Model, tf
from orcalike.model.signature import TensorSpecs, map_leaves, named_leaves


def check_has_outputs(outputs: TensorSpecs) -> None:
    if not outputs.items:
        raise ModelError("The model cannot predict: it has no `call` and no `predict_step`.")


def prediction_function(
    model: Model, input_spec: Any, outputs: TensorSpecs
) -> Callable[[Any, int], Any]:
    """Takes a batch and its number of rows, and gives NumPy arrays in the model's arrangement."""
    check_has_outputs(outputs)

    def step(x: Any) -> Any:
        return model.predict_step((x,))

    function = step
    if not model.run_eagerly:
        autograph, jit = keras_api_of(model).autograph, bool(model.jit_compile)
        function = tf.function(step, autograph=autograph, jit_compile=jit)
        function = function.get_concrete_function(input_spec)

    def predict(x: Any, rows: int) -> Any:
        result = map_leaves(_as_array, function(x))
        for spec, (key, array) in zip(outputs.items, named_leaves(result), strict=True):
            check_row_per_row(key or spec.name, array.shape, rows)
        return result

    return predict


def join_predictions(batches: list[Any]) -> Any:
    def join(*arrays: np.ndarray) -> np.ndarray:
        if len({array.shape[1:] for array in arrays}) == 1:
            return np.concatenate(arrays)
        return np.fromiter((row for array in arrays for row in array), object)  # of unequal lengths

    return map_leaves(join, *batches)


def as_plain_tensor(tensor: Any) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tensor)
    if tensor.dtype in (tf.bfloat16, tf.float16):
        tensor = tf.cast(tensor, tf.float32)
    return tensor


def _as_array(tensor: Any) -> np.ndarray:
    return np.asarray(as_plain_tensor(tensor).numpy())
