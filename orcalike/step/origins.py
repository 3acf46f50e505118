"""Follows a size back through a step's graph, to tell whether it counts the batch's rows.

Its value could not tell: a worker with 4 rows may draw noise for a kernel of 4 by 3. Nor does a
value show that 8 entries are the batch's 4 real rows and then its 4 generated ones.
"""

from typing import Any, NamedTuple

from orcalike.utils.lazy_tf import Tensor, tf


class Origin(NamedTuple):
    """What an axis counts.

    Attributes:
        copies: How many batches lie one after another along it. With 0, it counts no rows.
        is_uneven: Whether the rows have unequal numbers of entries, as ragged values do.
    """

    copies: int
    is_uneven: bool = False


ROWS = Origin(1)
UNEVEN_ROWS = Origin(1, is_uneven=True)
NO_ROWS = Origin(0)

_Axis = tuple[Tensor, int]

# These operations take their result's shape as the input of this number.
_SHAPE_INPUT = {
    "BroadcastTo": 1,
    "Fill": 0,
    "Reshape": 1,
    "StatelessRandomNormalV2": 0,
    "StatelessRandomUniformIntV2": 0,
    "StatelessRandomUniformV2": 0,
    "StatelessTruncatedNormalV2": 0,
}
_SELECTING = ("Unique", "UniqueV2", "Where", "DynamicPartition")
_PADDING = ("RaggedTensorToTensor", "SparseToDense", "SparseTensorDenseMatMul")
_CUTTING = ("Slice", "Split", "SplitV", "StridedSlice")


class Origins:
    """The origins of the axes in one graph."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, int], Origin | None] = {}
        self._whole: set[Any] = set()

    def note_own_rows(self, value: Any) -> None:
        if isinstance(value, tf.RaggedTensor):
            self._known[value.flat_values.ref(), 0] = UNEVEN_ROWS
        elif isinstance(value, tf.SparseTensor):
            self._known[value.values.ref(), 0] = UNEVEN_ROWS
        elif isinstance(value, tf.Tensor):
            for axis in range(value.shape.rank or 1):
                self._known[value.ref(), axis] = NO_ROWS if axis else ROWS

    def note_whole_batch(self, tensor: Tensor) -> None:
        """Every worker has the same."""
        self._whole.add(tensor.ref())

    def of_entry(self, shape: Tensor, axis: int) -> Origin | None:
        """Of one entry of a shape. Returns `None` if the graph does not show it."""
        measured = _measured_by(shape, axis)
        return None if measured is None else self._of_axis(*measured)

    def _of_axis(self, tensor: Tensor, axis: int) -> Origin | None:
        key = tensor.ref(), axis
        if key not in self._known:
            self._known[key] = self._follow(tensor, axis)
        return self._known[key]

    def _follow(self, tensor: Tensor, axis: int) -> Origin | None:
        """A loop, since a model may be deeper than Python's stack."""
        is_sure = True
        is_cut = False
        while True:
            tensor = _outside(tensor)
            if tensor.ref() in self._whole or axis not in _open_axes(tensor):
                return NO_ROWS
            operation = tensor.op
            if (tensor.ref(), axis) in self._known:
                origin = self._known[tensor.ref(), axis]
                break
            if operation.type in _SELECTING:
                return UNEVEN_ROWS
            if _joins_along(tensor, axis):
                origin = self._of_joined(operation, axis)
                break
            is_cut |= operation.type in _CUTTING and axis == 0 and not _keeps_first_axis(operation)
            earlier, is_certain = _earlier_axis(tensor, axis)
            if earlier is None:
                return None
            tensor, axis = earlier
            is_sure &= is_certain
        if origin is None or origin == NO_ROWS:
            return origin if is_sure else None
        return origin._replace(copies=1) if is_cut else origin

    def _of_joined(self, operation: Any, axis: int) -> Origin | None:
        if operation.type == "Tile":
            times = tf.get_static_value(operation.inputs[1])[axis]
            parts = [operation.inputs[0]] * int(times)
        else:
            parts = operation.inputs[:-1]
        origins = [self._of_axis(part, axis) for part in parts]
        if all(origin == NO_ROWS for origin in origins):
            return NO_ROWS
        if axis and None in origins:
            return None
        return Origin(sum((origin or ROWS).copies for origin in origins))


def _outside(tensor: Tensor) -> Tensor:
    """A branch or a loop stands for a tensor of the outer graph by a placeholder."""
    while tensor.op.type == "Placeholder":
        captures = getattr(tensor.graph, "captures", ())
        outer = next((outer for outer, inner in captures if inner is tensor), None)
        if not tf.is_symbolic_tensor(outer):
            break
        tensor = outer
    return tensor


def _open_axes(tensor: Tensor) -> list[int]:
    if tensor.shape.rank is None:
        return [0]
    return [axis for axis, size in enumerate(tensor.shape) if size is None]


def _joins_along(tensor: Tensor, axis: int) -> bool:
    operation = tensor.op
    if operation.type not in ("ConcatV2", "Tile") or tensor.shape.rank is None:
        return False
    argument = tf.get_static_value(operation.inputs[-1])
    if argument is None:
        return False
    if operation.type == "Tile":
        return bool(argument[axis] > 1)
    return bool(argument % tensor.shape.rank == axis)


def _keeps_first_axis(operation: Any) -> bool:
    if operation.type == "StridedSlice":
        is_whole = operation.get_attr("begin_mask") & operation.get_attr("end_mask")
        others = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
        return any(mask & 1 for mask in (is_whole, *map(operation.get_attr, others)))
    if operation.type == "Slice":
        return tf.get_static_value(operation.inputs[2]) is not None
    along = operation.inputs[0 if operation.type == "Split" else 2]
    return bool(tf.get_static_value(along) != 0)


def _earlier_axis(tensor: Tensor, axis: int) -> tuple[_Axis | None, bool]:
    """Returns the axis of an input from which this one has its size, and whether that is sure."""
    operation = tensor.op
    kind = operation.type
    if kind in _PADDING:
        return None, False
    if kind == "Transpose":
        order = tf.get_static_value(operation.inputs[1])
        return (None, False) if order is None else ((operation.inputs[0], int(order[axis])), True)
    if kind == "Range":
        return _measured_by(operation.inputs[1], 0), True
    if kind in _SHAPE_INPUT:
        measured = _measured_by(operation.inputs[_SHAPE_INPUT[kind]], axis)
        if measured is not None:
            return measured, True

    # Most operations keep the sizes that the graph leaves open, and their order.
    inputs = operation.inputs[::-1] if kind.startswith("Gather") else operation.inputs
    own = _open_axes(tensor)
    for given in inputs:
        if len(_open_axes(given)) == len(own) and given.dtype not in (tf.resource, tf.variant):
            return (given, _open_axes(given)[own.index(axis)]), True
    nearest = _nearest_with_open_first_axis(operation)
    is_batch_first = axis == own[0] or kind == "TensorListStack"  # as a recurrent layer's steps
    return ((nearest, 0) if nearest is not None and is_batch_first else None), False


def _nearest_with_open_first_axis(operation: Any) -> Tensor | None:
    """It looks through loops, whose results are lists."""
    waiting = list(operation.inputs)
    for tensor in waiting:
        if tensor.dtype not in (tf.resource, tf.variant) and 0 in _open_axes(tensor):
            return tensor
        if tensor.dtype == tf.variant and tensor.op.type != "TensorListFromTensor":
            waiting += tensor.op.inputs
    return None


def _measured_by(numbers: Tensor, index: int) -> _Axis | None:
    """Returns the axis whose size one entry of an integer vector is, or a multiple of."""
    while tf.is_symbolic_tensor(numbers):
        operation = _outside(numbers).op
        kind = operation.type
        inputs = list(operation.inputs)
        if kind == "Shape":
            return inputs[0], index
        if kind in ("Cast", "Identity"):
            numbers = inputs[0]
        elif kind == "Pack":
            numbers = inputs[index]
            index = 0
        elif kind == "Unpack":
            index = _outside(numbers).value_index
            numbers = inputs[0]
        elif kind == "Mul":
            numbers = next((x for x in inputs if tf.get_static_value(x) is None), None)
            index = index if numbers is not None and numbers.shape.rank else 0
        elif kind == "StridedSlice" and inputs[0].shape.rank == 1:
            begin = tf.get_static_value(inputs[1])
            if begin is None or not inputs[0].shape[0]:
                return None
            numbers = inputs[0]
            index += int(begin[0]) % numbers.shape[0]
        elif kind == "ConcatV2" and all(x.shape.is_fully_defined() for x in inputs):
            while index >= inputs[0].shape[0]:
                index -= inputs.pop(0).shape[0]
            numbers = inputs[0]
        else:
            return None
    return None
