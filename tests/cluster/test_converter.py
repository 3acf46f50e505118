"""`make_spark_converter`, for people who come from Petastorm."""

import numpy as np
import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F
from support import assert_same_weights, estimator, plain_twin, regressor

import orcalike
from orcalike import make_spark_converter


@pytest.fixture(scope="module")
def df(spark):
    features = array_to_vector(F.array(*[F.sin(F.col("id") * n) for n in range(1, 5)]))
    return spark.range(0, 50, 1, 3).select("id", features.alias("features"), F.cos("id").alias("y"))


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_batches_are_named_tuples_that_plain_fit_accepts(df):
    converter = make_spark_converter(df)
    est = estimator(regressor)
    plain = plain_twin(est, regressor)
    with converter.make_tf_dataset(batch_size=8) as endless:
        pairs = endless.map(lambda batch: (batch.features, batch.y))
        assert [(tuple(spec.shape), spec.dtype) for spec in pairs.element_spec] == [
            ((None, 4), "float32"),
            ((None,), "float32"),
        ]
        plain.fit(pairs, epochs=2, steps_per_epoch=7, verbose=0)
    est.fit(converter, 2, 8, label_cols="y", shuffle=False, verbose=0)
    assert len(converter) == 50
    assert_same_weights(est, plain)

    def ids(**options):
        with converter.make_tf_dataset(num_epochs=1, **options) as dataset:
            return np.concatenate([batch.id for batch in dataset]).tolist()

    shards = [ids(cur_shard=shard, shard_count=4) for shard in range(4)]
    assert [n for shard in shards for n in shard] == list(range(50))
    assert {len(shard) for shard in shards} == {12, 13}
    shuffled = ids(shuffling_queue_capacity=50)
    assert shuffled != sorted(shuffled) == list(range(50))

    converter.delete()
    with pytest.raises(orcalike.DataError, match="are gone"):
        est.fit(converter)


def test_a_path_is_reused_only_for_the_same_rows(df, tmp_path):
    (tmp_path / "mine.txt").write_text("not the converter's")
    make_spark_converter(df, tmp_path)
    written = files_in(tmp_path)
    assert len(make_spark_converter(df, tmp_path)) == len(make_spark_converter(None, tmp_path))
    assert files_in(tmp_path) == written

    changed = make_spark_converter(df.withColumn("id", F.col("id") + 1), tmp_path)
    with changed.make_tf_dataset() as dataset:
        assert int(next(iter(dataset)).id[0]) == 1
    assert len(list(tmp_path.glob("rows-*"))) == 1
    changed.delete()
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
    with pytest.raises(orcalike.StorageError, match="no converter in"):
        make_spark_converter(None, tmp_path)
