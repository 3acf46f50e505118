"""A creator of the whole dataset. Every worker replays all of it, and keeps its own share."""

import functools
from collections.abc import Iterator
from typing import Any

from orcalike.data.batches.creators.reader import CreatorReader, Step, marks_of, shapes_of
from orcalike.data.batches.shares import even_shares, share_of
from orcalike.errors import DataError
from orcalike.model.running.rows import count_rows, slice_rows
from orcalike.utils.lazy_tf import tf


class WholeReader(CreatorReader):
    """It has one pipeline, which is the same on all workers."""

    reads_together = False

    def _steps(self, pass_number: int, *, marks_features: bool) -> Iterator[Step]:
        (pipeline,) = self._pipelines
        own_share = functools.partial(self._own_share, marks_features)
        shares_of = functools.cache(functools.partial(even_shares, workers=self._group.size))
        for share, rows, labels, features in pipeline.read(pass_number, own_share):
            yield Step(
                data=share,
                shares=shares_of(int(rows)),
                shapes=shapes_of(share),
                labels=labels.numpy().tobytes(),
                features=features.numpy().tobytes() if marks_features else b"",
            )

    def _own_share(self, marks_features: bool, *batch: Any) -> tuple[Any, ...]:
        rows = count_rows(batch)
        start, stop = share_of(rows, self._group.rank, self._group.size)
        empty = tf.equal(start, stop)
        share = slice_rows(batch, tf.where(empty, 0, start), tf.where(empty, 1, stop))
        return share, rows, *marks_of(batch, with_features=marks_features)


def unequal_batches(argument: str, difference: str) -> DataError:
    return DataError(
        f"The creator passed as `{argument}` gave {difference}. Every worker calls it and must get "
        "the same batches in the same order: sort file lists, give random generators a seed, use "
        "stateless random functions in a parallel `map`, and shard only by an `input_context`."
    )
