"""The table of a DynamicEmbedding, or one worker's shard of it."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from orcalike.embeddings.hashing import buckets_of
from orcalike.embeddings.keyed import KeyedRows
from orcalike.embeddings.rows import VECTORS, Rows
from orcalike.errors import ModelError
from orcalike.patches.keras.api import KERAS_3, keras_api_of
from orcalike.patches.tools import overriding
from orcalike.utils.lazy_tf import Model, Tensor, Variable, tf

COUNTS = "counts"
Contents = Mapping[str, Iterable[Rows]]  # by `VECTORS` and `COUNTS`

_CPU = "/CPU:0"  # TensorFlow has its hash tables nowhere else


class DynamicTable:
    """An id belongs to the worker whose rank is its bucket, with its count and its slots.

    Keras knows the table by the layer's one trainable weight, the *anchor*, which never changes.
    The anchor's gradient has a slice for each id of the batch, whose index is the row's *address*:
    its place times the number of workers, plus the rank of its owner.

    Attributes:
        stores: The vectors, and how often the ids have been seen while they had none.
        is_hollow: Whether its rows are elsewhere. Every id then gets its first vector.
        replacements: How often `set_contents` has been called since the workers compared that.
    """

    def __init__(
        self,
        name: str,
        anchor: Variable,
        first_vectors: Callable[[Tensor], Tensor],
        min_count: int,
        mask_value: int | str | None,
    ) -> None:
        self.name = name
        self.anchor = anchor
        self.first_vectors = first_vectors
        self.min_count = min_count
        self.mask_value = mask_value
        self.rank = 0
        self.size = 1
        self.is_hollow = False
        self.has_learned = False
        self.replacements = 0
        self._optimizer: Callable[[], Any] = lambda: None
        self._replaced = weakref.WeakSet[Any]()
        self._step: Callable[[], Any] = lambda: None  # the graph of the last update
        self.stores = self._new_stores()
        self.rows = self.stores[VECTORS]
        self._whole = self.stores  # or a copy of all shards, while a callback runs
        self._has_whole: Variable = None

    def _new_stores(self) -> dict[str, KeyedRows]:
        with tf.init_scope(), tf.device(_CPU):
            row_shape = tuple(self.anchor.shape[1:])
            return {
                VECTORS: KeyedRows(self.name, VECTORS, row_shape, self.anchor.dtype),
                COUNTS: KeyedRows(self.name, COUNTS, (), "int64"),
            }

    def look_up(self, ids: Tensor, counts: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the vectors and addresses of its own ids. With `counts`, it learns new ones."""
        with tf.device(_CPU):
            places = self.rows.places_of(ids) if counts is None else self._admitted(ids, counts)
            return tf.gather(self.rows.values, places), places * self.size + self.rank

    def look_up_in_whole(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """For a shard, outside the steps. A graph that does not need the result does not fail."""

        def checked(places: np.ndarray, has_whole: bool) -> np.ndarray:
            if not has_whole:
                raise self._not_here()
            return places

        rows = self._whole[VECTORS]
        with tf.device(_CPU):
            arguments = [rows.places_of(ids), self._has_whole]
            places = tf.numpy_function(checked, arguments, tf.int64, stateful=False)
            places = tf.ensure_shape(places, ids.shape)
            return tf.gather(rows.values, places), places

    def _admitted(self, all_ids: Tensor, counts: Tensor) -> Tensor:
        ids, numbers = tf.unique(all_ids)
        places = self.rows.places_of(ids)
        is_new = places == 0
        if self.mask_value is not None:
            is_new &= ids != self.mask_value
        counts = tf.math.unsorted_segment_sum(counts, numbers, tf.size(ids))
        if self.min_count > 1:
            chosen = tf.where(is_new)
            totals = self._counted(tf.gather_nd(ids, chosen), tf.gather_nd(counts, chosen))
            counts = tf.tensor_scatter_nd_update(counts, chosen, totals)
        is_new &= counts >= self.min_count
        places, new_places = self.rows.placed(ids, places, is_new)
        vectors = self.first_vectors(tf.gather_nd(ids, tf.where(is_new)))
        self.rows.write(new_places, [self.rows.values], [vectors])
        return tf.gather(places, numbers)

    def _counted(self, ids: Tensor, counts: Tensor) -> Tensor:
        seen = self.stores[COUNTS]
        places = seen.places_of(ids)
        places, _ = seen.placed(ids, places, (places == 0) & (counts > 0))
        totals = tf.gather(seen.values, places) + counts
        seen.write(places, [seen.values], [totals])
        return totals

    def slots_for(self, optimizer: Any, slots: Mapping[str, Variable]) -> dict[str, Variable]:
        """The anchor's slots never change, so they show what those of a new row must hold."""
        if self._optimizer() is not optimizer:
            self._change_to(optimizer)
        if not tf.executing_eagerly():
            self._step = weakref.ref(tf.compat.v1.get_default_graph())
        with tf.device(_CPU):
            return {name: self.rows.slot(name, slot) for name, slot in slots.items()}

    def _change_to(self, optimizer: Any) -> None:
        """A new optimizer has no state yet, and one from a file has that of the rows."""
        earlier = self._optimizer()
        if earlier is not None and self.rows.slots:
            is_same_step = self._step() is tf.compat.v1.get_default_graph()
            if is_same_step or optimizer in self._replaced:
                raise ModelError(
                    f"Two optimizers take turns at the DynamicEmbedding {self.name!r}, which keeps "
                    "the state of only one. Leave it out of the other's weights."
                )
            self._replaced.add(earlier)
        with tf.init_scope():
            if not int(KERAS_3.steps_taken(optimizer).numpy()):
                self.rows.forget_slots()
        self._optimizer = weakref.ref(optimizer)

    def divide(self, rank: int, size: int) -> None:
        """Makes it one worker's shard, for good."""
        if size == self.size:
            return
        self.rank = rank
        self.size = size
        self._whole = self._new_stores()
        self._has_whole = tf.Variable(False, trainable=False)
        if any(map(len, self.stores.values())):
            self.fill(self.own_contents())

    def fill(self, contents: Contents) -> None:
        """Replaces its rows with its own ones among these."""
        self.is_hollow = False
        with tf.device(_CPU):
            for name, store in self.stores.items():
                store.replace(map(self._own, contents.get(name, ())))

    def hollow_out(self) -> None:
        self.fill({})
        self.is_hollow = True

    def take_over(self, other: "DynamicTable") -> None:
        self.fill(other.own_contents())
        self.is_hollow = other.is_hollow

    def own_contents(self) -> dict[str, list[Rows]]:
        return {name: store.all_rows() for name, store in self.stores.items()}

    def contents(self) -> dict[str, list[Rows]]:
        """Of the whole table, for Keras."""
        if self.is_hollow or (self.size > 1 and not self._has_whole.numpy()):
            raise self._not_here()
        return {name: store.all_rows() for name, store in self._whole.items()}

    def set_contents(self, contents: Mapping[str, list[Rows]], *, keeps_slots: bool) -> None:
        slots = [rows.slots_only() for rows in self.rows.all_rows()] if keeps_slots else []
        self.fill(contents)
        for rows in slots:
            self.rows.put(rows, adds=False)
        if self.size > 1 and self._has_whole.numpy():
            self._fill_whole(contents)
        self.replacements += 1

    @contextlib.contextmanager
    def as_whole(self, shards: list[dict[str, list[Rows]]]) -> Iterator[None]:
        """Inside this, Keras can save the table and predict with it. The list is emptied."""
        self._fill_whole({name: [x for one in shards for x in one[name]] for name in self.stores})
        shards.clear()
        self._has_whole.assign(True)
        try:
            yield
        finally:
            self._has_whole.assign(False)
            self._fill_whole({})

    def _fill_whole(self, contents: Contents) -> None:
        with tf.device(_CPU):
            for name, store in self._whole.items():
                store.replace(contents.get(name, ()))

    def _own(self, rows: Rows) -> Rows:
        if self.size == 1:
            return rows
        return rows.where(buckets_of(rows.id_tensor(), self.size).numpy() == self.rank)

    def _not_here(self) -> ModelError:
        return ModelError(
            f"The rows of the DynamicEmbedding {self.name!r} are divided among the workers, and "
            "this code needs them all. Move it to the driver, where `fit(on_epoch=...)` can call "
            "`est.save`, `est.predict` or `est.get_model`."
        )


def dynamic_table_of(holder: object) -> DynamicTable | None:
    """That of a layer, or of an anchor."""
    table = getattr(holder, "dynamic_table", None)
    return table if isinstance(table, DynamicTable) else None


@contextlib.contextmanager
def keeping_rows(model: Model) -> Iterator[None]:
    """Inside this, setting a DynamicEmbedding's weights has no effect."""
    with contextlib.ExitStack() as stack:
        for table in dynamic_tables(model):
            stack.enter_context(overriding(table, "set_contents", lambda *_, **__: None))
        yield


def dynamic_tables(model: Model) -> list[DynamicTable]:
    found = map(dynamic_table_of, keras_api_of(model).layers(model))
    return [table for table in found if table is not None]
