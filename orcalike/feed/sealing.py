"""Reads a table once into small, ordered, packed chunks in Ray's object store."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from orcalike.cluster.context import Context
from orcalike.cluster.failures import explaining_ray_failures
from orcalike.feed.binding import no_rows
from orcalike.feed.cells import offsets_of
from orcalike.feed.order import MIN_LANES, WINDOW_BYTES
from orcalike.feed.packing import concatenate, pack
from orcalike.feed.slots import Binding, Slot, label_shape
from orcalike.feed.source import Block, TableSource, as_arrow

_MIN_CHUNK_BYTES = 256 * 2**10  # Ray keeps much smaller objects on the driver, where none spill
_FETCH_TIMEOUT_S = 1800


@dataclass(frozen=True)
class SealedTable:
    binding: Binding
    chunks: list["ray.ObjectRef"]
    offsets: np.ndarray  # the first row of each chunk, and then the number of rows
    size: int

    @property
    def rows(self) -> int:
        return int(self.offsets[-1])

    def take(self, row_numbers: np.ndarray) -> pa.Table:
        """Copies the rows out, holding one chunk at a time."""
        homes = np.searchsorted(self.offsets, row_numbers, side="right") - 1
        by_chunk = np.argsort(homes.astype(np.min_scalar_type(len(self.chunks))), kind="stable")
        numbers, starts = np.unique(homes[by_chunk], return_index=True)
        parts = []
        for number, wanted in zip(
            numbers, np.split(row_numbers[by_chunk], starts[1:]), strict=True
        ):
            chunk = ray.get(self.chunks[number], timeout=_FETCH_TIMEOUT_S)
            parts.append(chunk.take(wanted - self.offsets[number]))
        table = concatenate(parts)
        if (np.diff(homes) >= 0).all():
            return table
        back = np.empty_like(by_chunk)
        back[by_chunk] = np.arange(len(by_chunk))
        return table.take(back)


@dataclass(frozen=True)
class _Report:
    slots: list[Slot]
    rows: list[int]
    size: int


@contextlib.contextmanager
def sealed(
    source: TableSource, binding: Binding, context: Context, argument: str
) -> Iterator[SealedTable]:
    """Checks every row on the way, so that bad data is found before the first step."""
    memory = context.settings.shuffle_memory
    chunk_bytes = min(max(memory // MIN_LANES, _MIN_CHUNK_BYTES), WINDOW_BYTES)
    chunks: list[ray.ObjectRef] = []
    try:
        with source.blocks(binding.columns) as blocks:
            with explaining_ray_failures(context, f"reading `{argument}`"):
                reports = list(_pack_blocks(blocks, binding, chunk_bytes, chunks))
            if not reports:
                raise no_rows(argument)
            slots = functools.reduce(_merged, (report.slots for report in reports))
            yield SealedTable(
                Binding(tuple(map(_with_label_shape, slots)), binding.layout),
                chunks,
                offsets_of(np.array([rows for report in reports for rows in report.rows])),
                sum(report.size for report in reports),
            )
    finally:
        chunks.clear()  # a traceback may keep this frame, and would keep the data with it


def _pack_blocks(
    blocks: Iterator[Block], binding: Binding, chunk_bytes: int, chunks: list["ray.ObjectRef"]
) -> Iterator[_Report]:
    pending: collections.deque[ray.ObjectRef] = collections.deque()
    most_pending = 2 * int(ray.cluster_resources().get("CPU", 1))
    for block in blocks:
        if block.rows == 0:
            continue
        count = min(max(-(-block.size // chunk_bytes), 1), block.rows)
        task = _pack_block.options(num_returns=count + 1, name="orcalike.pack")
        report, *packed = task.remote(block.ref, binding.slots, count)
        chunks += packed
        pending.append(report)
        if len(pending) > most_pending:
            yield ray.get(pending.popleft(), timeout=_FETCH_TIMEOUT_S)
    yield from ray.get(list(pending), timeout=_FETCH_TIMEOUT_S)


@ray.remote
def _pack_block(block: Any, slots: tuple[Slot, ...], count: int) -> list[Any]:
    table = as_arrow(block)
    bounds = [table.num_rows * number // count for number in range(count + 1)]
    packed = [pack(table[bounds[n] : bounds[n + 1]], slots) for n in range(count)]
    # A packed column may be a view of the whole block, which Ray would then store with it.
    chunks = [chunk.take(np.arange(chunk.num_rows)) for chunk, _ in packed]
    report = _Report(
        functools.reduce(_merged, (shaped for _, shaped in packed)),
        [chunk.num_rows for chunk in chunks],
        sum(chunk.nbytes for chunk in chunks),
    )
    return [report, *chunks]


def _merged(left: list[Slot], right: list[Slot]) -> list[Slot]:
    return [one.merged(other) for one, other in zip(left, right, strict=True)]


def _with_label_shape(slot: Slot) -> Slot:
    if slot.role != "label":
        return slot
    shape = label_shape(slot.subject, slot.shape, slot.port, integer=slot.dtype == "int64")
    return slot.shaped(tuple(size or 0 for size in shape))
