"""Rows that are found by a raw id, and that are added as ids appear."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from orcalike.embeddings.fused import usual_length
from orcalike.embeddings.marked import MarkedRows, bytes_in_row, length_of, scatter
from orcalike.embeddings.rows import Rows
from orcalike.errors import ModelError
from orcalike.patches import tensorflow as tf_runtime
from orcalike.utils.lazy_tf import Tensor, Variable, tf

_ID_BYTES = 8


class KeyedRows(MarkedRows):
    """TensorFlow's hash table gives an id's place in some variables, which grow when they are full.

    Place 0 stands for every unknown id, and holds zeros. Traced graphs stay valid whatever happens,
    since neither the hash table nor a variable is ever exchanged for another.

    Attributes:
        index: The hash table, from the first ids on.
        values: The column that every row has.
        slots: The columns of an optimizer, which grow only when it updates the rows.
    """

    def __init__(self, name: str, column: str, row_shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(name, 1)
        self.index: Any = None
        self.column = column
        self.values = _growing(tf.zeros([1, *row_shape], dtype))
        self.slots: dict[str, Variable] = {}
        self._fills: dict[str, Any] = {}
        self._ids: Variable = None

    def __len__(self) -> int:
        with tf.init_scope():
            return 0 if self.index is None else int(self.index.size())

    @property
    def row_bytes(self) -> int:
        return _ID_BYTES + sum(map(bytes_in_row, [self.values, *self.slots.values()]))

    def changed_places(self) -> np.ndarray:
        places = super().changed_places()
        return places[places > 0]

    def take_type(self, dtype: Any) -> None:
        if self.index is None:
            with tf.init_scope():
                self.index = tf.lookup.experimental.MutableHashTable(dtype, tf.int64, 0)
                self._ids = _growing(tf.zeros([1], dtype))
            # TensorFlow frees only an anonymous table, and TensorFlow Serving cannot use one.
            arguments = self.index.resource_handle, tf_runtime.current()
            weakref.finalize(self.index, _destroy, *arguments).atexit = False
        elif dtype != self.index.key_dtype:
            raise ModelError(
                f"The DynamicEmbedding {self.name!r} has {self.index.key_dtype.name} ids, and now "
                f"gets {dtype.name} ones. Give it ids of one type."
            )

    def places_of(self, ids: Tensor) -> Tensor:
        self.take_type(ids.dtype)
        return tf.ensure_shape(self.index.lookup(ids), ids.shape)

    def placed(self, ids: Tensor, places: Tensor, is_new: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the new ones of these distinct ids. Returns all places, and the new ones."""
        chosen = tf.where(is_new)
        new_ids = tf.gather_nd(ids, chosen)
        start = self.index.size() + 1
        stop = start + tf.size(new_ids, tf.int64)
        new_places = tf.range(start, stop)
        room = length_of(self.values)
        fills = [(self.values, 0), (self._marks, False), (self._ids, _empty_like(ids))]
        _grow_if(stop > room, fills, usual_length(stop))
        self.index.insert(new_ids, new_places)
        scatter(self._ids, new_places, new_ids)
        return tf.tensor_scatter_nd_update(places, chosen, new_places), new_places

    def slot(self, name: str, fill: float | Variable) -> Variable:
        """Returns it with a row for every place. A new row gets `fill`, or its first value."""
        if name not in self.slots:
            with tf.init_scope():
                self.slots[name] = _growing(
                    tf.zeros([0, *self.values.shape[1:]], self.values.dtype)
                )
        self._fills[name] = fill
        slot = self.slots[name]
        room = length_of(self.values)
        _grow_if(length_of(slot) < room, [(slot, fill)], room)
        return slot

    def forget_slots(self) -> None:
        with tf.init_scope():
            for slot in self.slots.values():
                self.is_rewritten |= bool(length_of(slot))
                slot.assign(tf.zeros([0, *slot.shape[1:]], slot.dtype))

    def rows_at(self, places: np.ndarray) -> Rows:
        # One that has been forgotten, and not used since, may be another optimizer's.
        used = (name for name, slot in self.slots.items() if length_of(slot))
        fills = {name: float(_one_value(self._fills[name], self.values.dtype)) for name in used}
        variables = {self.column: self.values, **{n: self.slot(n, x) for n, x in fills.items()}}
        columns = {name: np.asarray(tf.gather(x, places)) for name, x in variables.items()}
        return Rows.of(tf.gather(self._ids, places).numpy(), columns, fills=fills)

    def all_rows(self) -> list[Rows]:
        """Empty if not even the type of the ids is known."""
        return [] if self.index is None else [self.rows_at(np.arange(1, len(self) + 1))]

    def put(self, rows: Rows, *, adds: bool = True) -> None:
        """Without `adds`, the rows of unknown ids are left out."""
        ids = rows.id_tensor()
        places = self.places_of(ids)
        if adds:
            places, _ = self.placed(ids, places, places == 0)
        is_known = places.numpy() > 0
        rows = rows.where(is_known)
        variables = [
            self.values if name == self.column else self.slot(name, rows.fills[name])
            for name in rows.columns
        ]
        values = [tf.cast(column, self.values.dtype) for column in rows.columns.values()]
        self.write(places[is_known], variables, values)

    def replace(self, parts: Iterable[Rows]) -> None:
        """Of two parts with the same id, the later counts."""
        self.forget_slots()
        self.values.assign(tf.zeros([1, *self.values.shape[1:]], self.values.dtype))
        self._marks.assign([False])
        self._is_finite.assign(True)
        if self.index is not None:
            self._ids.assign(tf.zeros([1], self._ids.dtype))
            tf.raw_ops.LookupTableImportV2(
                table_handle=self.index.resource_handle,
                keys=tf.zeros([0], self._ids.dtype),
                values=tf.zeros([0], tf.int64),
            )
        for rows in parts:
            self.put(rows)
        self.is_rewritten = True


def _growing(value: Tensor) -> Variable:
    return tf.Variable(value, trainable=False, shape=[None, *value.shape[1:]])


def _empty_like(ids: Tensor) -> str | int:
    return "" if ids.dtype == tf.string else 0


def _one_value(fill: Any, dtype: Any) -> Tensor:
    return tf.reshape(tf.convert_to_tensor(fill, dtype), [-1])[0]


def _grow_if(is_full: Tensor, fills: list[tuple[Variable, Any]], length: Tensor) -> None:
    def grow() -> None:
        for variable, fill in fills:
            old = variable.read_value_no_copy()
            added = [length - tf.shape(old, tf.int64)[0], *variable.shape[1:]]
            variable.assign(tf.concat([old, tf.fill(added, _one_value(fill, old.dtype))], 0))

    tf.cond(is_full, grow, lambda: None)


def _destroy(handle: Tensor, runtime: object) -> None:
    """A worker that joins another group has a new runtime, in which nothing may run before that."""
    if runtime is tf_runtime.current():
        with tf.init_scope():
            tf.raw_ops.DestroyResourceOp(resource=handle)
