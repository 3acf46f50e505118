"""The exact mean or median of columns, in whichever blocks their rows are.

Each block's values stay in the store, sorted. A median is then found a byte at a time, from counts.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches.block_tasks import map_blocks
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.materialize import in_turn
from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.asides import finite_numbers, numbers_aside
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.pack_task import as_arrow
from orcalike.errors import DataError
from orcalike.utils.references import Ref

_SIGN = np.uint64(1 << 63)
_BITS_A_ROUND = 8

_Numbers = dict[str, np.ndarray]  # by the column


def of_blocks(
    blocks: Iterator[Block],
    wanted: Mapping[str, Any],
    conversion: Conversion,
    held_out: str | None,
    store: BlockStore,
) -> dict[str, float]:
    """`wanted` says `"mean"` or `"median"` for each column. `held_out` marks rows to leave out."""
    read = functools.partial(_of_raw_rows, list(wanted), conversion, held_out)
    return _statistics((block.ref for block in blocks if block.rows), read, wanted, store)


def of_tables(
    tables: list[Manifest], wanted: Mapping[str, Any], conversion: Conversion, store: BlockStore
) -> dict[str, float]:
    """Those that are packed must begin with an aside for each column, in the order of `wanted`."""
    names = list(wanted)
    pieces: list[Ref] = []
    for table in tables:
        read = functools.partial(_of_asides, names)
        if table.transform is not None:
            read = functools.partial(_of_raw_rows, names, conversion, None)
        pieces += map_blocks(table, store, read)
    return _statistics(iter(pieces), _joined, wanted, store)


def _of_raw_rows(
    names: list[str], conversion: Conversion, held_out: str | None, block: Any
) -> _Numbers:
    table = as_arrow(block)
    if held_out is not None:
        flags = conversion.column(table, held_out).cast(pa.bool_())
        table = table.filter(~flags.fill_null(False).to_numpy(zero_copy_only=False))
    return {name: finite_numbers(conversion.column(table, name))[0] for name in names}


def _of_asides(names: list[str], block: pa.Table) -> _Numbers:
    return dict(zip(names, map(numbers_aside, block.columns), strict=False))


def _joined(parts: list[_Numbers]) -> _Numbers:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _statistics(
    pieces: Iterator[Ref],
    read: Callable[[Any], _Numbers],
    wanted: Mapping[str, Any],
    store: BlockStore,
) -> dict[str, float]:
    in_order: list[Ref] = []

    def tasks() -> Iterator[Ref]:
        for piece in pieces:
            sums, keys = store.submit(_summarize, piece, read, wanted, results=2)
            in_order.append(keys)
            yield sums

    summaries = list(in_turn(tasks(), store))
    counts = {name: sum(summary[name][0] for summary in summaries) for name in wanted}
    for name in (name for name, count in counts.items() if not count):
        raise DataError(
            f"Column {name!r} has no value in the training rows, so it has no {wanted[name]}. "
            "Give `fill_nulls` a number for it."
        )
    middles = {name: counts[name] for name, kind in wanted.items() if kind == "median"}
    found = _medians(in_order, middles, store) if middles else {}
    for name in wanted.keys() - middles.keys():
        found[name] = float(sum(summary[name][1] for summary in summaries) / counts[name])
    return found


def _summarize(piece: Any, read: Callable[[Any], _Numbers], wanted: Mapping[str, Any]) -> list[Any]:
    sums = {}
    keys = {}
    for name, values in read(piece).items():
        kind = wanted[name]
        sums[name] = len(values), _exact_sum(values) if kind == "mean" else 0
        if kind == "median":
            keys[name] = np.sort(_as_keys(values))
    return [sums, keys]


def _exact_sum(values: np.ndarray) -> Fraction:
    """A rounded one would depend on where the blocks end."""
    terms = values.tolist()
    total = Fraction(0)
    for part in iter(lambda: math.fsum(terms), 0.0):
        total += Fraction(part)
        terms.append(-part)
    return total


def _medians(in_order: list[Ref], counts: dict[str, int], store: BlockStore) -> dict[str, float]:
    """For each of the two middle values, it finds the greatest key with no more values below it."""
    ranks = {name: np.array([[(count - 1) // 2], [count // 2]]) for name, count in counts.items()}
    known = {name: np.zeros((2, 1), np.uint64) for name in counts}
    for shift in range(64 - _BITS_A_ROUND, -1, -_BITS_A_ROUND):
        digits = np.arange(2**_BITS_A_ROUND, dtype=np.uint64) << np.uint64(shift)
        tried = {name: prefixes + digits for name, prefixes in known.items()}
        shared = store.put(tried)
        below = {name: np.zeros(keys.shape, np.int64) for name, keys in tried.items()}
        for own in in_turn((store.submit(_below, keys, shared)[0] for keys in in_order), store):
            below = {name: below[name] + own[name] for name in below}
        for name, keys in tried.items():
            last = (below[name] <= ranks[name]).sum(axis=1, keepdims=True) - 1
            known[name] = np.take_along_axis(keys, last, axis=1)
    return {name: float(_from_keys(keys).mean()) for name, keys in known.items()}


def _below(keys: dict[str, np.ndarray], tried: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.searchsorted(keys[name], own) for name, own in tried.items()}


def _as_keys(values: np.ndarray) -> np.ndarray:
    """Integers in the same order."""
    bits = values.view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _from_keys(keys: np.ndarray) -> np.ndarray:
    return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
