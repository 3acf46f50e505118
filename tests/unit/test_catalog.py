import multiprocessing
import os
import pickle
import shutil
import sqlite3
import warnings
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orcalike import ArgumentError, OrcalikeWarning, StorageError
from orcalike.datasets import Catalog, FileDataset, TabularDataset, named_input, reference
from orcalike.datasets.lineage import origins_of

ROWS = "zip;size;note\n" + "".join(f"{n};{n},5;?\n" for n in range(10, 60))


@pytest.fixture
def catalog(tmp_path):
    return Catalog(tmp_path / "catalog.db")


@pytest.fixture
def csv(tmp_path):
    (path := tmp_path / "in" / "rows.csv").parent.mkdir()
    path.write_text(ROWS)
    return path


def table_at(path):
    return TabularDataset.from_delimited_files(path, null_values="?", column_types={"zip": str})


def test_options_and_transformations_come_back_and_no_row_is_stored(catalog, csv):
    _, test = table_at(csv).drop_columns("note").random_split(0.5)
    test = test.random_split(0.7)[0].keep_columns(["size", "zip"]).take(9)
    catalog.register("sizes", test, description="<b>held out</b>", tags={"year": 2026})

    again = Catalog(catalog.path).get("sizes")
    assert again.to_arrow() == test.to_arrow()
    assert again.schema.field("zip").type == pa.string()
    assert catalog.entry("sizes").tags == {"year": "2026"}
    assert b"59,5" not in catalog.path.read_bytes()
    assert "&lt;b&gt;held out" in catalog._repr_html_()
    derived = again.take(2).to_pandas().dropna()[["zip"]]
    assert [str(origin) for origin in origins_of(derived, test)] == ["sizes:1"]


def test_only_a_difference_makes_a_version_and_changed_files_are_told(catalog, csv):
    assert [catalog.register("a", table_at(csv)).version for _ in range(2)] == [1, 1]
    os.utime(csv, (0, 0))
    with warnings.catch_warnings(action="error"):
        catalog.get("a")
    csv.write_text(ROWS.replace("10;", "11;"))
    with pytest.warns(OrcalikeWarning, match="a:1 have changed"):
        assert str(origins_of(catalog.get("a"))[0]) == "a:1 (changed)"
    assert catalog.register("a", table_at(csv)).version == 2
    assert origins_of(catalog.get("a"))[0].changed is False
    with pytest.raises(ArgumentError, match="versions 1, 2, not 3"):
        catalog.get("a", 3)


def test_large_data_is_told_by_size_and_time(catalog, csv, monkeypatch):
    monkeypatch.setattr(reference, "_READ_BYTES", 10)
    catalog.register("a", table_at(csv.parent))
    os.utime(csv, (0, 0))
    with pytest.warns(OrcalikeWarning, match="have changed"):
        catalog.get("a")


def test_an_upload_outlasts_its_originals(catalog, tmp_path):
    for day in (1, 2):
        (folder := tmp_path / "in" / f"day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"a": [day * 10]}), folder / "part.parquet")
    pq.write_table(pa.table({"a": [30]}), extra := tmp_path / "_extra.parquet")
    table = TabularDataset.from_parquet_files([tmp_path / "in", extra]).take(5)
    expected = table.to_arrow()
    for _ in range(2):
        assert catalog.register("a", table, upload_to="memory://uploads").version == 1
    shutil.rmtree(tmp_path / "in")
    extra.unlink()
    assert catalog.get("a").to_arrow() == expected


def test_functions_and_credentials_are_never_stored(catalog, csv, tmp_path):
    def connect(password="hunter2hunter2"):
        return sqlite3.connect(":memory:")

    def first_line(path, content):
        return {"line": content.splitlines()[0]}

    catalog.register("q", TabularDataset.from_sql_query("SELECT ? a", connect, parameters=[7]))
    catalog.register("f", FileDataset.from_files(csv, first_line))
    with pytest.raises(ArgumentError, match="Pass `connect=`"):
        catalog.get("q")
    with pytest.raises(ArgumentError, match="decode=first_line"):
        catalog.get("f")
    assert catalog.get("q", connect=connect).to_arrow().to_pylist() == [{"a": 7}]
    assert catalog.get("f", decode=first_line).as_source().names == ["line"]
    assert catalog.get("f", decode=None).paths == [str(csv)]
    assert b"hunter2" not in catalog.path.read_bytes()

    uri = "s3://key:hun/ter2@bucket/a?scheme=http&sig=hunter2&endpoint_override=host:1"
    with pytest.warns(OrcalikeWarning, match="without its login"):
        stored = reference.Reference(kind="files", options={}, paths=[uri, "/a?.csv"]).to_json()
    assert stored["paths"] == ["s3://bucket/a?scheme=http&endpoint_override=host:1", "/a?.csv"]


def register_ten(catalog, csv, writer, barrier):
    barrier.wait(60)
    for number in range(10):
        catalog.register("a", table_at(csv), description=f"{writer}-{number}")


def test_writers_at_once_lose_nothing(catalog, csv):
    processes = multiprocessing.get_context("spawn")
    barrier = processes.Barrier(3)
    writers = [
        processes.Process(target=register_ten, args=(catalog, csv, n, barrier)) for n in range(3)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(90)
    assert [one.version for one in catalog.versions("a")] == list(range(1, 31))
    assert len({one.description for one in catalog.versions()}) == 30


def test_version_1_opens_and_a_later_one_is_refused(catalog):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "catalog-v1.db", catalog.path)
    fsspec.filesystem("memory").pipe("/fixture/rows.csv", ROWS.encode())
    with warnings.catch_warnings(action="error"):
        table = catalog.get("sizes").to_arrow()
    assert table.to_pylist() == [{"zip": "10", "size": 10.5}, {"zip": "11", "size": 11.5}]
    assert catalog.entry("sizes").tags == {"a": "b"}
    sqlite3.connect(catalog.path).execute("PRAGMA user_version = 2").close()
    with pytest.raises(StorageError, match="Upgrade orcalike"):
        catalog.get("sizes")


def test_mistakes(catalog, csv):
    catalog.register("iris", table_at(csv))
    with pytest.raises(ArgumentError, match="Did you mean 'iris'"):
        catalog.get("irsi")
    with pytest.raises(ArgumentError, match="`name` must be"):
        catalog.register("a'; DROP TABLE datasets", table_at(csv))
    with pytest.raises(ArgumentError, match="Write a DataFrame to Parquet"):
        catalog.register("a", table_at(csv).to_pandas())
    with pytest.raises(StorageError, match="not a database"):
        Catalog(csv).register("a", table_at(csv))
    assert csv.read_text() == ROWS
    with pytest.raises(ArgumentError, match="--input absent=DATASET"):
        named_input("absent")


def test_local_paths_are_fetched_on_demand_into_a_bounded_cache(tmp_path, csv):
    for number in range(9):
        fsspec.filesystem("memory").pipe(f"/photos/cats/{number}.jpg", bytes([number]) * 100)
    photos, cache = FileDataset.from_files("memory://photos"), tmp_path / "cache"

    def held():
        return sorted(path.name for path in cache.rglob("*.jpg"))

    with pickle.loads(pickle.dumps(photos.local_paths(300, cache))) as paths:
        assert held() == []
        for number, path in enumerate(paths):
            assert path.endswith(f"cats/{number}.jpg")
            assert Path(path).read_bytes() == bytes([number]) * 100
            assert len(held()) <= 3
        assert paths[6] != paths[0]
        assert held() == ["0.jpg", "6.jpg", "8.jpg"]
    assert held() == []
    assert list(FileDataset.from_files(csv).local_paths(1)) == [str(csv)]
    with pytest.raises(ArgumentError, match="`cache_size` is 99 bytes"):
        photos.local_paths(99)
