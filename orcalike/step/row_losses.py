"""Computes for each row of a batch the loss that `evaluate` would give for that row alone."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from orcalike.collectives.communicator import SingleProcessCommunicator
from orcalike.data.batches.padder import Padder
from orcalike.embeddings.access import without_learning
from orcalike.errors import ModelError
from orcalike.model.building.settings import with_settings_of
from orcalike.model.inspection import has_own
from orcalike.model.preprocessing.preprocessor import preprocessed
from orcalike.model.running.rows import count_rows, slice_rows
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.layers import annotate, annotations_of
from orcalike.patches.tools import overriding
from orcalike.step.function import as_given_to_the_step, own_step
from orcalike.step.global_batch import GlobalBatch
from orcalike.step.places import Places
from orcalike.step.share import Share
from orcalike.utils.lazy_tf import Model, Tensor, tf
from orcalike.utils.nests import leaves, map_leaves

_Batch = tuple[Any, ...]


def row_losses_function(
    model: Model, spec: Any, padder: Padder | None, places: Places
) -> Callable[[Any], np.ndarray]:
    """It takes data as a block of one step holds it."""
    api = keras_api_of(model)
    steps = GlobalBatch(
        model=model, group=SingleProcessCommunicator(), training=False, places=places
    )

    def prepared(data: Any) -> _Batch:
        batch = padder.padded(data) if padder else data
        return (*preprocessed(model, batch[:3]), *batch[3:])

    def losses(data: Any) -> Tensor:
        batch = prepared(data)
        with without_learning():
            together = None if _needs_its_step(model, batch) else _from_outputs(steps, batch)
        return _step_by_step(steps, batch) if together is None else together

    data_spec = padder.spec if padder else spec
    with with_settings_of(model), api.creating():
        # Keras makes its losses and metrics in the first step, and cannot do that inside a loop.
        first = tf.function(lambda x: _loss_of_step(steps, prepared(x)), autograph=False)
        first.get_concrete_function(data_spec)
        function = tf.function(losses, autograph=False).get_concrete_function(data_spec)
    return lambda data: function(data).numpy()


def _needs_its_step(model: Model, batch: _Batch) -> bool:
    is_dense = all(isinstance(tensor, tf.Tensor) for tensor in leaves(batch[1:]))
    is_stock = not has_own(model, "test_step") and not has_own(model, "compute_loss")
    has_loss = getattr(model, keras_api_of(model).containers[0], None) is not None
    return not (is_dense and is_stock and has_loss and leaves(batch[1:2]))


def _step_by_step(steps: GlobalBatch, batch: _Batch) -> Tensor:
    def loss_of(number: Tensor) -> Tensor:
        steps.model.reset_metrics()
        return _loss_of_step(steps, slice_rows(batch, number, number + 1))

    numbers = tf.range(count_rows(batch))
    return tf.map_fn(loss_of, numbers, fn_output_signature=tf.float32, parallel_iterations=1)


def _loss_of_step(steps: GlobalBatch, batch: _Batch) -> Tensor:
    logs = own_step(steps, batch, Share.of(1, 0, 1), all_logs=True)
    if not isinstance(logs, Mapping) or "loss" not in logs:
        raise ModelError("The model's `test_step` returns no `loss`. Add one to its logs.")
    return tf.cast(tf.reduce_mean(logs["loss"]), tf.float32)


def _from_outputs(steps: GlobalBatch, batch: _Batch) -> Tensor | None:
    """The model runs once for all rows. Returns `None` if its layers add losses of the rows."""
    model = steps.model
    api = keras_api_of(model)
    x, *others = as_given_to_the_step(batch, steps.places)
    with api.converting():
        outputs = model(x, training=False)
    penalties = [tf.cast(tf.reduce_sum(loss), tf.float32) for loss in model.losses]
    if _depend_on_rows(penalties) or not all(isinstance(x, tf.Tensor) for x in leaves(outputs)):
        return None
    arguments = others[0], outputs, *others[1:]
    tensors = [[tensor, annotations_of(tensor)] for tensor in leaves(arguments)]

    def loss_of(parts: list[Any]) -> Tensor:
        own = iter(map_leaves(lambda tensor: tensor[None], parts))
        row = map_leaves(lambda _: _annotated(*next(own)), arguments)
        with contextlib.ExitStack() as stack:
            for metric in getattr(model, api.containers[0]).metrics:
                stack.enter_context(overriding(metric, "update_state", lambda *_, **__: None))
            if len(batch) > 2:
                stack.enter_context(steps.places.in_losses(model, is_padded=len(batch) > 3))
            with api.converting():
                return tf.cast(tf.reduce_mean(getattr(model, api.containers[0])(*row)), tf.float32)

    return tf.vectorized_map(loss_of, tensors, warn=False) + sum(penalties)


def _annotated(tensor: Tensor, annotations: dict[str, Any]) -> Tensor:
    annotate(tensor, annotations)
    return tensor


def _depend_on_rows(tensors: list[Tensor]) -> bool:
    """Whether they follow from any argument of the function other than its variables."""
    reached = set()
    for operation in tf.compat.v1.get_default_graph().get_operations():  # each after its inputs
        is_argument = operation.type == "Placeholder" and operation.outputs[0].dtype != tf.resource
        if is_argument or any(tensor.op in reached for tensor in operation.inputs):
            reached.add(operation)
    return any(tensor.op in reached for tensor in tensors)
