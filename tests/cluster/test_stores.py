"""Local disk, SeaweedFS for S3, Azurite, and an emulator of Google Cloud Storage."""

import threading
import time

import deltalake
import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from lakehouse import iceberg_table
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F
from stores import Store
from support import assert_same_weights, classified_rows, estimator, plain_twin, regressor

from orcalike import DataError, Estimator, StorageError, make_spark_converter
from orcalike.datasets import FileDataset, TabularDataset
from orcalike.datasets.formats import iceberg, scanning
from orcalike.io import filesystems, locations, storage

pytestmark = pytest.mark.slow

ODD = "größe #1 [old]"
X = classified_rows(40)[0]
Y = X.sum(axis=1)


@pytest.fixture(scope="module", params=["local", "s3", "azure", "gcs"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "local":
        yield type("Disk", (), {"uri": staticmethod(f"file:{folder}/{{}}".format)})
        return
    with Store(request.param, folder) as store:
        yield store


@pytest.fixture
def at(server, request):
    return lambda path: server.uri(f"{request.node.originalname}/{ODD}/{path}")


@pytest.fixture
def remote(server):
    if not isinstance(server, Store):
        pytest.skip("a disk has no server")
    return server


def write_table(location, table):
    with storage.replacing(location) as stream:
        pq.write_table(table, stream)


def test_save_load_resume_export_a_glob_and_a_dataset(at, tmp_path):
    for day, rows in enumerate(np.split(np.arange(40), 4)):
        table = pa.table({"features": list(X[rows]), "label": Y[rows]})
        write_table(at(f"rows/day={day}/part.parquet"), table)
    write_table(at("rows/draft/part.parquet"), table)
    dataset = TabularDataset.from_parquet_files(at("rows/day=*"))
    assert dataset.to_arrow()["day"].to_pylist() == np.repeat(range(4), 10).tolist()
    assert len(FileDataset.from_files(at("rows/day=?/*.parquet"))) == 4

    first = estimator(regressor, model_dir=at("run"))
    plain = plain_twin(first, regressor)
    plain.fit(X, Y, batch_size=8, epochs=3, shuffle=False, verbose=0)
    options = {"batch_size": 8, "shuffle": False, "verbose": 0}
    first.fit(dataset, 2, **options)
    est, log = estimator(regressor, model_dir=at("run")), keras.callbacks.CSVLogger(at("log 1.csv"))
    est.fit(dataset, 3, resume=True, callbacks=[log], **options)
    assert_same_weights(est, plain)
    assert [line[:2] for line in storage.read_bytes(at("log 1.csv")).splitlines()] == [b"ep", b"2,"]

    for model in (first, est):  # the second replaces the first
        model.save(at("models/model.keras"))
    assert_same_weights(Estimator.load(at("models/model.keras")), plain)
    assert storage.names_in(at("models")) == ["model.keras"]

    est.export(at("served/1"))
    FileDataset.from_files(at("served/1")).download(tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    served = loaded.serve({"features": X})["prediction"]
    np.testing.assert_allclose(served, plain.predict(X, verbose=0)[:, 0], atol=1e-5)
    with pytest.raises(StorageError, match="holds '1', and an export would replace"):
        est.export(at("served"))


def test_a_file_is_whole_while_it_is_replaced_and_after_a_failure(at):
    old, new, seen, done = b"old", bytes(12 * 2**20), set(), threading.Event()
    storage.write_bytes(at("model"), old)
    with pytest.raises(KeyboardInterrupt), storage.replacing(at("model")) as stream:
        stream.write(new)
        raise KeyboardInterrupt
    filesystem, path = filesystems.resolve(at("model"))

    names = set()

    def watch():
        while not done.wait(0.002):
            seen.add(filesystem.get_file_info(path).size)
            names.update(storage.names_in(at("")))

    assert storage.read_bytes(at("model")) == old
    (watcher := threading.Thread(target=watch)).start()
    storage.write_bytes(at("model"), new)
    done.set()
    watcher.join()
    assert seen <= {len(old), len(new)}
    # S3 would move a draft by a copy, which stops at 5 GB.
    assert names == {"model"} or filesystem.type_name not in ("s3", "gcs")
    assert storage.read_bytes(at("model")) == new
    assert storage.names_in(at("")) == ["model"]


def test_a_large_file_is_read_in_parts(at, monkeypatch):
    monkeypatch.setattr(scanning, "_PART_BYTES", 10_000)
    monkeypatch.setattr(scanning, "_SCAN_ON_DRIVER_BYTES", 0)
    content = "id,text\n" + "".join(f'{n},"a\nb {n}"\n' for n in range(3000))
    storage.write_bytes(at("rows.csv"), content.encode())
    dataset = TabularDataset.from_delimited_files(at("rows.csv"))
    assert len(dataset._lazy_table.tasks) == 4
    assert dataset.to_ray().take_all() == [{"id": n, "text": f"a\nb {n}"} for n in range(3000)]


def test_a_delta_table(at, tmp_path):
    if at("").startswith("gs:"):
        pytest.skip("the emulator lacks the XML API, by which deltalake lists files")
    deltalake.write_deltalake(
        tmp_path, pa.table({"id": range(6), "by": ["a b", "c/d"] * 3}), partition_by="by"
    )
    deltalake.DeltaTable(tmp_path).delete("id = 3")
    storage.copy_into(locations.absolute(at("table")), tmp_path, last=())
    rows = TabularDataset.from_delta(at("table")).to_arrow().sort_by("id")
    assert rows.to_pydict() == {"id": [0, 1, 2, 4, 5], "by": ["a b", "c/d", "a b", "a b", "c/d"]}
    for path in ("table", "table/by=*"):
        with pytest.raises(DataError, match="is a Delta table"):
            TabularDataset.from_parquet_files(at(path))


class WritingFileIO(iceberg.FileIO):
    new_output = iceberg.FileIO.new_input


def test_an_iceberg_table(at, tmp_path):
    uri = locations.Uri.of(at("warehouse"))
    warehouse = f"{uri.scheme}://{uri.host}{uri.path}"
    access = {"py-io-impl": f"{__name__}.WritingFileIO", "orcalike.location": str(uri)}
    if uri.scheme == "file":  # where directories must be made
        access, warehouse = {}, str(tmp_path)
    table = iceberg_table(tmp_path, pa.table({"id": range(6)}), warehouse=warehouse, **access)
    table.delete("id = 3")
    metadata = locations.with_access_of(str(uri), table.metadata_location)
    assert TabularDataset.from_iceberg(metadata).to_ray().take_all() == [
        {"id": n} for n in (0, 1, 2, 4, 5)
    ]


def test_a_converter_needs_no_jars(at, spark):
    vectors = array_to_vector(F.array(F.sin("id"), F.cos("id"))).alias("a.b")
    df = spark.range(0, 50, 1, 3).select("id", vectors, F.timestamp_seconds("id").alias("time"))
    converter = make_spark_converter(df, at("clicks"))
    names = sorted(storage.names_in(at("clicks")))
    assert len(converter) == len(make_spark_converter(df, at("clicks"))) == 50
    assert sorted(storage.names_in(at("clicks"))) == names  # so it was reused
    ids = make_spark_converter(None, at("clicks")).as_source().head(["id"], 99)["id"]
    assert ids.to_pylist() == list(range(50))
    assert len(make_spark_converter(df.limit(0), at("none"))) == 0


@pytest.mark.soak
def test_reading_goes_on_after_an_outage(remote, at):
    content = "id,text\n" + "".join(f"{n},{'x' * 1000}\n" for n in range(9000))
    storage.write_bytes(at("rows.csv"), content.encode())
    tables = TabularDataset.from_delimited_files(at("rows.csv"))._lazy_table.tables()
    time.sleep(6 * at("").startswith("abfs"))  # Azurite saves its list of blobs every 5 s
    ids = next(tables)["id"].to_pylist()
    remote.stop()
    (restart := threading.Timer(12, remote.start)).start()  # the clients give up sooner
    try:
        ids += [n for table in tables for n in table["id"].to_pylist()]
    finally:
        restart.join()
    assert ids == list(range(9000))
