"""Finds a bad row in the user's own table, for its number, its file and its other columns.

It goes by the row's values. Those hold through splits and mixtures, and for a query that returns
its rows in another order each time. A call that meets no bad row pays nothing for this.
"""

from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from orcalike.data.batches.materialize import closing_blocks, in_turn
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.bad_rows import BadRow, where_possible
from orcalike.data.columns.pack_task import as_arrow
from orcalike.data.columns.packing import pack
from orcalike.data.columns.row_hashes import row_hashes
from orcalike.data.columns.row_text import MOST_COLUMNS, row_text
from orcalike.data.columns.types import is_nested
from orcalike.data.sources.base import FILE, UNREADABLE, TableSource
from orcalike.utils.phases import logger


def looked_up(row: BadRow, source: TableSource, name: str, store: BlockStore) -> str | None:
    """A sentence about the first row of `source` that is like this one, if there is any."""
    needed = row.values.column_names if row.binding is None else row.binding.columns
    if not set(needed) <= set(source.schema.names):
        return None
    # Spark cannot name the file of a row that a join has made.
    for make in (source.with_origins, lambda: source):
        try:
            found = _first_like(row, needed, make(), store)
        except Exception as error:  # which must not hide the error that the row has caused
            logger.warning("The row at fault could not be looked up. %s", error)
        else:
            return found and _sentence(*found, name)
    return None


def _first_like(
    row: BadRow, needed: list[str], source: TableSource, store: BlockStore
) -> tuple[int, pa.Table] | None:
    names = source.schema.names
    short = [x.name for x in source.schema if _is_short(x.type) and names.count(x.name) == 1]
    chosen = {*needed, *short[: max(MOST_COLUMNS - len(needed), 10)], FILE}
    columns = [name for name in names if name in chosen]
    before = 0
    with closing_blocks(source, columns, store) as blocks:
        tasks = (store.submit(_search, block.ref, row)[0] for block in blocks if block.rows)
        for rows, values in in_turn(tasks, store):
            before += rows
            if values is not None:
                return before, values
    return None


def _is_short(kind: pa.DataType) -> bool:
    return not is_nested(kind) and "binary" not in str(kind) and not pa.types.is_null(kind)


def _search(block: Any, row: BadRow) -> tuple[int, pa.Table | None]:
    """Returns how many of its rows come before the wanted one, and that one."""
    table = as_arrow(block)
    numbers = np.arange(len(table))
    binding = row.binding
    if binding is None:
        parts = [(numbers, table.select(row.values.column_names))]
    else:
        parts = list(where_possible(lambda x: pack(x, binding.mappings)[0], None, table, numbers))
    (wanted,) = row_hashes(row.values)
    for own, values in parts:
        for number in own[row_hashes(values) == wanted][:1].tolist():
            return number, table.take([number])
    return len(table), None


def _sentence(number: int, row: pa.Table, name: str) -> str:
    file = row[FILE][0].as_py() if FILE in row.column_names else None
    if file and file.startswith("file:/"):  # as Spark writes a local path
        file = "/" + unquote(file.removeprefix("file:")).lstrip("/")
    own = row.select([x for x in row.column_names if x not in (FILE, UNREADABLE)])
    origin = f" It is from the file {file}." if file else ""
    return (
        f"The row at fault is row {number:,} of {name}, counting from 0.{origin} It has "
        f"{row_text(own)}."
    )
