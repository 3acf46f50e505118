"""A materialized table, as each worker reads its share of it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches import tensors
from orcalike.data.batches.materialize import MaterializedTable
from orcalike.data.batches.readings import Reading
from orcalike.data.batches.shuffle import ORDER_VERSION, RowOrder
from orcalike.data.batches.steps import Scanned, StepBlock, places_of
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.data.sources.transform import training_seeds
from orcalike.model.signature import Signature

_READING_THREADS = 4
_MAX_COPIES = 4

_RowNumbers = Callable[[range, range], np.ndarray]  # of some steps, at some places of their batches


@dataclass(frozen=True)
class TableFeed:
    """A materialized table, with the settings that cut it into batches."""

    table: MaterializedTable
    batch_size: int
    argument: str
    shuffle: bool = False
    trains: bool = False
    memory: int = 0  # for shuffling, in bytes

    @property
    def steps(self) -> int:
        return -(-self.table.rows // self.batch_size)

    @property
    def fingerprint(self) -> str:
        order = f"shuffled in {self.memory} bytes" if self.shuffle else "in order"
        return f"{self.table.rows} rows {order}, batch {self.batch_size}, {self.table.checksums}"

    @property
    def how_to_speed_up(self) -> str:
        if self.table.transform is not None:
            return "Make `transform` faster, add workers, or apply it once and store the result."
        return (
            "Give Ray an object store that holds the table (`object_store_memory`), put "
            "`scratch_dir` on a faster disk, or add workers."
        )

    def open(self, rank: int, workers: int, seed: int, first_pass: int) -> "TableReader":
        return TableReader(self, rank, workers, seed)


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
    empty = MaterializedTable(binding=Binding(tuple(mappings), binding.layout), offsets=np.zeros(1))
    return TableFeed(empty, batch_size, "data")


class TableReader:
    """A materialized table on one worker, which reads only its share of each batch."""

    endless = False
    can_read_ahead = True

    def __init__(self, feed: TableFeed, rank: int, workers: int, seed: int) -> None:
        self._feed, self._rank, self._workers, self._seed = feed, rank, workers, seed
        self._table, self._passes = feed.table, 0
        self._fits = feed.table.size <= feed.memory and not feed.table.largest_block
        if self._fits:  # its blocks are fetched once, and stay in the object store
            self._table = replace(feed.table, load=functools.cache(feed.table.load))
        self.spec = tensors.batch_spec(feed.table.binding)
        self.steps: int | None = feed.steps
        self.even_rows: int | None = feed.batch_size
        self.reading: Reading | None = None

    def fit_labels(self, signature: Signature) -> None:
        """A materialized table's labels were aligned when it was read."""

    def read(
        self, pass_number: int, first_step: int, order_version: int = ORDER_VERSION
    ) -> Iterator[StepBlock]:
        order, self._passes = self._order(pass_number, order_version), self._passes + 1
        # The copy pays off only over several passes, and for a worker that reads much of it.
        is_read_often = self._feed.shuffle and self._passes == 2 and self._workers <= _MAX_COPIES
        if is_read_often and self._fits and self._table.transform is None:
            self._table = self._table.in_one_block()
        yield from self._read(order, range(first_step, order.steps), order.row_numbers, pass_number)

    def read_apart(self, steps: int) -> Iterator[StepBlock]:
        """The rows of the first so many steps, in other batches, each worker from one stretch.

        A worker then loads only the blocks of its stretch. The last batch stays as it is.
        """
        order, regrouped = self._order(0, ORDER_VERSION), steps - 1

        def own_stretch(steps: range, places: range) -> np.ndarray:
            start, rows = places.start * regrouped, len(places)
            return np.arange(start + steps.start * rows, start + steps.stop * rows)

        yield from self._read(order, range(regrouped), own_stretch)
        yield from self._read(order, range(regrouped, steps), order.row_numbers)

    def scan(self, max_rows: int | None) -> Iterator[Scanned]:
        table = self._feed.table
        last = min(max_rows or table.rows, table.rows)
        at_once = tensors.rows_at_once(table.binding)
        for number in range(self._rank, len(table.offsets) - 1, self._workers):
            if table.offsets[number] >= last:
                return
            packed_block = table.load(number).slice(0, last - table.offsets[number])
            for first in range(0, packed_block.num_rows, at_once):
                yield scanned(*table.packed(packed_block.slice(first, at_once)))

    def has_plain_values(self, input_number: int) -> bool:
        return tensors.has_plain_values(self._feed.table.binding.mappings[input_number])

    def _order(self, pass_number: int, version: int) -> RowOrder:
        feed, table = self._feed, self._feed.table
        return RowOrder(
            rows=table.rows,
            batch_size=feed.batch_size,
            seed=(self._seed, pass_number) if feed.shuffle else None,
            row_bytes=table.size // table.rows,
            memory=feed.memory,
            largest_block=table.largest_block,
            version=version,
        )

    def _read(
        self, order: RowOrder, steps: range, rows_of: _RowNumbers, pass_number: int = 0
    ) -> Iterator[StepBlock]:
        blocks = functools.partial(self._blocks, order, rows_of, pass_number)
        full_steps = min(order.rows // order.batch_size, steps.stop)
        # Rows are fetched in long spans, so that a pass reads each block only a few times.
        span = max(order.rows_in_memory // 2 // order.batch_size, 1)
        if self._fits and len(self._table.offsets) == 2:
            span = STEP_BLOCK_BYTES // self._step_bytes(order, order.batch_size) or 1
        for start in range(steps.start, full_steps, span):
            yield from blocks(range(start, min(start + span, full_steps)))
        if full_steps in steps:
            yield from blocks(range(full_steps, steps.stop))

    def _step_bytes(self, order: RowOrder, batch_rows: int) -> int:
        row_bytes = max(order.row_bytes, tensors.tensor_bytes(self._table.binding), 1)
        return -(-batch_rows // self._workers) * row_bytes

    def _blocks(
        self, order: RowOrder, rows_of: _RowNumbers, pass_number: int, steps: range
    ) -> Iterator[StepBlock]:
        table = self._table
        batch_rows = order.batch_rows(steps.start)
        places, own_rows = places_of(batch_rows, self._rank, self._workers)
        # Small files are mostly latency, so several are read at a time.
        small_files = 0 < table.largest_block * _READING_THREADS < self._feed.memory
        threads = _READING_THREADS if small_files else 1
        numbers = rows_of(steps, places)
        packed = table.take(numbers, threads)
        may_augment = self._feed.trains and table.transform is not None
        step_bytes = self._step_bytes(order, batch_rows)
        steps_at_once = max(STEP_BLOCK_BYTES // step_bytes, 1)
        for first in range(0, len(steps), steps_at_once):
            count = min(steps_at_once, len(steps) - first)
            part = slice(first * len(places), (first + count) * len(places))
            seeds = training_seeds(self._seed, pass_number, numbers[part]) if may_augment else None
            yield StepBlock(
                data=tensors.to_batch(*table.packed(packed[part], seeds)),
                count=count,
                batch_rows=batch_rows,
                own_rows=own_rows,
                size=count * step_bytes,
            )


def scanned(packed: pa.Table, binding: Binding) -> Scanned:
    def tensor(number: int) -> Any:
        return tensors.to_tensor(as_one_array(packed.column(number)), binding.mappings[number])

    return Scanned(packed.num_rows, tensor, lambda n: as_one_array(packed.column(n)).flatten())
