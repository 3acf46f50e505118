"""Reads a model's signature."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from orcalike.errors import ModelError, blaming_user_code
from orcalike.model import signature
from orcalike.model.keras_api import keras_api_of
from orcalike.model.lazy_tf import Model, tf
from orcalike.model.preprocessing import check_sized, lookup_layers, with_dummy_state

# An odd prime, so that no layer's own size is mistaken for the batch.
_PROBE_ROWS = 13
_PASSING_ON = ("Identity", "Cast", "Reshape", "Squeeze", "StridedSlice")
_UNKNOWN = object()  # a loss that only the model knows
_LOSSES_WITH_OWN_LABELS = ("ctc", "circle", "crossentropy", "ce")


def tf_spec(spec: signature.TensorSpec, rows: int | None = None) -> Any:
    shape = (rows, *spec.shape)
    if spec.ragged:
        return tf.RaggedTensorSpec(shape, spec.dtype, ragged_rank=1)
    return (tf.SparseTensorSpec if spec.sparse else tf.TensorSpec)(shape, spec.dtype)


def specs_of(structure: Any, names: list[str]) -> signature.TensorSpecs:
    """Describes tensors or their specs. Dict keys name them, else `names` does."""
    specs = []
    for index, (key, tensor) in enumerate(signature.named_leaves(structure)):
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
    return signature.TensorSpecs(tuple(specs), signature.layout_of(structure))


def declared_inputs(model: Model) -> signature.TensorSpecs | None:
    """`None` for a model that learns its inputs from data: subclassed, or without an `Input`."""
    if not getattr(model, "inputs", None):
        return None
    api = keras_api_of(model)
    structure = model.inputs[0] if len(model.inputs) == 1 else model.inputs
    if not isinstance(model, api.keras.Sequential):
        structure = model.input
    return specs_of(structure, [api.input_name(tensor) for tensor in signature.leaves(structure)])


def check_compiled(model: Model) -> None:
    if not keras_api_of(model).is_compiled(model):
        raise ModelError(
            "The model is not compiled. In `model_creator`, call "
            "`model.compile(optimizer=..., loss=...)` before returning it."
        )


def has_own(model: Model, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras_api_of(model).keras.Model, method)


def only_trains(model: Model) -> bool:
    """Such as a GAN, which has no forward pass of its own."""
    predicts = has_own(model, "call") or has_own(model, "predict_step")
    return _has_custom_step(model) and not predicts


def _has_custom_step(model: Model) -> bool:
    return has_own(model, "train_step") or has_own(model, "compute_loss")


def trace_signature(model: Model, inputs: signature.TensorSpecs) -> signature.Signature:
    """Calls the model on symbolic rows, which also builds it."""
    if only_trains(model):
        return signature.Signature(inputs, signature.TensorSpecs((), None), needs_labels=False)

    api, custom_step = keras_api_of(model), _has_custom_step(model)
    probe = inputs.arrange([tf_spec(spec, _PROBE_ROWS) for spec in inputs.items])
    function = tf.function(lambda x: model.predict_step((x,)), autograph=api.autograph)
    check_sized(lookup_layers(model))
    subject = f"The model, called on {inputs.describe()},"
    with blaming_user_code(subject), api.creating(), with_dummy_state(model):
        results = function.get_concrete_function(probe).structured_outputs

    count = len(signature.leaves(results))
    names = list(getattr(model, "output_names", None) or ())
    if isinstance(model, api.keras.Sequential) and count == 1:
        names = [model.layers[-1].name]
    if len(names) != count:
        names = [f"output_{number}" for number in range(1, count + 1)]
    outputs = specs_of(results, names)
    for spec, result in zip(outputs.items, signature.leaves(results), strict=True):
        if result.shape.rank is not None:
            check_row_per_row(spec.name, tuple(result.shape), _PROBE_ROWS)
    losses = _loss_of_each(model, outputs, custom_step)
    scored = list(zip(outputs.items, signature.leaves(results), losses, strict=True))
    logits = tuple(spec.name for spec, result, loss in scored if _is_logit(result, loss))
    labelled = [dataclasses.replace(spec, labels=_label_kind(loss)) for spec, _, loss in scored]
    outputs = signature.TensorSpecs(tuple(labelled), outputs.layout)
    needs_labels = not custom_step and compiled_losses(model) is not None
    return signature.Signature(inputs, outputs, needs_labels, logits)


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


def _is_logit(output: Any, loss: Any) -> bool:
    while isinstance(output, tf.Tensor) and output.op.type in _PASSING_ON:
        output = output.op.inputs[0]
    if isinstance(output, tf.Tensor) and output.op.type == "Sigmoid":
        return False
    if _label_kind(loss) in ("any", "none"):
        return True
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return "hinge" in name.lower() or bool(getattr(loss, "from_logits", False))


def _label_kind(loss: Any) -> signature.LabelKind:
    if loss is None or loss is _UNKNOWN:
        return "none" if loss is None else "any"
    if not isinstance(loss, str):
        definition = loss if hasattr(loss, "__name__") else type(loss)
        if definition.__module__.partition(".")[0] not in ("keras", "tf_keras"):
            return "any"
        loss = definition.__name__
    name = loss.lower()
    if "sparse" in name:
        return "class_index"
    return "any" if name in (*_LOSSES_WITH_OWN_LABELS, "lossfunctionwrapper") else "like_output"
