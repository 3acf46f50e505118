"""Takes a step's ids and gradients to the workers that own their rows.

A DynamicEmbedding's row is with its owner alone. Every worker has a plain table's row. Its owner
computes the update and sends the others the result, unless it is faster that all compute it.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orcalike.collectives.routing import NOBODY, Routed, rows_of_all, send_rows
from orcalike.embeddings.access import Access, Slices
from orcalike.embeddings.dynamic import DynamicTable
from orcalike.embeddings.hashing import buckets_of
from orcalike.embeddings.plain import PlainTables
from orcalike.embeddings.updates import table_for
from orcalike.step.early_ids import Recipe
from orcalike.step.whole_batch import WholeBatch
from orcalike.utils.lazy_tf import Tensor, Variable, tf


class Lookup(NamedTuple):
    """One call of a DynamicEmbedding, with a vector of this worker's ids."""

    table: DynamicTable
    ids: Tensor
    learns: bool


class EarlyLookup(NamedTuple):
    """The same for a call whose ids are known before the model runs."""

    table: DynamicTable
    ids: Recipe
    learns: bool


@dataclass
class EarlyLookups:
    """What one trace of a step tells the next.

    Attributes:
        is_settled: Whether the last trace has fetched just those that it has then asked for.
    """

    planned: list[EarlyLookup] = field(default_factory=list)
    is_settled: bool = True


class DividedAccess(Access):
    """For one run or one trace of a step on several workers."""

    def __init__(self, plain: PlainTables, whole: WholeBatch, *, may_learn: bool) -> None:
        super().__init__(plain, may_learn=may_learn)
        self._whole = whole
        self._group = whole.group
        self.workers = whole.group.size
        self._unsummed: set[int] = set()  # the ids of tables
        self._batch: list[Tensor] = []
        self._graph: Any = None
        self._fetched: list[tuple[EarlyLookup, tuple[Tensor, Tensor]]] = []
        self._early: list[EarlyLookup] = []
        self._past_start: set[int] = set()  # the ids of tables that the step may have changed

    @contextlib.contextmanager
    def fetching_early(self, early: EarlyLookups, batch: Any) -> Iterator[None]:
        """Makes the planned lookups in one exchange, and plans those of the next trace."""
        if tf.executing_eagerly():
            yield
            return
        self._graph = tf.compat.v1.get_default_graph()
        parts = tf.nest.flatten(batch, expand_composites=True)
        self._batch = [part for part in parts if isinstance(part, tf.Tensor)]
        lookups = [Lookup(x.table, x.ids.applied(self._batch), x.learns) for x in early.planned]
        if lookups:
            self._fetched = list(zip(early.planned, self._exchanged(lookups), strict=True))
        yield
        early.is_settled = early.planned == self._early
        early.planned = self._early

    def look_up(self, table: DynamicTable, ids: Tensor, *, learns: bool) -> tuple[Tensor, Tensor]:
        is_at_top = self._graph is not None and tf.compat.v1.get_default_graph() is self._graph
        is_at_start = is_at_top and id(table) not in self._past_start and not self._whole.is_inside
        recipe = Recipe.of(ids, self._batch) if is_at_start else None
        if recipe is None:
            self._past_start.add(id(table))
        else:
            self._early.append(EarlyLookup(table, recipe, learns))
            if self._fetched and self._fetched[0][0] == self._early[-1]:
                return self._fetched.pop(0)[1]
        return self._exchanged([Lookup(table, ids, learns)])[0]

    def _exchanged(self, lookups: Sequence[Lookup]) -> list[tuple[Tensor, Tensor]]:
        group = self._group
        whole = self._whole
        whole.gathering.is_used = True
        # Neither a dummy row counts, nor a second copy of the whole batch.
        is_counted = group.rank == 0 if whole.is_inside else whole.share.fraction > 0
        requests = []
        numbers_of_each = []
        for lookup in lookups:
            ids, numbers, counts = tf.unique_with_counts(lookup.ids, tf.int64)
            counts *= tf.cast(is_counted, tf.int64)
            tensors = [tf.range(tf.size(ids, tf.int64)), ids, counts]
            requests.append(Routed(buckets_of(ids, group.size), tensors))
            numbers_of_each.append(numbers)
        replies = []
        for lookup, request in zip(lookups, send_rows(group, requests), strict=True):
            positions, ids, counts = request.tensors
            found = lookup.table.look_up(ids, counts if lookup.learns else None)
            replies.append(Routed(request.ranks, [positions, *found]))
        results = []
        for numbers, reply in zip(numbers_of_each, send_rows(group, replies), strict=True):
            positions, vectors, addresses = reply.tensors
            order = tf.gather(tf.math.invert_permutation(positions), numbers)
            results.append((tf.gather(vectors, order), tf.gather(addresses, order)))
        return results

    def takes_unsummed(self, optimizer: Any, weight: Variable, gradient: Tensor) -> bool:
        table = table_for(self, optimizer, weight, gradient)
        if table is not None:
            self._unsummed.add(id(table))
        return table is not None

    def at_owners(self, gradients: list[Slices]) -> list[Slices]:
        group = self._group
        has_rows = self._whole.share.fraction > 0
        self._past_start.update(id(one.table) for one in gradients)
        unsummed = [one for one in gradients if id(one.table) in self._unsummed]
        outgoing = [
            Routed(tf.where(has_rows, indices % group.size, NOBODY), [indices, values])
            for _, indices, values in unsummed
        ]
        received = iter(send_rows(group, outgoing) if outgoing else ())
        results = []
        for table, indices, values in gradients:
            if id(table) in self._unsummed:
                own = next(received).tensors
            else:
                chosen = tf.where(indices % group.size == group.rank)[:, 0]
                own = [tf.gather(indices, chosen), tf.gather(values, chosen)]
            results.append(Slices(table, *own))
        return results

    def at_all(self, gradients: list[Slices]) -> list[Slices]:
        has_rows = tf.cast(self._whole.share.fraction > 0, tf.int32)
        unsummed = [one for one in gradients if id(one.table) in self._unsummed]
        own = [x[: tf.size(one.indices) * has_rows] for one in unsummed for x in one[1:]]
        whole = iter(rows_of_all(self._group, own) if own else ())
        return [
            Slices(one.table, next(whole), next(whole)) if id(one.table) in self._unsummed else one
            for one in gradients
        ]

    def from_others(self, updates: list[list[Tensor]]) -> list[list[Tensor]]:
        joined = iter(rows_of_all(self._group, list(itertools.chain(*updates)), with_own=False))
        return [[next(joined) for _ in update] for update in updates]
