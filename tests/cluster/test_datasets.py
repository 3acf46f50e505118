"""Delta and Iceberg tables in training, and datasets beside Spark's own reader."""

import datetime
import decimal
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lakehouse import CURRENT_IDS, changed_delta_table, changed_iceberg_table
from pyspark.sql import functions as F
from support import estimator, visit_counter, visits

from orcalike import tracking
from orcalike.datasets import TabularDataset


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_table_trains_on_exactly_the_rows_of_its_version(kind, tmp_path):
    read = getattr(TabularDataset, f"from_{kind}")
    table = {"delta": changed_delta_table, "iceberg": changed_iceberg_table}[kind](tmp_path)
    first = 0 if kind == "delta" else table.snapshots()[0].snapshot_id
    for version, ids in [(None, CURRENT_IDS), (first, list(range(24)))]:
        est = estimator(visit_counter, config={"ids": 110}, experiment=kind)
        history = est.fit(read(table, version), 1, 8, label_cols="id", verbose=0)
        assert visits(est) == [ids.count(n) for n in range(110)]

        (origin,) = tracking.get_run(history.run_id).datasets
        assert origin.format == kind
        again = read(origin.name, origin.version).to_spark().select("id").collect()
        assert sorted(row.id for row in again) == ids


@pytest.fixture
def new_york(spark):
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    yield
    spark.conf.unset("spark.sql.session.timeZone")


def shown(df):
    return [
        tuple(row) for row in df.select([F.col(x).cast("string") for x in df.columns]).collect()
    ]


def test_sparks_own_timestamps_read_as_spark_shows_them(spark, new_york, tmp_path):
    times = "VALUES (TIMESTAMP '9999-12-31 00:00:00'), (TIMESTAMP '2026-01-01 12:00:00') AS t(t)"
    df = spark.sql(f"SELECT t, array(t) a, CAST(t AS TIMESTAMP_NTZ) wall FROM {times}")
    df.coalesce(1).write.parquet(folder := str(tmp_path / "out"))
    ours, theirs = TabularDataset.from_parquet_files(folder), spark.read.parquet(folder)
    assert ours.to_spark().dtypes == theirs.dtypes
    assert shown(ours.to_spark()) == shown(theirs)
    assert shown(theirs)[0][0] == "9999-12-31 00:00:00"
    assert ours.to_arrow()["t"][0].as_py() == datetime.datetime(
        9999, 12, 31, 5, tzinfo=datetime.UTC
    )


def test_arrows_other_types_become_the_nearest_of_sparks(spark, tmp_path):
    key, noon = uuid.UUID(int=2**100), datetime.time(12, 30, 5)
    keys = pa.array([key.bytes, None], pa.uuid())
    columns = {
        "time": (pa.array([noon, None], pa.time64("us")), "12:30:05.000000"),
        "uuid": (keys, str(key)),
        "uuids": (pa.ListArray.from_arrays([0, None, 2], keys), [str(key), None]),
        "fixed": (pa.array([b"ab", None], pa.binary(2)), b"ab"),
        "view": (pa.array(["a", None], pa.string_view()), "a"),
        "wide": (pa.array([1, None], pa.decimal256(50, 1)), "1.0"),
        "narrow": (pa.array([1, None], pa.decimal256(5, 1)), decimal.Decimal(1)),
        "nanos": (
            pa.array([1999, None], pa.timestamp("ns")),
            datetime.datetime(1970, 1, 1, 0, 0, 0, 1),
        ),
        "map": (pa.array([{"a": 1}, None], pa.map_(pa.large_string(), pa.uint8())), {"a": 1}),
    }
    pq.write_table(pa.table({n: x for n, (x, _) in columns.items()}), tmp_path / "a.parquet")
    first, second = TabularDataset.from_parquet_files(tmp_path).to_spark().collect()
    assert first.asDict() == {name: expected for name, (_, expected) in columns.items()}
    assert set(second) == {None}
