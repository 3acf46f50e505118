"""How lookups and updates reach an embedding table. A step on several workers has its own way."""

import contextlib
from contextvars import ContextVar
from typing import Any, NamedTuple

from orcalike.embeddings.dynamic import DynamicTable, dynamic_table_of
from orcalike.embeddings.hashing import buckets_of
from orcalike.embeddings.plain import PlainTable, PlainTables
from orcalike.errors import ModelError
from orcalike.utils.context_variables import holding
from orcalike.utils.lazy_tf import Tensor, Variable, tf

Table = PlainTable | DynamicTable

_MADE_UP_ADDRESSES = 2**31


class Slices(NamedTuple):
    """A table's gradient. An index is a plain table's row, or an address, and may repeat."""

    table: Table
    indices: Tensor
    values: Tensor


class Access:
    """The way of one process, which is that of plain Keras too."""

    workers = 1

    def __init__(self, plain: PlainTables | None = None, *, may_learn: bool = True) -> None:
        self.plain = plain or PlainTables()
        self.may_learn = may_learn

    def look_up(self, table: DynamicTable, ids: Tensor, *, learns: bool) -> tuple[Tensor, Tensor]:
        """Returns a vector and an address for each of a vector of ids."""
        if table.is_hollow:
            return FirstVectors().look_up(table, ids, learns=learns)
        if table.size > 1:
            return table.look_up_in_whole(ids)
        return table.look_up(ids, tf.ones_like(ids, tf.int64) if learns else None)

    def has_table(self, weight: Variable) -> bool:
        return dynamic_table_of(weight) is not None or self.plain.of(weight) is not None

    def takes_unsummed(self, optimizer: Any, weight: Variable, gradient: Tensor) -> bool:
        """Whether this worker's own slices may go to the optimizer, and then to their owners."""
        return False

    def at_owners(self, gradients: list[Slices]) -> list[Slices]:
        """Returns the slices of the whole batch for the rows that this worker updates."""
        for table, *_ in gradients:
            if isinstance(table, DynamicTable) and table.size > 1:
                raise ModelError(
                    f"Only the steps of `fit` can train the DynamicEmbedding {table.name!r}, "
                    "since its rows are divided among the workers."
                )
        return gradients

    def at_all(self, gradients: list[Slices]) -> list[Slices]:
        """Returns all slices of the whole batch, in one order on every worker."""
        return gradients

    def from_others(self, updates: list[list[Tensor]]) -> list[list[Tensor]]:
        """Takes some places of each plain table with their new rows, and returns the others'."""
        raise NotImplementedError

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return holding(_current, self)


class FirstVectors(Access):
    """For made-up rows and trials. It needs no rows, so all copies of a model answer alike."""

    def look_up(self, table: DynamicTable, ids: Tensor, *, learns: bool) -> tuple[Tensor, Tensor]:
        vectors = table.first_vectors(ids)
        addresses = buckets_of(ids, _MADE_UP_ADDRESSES) + table.size
        if table.mask_value is None:
            return vectors, addresses
        is_id = ids != table.mask_value
        return vectors * tf.cast(is_id, vectors.dtype)[:, None], tf.where(is_id, addresses, 0)


_current = ContextVar[Access]("access")


def current_access() -> Access:
    return _current.get(None) or Access()


def without_learning() -> contextlib.AbstractContextManager[None]:
    """For predictions, which must not depend on earlier ones, even with `training=True`."""
    return contextlib.nullcontext() if _current.get(None) else Access(may_learn=False).in_use()
