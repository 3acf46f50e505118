"""A creator that takes an `input_context`, and returns one part of the rows at each call.

A step's batch is the next batch of every part, in the order of the parts. Parts may differ in
length, so the workers tell each other what they have read, for many steps at a time.
"""

import contextvars
import functools
import itertools
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from orcalike.data.batches.creators.pipeline import Pipeline
from orcalike.data.batches.creators.reader import (
    MAX_BLOCK_STEPS,
    CreatorReader,
    Step,
    marks_of,
    shapes_of,
)
from orcalike.data.batches.creators.readings import fingerprints_of
from orcalike.data.batches.shares import even_shares
from orcalike.data.batches.steps import Group
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.errors import DataError
from orcalike.model.running.rows import count_rows, join_rows, slice_rows
from orcalike.model.signature import Shape
from orcalike.utils.lazy_tf import tf

_SUSPICIOUS_ROWS = 8  # fewer may be equal in all parts by chance


def input_context(part: int, parts: int) -> Any:
    class InputContext(tf.distribute.InputContext):
        """TensorFlow's own refuses a batch size that the number of parts does not divide."""

        def get_per_replica_batch_size(self, global_batch_size: int) -> int:
            return even_shares(global_batch_size, parts)[part]

    return InputContext(parts, part, parts)


class _Report(NamedTuple):
    """What the other workers learn of one part's batch."""

    rows: int
    shapes: list[Shape]
    labels: int
    features: int
    head: int  # of as many rows as every part's batch should have


_Batches = list[tuple[Any, _Report]]  # of one step, from those of a worker's parts that have one


class PartsReader(CreatorReader):
    """It has a pipeline for each of the worker's parts, which is one unless the group is small."""

    reads_together = True

    def __init__(
        self,
        pipelines: list[Pipeline],
        group: Group,
        first_pass: int,
        keeps_reading: bool,
        *,
        parts: int,
        batch_size: int,
    ) -> None:
        super().__init__(pipelines, group, first_pass, keeps_reading)
        self._own = pipelines[: even_shares(parts, group.size)[group.rank]]
        self._head_rows = batch_size // parts
        self._batch_size = batch_size
        self._subject = pipelines[0].subject
        self._rows_alike: int | None = 0  # in all parts, until they have differed
        own = [(pipeline.steps, pipeline.endless) for pipeline in self._own]
        lengths = list(itertools.chain(*group.gather_values(own, "open their parts")))
        known = [steps for steps, _ in lengths if steps is not None]
        self.steps = max(known) if len(known) == len(lengths) else None
        self.endless = any(is_endless for _, is_endless in lengths)

    def _steps(self, pass_number: int, *, marks_features: bool) -> Iterator[Step]:
        describe = functools.partial(_described, marks_features, self._head_rows)
        own_steps = itertools.zip_longest(*(one.read(pass_number, describe) for one in self._own))
        thread = ThreadPoolExecutor(1, "orcalike-prefetch")
        context = contextvars.copy_context()
        count = 1
        try:
            ahead = thread.submit(context.run, _next, own_steps, count)
            while steps := self._agreed(ahead.result()):
                largest = max(step.size for step in steps)
                count = min(2 * count, MAX_BLOCK_STEPS, STEP_BLOCK_BYTES // max(largest, 1) or 1)
                ahead = thread.submit(context.run, _next, own_steps, count)
                yield from steps
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    def _agreed(self, own_steps: list[_Batches]) -> list[Step]:
        own = [[report for _, report in batches] for batches in own_steps]
        by_rank = self._group.gather_values(own, "read their parts")
        steps = []
        for number, reports in enumerate(itertools.zip_longest(*by_rank, fillvalue=[])):
            batches = own_steps[number] if number < len(own_steps) else []
            steps.append(self._step([data for data, _ in batches], reports))
        return self._with_dummy_rows(steps)

    def _step(self, own: list[Any], by_rank: tuple[list[_Report], ...]) -> Step:
        reports = list(itertools.chain(*by_rank))
        self._check(reports)
        return Step(
            data=join_rows(own) if own else None,
            shares=tuple(sum(report.rows for report in one) for one in by_rank),
            shapes=reports[0].shapes if reports else [],
            labels=repr([report.labels for report in reports]).encode(),
            features=repr([report.features for report in reports]).encode(),
        )

    def _with_dummy_rows(self, steps: list[Step]) -> list[Step]:
        """A worker whose parts have ended gets the first row of each batch, as with a table."""
        rank = self._group.rank
        lacking = [n for n, step in enumerate(steps) if any(step.shares) and not all(step.shares)]
        if not lacking:
            return steps
        begun_here = (n for n in lacking if np.flatnonzero(steps[n].shares)[0] == rank)
        own = {n: _as_arrays(slice_rows(steps[n].data, 0, 1)) for n in begun_here}
        for first_rows in self._group.gather_values(own, "share rows"):
            for number, arrays in first_rows.items():
                if not steps[number].shares[rank]:
                    steps[number] = steps[number]._replace(data=_as_tensors(arrays, self.spec))
        return steps

    def _check(self, reports: list[_Report]) -> None:
        rows = sum(report.rows for report in reports)
        if rows > self._batch_size:
            raise DataError(
                f"{self._subject} gave {rows:,} rows for one step, in all of its parts together, "
                f"and `batch_size` is {self._batch_size:,}. Make batches of "
                "`input_context.get_per_replica_batch_size(batch_size)` rows."
            )
        for other in (report for report in reports if report.shapes != reports[0].shapes):
            raise DataError(
                f"{self._subject} gave rows of shapes {reports[0].shapes} in one part, and "
                f"{other.shapes} in another, which make no batch. Pad to a fixed length, as "
                "`padded_shapes` does, or give ragged tensors."
            )
        if len(reports) < 2 or len({report.head for report in reports}) > 1:
            self._rows_alike = None
        if self._rows_alike is not None:
            self._rows_alike += self._head_rows
            if self._rows_alike >= _SUSPICIOUS_ROWS:
                raise DataError(
                    f"{self._subject} takes an `input_context`, but gave the same first rows for "
                    "every part. Select the part, as with `.shard(input_context."
                    "num_input_pipelines, input_context.input_pipeline_id)`."
                )


def _described(marks_features: bool, head_rows: int, *batch: Any) -> tuple[Any, ...]:
    marks = marks_of(batch, with_features=marks_features)
    return batch, count_rows(batch), *marks, fingerprints_of(slice_rows(batch, 0, head_rows))


def _next(own_steps: Iterator[tuple[Any, ...]], count: int) -> list[_Batches]:
    return [_reported(filter(None, step)) for step in itertools.islice(own_steps, count)]


def _reported(described: Iterator[tuple[Any, ...]]) -> _Batches:
    batches = []
    for batch, rows, *marks in described:
        if int(rows):
            checksums = (zlib.crc32(mark.numpy().tobytes()) for mark in marks)
            batches.append((batch, _Report(int(rows), shapes_of(batch), *checksums)))
    return batches


def _as_arrays(batch: Any) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in tf.nest.flatten(batch, expand_composites=True)]


def _as_tensors(arrays: list[np.ndarray], spec: Any) -> Any:
    specs = tf.nest.flatten(spec, expand_composites=True)
    tensors = [tf.constant(array, one.dtype) for array, one in zip(arrays, specs, strict=True)]
    return tf.nest.pack_sequence_as(spec, tensors, expand_composites=True)
