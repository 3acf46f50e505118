"""A table, as each worker reads its share of it: a manifest says where, and a plan says which."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches import tensors
from orcalike.data.batches.creators.readings import Reading
from orcalike.data.batches.fetching import pieces_of, take
from orcalike.data.batches.interleaving import joined
from orcalike.data.batches.keeping import Keeping
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.padder import Padder
from orcalike.data.batches.plans.base import BatchPlan
from orcalike.data.batches.plans.bucketed import Bucketed, buckets_of
from orcalike.data.batches.plans.in_order import InOrder
from orcalike.data.batches.plans.in_runs import InRuns, steps_of_runs
from orcalike.data.batches.plans.parts import Part
from orcalike.data.batches.plans.shuffled import Shuffled
from orcalike.data.batches.row_lengths import sizes_of
from orcalike.data.batches.scanning import scan_spec, scanned
from orcalike.data.batches.shares import Shares, share_of
from orcalike.data.batches.steps import Group, Scanned, StepBlock
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.data.sources.transform import training_seeds
from orcalike.errors import DataError
from orcalike.model.signature import Signature
from orcalike.utils.grouping import grouped_by_size

_SAMPLED_BLOCKS = 32
_LEAST_ROW_BYTES = 32  # a row costs this much in indices alone


@dataclass(frozen=True)
class TableFeed:
    """A table, with the settings that cut it into batches.

    Attributes:
        keeping: Where each worker keeps its part. `None` for a table that is read once.
        runs: The numbers of consecutive rows that may share a batch, if not all may.
        sample: The rows that a scan looks at, if not all.
    """

    table: Manifest
    batch_size: int
    argument: str
    shuffle: bool = False
    bucket_by_length: bool = False
    trains: bool = False
    keeping: Keeping | None = None
    runs: np.ndarray | None = None
    sample: Part | None = None

    @property
    def steps(self) -> int:
        runs = np.array([self.table.rows]) if self.runs is None else self.runs
        return int(steps_of_runs(runs, self.batch_size).sum())

    @property
    def fingerprint(self) -> str:
        order = "shuffled" if self.shuffle else "in order"
        order += " by length" * self.bucket_by_length
        return f"{self.table.rows} rows {order}, batch {self.batch_size}, {self.table.checksums}"

    @property
    def how_to_speed_up(self) -> str:
        if self.table.transform is not None:
            return "Make `transform` faster, add workers, or apply it once and store the result."
        return (
            "Add nodes until their memory holds the table, or put `scratch_dir` on a faster and "
            "larger disk."
        )

    def open(self, group: Group, seed: int, first_pass: int) -> "TableReader":
        return TableReader(self, group, seed)


def expected_feed(binding: Binding, batch_size: int) -> TableFeed | None:
    """A feed without rows, in the shapes that they will have, unless the model leaves them open.

    A wrong guess is not harmless: Keras builds its loss and metrics for the first shapes it sees.
    """
    if any(
        None in mapping.spec.shape
        or (mapping.role == "label" and mapping.spec.labels == "any")
        or (mapping.role == "weight" and mapping.spec.shape)
        for mapping in binding.mappings
    ):
        return None
    mappings = []
    for mapping in binding.mappings:
        is_index = mapping.role == "label" and mapping.spec.labels == "class_index"
        shape = mapping.spec.shape[:-1] if is_index else mapping.spec.shape
        mappings.append(mapping.shaped(tuple(size or 0 for size in shape)))
    empty = Manifest(binding=Binding(tuple(mappings), binding.layout))
    return TableFeed(empty, batch_size, "data")


def sample_of(table: Manifest, rows: int) -> Part | None:
    """About so many rows, at even distances in a few blocks from all over the table."""
    if table.rows <= rows:
        return None
    numbers = np.unique(np.linspace(0, len(table.entries) - 1, _SAMPLED_BLOCKS).astype(int))
    sizes = np.diff(table.offsets)[numbers]
    stride = -(-int(sizes.sum()) // rows)
    return Part(table.offsets[numbers], -(-sizes // stride), 1, stride)


@dataclass(frozen=True)
class StepRows:
    """Rows as a table's blocks hold them, with the seeds that a transform gets in training."""

    table: pa.Table
    seeds: np.ndarray | None

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice) -> "StepRows":
        return StepRows(self.table[rows], None if self.seeds is None else self.seeds[rows])


class TableReader:
    """A table on one worker, which reads only its share of each batch."""

    endless = False
    can_read_ahead = True
    reads_together = False

    def __init__(self, feed: TableFeed, group: Group, seed: int) -> None:
        self._feed = feed
        self._table = feed.table
        self._rank = group.rank
        self._workers = group.size
        self._seed = seed
        self._plan: BatchPlan | None = None
        self._kept: Manifest | None = None  # the plan's part
        self._assembly = feed.table.assembly
        self._now_and_then: Callable[[], None] = lambda: None
        self._neighbours: dict[int, BatchPlan] = {}  # whose rows this worker takes as dummy rows
        self.padder = Padder.of(feed.table.binding)
        self.has_listed_labels = feed.table.binding.has_listed_labels
        self.has_missing_labels = feed.table.binding.has_missing_labels
        self.scan_spec = scan_spec(feed.table.binding)
        self.spec = tensors.batch_spec(feed.table.binding)
        self.steps: int | None = feed.steps
        self.even_rows: int | None = feed.batch_size
        self.reading: Reading | None = None

    def fit_labels(self, signature: Signature) -> None:
        """A table's labels were aligned when it was read."""

    def get_ready(
        self, now_and_then: Callable[[], None], steps: int | None = None, *, regroup: bool = False
    ) -> None:
        self._now_and_then = now_and_then
        plan = self._plan_for(steps, regroup)
        if plan == self._plan:
            return
        self.close()
        feed = self._feed
        keeping = feed.keeping
        if keeping is not None and plan.part.rows:

            def keep(table: Manifest, part: Part) -> Manifest | None:
                return keeping.copy_of(table, part, feed.argument, now_and_then)

            if self._assembly is None:
                self._kept = keep(self._table, plan.part)
            else:
                self._assembly = self._assembly.kept(plan.part, keep)
        self._plan = plan

    def close(self) -> None:
        self._plan = self._kept = None
        self._assembly = self._table.assembly
        self._neighbours = {}

    def read(self, pass_number: int, first_step: int) -> Iterator[StepBlock]:
        plan = self._plan
        assert plan is not None, "`get_ready` comes first"
        for steps in self._blocks_from(plan, first_step):
            yield self._block(plan, pass_number, steps)

    def _blocks_from(self, plan: BatchPlan, first_step: int) -> Iterator[range]:
        batch_rows = min(self._feed.batch_size, self._table.rows)
        at_once = max(STEP_BLOCK_BYTES // self._step_bytes(batch_rows), 1)
        for span in plan.spans(first_step):
            for start in range(0, len(span), at_once):
                yield span[start : start + at_once]

    def scan(self, max_rows: int | None) -> Iterator[Scanned]:
        table = self._table
        part = self._feed.sample or Part.between(0, min(max_rows or table.rows, table.rows))
        own = range(*share_of(part.rows, self._rank, self._workers))
        at_once = tensors.rows_at_once(table.binding)
        pieces = pieces_of(table, part, own)
        for group in grouped_by_size(pieces, STEP_BLOCK_BYTES, lambda piece: piece.nbytes):
            rows = joined(group, packed=table.transform is None)
            for first in range(0, rows.num_rows, at_once):
                yield from scanned(*table.packed(rows.slice(first, at_once)))

    def has_plain_values(self, input_number: int) -> bool:
        return tensors.has_plain_values(self._table.binding.mappings[input_number])

    def _plan_for(self, steps: int | None, regroup: bool) -> BatchPlan:
        rows = self._table.rows
        batch_size = min(self._feed.batch_size, rows)
        common: dict[str, Any] = {"rank": self._rank, "workers": self._workers}
        if self._feed.runs is not None:
            return InRuns(rows=rows, batch_size=batch_size, runs=self._feed.runs, **common)
        if self._feed.bucket_by_length:
            common |= {"seed": self._seed, "read_buckets": self._buckets_of}
            return Bucketed(rows=rows, batch_size=batch_size, **common)
        if self._feed.shuffle:
            return Shuffled(rows=rows, batch_size=batch_size, seed=self._seed, **common)
        rows = min(rows, (steps or rows) * batch_size)
        return InOrder(rows=rows, batch_size=batch_size, regrouped=regroup, **common)

    def _step_bytes(self, batch_rows: int) -> int:
        table = self._table
        row_bytes = max(table.bytes_of(1), tensors.tensor_bytes(table.binding), _LEAST_ROW_BYTES)
        return -(-batch_rows // self._workers) * row_bytes

    def _buckets_of(self, part: Part) -> np.ndarray:
        """A mixture's draws and a transform's rows count as they are in the first pass."""
        at_once = max(STEP_BLOCK_BYTES // self._step_bytes(1), 1)
        buckets = []
        for first in range(0, part.rows, at_once):
            rows = self._take(part, np.arange(first, min(first + at_once, part.rows)), 0)
            self._now_and_then()
            buckets.append(buckets_of(sizes_of(*self._table.packed(rows))))
        return np.concatenate(buckets)

    def _take(self, part: Part, positions: np.ndarray, pass_number: int) -> pa.Table:
        is_own = self._plan is not None and part is self._plan.part
        assembly = self._assembly if is_own else self._table.assembly
        if assembly is not None:
            return assembly.take(part.row_numbers(positions), pass_number)
        if self._kept is not None and is_own:
            return take(self._kept, positions)
        return take(self._table, part.row_numbers(positions))

    def _block(self, plan: BatchPlan, pass_number: int, steps: range) -> StepBlock:
        shares = plan.shares(pass_number, steps.start)
        if shares[self._rank]:
            positions = plan.positions(pass_number, steps)
        else:  # its dummy rows come from the same batches, so that they widen no padding
            rank = next(rank for rank, rows in enumerate(shares) if rows)
            plan = self._neighbours.setdefault(rank, replace(plan, rank=rank))
            positions = plan.positions(pass_number, steps)[:: shares[rank]]
        return self.block_of(self._rows(plan, positions, pass_number), len(steps), shares)

    def rows_of(self, pass_number: int, steps: range) -> Iterator[tuple[StepRows, int]]:
        """Its rows in these steps, as they are stored. Each part has so many steps of one size."""
        plan = self._plan
        assert plan is not None, "`get_ready` comes first"
        for own in self._blocks_from(plan, steps.start):
            if own.start >= steps.stop:
                return
            own = own[: steps.stop - own.start]
            yield self._rows(plan, plan.positions(pass_number, own), pass_number), len(own)

    def block_of(self, rows: StepRows, steps: int, shares: Shares) -> StepBlock:
        data, lengths = self._tensors(*self._table.packed(rows.table, rows.seeds), steps)
        return StepBlock(
            data=data,
            lengths=lengths,
            count=steps,
            shares=shares,
            rank=self._rank,
            size=steps * self._step_bytes(sum(shares)),
        )

    def _rows(self, plan: BatchPlan, positions: np.ndarray, pass_number: int) -> StepRows:
        seeds = None
        if self._feed.trains and self._table.transform is not None:
            seeds = training_seeds(self._seed, pass_number, plan.part.row_numbers(positions))
        return StepRows(self._take(plan.part, positions, pass_number), seeds)

    def _tensors(self, packed: pa.Table, seen: Binding, steps: int) -> tuple[Any, Any]:
        for mapping, known in zip(seen.mappings, self._table.binding.mappings, strict=True):
            if mapping.is_uneven and not known.is_uneven:
                raise DataError(
                    f"{mapping.subject} had rows of shape {known.shape} at first, and `transform` "
                    "has now made others. Pad or resize them to one shape."
                )
        if self.padder is None:
            return tensors.to_batch(packed, seen), None
        return self.padder.tensors_and_lengths(packed, steps)
