"""Runs a model forward."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from orcalike.embeddings.access import without_learning
from orcalike.errors import ModelError
from orcalike.model.building.settings import settings_of, using_settings, with_settings_of
from orcalike.model.inspection import check_row_per_row
from orcalike.model.preprocessing.preprocessor import preprocessed
from orcalike.model.running.stateful import check_stateful_rows, stateful_rows, with_known_rows
from orcalike.model.signature import TensorSpec, TensorSpecs
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import map_leaves, named_leaves


def check_has_outputs(outputs: TensorSpecs) -> None:
    if not outputs.items:
        raise ModelError(
            "The model cannot predict: it has no `call` and no `predict_step`. To run a part of "
            "it, pass `predict` a function, as in `using=lambda model: model.encoder`."
        )


def prediction_function(
    model: Model, input_spec: Any, outputs: TensorSpecs, around: tuple[Any, Any] | None = None
) -> Callable[..., Any]:
    """Takes a batch and its number of rows, and gives NumPy arrays in the model's arrangement.

    `around` is a function of the batch and one more argument, and that argument's spec. The model
    then runs inside the block that it opens, and without XLA.
    """
    check_has_outputs(outputs)
    opening, *more_specs = around or [contextlib.nullcontext]
    opening = tf.autograph.experimental.do_not_convert(opening)

    learning_nothing = tf.autograph.experimental.do_not_convert(without_learning)

    def step(x: Any) -> Any:
        return model.predict_step((x,))

    autograph = keras_api_of(model).autograph
    wanted_rows = stateful_rows(model)
    inner = step
    if model.jit_compile and not (model.run_eagerly or around):
        # Without a preprocessor, which may hold text.
        inner = tf.function(step, autograph=autograph, jit_compile=True)

    def whole(x: Any, *more: Any) -> Any:
        with opening(x, *more), learning_nothing():
            return inner(preprocessed(model, (with_known_rows(wanted_rows, x),))[0])

    def eagerly(x: Any, *more: Any) -> Any:
        with using_settings(settings_of(model)):
            return whole(x, *more)

    function = eagerly
    if not model.run_eagerly:
        with with_settings_of(model):
            traced = tf.function(whole, autograph=autograph)
            function = traced.get_concrete_function(input_spec, *more_specs)

    def predict(x: Any, rows: int, *more: Any) -> Any:
        check_stateful_rows(wanted_rows, rows)
        result = map_leaves(_as_array, function(x, *more))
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


def as_input(spec: TensorSpec, rows: np.ndarray) -> Any:
    """Dense rows as the kind of tensor that this input takes."""
    tensor = tf.constant(rows) if spec.dtype == "string" else tf.cast(rows, spec.dtype)
    if spec.ragged:
        return tf.RaggedTensor.from_tensor(tensor)
    return tf.sparse.from_dense(tensor) if spec.sparse else tensor


def as_plain_tensor(tensor: Any) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tensor)
    if tensor.dtype in (tf.bfloat16, tf.float16):
        tensor = tf.cast(tensor, tf.float32)
    return tensor


def _as_array(tensor: Any) -> np.ndarray:
    return np.asarray(as_plain_tensor(tensor).numpy())
