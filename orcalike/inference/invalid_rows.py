"""`on_invalid="null"`: finds the rows that cannot be scored, and scores the others."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from orcalike.data.columns.forms import may_blame_a_row
from orcalike.data.sources.transform import Batch, Caller, Transform
from orcalike.errors import DataError, UserCodeError
from orcalike.utils.lazy_tf import tf

T = TypeVar("T")
# Gets a table and the error that it has caused, and marks rows that are certainly at fault.
Finder = Callable[[pa.Table, Exception], np.ndarray]


def where_possible(
    work: Callable[[pa.Table], T], find: Finder | None, table: pa.Table, numbers: np.ndarray
) -> Iterator[tuple[np.ndarray, T]]:
    """The results for the rows on which `work` succeeds, in their order and with their numbers.

    What neither the error nor `find` can place is found by halving.
    """
    errors = DataError, UserCodeError, tf.errors.InvalidArgumentError
    while table.num_rows:
        try:
            result = work(table)
        except errors as error:
            if not may_blame_a_row(error):
                raise
            if table.num_rows == 1:
                return
            is_bad: Any = getattr(error, "bad_rows", None)
            if find is not None and np.shape(is_bad) != numbers.shape:
                with contextlib.suppress(Exception):  # as for a model that cannot be traced
                    is_bad = find(table, error)
        else:
            yield numbers, result
            return
        if np.shape(is_bad) != numbers.shape or not is_bad.any():
            middle = table.num_rows // 2
            yield from where_possible(work, None, table[:middle], numbers[:middle])
            yield from where_possible(work, None, table[middle:], numbers[middle:])
            return
        table, numbers = table.filter(~is_bad), numbers[~is_bad]


def failing_rows(transform: Transform, table: pa.Table, _: Exception) -> np.ndarray:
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
