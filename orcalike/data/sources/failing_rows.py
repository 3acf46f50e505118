"""Finds the rows on which a `transform` raises, and applies it to the others."""

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from orcalike.data.columns.bad_rows import where_possible
from orcalike.data.sources.transform import Batch, Caller, Transform


def transformed_where_possible(
    transform: Transform | None, table: pa.Table
) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """In parts, each with the numbers of its rows."""
    if transform is None:
        yield np.arange(table.num_rows), table
        return
    find = functools.partial(_failing_rows, transform)
    first = 0
    for rows in transform.slices_of(table):
        yield from where_possible(transform.apply, find, rows, first + np.arange(len(rows)))
        first += len(rows)


def _failing_rows(transform: Transform, table: pa.Table, _: Exception) -> np.ndarray:
    """Those on which the function raises, also when it gets them alone."""
    fails = np.zeros(table.num_rows, bool)
    all_columns = transform.columns_of(table)
    call = transform.caller(all_columns, table.num_rows)
    for numbers, columns in transform.groups_of(all_columns, table.num_rows):
        batch = transform.batches_of(columns, len(numbers))[0]
        fails[numbers[list(_failures(call, batch, numbers))]] = True
    return fails


def _failures(call: Caller, batch: Batch, numbers: np.ndarray) -> Iterator[int]:
    """Takes more rows at a time while they succeed, and single ones while failures are dense."""
    start = streak = 0
    while start < len(numbers):
        size = streak // 4 or 1
        part = slice(start, start + size)
        try:
            call({name: values[part].copy() for name, values in batch.items()}, numbers[part])
        except Exception:
            if size == 1:
                yield start
                start += 1
            streak = 0
        else:
            start += size
            streak += size
