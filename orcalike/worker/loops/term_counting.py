"""Counts one layer's terms exactly, over all workers, in bounded memory.

A worker that holds too many terms splits them by hash into buckets, and leaves those in the
block store, which can spill. In the end each bucket is added up by one worker.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.blocks import fetch
from orcalike.model.preprocessing.layers import Adaptable, check_vocabulary_size
from orcalike.model.preprocessing.statistics import TermCounts, most_frequent
from orcalike.protocol.commands import BestTerms, TermBuckets
from orcalike.utils.references import Ref

_BUCKETS = 64


class TermCounting(TermCounts):
    """One worker's counts of one layer's terms."""

    def __init__(self, put: Callable[[pa.Table], Ref]) -> None:
        super().__init__()
        self._put = put
        self._buckets: TermBuckets = {}

    @property
    def size_in_all(self) -> float:
        """With what it has put away, which is taken to be too much for one worker."""
        return math.inf if self._buckets else self.size

    def shrink(self) -> None:
        """Halves its memory at least."""
        before = self.size
        table = self.take()
        if table is not None:
            if len(table) > before // 2:
                self._put_away(table, _BUCKETS)
            else:
                self.add_table(table)

    def hand_over(self, *, split: bool) -> TermBuckets:
        """All workers must agree on `split`."""
        table = self.take()
        if table is not None:
            self._put_away(table, _BUCKETS if split else 1)
        return self._buckets

    def _put_away(self, table: pa.Table, buckets: int) -> None:
        from pandas.util import hash_array  # the same in every process, unlike `hash`

        homes = np.zeros(len(table), int)
        if buckets > 1:
            homes = hash_array(table["term"].to_numpy(), categorize=False) % buckets
        for number in np.unique(homes).tolist():
            part = table.filter(homes == number) if buckets > 1 else table
            self._buckets.setdefault(number, []).append(self._put(part))


def best_terms(buckets: list[list[Ref]], target: Adaptable, *, only_new: bool) -> BestTerms:
    """It holds one bucket at a time."""
    layer = target.layer
    best = list[pa.Table]()
    values = 0
    unknown = 0
    reserved = [term for term in (layer.mask_token, layer.oov_token) if term is not None]
    has_terms = only_new and buckets and not target.is_empty
    known = layer.lookup_table.export()[0].numpy() if has_terms else []
    for references in buckets:
        total = TermCounts()
        for reference in references:
            total.add_table(fetch(reference, "counts that a worker held"))
        table = total.take()
        if table is not None:
            table = _without(table, reserved)
            values += int(table["count"].to_numpy().sum())
            table = _without(table, known)
            unknown += int(table["count"].to_numpy().sum())
            best = [most_frequent([*best, table], target.max_learned_terms)]
            check_vocabulary_size(len(best[0]), target)
    return BestTerms(best, values, unknown)


def keep_within(countings: list[TermCounting], max_terms: int) -> None:
    """The layers share one budget, so that a few large vocabularies can use what others leave."""
    while sum(counting.size for counting in countings) > max_terms:
        max(countings, key=lambda counting: counting.size).shrink()


def _without(table: pa.Table, terms: Any) -> pa.Table:
    return table.filter(pc.invert(pc.is_in(table["term"], pa.array(terms, table["term"].type))))
