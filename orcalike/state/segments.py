"""The rows of embedding tables, as a state holds them.

A *segment* has some rows of one table, in sharded arrays that are named `table:column`. Its
generation is 0 if the table was committed whole, and else the number of a commit that held only the
changed rows. Of two rows with the same id, that of the later generation counts. A plain table's
whole is an ordinary array, and its ids are row numbers.
"""

import collections
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from orcalike.embeddings.dynamic import COUNTS
from orcalike.embeddings.hashing import buckets_of
from orcalike.embeddings.rows import VECTORS, Rows
from orcalike.state import parcels
from orcalike.state.arrays import Arrays, Key, Placement

Segment = tuple[int, Rows]  # with its generation


def dynamic_name(number: int, part: str) -> str:
    """For the `VECTORS` or the `COUNTS` of a model's DynamicEmbedding with this number."""
    return f"{part}/{number}"


def is_dynamic(table: str) -> bool:
    return table.partition("/")[0] in (VECTORS, COUNTS)


def table_of(key: Key) -> str:
    return key.name.partition(":")[0]


def as_arrays(table: str, rows: Rows, generation: int = 0, rank: int = 0, size: int = 1) -> Arrays:
    """In pieces, so that nobody who passes them on needs room for a worker's whole shard."""
    return {
        Key(f"{table}:{column}", Placement.SHARDED, rank + number * size, generation): array
        for number, piece in enumerate(rows.pieces(parcels.CHUNK_BYTES))
        for column, array in piece.to_arrays().items()
    }


def by_table(arrays: Arrays) -> dict[str, list[Segment]]:
    """The oldest come first."""
    columns: dict[tuple[int, int, str], dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, array in arrays.items():
        if key.placement is Placement.SHARDED:
            table, _, column = key.name.partition(":")
            columns[key.generation, key.rank, table][column] = array
    tables = collections.defaultdict(list)
    for (generation, _, table), own in sorted(columns.items(), key=lambda item: item[0]):
        tables[table].append((generation, Rows.from_arrays(own)))
    return dict(tables)


def patched(whole: np.ndarray, segments: list[Segment]) -> np.ndarray:
    """A plain table with its changed rows."""
    result = whole.copy() if segments else whole
    for _, rows in segments:
        result[rows.ids.to_numpy()] = rows.columns[VECTORS].view(whole.dtype)
    return result


def with_current_rows(segments: list[Segment]) -> Iterator[tuple[Rows, np.ndarray]]:
    """Each with a mask that is False where a later one has the id too. It reads only the ids."""
    if not segments or not segments[-1][0]:
        yield from ((rows, np.ones(len(rows), bool)) for _, rows in segments)
        return
    ids = pa.chunked_array([rows.ids for _, rows in segments])
    numbered = pa.table({"id": ids, "number": np.arange(len(ids))})
    last = numbered.group_by("id").aggregate([("number", "max")])["number_max"]
    is_current = np.zeros(len(ids), bool)
    is_current[last.to_numpy()] = True
    start = 0
    for _, rows in segments:
        yield rows, is_current[start : start + len(rows)]
        start += len(rows)


def by_owner(table: str, segments: list[Segment], size: int) -> Iterator[tuple[int, Arrays]]:
    """Cuts a dynamic table's segments for so many workers, and gives each cut with its rank."""
    for number, (generation, rows) in enumerate(segments):
        owners = buckets_of(rows.id_tensor(), size).numpy()
        for rank in range(size):
            own = rows.where(owners == rank)
            yield rank, as_arrays(table, own, generation, number, len(segments))
