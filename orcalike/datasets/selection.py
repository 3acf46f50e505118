"""Chooses columns and random rows of a lazy table."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from orcalike.data.columns.names import check_all_exist
from orcalike.datasets.lazy_table import LazyTable, ReadTask
from orcalike.errors import ArgumentError

_DRAWS_AT_ONCE = 2**22


def keep(names: list[str], lazy_table: LazyTable) -> LazyTable:
    check_all_exist(lazy_table.schema.names, names, "columns")
    if not names:
        raise ArgumentError("That leaves the dataset with no column.")
    return lazy_table.select(names)


def drop(names: list[str], lazy_table: LazyTable) -> LazyTable:
    check_all_exist(lazy_table.schema.names, names, "columns")
    dropped = set(names)
    return keep([name for name in lazy_table.schema.names if name not in dropped], lazy_table)


def split(chance: float, key: tuple[int, ...], first: bool, lazy_table: LazyTable) -> LazyTable:
    """The parts of a text file share one sequence of draws, so cutting it changes no split."""
    tasks, number, drawn, kept = [], -1, 0, 0
    for task in lazy_table.tasks:
        if (before := task.rows_before) is None:
            number, drawn, kept = number + 1, 0, 0
        draw = functools.partial(_draw, chance, (*key, number), first)
        for start in range(drawn, before or 0, _DRAWS_AT_ONCE):  # for a split of this split
            kept += int(draw(start, min(_DRAWS_AT_ONCE, (before or 0) - start)).sum())
        drawn = before or 0
        sample = functools.partial(_sample, task, draw)
        tasks.append(ReadTask(sample, task.size, None if before is None else kept, task.file))
    return LazyTable(lazy_table.schema, tuple(tasks))


def _draw(chance: float, seed: tuple[int, ...], first: bool, start: int, rows: int) -> np.ndarray:
    """Which of these rows of a file are kept."""
    generator = np.random.Generator(np.random.PCG64(seed).advance(start))
    return (generator.random(rows) < chance) == first


def _sample(
    task: ReadTask, draw: Callable[[int, int], np.ndarray], schema: pa.Schema
) -> Iterator[pa.Table]:
    start = task.rows_before or 0
    for table in task.read(schema):
        yield table.filter(draw(start, table.num_rows))
        start += table.num_rows
