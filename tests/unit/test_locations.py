"""Every way to say where a file is, and that two files are never taken for one."""

import collections
import gzip
import io
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stores import web_server

from orcalike import ArgumentError, OrcalikeWarning, StorageError
from orcalike.data.sources.spark.files import spark_path
from orcalike.datasets import Catalog, FileDataset, TabularDataset
from orcalike.io import filesystems, locations, retries, storage

S3_OPTIONS = "?region=us-east-1&endpoint_override=127.0.0.1:1"


def test_a_partition_column_that_is_named_like_a_secret(tmp_path):
    table = pa.table({"x": range(1000), "secretary": [n % 4 for n in range(1000)]})
    pq.write_to_dataset(table, folder := tmp_path / "in", ["secretary"], basename_template="{i}.pq")
    dataset = TabularDataset.from_parquet_files([folder, folder.as_uri()])
    assert dataset.to_arrow().sort_by("x") == table

    catalog = Catalog(tmp_path / "catalog.db")
    catalog.register("a", dataset, upload_to=tmp_path / "copy")
    assert catalog.get("a").to_arrow().sort_by("x") == table

    paths = [str(folder / f"secretary={n}" / "0.pq") for n in range(4)]
    raw, decoded = (
        FileDataset.from_files(folder, x) for x in (None, lambda path, _: {"path": path})
    )
    assert raw.paths == paths
    for files in (raw, decoded):
        assert files.as_source().head(["path"], 9)["path"].to_pylist() == paths


@pytest.mark.parametrize("prefix", ["file:", "file://", "FILE://", "dbfs:", "dbfs://", "memory://"])
def test_odd_names_in_any_form_of_uri(prefix, tmp_path, monkeypatch):
    (tmp_path / "mount").mkdir()
    monkeypatch.setattr(filesystems, "_DBFS_MOUNT", str(tmp_path / "mount"))
    monkeypatch.chdir(tmp_path / "mount")
    folder = f"{prefix}{tmp_path}/größe #1 [old] 100%"
    storage.write_bytes(f"{folder}/rows [2].csv", b"a,b\n1,x\n")
    for path in ("", "/", "/rows [2].csv", "/*.csv", "/rows ?2?.csv"):
        dataset = TabularDataset.from_delimited_files(folder + path)
        assert dataset.to_arrow().to_pylist() == [{"a": 1, "b": "x"}]
    inside = tmp_path / "mount" / tmp_path.relative_to("/") if "dbfs" in prefix else tmp_path
    written = [] if "memory" in prefix else [inside / "größe #1 [old] 100%" / "rows [2].csv"]
    assert list(tmp_path.rglob("*.csv")) == written


@pytest.mark.parametrize("location", ["dbfs:/x/m", "hdfs:/x/m", "hdfs:///x/m", "nosuch:/x/m"])
def test_a_uri_is_never_a_local_folder(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(filesystems, "_DBFS_MOUNT", str(tmp_path / "absent"))
    monkeypatch.setenv("ARROW_LIBHDFS_DIR", str(tmp_path))
    with pytest.raises(StorageError, match=f"Cannot open {location.partition(':')[0]}:"):
        storage.write_bytes(location, b"")
    assert not list(tmp_path.iterdir())


def test_deleting_takes_no_name_for_a_glob():
    for name in ("a[1]/x", "a1/x", "b[1]", "b1"):
        storage.write_bytes(f"memory://literal/{name}", b"")
    storage.delete_folder("memory://literal/a[1]")
    storage.delete_file("memory://literal/b[1]")
    assert FileDataset.from_files("memory://literal").paths == [
        "memory://literal/a1/x",
        "memory://literal/b1",
    ]


@pytest.mark.parametrize("start", ["s3://", "s3a://", "s3n://", "s3:/"])
def test_every_name_of_s3(start):
    filesystem, path = filesystems.resolve(f"{start}key:se/cret@bucket/a b#%C3%A9{S3_OPTIONS}")
    assert (filesystem.type_name, path) == ("s3", "bucket/a b#é")


def test_locations_as_spark_takes_them():
    assert spark_path("s3://bucket/a%20b#") == "s3a://bucket/a b#"
    assert spark_path("/a%20b?") == spark_path("file:/a%2520b?") == "file:///a%20b?"
    assert (spark_path("dbfs:/a"), spark_path("hdfs:/a")) == ("dbfs:/a", "hdfs:///a")
    with pytest.raises(ArgumentError, match="take no login or options"):
        spark_path(f"s3://bucket/a{S3_OPTIONS}")


@given(st.text("ab%20F?=#[]é :@", min_size=1, max_size=8))
def test_a_name_survives_joining_and_splitting(name):
    for folder in ("/a", "file:///a", f"s3://key:secret@bucket/a{S3_OPTIONS}"):
        joined = locations.join(folder, name)
        assert locations.split(joined) == (folder, name)
        assert filesystems.resolve(joined)[1].endswith(f"/a/{name}")


def serving(content_for, *, ranges=False, length=True):
    def answer(handler):
        content, status = content_for(handler), 200
        if isinstance(content, int):
            return handler.send_error(content)
        if ranges and (wanted := handler.headers["Range"]):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            content, status = content[first : last + 1], 206
        handler.send_response(status)
        if length:
            handler.send_header("Content-Length", len(content))
        handler.end_headers()
        return handler.command == "HEAD" or handler.wfile.write(content)

    return web_server(answer)


@pytest.mark.parametrize(("ranges", "length"), [(True, True), (False, True), (False, False)])
def test_any_web_server(ranges, length):
    table = pa.table({"id": range(30_000)})
    pq.write_table(table, parquet := io.BytesIO())
    text = "id\n" + "".join(f"{n}\n" for n in range(30_000))
    files = {"/a.parquet": parquet.getvalue(), "/a%20b.csv.gz": gzip.compress(text.encode())}
    with serving(lambda asked: files.get(asked.path, 404), ranges=ranges, length=length) as site:
        assert TabularDataset.from_parquet_files(f"{site}/a.parquet").to_arrow() == table
        assert TabularDataset.from_delimited_files(f"{site}/a b.csv.gz").to_arrow() == table
        assert storage.read_bytes(f"{site}/a.parquet") == files["/a.parquet"]
        assert FileDataset.from_files(f"{site}/a.parquet").size == len(files["/a.parquet"])
        with pytest.raises(StorageError, match="There is no file at"):
            TabularDataset.from_delimited_files(f"{site}/b.csv?month=1")


def test_web_addresses_that_differ_in_their_query(tmp_path):
    def month(asked):
        return b"month\n" + f"{parse_qs(urlsplit(asked.path).query)['month'][0]}\n".encode() * 3

    catalog, expected = Catalog(tmp_path / "catalog.db"), [1] * 3 + [2] * 3 + [3] * 3
    with serving(month) as site:
        urls = [f"{site}/a@b/rows.csv?month={n}&api_key=hunter2" for n in (1, 2, 3)]
        dataset, files = TabularDataset.from_delimited_files(urls), FileDataset.from_files(urls)
        assert dataset.to_arrow()["month"].to_pylist() == expected
        assert files.paths == urls
        assert "hunter2" not in files._repr_html_() + repr(dataset.reference.files)
        assert len(set(map(Path.read_bytes, files.download(tmp_path / "copies")))) == 3
        with pytest.warns(OrcalikeWarning, match="without its login"):
            catalog.register("a", dataset)
        catalog.register("b", dataset, upload_to=tmp_path / "uploads")
        for name in "ab":
            assert catalog.get(name).to_arrow()["month"].to_pylist() == expected
        assert b"hunter2" not in catalog.path.read_bytes()
        signed = TabularDataset.from_delimited_files([f"{site}/?month=1&key={n}" for n in "ab"])
        with pytest.raises(ArgumentError, match="differ only in what looks like credentials"):
            catalog.register("c", signed)


def test_a_busy_server_is_asked_again_and_a_refusal_is_told(monkeypatch):
    asked = collections.Counter()

    def content_for(request):
        asked[request.path] += 1
        return {"/locked": 403, "/down": 503}.get(request.path) or (
            503 if asked[request.path] in (1, 2, 7, 12) else b"a\n1\n"
        )

    with serving(content_for) as site:
        assert TabularDataset.from_delimited_files(f"{site}/a").to_arrow()["a"].to_pylist() == [1]
        assert asked["/a"] > 12
        with pytest.raises(StorageError, match="403"):
            TabularDataset.from_delimited_files(f"{site}/locked")
        assert asked["/locked"] == 2  # HEAD, and then GET
        monkeypatch.setattr(retries, "_OUTAGE_S", 1)
        with pytest.raises(StorageError, match="503"):
            TabularDataset.from_delimited_files(f"{site}/down")


def test_a_file_that_changes_during_an_outage_is_not_spliced():
    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise ConnectionResetError

    versions = iter([pa.PythonFile(Failing(b"old"), "r"), pa.BufferReader(b"newer")])
    with pytest.raises(OSError, match="changed while it was being read"):
        retries.ResumingReader(versions.__next__, retries.patiently).read()
