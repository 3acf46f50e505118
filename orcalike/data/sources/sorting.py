"""Sorts blocks by their keys, and cuts them anew so that the rows of one key stay together."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.blocks import Block
from orcalike.data.columns.flat_values import as_one_array, offsets_of
from orcalike.utils.references import Ref

# Rows of equal keys stay in the table's order, so that the result is the same on every engine.
ROW_NUMBER = "__orcalike_row"

Submit = Callable[..., list[Any]]


def numbered(table: pa.Table, first_row: int) -> pa.Table:
    return table.append_column(ROW_NUMBER, pa.array(first_row + np.arange(table.num_rows)))


def computed(submit: Submit, function: Callable[..., pa.Table], *arguments: Any) -> list[Ref]:
    """Starts a task that makes a table, for `as_blocks`."""
    return submit(_with_measures, function, *arguments, results=2)


def as_blocks(tasks: Iterable[list[Ref]]) -> list[Block]:
    blocks = (Block(table, *measures.get()) for table, measures in list(tasks))
    return [block for block in blocks if block.rows]


def _with_measures(function: Callable[..., pa.Table], *arguments: Any) -> list[Any]:
    table = function(*arguments)
    return [table, (table.num_rows, table.nbytes)]


def equal_runs(keys: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The value, the first row and the number of rows of each run of equal keys."""
    values = as_one_array(keys)
    sizes = _run_lengths(values)
    firsts = offsets_of(sizes)[:-1]
    return values.take(firsts), firsts, sizes


def _run_lengths(keys: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A null is equal to a null."""
    codes = pc.dictionary_encode(as_one_array(keys), null_encoding="encode").indices.to_numpy()
    return np.diff(np.flatnonzero(np.diff(codes, prepend=-1)), append=len(codes))


def with_whole_keys(blocks: Sequence[Block], key: str, submit: Submit) -> list[Block]:
    """A key's rows, which are consecutive, all go to the block in which they begin."""
    tasks = [submit(_first_and_last, block.ref, key)[0] for block in blocks]
    ends = [task.get() for task in tasks]
    goes_on = [n > 0 and ends[n][0] == ends[n - 1][1] for n in range(len(blocks))]
    results = []
    for number, (first, last) in enumerate(ends):
        if goes_on[number] and first == last:
            continue
        stop = number + 1
        while stop < len(blocks) and ends[stop][0] == last:
            stop += 1
        tables = [block.ref for block in blocks[number:stop]]
        results.append(computed(submit, _own_keys, key, goes_on[number], *tables))
    return as_blocks(results)


def _first_and_last(table: pa.Table, key: str) -> tuple[Any, Any]:
    return table[key][0].as_py(), table[key][-1].as_py()


def _own_keys(key: str, goes_on: bool, table: pa.Table, *following: pa.Table) -> pa.Table:
    own = table.slice(_run_lengths(table[key])[0]) if goes_on else table
    rests = [other.slice(0, _run_lengths(other[key])[0]) for other in following]
    return pa.concat_tables([own, *rests], promote_options="permissive")
