"""XShards, their readers and their transformers."""

import operator

import numpy as np
import pandas as pd
import pytest
from lakehouse import changed_delta_table
from pandas.testing import assert_frame_equal
from pyspark.ml.linalg import Vectors
from sklearn import preprocessing

from orcalike import DataError, StorageError
from orcalike.compat import OrcaContext
from orcalike.compat.data import SharedValue, SparkXShards, XShards, spark_df_to_ray_dataset
from orcalike.compat.data.file import (
    get_remote_file_to_local,
    is_local_path,
    put_local_file_to_remote,
)
from orcalike.compat.data.pandas import read_csv, read_json, read_parquet
from orcalike.compat.data.tf.data import Dataset
from orcalike.compat.data.transformer import (
    MinMaxScaler,
    StandardScaler,
    StringIndex,
    StringIndexer,
)
from orcalike.compat.data.utils import spark_df_to_pd_sparkxshards
from orcalike.compat.ray import OrcaRayContext

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]

TABLE = pd.DataFrame(
    {"id": [3, 1, 2, 1, 5], "city": ["b", "a", None, "b", "c"], "size": [1.5, 2, 4, np.nan, 8]}
)


def shards_of(*frames):
    return SparkXShards(OrcaContext.get_spark_context().parallelize(frames, len(frames)))


def whole(shards):
    return pd.concat(shards.collect(), ignore_index=True)


@pytest.fixture
def table():
    return shards_of(TABLE[:3], TABLE[3:])


def test_any_type_of_shard(tmp_path):
    x = np.arange(14).reshape(7, 2)
    shards = XShards.partition({"x": (x, x[:, 0]), "y": x[:, 1]}, 2)
    assert (shards.num_partitions(), len(shards), len(shards["y"])) == (2, 4, 7)
    assert (shards.is_cached(), shards["y"].is_cached()) == (True, False)
    assert shards.first()["x"][1].tolist() == [0, 2, 4, 6]

    def add_in_place(shard, shared):
        shard["y"] += shared.value
        return shard["y"][:1], shard["y"][1:]

    shared = SharedValue(100)
    heads, tails = shards.cache().transform_shard(add_in_place, shared).split()
    assert (shards.is_cached(), shards.take(1)[0]["y"][0]) == (True, 1)
    pairs = heads.zip(tails).save_pickle(str(tmp_path / "pairs"))
    loaded = XShards.load_pickle(str(tmp_path / "pairs")).collect()
    assert sorted(np.concatenate([*loaded[0], *loaded[1]])) == list(range(101, 114, 2))
    assert (heads.is_cached(), pairs.uncache().is_cached()) == (False, False)
    shared.unpersist()
    thirds = shards.repartition(3).collect()
    assert [one["y"].tolist() for one in thirds] == [[1, 3], [5, 7], [9, 11, 13]]
    assert shards.split() == [shards]


def test_lazy_shards_whole_shards_and_errors():
    rdd = OrcaContext.get_spark_context().parallelize([([1, 2], 0), ([3, 4], 1)], 1)
    (stacked,) = SparkXShards(rdd).stack_feature_labels().collect()
    assert (stacked["x"].tolist(), stacked["y"].dtype) == ([[1, 2], [3, 4]], "float32")
    assert sorted(shards_of(1, 2).repartition(1).collect()) == [1, 2]
    failing = SparkXShards.lazy(rdd).to_lazy().transform_shard(operator.truediv, 0)
    with pytest.raises(RuntimeError, match="unsupported operand"):
        failing.compute()
    for data, count in ((np.zeros(2), 3), ((np.zeros(2), np.zeros(3)), 1)):
        with pytest.raises(RuntimeError, match="rows"):
            XShards.partition(data, count)


def test_settings_and_what_is_not_covered(spark, monkeypatch):
    assert OrcaContext.get_spark_session() is spark
    assert (OrcaRayContext.get().num_ray_nodes, OrcaContext.barrier_mode) == (1, True)
    monkeypatch.setattr(OrcaContext, "_eager_mode", False)
    assert shards_of(1).transform_shard(operator.truediv, 0).is_cached()  # and has not failed yet
    with pytest.raises(RuntimeError, match="no Friesian"):
        Dataset.from_feature_table(None)


def test_pandas_methods(table):
    assert table.get_schema()["columns"] == ["id", "city", "size"]
    assert shards_of(1).get_schema() is None
    assert_frame_equal(table.head(2), TABLE[:2])
    assert_frame_equal(whole(table.select("id")), TABLE[["id"]])
    assert table["id"].unique().tolist() == [3, 1, 2, 5]
    assert table.get_null_sum().values.tolist() == [["id", 0], ["city", 1], ["size", 1]]
    assert len(table.sample(2, replace=True, random_state=0)) == 10
    first = table.assembleFeatureLabelCols(["id", "size"], ["id"]).first()
    assert (first["x"].tolist(), first["y"].shape) == ([[3, 1.5], [1, 2], [2, 4]], (3, 1))
    with pytest.raises(RuntimeError, match="Did you mean 'city'"):
        table.select(["cty"])
    with pytest.raises(RuntimeError, match=r"to_spark_df\(\).groupBy"):
        table.group_by("id")


def test_methods_that_move_rows(table):
    assert table.to_spark_df().collect()[2:4] == [(2, None, 4.0), (1, "b", None)]
    assert whole(table.sort_values("id", ascending=False))["id"].tolist() == [5, 3, 2, 1, 1]
    regions = shards_of(pd.DataFrame({"region": ["north"], "city": ["b"]}))
    merged = whole(table.merge(regions, on="city")).sort_values("id")
    assert list(merged) == ["city", "id", "size", "region"]
    assert merged["id"].tolist() == [1, 3]
    mixed = shards_of(pd.DataFrame({"k": range(9)}), pd.DataFrame({"k": [*range(9), None]}))
    groups = [set(frame["k"].dropna()) for frame in mixed.partition_by("k", 3).collect()]
    assert (len(groups), sum(map(len, groups))) == (3, 9)


def test_from_spark(spark):
    rows = [(2**60 + 1, Vectors.sparse(2, {1: 3}), "a.b"), (None, Vectors.dense(1, 2), "c")]
    df = spark.createDataFrame(rows, ["id", "v", "x.y"]).coalesce(1)
    frame = spark_df_to_pd_sparkxshards(df, index_col="x.y").first()
    assert (frame["id"]["a.b"], frame["v"]["a.b"].tolist()) == (2**60 + 1, [0, 3])
    assert frame["v"]["c"].dtype == "float32"
    dataset = spark_df_to_ray_dataset(spark.range(0, 50, 1, 3))
    assert [row["id"] for row in dataset.take_all()] == list(range(50))


def test_csv(tmp_path, request):
    for number in (1, 2):
        text = f'zip,name,price\r\n0{number},"Müller ""Z""\nLee",{number}.10\r\n'
        (tmp_path / f"{number}.csv").write_bytes(text.encode("cp1252"))
    shards = read_csv(str(tmp_path), dtype={2: str})
    assert shards.num_partitions() == 2
    assert whole(shards).values.tolist()[1] == ["02", 'Müller "Z"\nLee', "2.10"]
    picked = read_csv(str(tmp_path), header=0, usecols=[2, 0], names=["a", "b"], index_col=0)
    assert picked.first().to_dict() == {"b": {"01": 1.1}}

    (odd := tmp_path / "odd.dat").write_text("# note\n1::007::NA\n2::008::5\n")
    options = {"sep": "::", "comment": "#", "nullValue": "NA", "header": None}
    by_spark = whole(read_csv(str(odd), dtype={"1": "str"}, **options))
    assert by_spark.fillna(-1).to_dict("list") == {"0": [1, 2], "1": ["007", "008"], "2": [-1, 5]}
    with pytest.raises(RuntimeError, match="Did you mean 'price'"):
        read_csv(str(tmp_path), usecols=["prize"])

    request.addfinalizer(lambda: setattr(OrcaContext, "pandas_read_backend", "spark"))
    OrcaContext.pandas_read_backend = "Pandas"
    column = read_csv(str(tmp_path / "*.csv"), encoding="cp1252", usecols=["price"], squeeze=True)
    assert whole(column).tolist() == [1.1, 2.1]


def test_json_parquet_and_the_file_helpers(tmp_path):
    TABLE.to_json(tmp_path / "rows.json", orient="records", lines=True)
    put_local_file_to_remote(str(tmp_path / "rows.json"), "memory://helpers/")
    get_remote_file_to_local("memory://helpers/rows.json", back := str(tmp_path / "back.json"))
    assert (is_local_path(back), is_local_path("hdfs://a/b")) == (True, False)
    assert_frame_equal(whole(read_json(back)), TABLE[["city", "id", "size"]])
    TABLE.astype({"id": "int32"}).to_parquet(path := str(tmp_path / "rows.parquet"))
    assert_frame_equal(whole(read_parquet(path, columns=["size", "id"])), TABLE[["size", "id"]])
    with pytest.raises(RuntimeError, match="no single file"):
        get_remote_file_to_local("memory://helpers/absent", back)


def test_string_indexer(table):
    indexer = StringIndexer("id")
    with pytest.raises(RuntimeError, match="fit_transform"):
        indexer.transform(table)
    indexer.setInputCol(["city", "id"])
    indexed = whole(indexer.fit_transform(table)).fillna(0)
    assert list(indexed) == ["size", "city", "id"]
    assert indexed[["city", "id"]].T.values.tolist() == [[1, 2, 0, 1, 3], [3, 1, 2, 1, 4]]
    unseen = indexer.transform(shards_of(pd.DataFrame({"city": ["c", "z"], "id": [1, 1]})))
    assert unseen.first()["city"].fillna(0).tolist() == [3, 0]
    copy = StringIndex(StringIndex.from_dict(indexer.indices[0].to_dict(), "city").df, "city")
    assert copy.to_dict() == {"b": 1, "a": 2, "c": 3}


def test_scalers_use_the_statistics_of_all_shards(table):
    frame = pd.DataFrame({"a": [1.0, 2, 4, 8, 9], "same": 0.1})
    shards = shards_of(frame[:2], frame[2:2], frame[2:]).cache()

    def scaled(scaler):
        scaler.setInputOutputCol(["a", "same"], "out")
        return np.stack(whole(scaler.fit_transform(shards))["out"])

    expected = np.c_[preprocessing.minmax_scale(frame["a"], (-1, 3)), [1] * 5]
    np.testing.assert_allclose(scaled(MinMaxScaler(-1, 3)), expected, rtol=1e-6)
    expected = np.c_[frame["a"] / frame["a"].std(), [0] * 5]
    np.testing.assert_allclose(scaled(StandardScaler()), expected, rtol=1e-6)
    np.testing.assert_allclose(scaled(StandardScaler(True)), expected - expected.mean(0), atol=1e-6)
    with pytest.raises(RuntimeError, match="'size' has a null"):
        MinMaxScaler(inputCol="size", outputCol="out").fit_transform(table)


def test_the_readers_give_no_wrong_rows(tmp_path):
    delta = changed_delta_table(tmp_path / "delta")
    for read in (read_parquet, read_csv, read_json):
        with pytest.raises(DataError, match="is a Delta table"):
            read(delta)
    with pytest.raises(StorageError, match="hadoop-aws"):
        read_parquet("nosuch://bucket/rows")
    path = tmp_path / "größe #1.csv"
    for content, options in [
        ("text,,\nhi,1,2\nho,3,4\n", {}),
        ("a::b::c\nhi::1::2\nho::3::4\n", {"sep": "::"}),
        ("a b c\nhi   1 2\nho\t3 4\n", {"sep": r"\s+"}),
        ("a\tb\tc\nhi\t1\t2\nho\t3\t4\n", {"sep": r"\t"}),
        ("|Title\nhi, 1, 2\nho, 3, 4\n", {"header": None}),
    ]:
        path.write_text(content)
        assert whole(read_csv(path.as_uri(), **options)).to_numpy().tolist() == [
            ["hi", 1, 2],
            ["ho", 3, 4],
        ]
