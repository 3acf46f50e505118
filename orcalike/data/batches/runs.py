"""Sorts a table into runs of rows that may share a batch, for scoring.

Rows are apart if `evaluate(by=...)` puts them in different slices, or if a model that reads its
padding would have to pad one of them further than it does alone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.block_tasks import map_blocks, packed_reader, results_of
from orcalike.data.batches.interleaving import joined
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.batches.materialize import stored
from orcalike.data.batches.plans.in_runs import steps_of_runs
from orcalike.data.batches.row_lengths import padded_lengths_of
from orcalike.data.batches.windows import Windows
from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.pack_task import copied, first_columns
from orcalike.data.sources import sorting
from orcalike.errors import DataError

MOST_SLICES = 100_000

_RUN = "__orcalike_run"
_SLICE = "slice"
_ROWS = "rows"

_Keys = Callable[[pa.Table], pa.Table]


@dataclass(frozen=True, eq=False)
class Runs:
    """The number of rows in each run, and with `by` the value of its slice."""

    rows: np.ndarray
    slices: pa.Array | None


@contextlib.contextmanager
def in_runs(
    table: Manifest, store: BlockStore, argument: str, *, by_length: bool
) -> Iterator[tuple[Manifest, Runs]]:
    """The column of the slices, if there is one, is the binding's key."""
    if isinstance(table.assembly, Windows):
        table, values, rows = table.assembly.in_slices()
        _check_count(len(values))
        yield table, Runs(rows, values)
        return
    keys_of = _key_reader(table, by_length)
    with explaining_task_failures(f"sorting `{argument}`"):
        surveys = results_of(map_blocks(table, store, functools.partial(_survey, keys_of)))
        runs = _counted(pa.concat_tables(counts for counts, _ in surveys))
        runs = runs.sort_by([(name, "ascending") for name in runs.column_names[:-1]])
        slices = as_one_array(runs[_SLICE]) if _SLICE in runs.column_names else None
        _check_count(0 if slices is None else len(slices.unique()))
        # The blocks may hold a column in different forms, and the engine needs one.
        samples = {sample.schema: sample for _, sample in surveys}.values()
        like = joined(samples, packed=table.transform is None)
        settings = store.put((keys_of, runs.drop_columns(_ROWS), like, table.transform is None))
        calls = [
            (entry.node, (settings, entry, first))
            for entry, first in zip(table.entries, table.offsets.tolist(), strict=False)
        ]
        blocks = [
            Block(task, entry.rows, table.bytes_of(entry.rows))
            for task, entry in zip(store.submit_on(_keyed, calls), table.entries, strict=True)
        ]
        in_order = store.sorted(blocks, [_RUN])
        del blocks
    binding = table.binding.without_keys()
    columns = len(binding.mappings) if table.transform is None else like.num_columns
    packer = functools.partial(first_columns, list(binding.mappings), columns)
    with stored(in_order, packer, binding, store, argument) as result:
        result = replace(result, binding=binding, transform=table.transform)
        yield result, Runs(runs[_ROWS].to_numpy(), slices)


def slices_of(runs: Runs, batch_size: int) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Each slice's value, its rows, and the step after its last."""
    assert runs.slices is not None
    values, firsts, _ = sorting.equal_runs(runs.slices)
    ends = np.add.reduceat(steps_of_runs(runs.rows, batch_size), firsts).cumsum()
    return values, np.add.reduceat(runs.rows, firsts), ends


def _check_count(slices: int) -> None:
    if slices > MOST_SLICES:
        raise DataError(
            f"The column in `by` has over {MOST_SLICES:,} different values, which is the limit. "
            "Put them in fewer buckets first."
        )


def _key_reader(table: Manifest, by_length: bool) -> _Keys:
    mappings = table.binding.mappings
    inputs = [n for n, one in enumerate(mappings) if by_length and one.role == "input"]
    keys = [n for n, one in enumerate(mappings) if one.role == "key"]
    binding = table.binding.with_mappings(mappings[number] for number in inputs)
    read = packed_reader(table, inputs + keys)

    def keys_of(block: pa.Table) -> pa.Table:
        parts = []
        for packed, _ in read(block):
            columns = {_SLICE: _nan_as_null(packed.columns[-1])} if keys else {}
            for number, lengths in enumerate(padded_lengths_of(packed, binding).T):
                columns[f"length {number}"] = pa.array(lengths)
            parts.append(pa.table(columns))
        return pa.concat_tables(parts)

    return keys_of


def _nan_as_null(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_floating(values.type):
        return values
    return pc.if_else(pc.is_nan(values), None, pc.add(values, pa.scalar(0).cast(values.type)))


def _survey(keys_of: _Keys, block: pa.Table) -> tuple[pa.Table, pa.Table]:
    keys = keys_of(block)
    counts = _counted(keys.append_column(_ROWS, pa.repeat(1, len(keys))))
    _check_count(len(counts[_SLICE].unique()) if _SLICE in counts.column_names else 0)
    return counts, copied(block[:1])


def _counted(table: pa.Table) -> pa.Table:
    names = table.column_names[:-1]
    sums = table.group_by(names).aggregate([(_ROWS, "sum")])
    return sums.select([*names, f"{_ROWS}_sum"]).rename_columns(table.column_names)


def _keyed(settings: tuple[_Keys, pa.Table, pa.Table, bool], entry: Entry, first: int) -> pa.Table:
    keys_of, runs, like, is_packed = settings
    block = entry.load()
    both = pa.concat_tables([runs, keys_of(block)])
    codes = np.zeros(len(both), np.int64)
    for column in map(as_one_array, both.columns):
        # The runs come first and are sorted, so codes in the order of appearance number them.
        own = pc.dictionary_encode(column, null_encoding="encode")
        codes = codes * len(own.dictionary) + own.indices.to_numpy()
        codes = pc.dictionary_encode(pa.array(codes)).indices.to_numpy().astype(np.int64)
    block = joined([like, block], packed=is_packed).slice(len(like))
    return sorting.numbered(block.append_column(_RUN, pa.array(codes[len(runs) :])), first)
