"""Reads a model's signature."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from orcalike.errors import ModelError, blaming_user_code
from orcalike.model import signature
from orcalike.model.building.settings import with_settings_of
from orcalike.model.id_places import id_places
from orcalike.model.preprocessing.layers import check_sized, lookup_layers, with_dummy_state
from orcalike.model.preprocessing.preprocessor import forward, is_preprocessed, makes_labels
from orcalike.model.running.stateful import stateful_rows
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.patches.tensorflow_random import draws
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import layout_of, leaves, named_leaves

# An odd prime, so that no layer's own size is mistaken for the batch.
_PROBE_ROWS = 13
_PROBE_LENGTH = 101
_PASSING_ON = ("Identity", "Cast", "Reshape", "Squeeze", "StridedSlice")
_UNKNOWN = object()  # a loss that only the model knows
_LOSSES_WITH_OWN_LABELS = ("ctc", "circle", "crossentropy", "ce")
_BINARY_LOSS = re.compile("binary|bce|(squared)?hinge")
_LOSS_BY_UNIT = re.compile(f"{_BINARY_LOSS.pattern}|mean|ma(p)?e|ms(l)?e|huber|logcosh|poisson")


def tf_spec(spec: signature.TensorSpec, rows: int | None = None) -> Any:
    shape = (rows, *spec.shape)
    if spec.ragged:
        return tf.RaggedTensorSpec(shape, spec.dtype, ragged_rank=1)
    return (tf.SparseTensorSpec if spec.sparse else tf.TensorSpec)(shape, spec.dtype)


def specs_of(structure: Any, names: list[str]) -> signature.TensorSpecs:
    """Describes tensors or their specs. Dict keys name them, else `names` does."""
    specs = []
    for index, (key, tensor) in enumerate(named_leaves(structure)):
        kind = getattr(tensor, "type_spec", tensor)
        is_ragged = isinstance(kind, tf.RaggedTensor | tf.RaggedTensorSpec)
        is_sparse = isinstance(kind, tf.SparseTensor | tf.SparseTensorSpec)
        spec = signature.TensorSpec(
            name=key or (names[index] if index < len(names) else f"{names[0]}_{index}"),
            dtype=tf.as_dtype(tensor.dtype).name,
            shape=(None,) if tensor.shape == tf.TensorShape(None) else tuple(tensor.shape[1:]),
            ragged=is_ragged or getattr(tensor, "ragged", False) is True,
            sparse=is_sparse or getattr(tensor, "sparse", False) is True,
        )
        specs.append(spec)
    return signature.TensorSpecs(tuple(specs), layout_of(structure))


def declared_inputs(model: Model) -> signature.TensorSpecs | None:
    """`None` for a model that learns its inputs from data: subclassed, or without an `Input`."""
    if not getattr(model, "inputs", None):
        return None
    api = keras_api_of(model)
    structure = model.inputs[0] if len(model.inputs) == 1 else model.inputs
    if not isinstance(model, api.keras.Sequential):
        structure = model.input
    return specs_of(structure, [api.input_name(tensor) for tensor in leaves(structure)])


def check_compiled(model: Model) -> None:
    if not keras_api_of(model).is_compiled(model):
        raise ModelError(
            "The model is not compiled. In `model_creator`, call "
            "`model.compile(optimizer=..., loss=...)` before returning it. Compile a loaded model "
            "with `est.recompile(fn)`."
        )


def has_own(model: Model, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras_api_of(model).keras.Model, method)


def only_trains(model: Model) -> bool:
    """Such as a GAN, which has no forward pass of its own."""
    predicts = has_own(model, "call") or has_own(model, "predict_step")
    return has_custom_step(model) and not predicts


def has_custom_step(model: Model) -> bool:
    return has_own(model, "train_step") or has_own(model, "compute_loss")


def trace_signature(
    model: Model, inputs: signature.TensorSpecs, *, on_trial: bool = False
) -> signature.Signature:
    """Calls the model on symbolic rows, which also builds it.

    `on_trial` also refuses inputs that the model takes only by accident.
    """
    if only_trains(model):
        return signature.Signature(inputs, signature.TensorSpecs((), None), needs_labels=False)

    api = keras_api_of(model)
    custom_step = has_custom_step(model)
    rows = stateful_rows(model) or _PROBE_ROWS
    check_sized(lookup_layers(model))
    subject = f"The model, called on {inputs.describe()},"
    with blaming_user_code(subject), api.creating(), with_dummy_state(model):
        if on_trial:  # a layer must not be built for as many values as there are rows
            _traced(model, inputs, None)
        traced = _traced(model, inputs, rows)
    if on_trial and any(_is_accidental_broadcast(op, rows) for op in traced.graph.get_operations()):
        raise ModelError("The model broadcasts a vector of rows against a column of them.")
    results = traced.structured_outputs

    count = len(leaves(results))
    outputs = _output_specs(model, results)
    for spec, result in zip(outputs.items, leaves(results), strict=True):
        if result.shape.rank is not None:
            check_row_per_row(spec.name, tuple(result.shape), rows)
    x = inputs.arrange(list(map(tf_spec, inputs.items)))
    losses = _loss_of_each(model, outputs, custom_step)
    if is_preprocessed(model, x) and any(len(spec.shape) > 1 for spec in outputs.items):
        losses = [_UNKNOWN] * count  # a preprocessor resizes such labels, or makes them
        custom_step = custom_step or makes_labels(model, x)
    scored = list(zip(outputs.items, leaves(results), losses, strict=True))

    def outputs_that(test: Callable[[Any, Any], Any]) -> tuple[str, ...]:
        return tuple(spec.name for spec, result, loss in scored if test(result, loss))

    labelled = [dataclasses.replace(spec, labels=_label_kind(loss)) for spec, _, loss in scored]
    outputs = signature.TensorSpecs(tuple(labelled), outputs.layout)
    needs_labels = not custom_step and compiled_losses(model) is not None
    by_unit = outputs_that(lambda _, loss: _LOSS_BY_UNIT.match(_stock_name(loss)))
    return signature.Signature(
        inputs=inputs,
        outputs=outputs,
        needs_labels=needs_labels,
        logits=outputs_that(_is_logit),
        id_places=id_places(traced, inputs),
        exclusive=outputs_that(_is_exclusive),
        by_unit=() if api.masks_all_metrics else by_unit,  # which could not tell units from places
        binary=outputs_that(lambda _, loss: _BINARY_LOSS.match(_stock_name(loss))),
    )


def _output_specs(model: Model, results: Any) -> signature.TensorSpecs:
    count = len(leaves(results))
    names = list(getattr(model, "output_names", None) or ())
    if isinstance(model, keras_api_of(model).keras.Sequential) and count == 1:
        names = [model.layers[-1].name]
    if len(names) != count:
        names = [f"output_{number}" for number in range(1, count + 1)]
    return specs_of(results, names)


def _traced(model: Model, inputs: signature.TensorSpecs, rows: int | None) -> Any:
    function = tf.function(lambda x: forward(model, x), autograph=keras_api_of(model).autograph)
    return function.get_concrete_function(inputs.arrange([tf_spec(x, rows) for x in inputs.items]))


def is_random(model: Model, inputs: signature.TensorSpecs) -> bool:
    """Whether its predictions draw random numbers, as dropout with `training=True` does."""
    return any(map(draws, operations_of(model, inputs)))


def operations_of(model: Model, inputs: signature.TensorSpecs) -> set[str]:
    """The kinds that its predictions run."""
    with with_settings_of(model), with_dummy_state(model):
        traced = _traced(model, inputs, stateful_rows(model) or _PROBE_ROWS)
    return {node.op for node in nodes_of(traced)}


def _is_accidental_broadcast(operation: Any, rows: int) -> bool:
    shapes = [tuple(x.shape) for x in (*operation.inputs, *operation.outputs) if x.shape.rank]
    return shapes[-1:] == [(rows, rows)] and set(shapes[:-1]) == {(rows,), (rows, 1)}


def with_lengths(model: Model, known: signature.Signature) -> signature.Signature:
    """Finds the outputs that have one value for each place of an input, as a tagger's do."""
    varying = [x.name for x in known.inputs.items if x.shape[:1] == (None,) and not x.ragged]
    if not varying or all(x.shape[:1] != (None,) or x.ragged for x in known.outputs.items):
        return known
    # Inputs such as tokens and their mask may have to be equally long.
    for step in (_PROBE_LENGTH // 10, 0):
        lengths = {name: _PROBE_LENGTH + step * number for number, name in enumerate(varying)}
        inputs = known.inputs.with_each(functools.partial(_with_length, lengths))
        with contextlib.suppress(Exception), with_dummy_state(model):
            results = _traced(model, inputs, stateful_rows(model) or _PROBE_ROWS).structured_outputs
            names = {(length,): name for name, length in reversed(lengths.items())}
            seen = zip(known.outputs.items, specs_of(results, ["output"]).items, strict=True)
            items = [
                dataclasses.replace(spec, length_of=names.get(fixed.shape[:1] or (0,)))  # type: ignore[arg-type]
                if spec.shape[:1] == (None,)
                else spec
                for spec, fixed in seen
            ]
            outputs = dataclasses.replace(known.outputs, items=tuple(items))
            return dataclasses.replace(known, outputs=outputs)
    return known


def _with_length(lengths: Mapping[str, int], spec: signature.TensorSpec) -> signature.TensorSpec:
    if spec.name not in lengths:
        return spec
    return dataclasses.replace(spec, shape=(lengths[spec.name], *spec.shape[1:]))


def check_row_per_row(name: str, shape: tuple[int | None, ...], rows: int) -> None:
    if not shape or shape[0] not in (rows, None):
        raise ModelError(
            f"The model's output {name!r} has shape {shape} for a batch of {rows} rows, but it "
            "must have one row per input row. Look for a reshape or a reduction that includes "
            "the batch axis (axis 0)."
        )


def compiled_losses(model: Model) -> Any:
    loss = getattr(model, "loss", None)
    return None if isinstance(loss, Mapping) and not loss else loss


def loss_of_each_output(model: Model, results: Any) -> list[Any]:
    """As they were given to `compile`."""
    return _loss_of_each(model, _output_specs(model, results), custom_step=False)


def takes_class_numbers(model: Model) -> bool:
    return {_label_kind(loss) for loss in leaves(compiled_losses(model))} == {"class_index"}


def _loss_of_each(model: Model, outputs: signature.TensorSpecs, custom_step: bool) -> list[Any]:
    count = len(outputs.items)
    loss = compiled_losses(model)
    if loss is None or custom_step:
        return [_UNKNOWN] * count
    if isinstance(loss, Mapping):
        if not any(spec.name in loss for spec in outputs.items):
            return [_UNKNOWN] * count
        return [loss.get(spec.name) for spec in outputs.items]
    if isinstance(loss, list | tuple):
        return list(loss) if len(loss) == count else [_UNKNOWN] * count
    return [loss] * count


def _last_operation(output: Any) -> str | None:
    while isinstance(output, tf.Tensor) and output.op.type in _PASSING_ON:
        output = output.op.inputs[0]
    return output.op.type if isinstance(output, tf.Tensor) else None


def _is_exclusive(output: Any, loss: Any) -> bool:
    return _last_operation(output) == "Softmax" or "categorical" in _stock_name(loss)


def _is_logit(output: Any, loss: Any) -> bool:
    if _last_operation(output) in ("Sigmoid", "Softmax"):
        return False
    if _label_kind(loss) in ("any", "none"):
        return True
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return "hinge" in name.lower() or bool(getattr(loss, "from_logits", False))


def _stock_name(loss: Any) -> str:
    """Of one of Keras's own losses, in one spelling. It is empty for any other."""
    if not isinstance(loss, str):
        definition = loss if hasattr(loss, "__name__") else type(loss)
        loss = definition.__name__ if is_of_keras(definition) else ""
    return loss.lower().replace("_", "")


def _label_kind(loss: Any) -> signature.LabelKind:
    if loss is None:
        return "none"
    name = _stock_name(loss)
    if "sparse" in name:
        return "class_index"
    return "any" if name in (*_LOSSES_WITH_OWN_LABELS, "lossfunctionwrapper", "") else "like_output"


def nodes_of(function: Any) -> list[Any]:
    """Returns the operations of a concrete function, and of all that it calls."""
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
