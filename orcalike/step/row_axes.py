"""Finds the axis of a shape that counts rows, and where a worker's part lies along it."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from orcalike.collectives.communicator import Communicator
from orcalike.step.origins import NO_ROWS, ROWS, UNEVEN_ROWS, Origin, Origins
from orcalike.step.row_mixing import is_probe
from orcalike.step.share import Share
from orcalike.utils.lazy_tf import Tensor, tf
from orcalike.utils.nests import leaves

_NOT_A_MULTIPLE = (
    "A step drew random numbers for a shape whose first size varies, and is no multiple of the "
    "number of rows. Give that shape the batch as its first axis, or a first axis of 1."
)


class RowAxis(NamedTuple):
    """The axis of a shape that counts rows, and how it counts them."""

    axis: int
    origin: Origin


class Sighting(NamedTuple):
    """A shape that a step has asked about. `None` stands for a size that varies."""

    sizes: tuple[int | None, ...]
    row_axis: RowAxis | None

    def fits(self, sizes: Any) -> bool:
        return tf.TensorShape(self.sizes).is_compatible_with(list(sizes))


@dataclass
class Sightings:
    """What is known of a step's shapes, by their order in the step.

    An eager step has no graph to read. It goes by the trace of the same step, if there is one, and
    else by what it has seen in batches with unequal shares.
    """

    by_number: dict[int, Sighting] = field(default_factory=dict)
    are_traced: bool = False


class Stretch(NamedTuple):
    """In each copy of the batch along an axis, a worker has `size` of `whole` entries."""

    axis: int
    copies: int
    start: Tensor
    size: Tensor
    whole: Tensor

    def places(self) -> Tensor:
        firsts = tf.range(self.copies) * self.whole + self.start
        return tf.reshape(firsts[:, None] + tf.range(self.size), [-1])

    def whole_shape(self, shape: Tensor) -> Tensor:
        size = tf.cast([self.copies * self.whole], shape.dtype)
        return tf.concat([shape[: self.axis], size, shape[self.axis + 1 :]], 0)

    def own_part(self, whole: Tensor) -> Tensor:
        return tf.gather(whole, self.places(), axis=self.axis)

    def widened(self, own: Tensor) -> Tensor:
        """The other workers' entries are copies of this one's first."""
        places = self.places()
        sources = tf.scatter_nd(
            places[:, None], tf.range(tf.size(places)), [self.copies * self.whole]
        )
        return tf.gather(own, sources, axis=self.axis)


def known_sizes(shape: Tensor) -> tuple[int | None, ...]:
    if tf.executing_eagerly():
        return tuple(shape.numpy().tolist())
    inferred = tf.raw_ops.Fill(dims=shape, value=0).shape
    return (None,) if inferred.rank is None else tuple(inferred)


class RowAxes:
    """Answers for one run or one trace of a step."""

    def __init__(self, batch: Any, group: Communicator, share: Share, sightings: Sightings) -> None:
        self._group = group
        self._share = share
        self._sightings = sightings
        self._numbers = itertools.count()
        self._origins = Origins()
        self._is_traced = not tf.executing_eagerly()
        if self._is_traced:
            sightings.by_number = {}
            sightings.are_traced = True
        self.note_own_rows(batch)

    def note_own_rows(self, structure: Any) -> None:
        for value in leaves(structure) * self._is_traced:
            self._origins.note_own_rows(value)

    def note_whole_batch(self, structure: Any) -> None:
        for tensor in filter(tf.is_symbolic_tensor, leaves(structure)):
            self._origins.note_whole_batch(tensor)

    def find(self, shape: Tensor) -> RowAxis | None:
        """Returns `None` for a shape that is the same whatever rows the worker has."""
        if shape.shape == (0,) or is_probe():
            return None
        number = next(self._numbers)
        if not tf.executing_eagerly():
            sighting = self._read_from_graph(shape)
            if self._is_traced:
                self._sightings.by_number[number] = sighting
            return sighting.row_axis
        if self._sightings.are_traced:
            return self._as_traced(number, shape.numpy())
        return self._by_comparing(number, shape)

    def stretch(self, shape: Tensor) -> Stretch | None:
        found = self.find(shape)
        if found is None:
            return None
        share = self._share
        copies = found.origin.copies
        size = tf.cast(shape[found.axis], tf.int32)
        if found.origin.is_uneven:
            return self._counted(found.axis, size)
        own_rows = tf.maximum(share.rows, 1)
        each = size // (own_rows * copies)
        is_multiple = tf.equal(each * own_rows * copies, size)
        # `tf.Assert` would add a branch, with which a step cannot run on one thread.
        check = tf.raw_ops.Assert(condition=is_multiple, data=[_NOT_A_MULTIPLE])
        with tf.control_dependencies([check]):
            start = share.first * each
        return Stretch(found.axis, copies, start, own_rows * each, share.batch_rows * each)

    def _counted(self, axis: int, size: Tensor) -> Stretch:
        has_rows = tf.sign(self._share.rows)
        sizes = self._group.all_gather(tf.cast([size * has_rows], tf.int64))
        sizes = tf.cast(sizes[:, 0], tf.int32)
        start = tf.reduce_sum(sizes[: self._group.rank]) * has_rows
        return Stretch(axis, 1, start, size, tf.reduce_sum(sizes))

    def _read_from_graph(self, shape: Tensor) -> Sighting:
        sizes = known_sizes(shape)
        for axis in (axis for axis, size in enumerate(sizes) if size is None):
            origin = self._origins.of_entry(shape, axis)
            if origin is None:  # then Keras's convention holds
                origin = NO_ROWS if axis else ROWS
            if origin.copies:
                return Sighting(sizes, RowAxis(axis, origin))
        return Sighting(sizes, None)

    def _as_traced(self, number: int, sizes: np.ndarray) -> RowAxis | None:
        """The numbers can differ, because the body of a loop is traced only once."""
        traced = self._sightings.by_number
        fitting = [other for other, sighting in traced.items() if sighting.fits(sizes)]
        if not fitting:
            return None
        return traced[min(fitting, key=lambda other: abs(other - number))].row_axis

    def _by_comparing(self, number: int, shape: Tensor) -> RowAxis | None:
        own = tf.constant([int(self._share.rows), *shape.numpy()], tf.int64)
        table = np.asarray(self._group.all_gather(own))
        table = table[table[:, 0] > 0]
        rows, *sizes = table[0].tolist()
        rows_differ, *differs = np.ptp(table, axis=0) > 0
        known = self._sightings.by_number.get(number)
        if rows_differ:
            pattern = tuple(None if varies else x for x, varies in zip(sizes, differs, strict=True))
            found = RowAxis(pattern.index(None), UNEVEN_ROWS) if any(differs) else None
            self._sightings.by_number[number] = Sighting(pattern, found)
            return found
        if known is not None and known.fits(sizes):
            return known.row_axis
        return RowAxis(0, UNEVEN_ROWS) if differs[0] or sizes[0] % rows == 0 else None
