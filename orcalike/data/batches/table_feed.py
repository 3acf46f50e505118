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
from orcalike.data.batches.plans.base import BatchPlan
from orcalike.data.batches.plans.in_order import InOrder
from orcalike.data.batches.plans.parts import Part
from orcalike.data.batches.plans.shuffled import Shuffled
from orcalike.data.batches.shares import share_of
from orcalike.data.batches.steps import Group, Scanned, StepBlock
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.data.sources.transform import training_seeds
from orcalike.model.signature import Signature
from orcalike.utils.grouping import grouped_by_size

_SAMPLED_BLOCKS = 32
_LEAST_ROW_BYTES = 32  # a row costs this much in indices alone


@dataclass(frozen=True)
class TableFeed:
    """A table, with the settings that cut it into batches.

    Attributes:
        keeping: Where each worker keeps its part. `None` for a table that is read once.
        sample: The rows that a scan looks at, if not all.
    """

    table: Manifest
    batch_size: int
    argument: str
    shuffle: bool = False
    trains: bool = False
    keeping: Keeping | None = None
    sample: Part | None = None

    @property
    def steps(self) -> int:
        return -(-self.table.rows // self.batch_size)

    @property
    def fingerprint(self) -> str:
        order = "shuffled" if self.shuffle else "in order"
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
        None in mapping.spec.shape or (mapping.role == "label" and mapping.spec.labels == "any")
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
        self.spec = tensors.batch_spec(feed.table.binding)
        self.steps: int | None = feed.steps
        self.even_rows: int | None = feed.batch_size
        self.reading: Reading | None = None

    def fit_labels(self, signature: Signature) -> None:
        """A table's labels were aligned when it was read."""

    def get_ready(
        self, now_and_then: Callable[[], None], steps: int | None = None, *, regroup: bool = False
    ) -> None:
        plan = self._plan_for(steps, regroup)
        if plan == self._plan:
            return
        self.close()
        feed = self._feed
        if feed.keeping is not None and plan.part.rows:
            self._kept = feed.keeping.copy_of(self._table, plan.part, feed.argument, now_and_then)
        self._plan = plan

    def close(self) -> None:
        self._plan = self._kept = None

    def read(self, pass_number: int, first_step: int) -> Iterator[StepBlock]:
        plan = self._plan
        assert plan is not None, "`get_ready` comes first"
        last = plan.steps - 1
        at_once = max(STEP_BLOCK_BYTES // self._step_bytes(plan.batch_size), 1)
        for start in range(first_step, last, at_once):
            yield self._block(plan, pass_number, range(start, min(start + at_once, last)))
        if first_step <= last:
            yield self._block(plan, pass_number, range(last, plan.steps))

    def scan(self, max_rows: int | None) -> Iterator[Scanned]:
        table = self._table
        part = self._feed.sample or Part.between(0, min(max_rows or table.rows, table.rows))
        own = range(*share_of(part.rows, self._rank, self._workers))
        at_once = tensors.rows_at_once(table.binding)
        pieces = pieces_of(table, part, own)
        for group in grouped_by_size(pieces, STEP_BLOCK_BYTES, lambda piece: piece.nbytes):
            rows = joined(group, packed=table.transform is None)
            for first in range(0, rows.num_rows, at_once):
                yield scanned(*table.packed(rows.slice(first, at_once)))

    def has_plain_values(self, input_number: int) -> bool:
        return tensors.has_plain_values(self._table.binding.mappings[input_number])

    def _plan_for(self, steps: int | None, regroup: bool) -> BatchPlan:
        rows = self._table.rows
        batch_size = min(self._feed.batch_size, rows)
        common: dict[str, Any] = {"rank": self._rank, "workers": self._workers}
        if self._feed.shuffle:
            return Shuffled(rows=rows, batch_size=batch_size, seed=self._seed, **common)
        rows = min(rows, (steps or rows) * batch_size)
        return InOrder(rows=rows, batch_size=batch_size, regrouped=regroup, **common)

    def _step_bytes(self, batch_rows: int) -> int:
        table = self._table
        row_bytes = max(table.bytes_of(1), tensors.tensor_bytes(table.binding), _LEAST_ROW_BYTES)
        return -(-batch_rows // self._workers) * row_bytes

    def _block(self, plan: BatchPlan, pass_number: int, steps: range) -> StepBlock:
        table = self._table
        shares = plan.shares(pass_number, steps.start)
        if shares[self._rank]:
            positions = plan.positions(pass_number, steps)
        else:  # its dummy rows come from the same batches, so that they widen no padding
            plan = replace(plan, rank=next(rank for rank, rows in enumerate(shares) if rows))
            positions = plan.positions(pass_number, steps)[:: shares[plan.rank]]
        if self._kept is not None and plan.rank == self._rank:
            rows = take(self._kept, positions)
        else:
            rows = take(table, plan.part.row_numbers(positions))
        seeds = None
        if self._feed.trains and table.transform is not None:
            seeds = training_seeds(self._seed, pass_number, plan.part.row_numbers(positions))
        return StepBlock(
            data=tensors.to_batch(*table.packed(rows, seeds)),
            count=len(steps),
            shares=shares,
            rank=self._rank,
            size=len(steps) * self._step_bytes(sum(shares)),
        )


def scanned(packed: pa.Table, binding: Binding) -> Scanned:
    def tensor(number: int) -> Any:
        return tensors.to_tensor(as_one_array(packed.column(number)), binding.mappings[number])

    return Scanned(packed.num_rows, tensor, lambda n: as_one_array(packed.column(n)).flatten())
