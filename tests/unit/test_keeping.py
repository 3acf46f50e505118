"""How a worker fetches its part of a table, and keeps it."""

import collections
import errno
import os

import numpy as np
import psutil
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcalike import DataError, StorageError
from orcalike.cluster.scratch import Scratch
from orcalike.data.batches.fetching import pieces_of, take
from orcalike.data.batches.keeping import Keeping
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.batches.plans.parts import Part
from orcalike.data.batches.plans.shuffled import Shuffled
from orcalike.data.blocks import Locality
from orcalike.data.columns.packing import _sparse_from_dense


class Nodes(Locality):
    """Notes what is loaded, and how many rows each other node sends."""

    def __init__(self):
        self.loads, self.sent = collections.Counter(), collections.Counter()

    def here(self):
        return "here"

    def run_on(self, node, function, *arguments):
        pieces = function(*arguments)
        self.sent[node] += sum(map(len, pieces))
        return pieces


def manifest(sizes, *, mixed=False, **options):
    """Row n holds n + 1. With `mixed`, it has a text too, and every third block is sparse."""
    nodes, starts = Nodes(), np.cumsum([0, *sizes])

    def block(number):
        nodes.loads[number] += 1
        values = np.arange(starts[number], starts[number + 1]) + 1.0
        dense = pa.FixedSizeListArray.from_arrays(values, 1)
        if not mixed:
            return pa.table({"0": dense})
        texts = pa.array([[str(value).encode()] for value in values])
        return pa.table({"0": dense if number % 3 else _sparse_from_dense(dense), "1": texts})

    entries = [
        Entry(lambda number=number: block(number), rows, ("here", "there")[number % 2])
        for number, rows in enumerate(sizes)
    ]
    return Manifest(binding=None, entries=entries, size=8 * sum(sizes), locality=nodes, **options)


def numbers_in(table):
    values = [row["values"] if isinstance(row, dict) else row for row in table["0"].to_pylist()]
    if "1" in table.column_names:
        assert [[float(text)] for (text,) in table["1"].to_pylist()] == values
    return [value - 1 for (value,) in values]


def kept(table, part, memory, directory=None):
    return Keeping(memory, directory and str(directory)).copy_of(table, part, "data", lambda: None)


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=12),
    st.integers(1, 40),
    st.integers(1, 4),
    st.sampled_from([100, 10**6]),
    st.booleans(),
)
def test_kept_rows_are_the_tables_and_are_fetched_once(sizes, batch_size, workers, memory, mixed):
    rows = sum(sizes)
    for rank in range(workers):
        table = manifest(sizes, mixed=mixed)
        place = {"rank": rank, "workers": workers}
        part = Shuffled(rows=rows, batch_size=min(batch_size, rows), seed=0, **place).part
        if not part.rows:
            continue
        own = kept(table, part, memory)
        positions = np.random.default_rng(0).permutation(part.rows)
        row_numbers = part.row_numbers(positions)
        assert numbers_in(take(own, positions)) == list(row_numbers)

        homes = np.searchsorted(table.offsets, row_numbers, "right") - 1
        assert table.locality.loads == collections.Counter(set(homes))
        assert +table.locality.sent == +collections.Counter(there=(homes % 2).sum())
        assert numbers_in(take(table, row_numbers)) == list(row_numbers)


def test_some_positions_of_a_part():
    every_third = Part(first_row=1, lines=10, width=1, stride=3)
    pieces = pieces_of(manifest([7, 7, 7, 9]), every_third, range(3, 6))
    assert list(map(numbers_in, pieces)) == [[10, 13], [16]]


def test_a_large_part_is_in_a_file_without_a_name(tmp_path):
    def mapped_bytes():
        maps = psutil.Process().memory_maps(grouped=False)
        return sum(one.size for one in maps if one.path.startswith(str(tmp_path)))

    before, held = pa.total_allocated_bytes(), []
    keeping = Keeping(2**20, str(tmp_path))
    table, part = manifest([4000] * 100), Part.between(0, 400_000)
    own = keeping.copy_of(table, part, "data", lambda: held.append(pa.total_allocated_bytes()))
    assert max(held) - before < 1.3 * keeping.memory
    assert mapped_bytes() >= 8 * 400_000
    assert pa.total_allocated_bytes() - before < 2**16
    assert os.listdir(tmp_path) == []
    del own
    assert mapped_bytes() == 0


@pytest.fixture(params=["from the start", "meanwhile"])
def full_disk(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if request.param == "meanwhile":
        monkeypatch.setattr(os, "posix_fallocate", refuse)
    else:
        monkeypatch.setattr(Scratch, "free", 1000)


def test_a_full_disk_is_an_error_unless_the_rows_are_in_files(full_disk, tmp_path):
    part = Part.between(0, 1000)
    with pytest.raises(StorageError, match=f"{tmp_path} has no room for .*`data`.*scratch_dir="):
        kept(manifest([500, 500]), part, 100, tmp_path)
    assert kept(manifest([500, 500], is_in_files=True), part, 100, tmp_path) is None
    assert os.listdir(tmp_path) == []


def test_a_file_that_has_other_rows_than_before():
    with pytest.raises(DataError, match="A file has changed"):
        Entry(manifest([5]).entries[0].read, 4).load()
