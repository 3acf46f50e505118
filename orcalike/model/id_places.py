"""Finds the places of a floating-point input that the model takes for ids."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from orcalike.model.signature import TensorSpecs
from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import leaves

_MOVING = {
    *("Cast", "ConcatV2", "ExpandDims", "GatherV2", "Identity", "Pack", "Reshape", "Slice"),
    *("Split", "SplitV", "Squeeze", "StridedSlice", "Transpose", "Unpack"),
}
_KEEPING_IDS = _MOVING | {"AddV2", "Floor", "Maximum", "Minimum", "Round", "Sub"}
_NUMBERED = 2**24  # places, which float32 tells apart

IdPlaces = dict[str, tuple[int, ...]]


def id_places(traced: Any, inputs: TensorSpecs) -> IdPlaces:
    """By the input's name, the places in a flattened row. `traced` is the forward pass."""
    (specs,), _ = traced.structured_input_signature
    parts = traced.inputs[: len(tf.nest.flatten(specs, expand_composites=True))]
    given = tf.nest.flatten(tf.nest.pack_sequence_as(specs, parts, expand_composites=True))
    found = {}
    for number, tensor in zip(tf.nest.flatten(inputs.layout), given, strict=True):
        is_narrow = isinstance(tensor, tf.Tensor) and tensor.dtype in (tf.float32, tf.float16)
        ids = list(_taken_for_ids(tensor)) if is_narrow else []
        if ids:
            found[inputs.items[number].name] = _places_of(ids, tensor)
    return found


def _taken_for_ids(given: Any) -> Iterator[Any]:
    """The tensors that hold nothing but values of `given`, and go on to become integers."""
    moved = {given.ref()}
    pending = []
    seen = set()
    for operation in given.graph.get_operations():
        floats = [x for x in operation.inputs if x.dtype.is_floating]
        to_integers = operation.type == "Cast" and operation.outputs[0].dtype.is_integer
        if to_integers or operation.type in ("AsString", "FloorMod"):
            pending += floats[:1]
        elif operation.type in _MOVING and floats and all(x.ref() in moved for x in floats):
            moved.update(x.ref() for x in operation.outputs)
    while pending:
        tensor = pending.pop()
        if tensor.ref() not in seen:
            seen.add(tensor.ref())
            if tensor.ref() in moved:
                yield tensor
            elif tensor.op.type in _KEEPING_IDS:
                pending += [x for x in tensor.op.inputs if x.dtype.is_floating]


def _places_of(ids: list[Any], given: Any) -> tuple[int, ...]:
    """Feeds each place its own number, and looks which arrive. In doubt, all do."""
    if not given.shape.is_fully_defined():
        return (0,)
    width = math.prod(given.shape[1:])
    numbers = np.broadcast_to(np.arange(width).reshape(given.shape[1:]), given.shape)

    def arriving(values: Any) -> list[Any]:
        graph = given.graph.as_graph_def()
        names = [tensor.name for tensor in ids]
        return tf.graph_util.import_graph_def(graph, {given.name: values}, names)

    if width <= _NUMBERED and given.dtype == tf.float32:
        with contextlib.suppress(tf.errors.OpError, ValueError):
            whole = tf.compat.v1.wrap_function(arriving, [tf.TensorSpec.from_tensor(given)])
            arrived = whole.prune(whole.inputs[:1], whole.outputs)(tf.constant(numbers, tf.float32))
            return tuple(
                np.unique(np.concatenate([np.ravel(x) for x in leaves(arrived)]))
                .astype(int)
                .tolist()
            )
    return tuple(range(width))
