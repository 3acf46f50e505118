"""Delta and Iceberg tables, compared with what their own libraries read."""

import datetime
import json
import pickle
import shutil
import struct
import uuid
import warnings
import zlib

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pyroaring
import pytest
from lakehouse import (
    CURRENT_IDS,
    FIRST,
    changed_delta_table,
    changed_iceberg_table,
    commit,
    iceberg_table,
)
from programs import run_without
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record
from pyiceberg.types import LongType

from orcalike import ArgumentError, DataError, OrcalikeWarning, StorageError
from orcalike.data.sources import parquet
from orcalike.datasets import Catalog, FileDataset, TabularDataset
from orcalike.datasets.lineage import origins_of


def rows(table):
    table = table.to_arrow() if isinstance(table, TabularDataset) else pa.table(table)
    return sorted(table.to_pylist(), key=lambda row: row["id"])


def by_deltalake(folder):
    return rows(deltalake.DeltaTable(folder).scan().read_all())


def first_action(folder, kind):
    lines = (folder / "_delta_log" / f"{0:020d}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


@pytest.fixture
def delta(tmp_path):
    return changed_delta_table(tmp_path / "größe #1")


def test_delta_gives_the_current_rows_or_an_earlier_versions(delta):
    dataset = TabularDataset.from_delta(delta)
    assert [row["id"] for row in rows(dataset)] == CURRENT_IDS
    assert rows(dataset) == by_deltalake(delta)
    assert rows(TabularDataset.from_delta(delta.as_uri(), version=0)) == rows(FIRST)

    before = dataset.to_arrow()
    deltalake.DeltaTable(delta).create_checkpoint()
    deltalake.DeltaTable(delta).delete()
    assert dataset.to_arrow() == TabularDataset.from_delta(delta, 3).to_arrow() == before
    assert TabularDataset.from_delta(delta).to_arrow().shape == (0, 3)


def test_delta_reads_only_the_columns_that_are_kept(delta, monkeypatch):
    asked, read = set(), parquet.RowGroups.read
    monkeypatch.setattr(parquet.RowGroups, "read", lambda self, x: asked.update(x) or read(self, x))
    dataset = TabularDataset.from_delta(delta)
    assert dataset.keep_columns(["score", "region"]).to_arrow().shape == (len(CURRENT_IDS), 2)
    assert asked == {"score"}


def test_deletion_vectors(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_PART_BYTES", 500)
    deltalake.write_deltalake(
        folder := tmp_path / "a table",
        pa.table({"id": range(1000), "by": ["a b%"] * 1000}),
        partition_by="by",
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=deltalake.WriterProperties(max_row_group_size=100),
    )
    deleted = [0, 99, 100, 555]
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + pyroaring.BitMap(deleted).serialize()
    framed = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (path := folder / "deletion_vector.bin").write_bytes(framed)
    vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(deleted)}
    add = first_action(folder, "add")
    remove = {"path": add["path"], "dataChange": True}
    commit(folder, {"remove": remove}, {"add": {**add, "deletionVector": vector}})

    dataset = TabularDataset.from_delta(folder)
    assert len(dataset._lazy_table.tasks) > 1
    assert dataset.to_arrow()["id"].to_pylist() == [n for n in range(1000) if n not in deleted]
    assert rows(dataset) == by_deltalake(folder)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_columns_that_were_renamed_dropped_and_added_again(tmp_path, mode):
    time = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)
    points = [[{"x": 1, "y": 2}, None], None]
    table = pa.table(
        {"id": [1, 2], "old": [time, None], "again": [7, 8], "points": points, "by": [5, 6]}
    )
    deltalake.write_deltalake(
        tmp_path, table, partition_by="by", configuration={"delta.columnMapping.mode": mode}
    )
    metadata = first_action(tmp_path, "metaData")
    _, old, again, points, by = (schema := json.loads(metadata["schemaString"]))["fields"]
    x, y = points["type"]["elementType"]["fields"]
    old["name"], x["name"], y["name"] = "new", "y", "x"
    by["name"], metadata["partitionColumns"] = "part", ["part"]
    again["metadata"] = {"delta.columnMapping.id": 9, "delta.columnMapping.physicalName": "col-9"}
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "9"
    commit(tmp_path, {"metaData": {**metadata, "schemaString": json.dumps(schema)}})
    assert (
        rows(TabularDataset.from_delta(tmp_path))
        == by_deltalake(tmp_path)
        == [
            {"id": 1, "new": time, "again": None, "points": [{"y": 1, "x": 2}, None], "part": 5},
            {"id": 2, "new": None, "again": None, "points": None, "part": 6},
        ]
    )


def test_a_shallow_clone(tmp_path):
    deltalake.write_deltalake(source := tmp_path / "the source", FIRST)
    (clone := tmp_path / "clone" / "_delta_log").mkdir(parents=True)
    actions = {kind: first_action(source, kind) for kind in ("protocol", "metaData", "add")}
    actions["add"]["path"] = (source / actions["add"]["path"]).as_uri()
    commit(clone.parent, *({kind: action} for kind, action in actions.items()))
    assert rows(TabularDataset.from_delta(clone.parent)) == rows(FIRST)


def test_mistakes_with_delta(delta, tmp_path):
    with pytest.raises(ArgumentError, match=r"version 9 of .* Its latest version is 3"):
        TabularDataset.from_delta(delta, 9)
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(StorageError, match="no Delta table at"):
            TabularDataset.from_delta(path)
    assert not (tmp_path / "absent").exists()
    deltalake.DeltaTable(delta).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(DataError, match="`VACUUM` removes"):
        TabularDataset.from_delta(delta, 0).to_arrow()
    features = {"readerFeatures": ["rowsInReverse"], "writerFeatures": ["rowsInReverse"]}
    commit(delta, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(DataError, match="rowsInReverse"):
        TabularDataset.from_delta(delta)


def test_iceberg_gives_the_current_rows_or_an_earlier_snapshots(tmp_path):
    table = changed_iceberg_table(tmp_path)
    dataset, first = TabularDataset.from_iceberg(table), table.snapshots()[0].snapshot_id
    assert [row["id"] for row in rows(dataset)] == CURRENT_IDS
    assert rows(dataset) == rows(table.scan().to_arrow())
    for given in (table, table.metadata_location):
        assert rows(TabularDataset.from_iceberg(given, first)) == rows(FIRST)
    task = pickle.loads(pickle.dumps(dataset._lazy_table.select(["region", "id"])))
    assert task.to_arrow() == dataset.to_arrow().select(["region", "id"])

    with table.update_schema() as schema:  # which makes no snapshot
        schema.rename_column("region", "area").delete_column("score")
    with table.update_schema() as schema:
        schema.add_column("score", LongType())
    assert rows(TabularDataset.from_iceberg(table))[0] == {
        "id": 4,
        "area": "south/east",
        "score": None,
    }
    assert dataset.schema.names == ["id", "region", "score"]


def with_delete_file(table, content, deletes):
    """`pyiceberg` deletes by rewriting files, where Spark and Flink may add a file of deletes."""
    pq.write_table(deletes, path := f"{table.location()}/data/{uuid.uuid4()}.parquet")
    file = DataFile.from_args(
        content=content,
        file_path=path,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=len(deletes),
        file_size_in_bytes=1,
    )
    file.spec_id = 0
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(file)
    return table


def test_icebergs_files_of_deletes(tmp_path):
    table = iceberg_table(tmp_path, FIRST)
    (task,) = table.scan().plan_files()
    positions = pa.table({"file_path": [task.file.file_path] * 2, "pos": [0, 7]})
    with_delete_file(table, DataFileContent.POSITION_DELETES, positions)
    ids = TabularDataset.from_iceberg(table).to_arrow()["id"].to_pylist()
    assert ids == [n for n in range(24) if n not in (0, 7)]
    with_delete_file(table, DataFileContent.EQUALITY_DELETES, pa.table({"id": [1]}))
    with pytest.raises(DataError, match="equality deletes"):
        TabularDataset.from_iceberg(table)


def test_an_iceberg_directory_is_read_only_if_it_has_no_catalog(tmp_path):
    table = changed_iceberg_table(tmp_path)
    with pytest.raises(
        ArgumentError, match=f"Only its catalog.*newest is {table.metadata_location}"
    ):
        TabularDataset.from_iceberg(table.location())
    with pytest.raises(ArgumentError, match="no snapshot 5"):
        TabularDataset.from_iceberg(table, 5)
    with pytest.raises(StorageError, match="no Iceberg table at"):
        TabularDataset.from_iceberg(tmp_path)
    earlier = table.metadata.metadata_log[1].metadata_file
    for number, file in [(9, earlier), (10, table.metadata_location)]:
        shutil.copy(file, f"{table.location()}/metadata/v{number}.metadata.json")
    assert [row["id"] for row in rows(TabularDataset.from_iceberg(table.location()))] == CURRENT_IDS


def test_the_catalog_keeps_a_tables_version(delta, tmp_path):
    catalog, table = Catalog(tmp_path / "datasets.db"), changed_iceberg_table(tmp_path)
    datasets = {"d": TabularDataset.from_delta(delta), "i": TabularDataset.from_iceberg(table)}
    datasets = {name: one.random_split(0.5)[0] for name, one in datasets.items()}
    snapshot = table.current_snapshot().snapshot_id
    for name, dataset in datasets.items():
        catalog.register(name, dataset)
    deltalake.DeltaTable(delta).delete()
    table.delete()
    with warnings.catch_warnings(action="error"):
        for name, dataset in datasets.items():
            assert catalog.get(name).to_arrow() == dataset.to_arrow()
        assert catalog.get("i", table=table).to_arrow() == datasets["i"].to_arrow()
    assert list(map(str, origins_of(catalog.get("d").to_pandas()))) == [
        "d:1",
        f"{delta} (Delta version 3)",
    ]
    assert origins_of(catalog.get("i"))[1].version == snapshot
    assert catalog.register("d", TabularDataset.from_delta(delta)).version == 2
    with pytest.raises(ArgumentError, match="a table with its own versions"):
        catalog.register("d", datasets["d"], upload_to=tmp_path)

    shutil.rmtree(delta)
    changed_delta_table(delta)
    with pytest.warns(OrcalikeWarning, match="d:1 have changed"):
        catalog.get("d", 1)


@pytest.mark.parametrize(
    "path",
    ["{}", "{}/..", "{}/region=north", "{}/region=*", "{}/*/*.parquet", "{}/../**/*.parquet"],
)
def test_no_file_reader_takes_a_delta_table_or_a_part_of_one(delta, path):
    readers = [TabularDataset.from_parquet_files, TabularDataset.from_json_files]
    for read in (*readers, TabularDataset.from_delimited_files, FileDataset.from_files):
        with pytest.raises(DataError, match=rf"Delta table.*from_delta\('{delta}'\)"):
            read(path.format(delta))


def test_other_logs_are_refused_and_their_neighbours_are_not(delta, tmp_path):
    table = changed_iceberg_table(tmp_path)
    for path in ("", "/data", "/data/region=west", "/data/*.parquet"):
        with pytest.raises(DataError, match=r"Iceberg table.*from_iceberg"):
            TabularDataset.from_parquet_files(table.location() + path)
    for log, call in [(".hoodie/1.commit", "hudi"), ("_spark_metadata/0", "spark.read")]:
        (folder := tmp_path / call / log).parent.mkdir(parents=True)
        folder.touch()
        pq.write_table(FIRST, tmp_path / call / "a.parquet")
        with pytest.raises(DataError, match=f"never committed.*{call}"):
            TabularDataset.from_parquet_files(tmp_path / call)

    (tmp_path / "plain" / "metadata").mkdir(parents=True)
    (tmp_path / "plain" / "metadata" / "a.pdf.metadata.json").write_text("{}")
    pq.write_table(FIRST, tmp_path / "plain" / "a.parquet")
    for path in (tmp_path / "plain", f"{tmp_path}/pla*/*.parquet"):
        assert TabularDataset.from_parquet_files(path).to_arrow() == FIRST
    (tmp_path / "beside.csv").write_text("a\n1\n")
    assert TabularDataset.from_delimited_files(tmp_path).to_arrow().num_rows == 1
    named = deltalake.DeltaTable(delta).file_uris()
    assert TabularDataset.from_parquet_files(named).to_arrow().num_rows == len(CURRENT_IDS)


def test_the_extras_are_named():
    run_without(
        ["deltalake", "pyiceberg"],
        """
        import orcalike, pytest
        from orcalike.datasets import TabularDataset

        for extra in ("delta", "iceberg"):
            with pytest.raises(orcalike.OrcalikeError, match=f"its `{extra}` extra"):
                getattr(TabularDataset, f"from_{extra}")("table")
        """,
    )
