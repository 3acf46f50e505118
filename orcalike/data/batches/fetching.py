"""Takes rows out of a table's blocks, on the nodes that hold those.

Only the wanted rows then cross the network, and nobody has to ask the driver where a block is.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
from more_itertools import chunked

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.interleaving import interleave
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.batches.plans.parts import Part
from orcalike.data.blocks import Locality
from orcalike.data.columns.pack_task import copied

_BLOCKS_A_REQUEST = 4
_REQUESTS_AT_ONCE = 2  # each of which needs a process on the other node
_FILES_AT_ONCE = 4  # since small files are mostly latency

_Wanted = tuple[Entry, np.ndarray]  # a block, and some rows by their number in it


def take(table: Manifest, row_numbers: np.ndarray) -> pa.Table:
    """These rows, in this order."""
    if len(table.entries) == 1:
        return next(_fetched(table, [(table.entries[0], row_numbers)]))
    homes = np.searchsorted(table.offsets, row_numbers, side="right") - 1
    by_block = np.argsort(homes.astype(np.min_scalar_type(len(table.entries))), kind="stable")
    in_order = homes[by_block]
    starts = np.flatnonzero(np.diff(in_order, prepend=-1))
    places = np.split(by_block, starts[1:])
    wanted = (
        (table.entries[number], row_numbers[own] - table.offsets[number])
        for number, own in zip(in_order[starts], places, strict=True)
    )
    return interleave(_fetched(table, wanted), places, packed=table.transform is None)


def pieces_of(table: Manifest, part: Part, positions: range | None = None) -> Iterator[pa.Table]:
    """The part's rows, or those at these positions, as one table for each block that has any."""
    bounds = part.positions(table.offsets)
    if positions is not None:
        bounds = bounds.clip(positions.start, positions.stop)

    def rows_in(number: int) -> _Wanted:
        row_numbers = part.row_numbers(np.arange(bounds[number], bounds[number + 1]))
        return table.entries[number], row_numbers - table.offsets[number]

    return _fetched(table, map(rows_in, np.flatnonzero(np.diff(bounds)).tolist()))


def _fetched(table: Manifest, wanted: Iterable[_Wanted]) -> Iterator[pa.Table]:
    """Whatever must be waited for is asked for ahead."""
    here = table.locality.here()
    at_once = _FILES_AT_ONCE if table.is_in_files else _REQUESTS_AT_ONCE
    pending: collections.deque[Future[list[pa.Table]]] = collections.deque()
    threads = ThreadPoolExecutor(at_once, "orcalike-fetch")
    try:
        for node, of_node in itertools.groupby(wanted, lambda one: one[0].node):
            for request in chunked(of_node, _BLOCKS_A_REQUEST):
                if node is not None and node != here:
                    pending.append(threads.submit(_from_node, table.locality, node, request))
                elif table.is_in_files or pending:
                    pending.append(threads.submit(_rows_of, request))
                else:
                    yield from _rows_of(request)
                if len(pending) > at_once:
                    yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _from_node(locality: Locality, node: str, request: list[_Wanted]) -> list[pa.Table]:
    small = [(entry, rows.astype(np.min_scalar_type(entry.rows))) for entry, rows in request]
    with explaining_task_failures("fetching rows from another node"):
        # Copied, because the store can neither drop nor spill what a process has mapped.
        return list(map(copied, locality.run_on(node, _rows_of, small)))


def _rows_of(request: list[_Wanted]) -> list[pa.Table]:
    return [_from_block(entry, rows) for entry, rows in request]


def _from_block(entry: Entry, rows: np.ndarray) -> pa.Table:
    """A whole block needs no copy, unless a node's store has lent it."""
    if entry.node is None and len(rows) == entry.rows and (np.diff(rows) == 1).all():
        return entry.load()
    return entry.load().take(rows)
