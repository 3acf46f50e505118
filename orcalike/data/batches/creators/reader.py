"""What both kinds of data creator have in common: steps are noted, and joined into blocks."""

import abc
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from orcalike.data.batches.creators.pipeline import Pipeline
from orcalike.data.batches.creators.readings import (
    Reading,
    after_step,
    fingerprints_of,
    new_reading,
)
from orcalike.data.batches.padder import Padder
from orcalike.data.batches.shares import Shares
from orcalike.data.batches.steps import Group, Scanned, StepBlock
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.model.running.rows import join_rows, slice_rows
from orcalike.model.signature import Shape, Signature
from orcalike.utils.lazy_tf import Tensor
from orcalike.utils.nests import leaves

MAX_BLOCK_STEPS = 64


class Step(NamedTuple):
    """One worker's share of a batch, or a dummy row. All else is equal on all workers.

    Attributes:
        shapes: Of a row, in each tensor.
        labels: The fingerprints of the whole batch's labels, as `features` has those of the rest.
    """

    data: Any
    shares: Shares
    shapes: list[Shape]
    labels: bytes
    features: bytes

    @property
    def size(self) -> int:
        """An estimate of the bytes that a worker has."""
        values = sum(math.prod(size or 1 for size in shape) for shape in self.shapes)
        return 4 * values * max(self.shares)


class CreatorReader(abc.ABC):
    """A data creator's batches on one worker."""

    padder: Padder | None = None
    has_listed_labels = False
    has_missing_labels = False
    even_rows: int | None = None
    can_read_ahead = False
    reads_together: bool

    def __init__(
        self, pipelines: list[Pipeline], group: Group, first_pass: int, keeps_reading: bool
    ) -> None:
        self._pipelines = pipelines
        self._group = group
        self._first_pass = first_pass
        self._keeps_reading = keeps_reading
        self.reading: Reading | None = None
        self.steps = pipelines[0].steps
        self.endless = pipelines[0].endless

    @property
    def spec(self) -> tuple[Any, ...]:
        return self._pipelines[0].spec

    @property
    def scan_spec(self) -> tuple[Any, ...]:
        return self.spec

    def fit_labels(self, signature: Signature) -> None:
        for pipeline in self._pipelines:
            pipeline.fit_labels(signature)

    def get_ready(  # noqa: B027
        self, now_and_then: Callable[[], None], steps: int | None = None, *, regroup: bool = False
    ) -> None:
        """Nothing is kept."""

    def close(self) -> None:  # noqa: B027
        """Nothing is kept."""

    def read(self, pass_number: int, first_step: int) -> Iterator[StepBlock]:
        steps: list[Step] = []
        limit = 1
        for step in itertools.islice(self._noted_steps(pass_number), first_step, None):
            if steps and (step.shares, step.shapes) != (steps[0].shares, steps[0].shapes):
                yield self._block(steps)
                steps = []
            if not any(step.shares):
                continue
            steps.append(step)
            if len(steps) >= limit or len(steps) * step.size >= STEP_BLOCK_BYTES:
                yield self._block(steps)
                steps = []
                # Short blocks first, so that training starts at once even on a slow dataset.
                limit = min(2 * limit, MAX_BLOCK_STEPS)
        if steps:
            yield self._block(steps)

    def read_as_far_as(self, then: Reading, between_steps: Callable[[], None]) -> Reading:
        """It tries one step more after a whole pass, since rows may have been added."""
        steps = self._noted_steps(then["pass_number"])
        for _ in itertools.islice(steps, then["steps"] + then["is_whole"]):
            between_steps()
        assert self.reading is not None
        return self.reading

    def scan(self, max_rows: int | None) -> Iterator[Scanned]:
        left = math.inf if max_rows is None else max_rows
        for block in self.read(self._first_pass, 0):
            whole_steps = int(min(left / block.batch_rows, block.count))
            left -= whole_steps * block.batch_rows
            rows = whole_steps * block.own_rows
            if whole_steps < block.count:
                rows += min(max(int(left) - block.first_place, 0), block.own_rows)
                left = 0
            if rows:
                inputs = leaves(slice_rows(block.data[0], 0, rows))
                yield Scanned(rows, inputs.__getitem__, inputs.__getitem__)
            if not left:
                return

    def has_plain_values(self, input_number: int) -> bool:
        return False

    @abc.abstractmethod
    def _steps(self, pass_number: int, *, marks_features: bool) -> Iterator[Step]: ...

    def _noted_steps(self, pass_number: int) -> Iterator[Step]:
        is_noted = self._keeps_reading and self.reading is None
        reading = new_reading(self._first_pass, pass_number)
        for step in self._steps(pass_number, marks_features=is_noted):
            if is_noted:
                self.reading = reading = after_step(reading, step.labels, step.features)
            yield step
        if is_noted:
            self.reading = {**reading, "is_whole": True}

    def _block(self, steps: list[Step]) -> StepBlock:
        return StepBlock(
            data=join_rows([step.data for step in steps]),
            count=len(steps),
            shares=steps[0].shares,
            rank=self._group.rank,
            size=len(steps) * steps[0].size,
            fingerprint=zlib.crc32(b"".join(step.labels for step in steps)),
        )


def shapes_of(batch: Any) -> list[Shape]:
    return [tuple(tensor.shape[1:]) for tensor in leaves(batch)]


def marks_of(batch: tuple[Any, ...], *, with_features: bool) -> tuple[Tensor, Tensor]:
    """Labels are marked apart, where there are any, since features may be augmented at random."""
    labels = batch[1:2] or batch
    features = (batch[0], *batch[2:]) if with_features and len(batch) > 1 else ()
    return fingerprints_of(labels), fingerprints_of(features)
