"""ORC and LIBSVM, files that reach the wrong reader, and the markers that Databricks writes."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from orcalike import DataError
from orcalike.datasets import Catalog, FileDataset, TabularDataset
from orcalike.datasets.formats import scanning

LIBSVM = "+1 1:0.5 3:-2e1 # a comment\n-1\n0 2:7\n"


def test_orc_with_stripes_partitions_and_a_schema_that_grew(tmp_path):
    first = pa.table({"id": pa.array(range(5000), pa.int32()), "a.b": [["x"], None] * 2500})
    for day, table in enumerate([first, pa.table({"new": [True], "id": [2**62 + 1]})]):
        (folder := tmp_path / "table" / f"day={day}").mkdir(parents=True)
        orc.write_table(table, folder / "part.orc", stripe_size=1024)
    dataset = (
        Catalog(tmp_path / "db").register("orc", TabularDataset.from_orc_files(tmp_path)).open()
    )
    assert len(dataset._lazy_table.tasks) > 2
    assert dataset.to_arrow().to_pydict() == {
        "id": [*range(5000), 2**62 + 1],
        "a.b": [["x"], None] * 2500 + [None],
        "new": [None] * 5000 + [True],
        "day": [0] * 5000 + [1],
    }
    assert dataset.keep_columns("day").to_arrow()["day"].to_pylist() == [0] * 5000 + [1]
    assert dataset.keep_columns(["a.b", "id"]).take(1).to_arrow().to_pylist() == [
        {"a.b": ["x"], "id": 0}
    ]


def dense(table):
    rows = table["features"].to_pylist()
    matrix = np.zeros((len(rows), *{row["size"] for row in rows}))
    for number, row in enumerate(rows):
        matrix[number, row["indices"]] = row["values"]
    return matrix.tolist()


def test_libsvm_in_parts_and_in_files_of_different_widths(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "_PART_BYTES", 100)
    (folder := tmp_path / "rows").mkdir()
    (folder / "a.txt").write_bytes((LIBSVM * 20).replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "b.txt.gz").write_bytes(gzip.compress(b"# from a Mac\r2 qid:9 4:1\r"))
    entry = Catalog(tmp_path / "db").register("svm", TabularDataset.from_libsvm_files(folder))
    assert len(entry.open()._lazy_table.tasks) > 2
    table = entry.open().to_arrow()
    assert dense(table) == [[0.5, 0, -20, 0], [0] * 4, [0, 7, 0, 0]] * 20 + [[0, 0, 0, 1]]
    assert table["label"].to_pylist() == [1, -1, 0] * 20 + [2]
    assert table["qid"].to_pylist() == [None] * 60 + [9]


def test_the_indices_of_libsvm(tmp_path):
    (path := tmp_path / "rows").write_text("1 0:5 1:6\n")
    dataset = TabularDataset.from_libsvm_files(path, zero_based=True, num_features=3)
    assert dense(dataset.to_arrow()) == [[5, 6, 0]]
    for options in ({}, {"zero_based": True, "num_features": 1}):
        with pytest.raises(DataError, match="`zero_based` or `num_features`"):
            TabularDataset.from_libsvm_files(path, **options).to_arrow()


def write_tfrecord(path):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), "GZIP") as writer:
        writer.write(b"a row")


ROWS = pa.table({"a": range(50), "b": ["x,y"] * 50})
WRITERS = {
    "from_parquet_files": lambda path: pq.write_table(ROWS, path),
    "from_orc_files": lambda path: orc.write_table(ROWS, path, compression="snappy"),
    "from_libsvm_files": lambda path: path.write_text(LIBSVM),
    "read_avro": lambda path: path.write_bytes(b"Obj\x01\x04\x14avro.codec"),
    "TFRecordDataset": write_tfrecord,
}


@pytest.mark.parametrize("advice", WRITERS)
def test_the_wrong_reader_names_the_right_one(tmp_path, advice):
    WRITERS[advice](path := tmp_path / "data")
    for reader in {f"from_{x}_files" for x in ("delimited", "json", "parquet", "orc")} - {advice}:
        with pytest.raises(DataError, match=advice):
            getattr(TabularDataset, reader)(path).to_arrow()


def test_text_that_only_starts_like_another_format(tmp_path):
    for content, options in [
        ("ORC,b\n1,2\n", {}),
        ("ORC\n1\n", {}),
        ("ORCID,b\n1,2\n", {}),
        ("PAR1,b\n1,2\n", {}),
        ("1 12:30 13:45\n", {"separator": " ", "header": False}),
    ]:
        (tmp_path / "a.txt").write_text(content)
        assert TabularDataset.from_delimited_files(tmp_path, **options).to_arrow().num_rows == 1


def test_only_what_databricks_has_committed_is_read(tmp_path):
    (folder := tmp_path / "table" / "day=1").mkdir(parents=True)
    jobs = {"overwritten": 1, "kept": 2, "a failed attempt": 2, "unfinished": 3, "vacuumed": 4}
    names = {what: f"part-0-tid-{job}-{what}-c000.csv" for what, job in jobs.items()}
    for what, name in [*names.items(), ("another writer's", "plain.csv")]:
        (folder / name).write_text(f"what,n\n{what},1\n")
    for job in (2, 3):
        (folder / f"_started_{job}").touch()
    for job, added, removed in [(1, "overwritten", []), (2, "kept", [names["overwritten"]])]:
        commit = {"added": [names[added]], "removed": removed}
        (folder / f"_committed_{job}").write_text(json.dumps(commit))

    datasets = [TabularDataset.from_delimited_files(x) for x in (folder.parent, folder / "*.csv")]
    entry = Catalog(tmp_path / "db").register("t", datasets[0], upload_to=tmp_path / "copy")
    for dataset in (*datasets, entry.open()):
        assert dataset.to_arrow()["what"].to_pylist() == ["kept", "vacuumed", "another writer's"]
    assert len(FileDataset.from_files(folder).reference.files) == 3
    (folder / "_committed_3").write_text('{"added": [')
    with pytest.raises(DataError, match="_committed_3 is damaged"):
        TabularDataset.from_delimited_files(folder)


def test_a_registered_file_can_be_told_its_encoding(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,name\n1,Hélène\n", "cp1252")
    (catalog := Catalog(tmp_path / "db")).register(
        "names", TabularDataset.from_delimited_files(path)
    )
    assert catalog.get("names", encoding="cp1252").to_arrow()["name"].to_pylist() == ["Hélène"]


def test_json_over_many_lines_is_read_like_json_lines(tmp_path):
    rows = [{"n": 1.5, "id": 10**30, "t": "a NaN,"}, {"n": float("nan"), "id": 1, "t": "[[["}]
    expected = {"n": [1.5, None], "id": [str(10**30), "1"], "t": ["a NaN,", "[[["]}
    (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    dataset = TabularDataset.from_json_files(path, column_types={"id": "string"})
    assert dataset.to_arrow().to_pydict() == expected
    for content, message in [
        ("{\n" + '"a":\n[\n' + "[\n" * 10**5, "deeper"),
        ("[\n{}]\n{}", "line 3"),
    ]:
        path.write_text(content)
        with pytest.raises(DataError, match=message):
            TabularDataset.from_json_files(path).to_arrow()
