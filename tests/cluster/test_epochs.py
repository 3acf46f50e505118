"""An epoch is every row once, however the data is laid out."""

import numpy as np
import pytest
from pyspark.sql import functions as F
from support import estimator, visit_counter, visits

LAYOUTS = {
    "one partition": lambda spark: spark.range(0, 100, 1, 1),
    "empty partitions": lambda spark: spark.range(0, 600, 1, 12).where("id < 50 or id >= 550"),
    "99% in one partition": lambda spark: spark.range(0, 99, 1, 1).union(spark.range(99, 100)),
    "fewer rows than workers": lambda spark: spark.range(1),
}


@pytest.fixture(scope="module")
def counter():
    return estimator(visit_counter, config={"ids": 600})


def new_visits(counter, data, **options):
    before = np.array(visits(counter))
    counter.fit(data, **{"batch_size": 16, "verbose": 0, **options})
    return np.round(visits(counter) - before).astype(int)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_row_once_whatever_the_partitions(spark, counter, layout):
    df = LAYOUTS[layout](spark).withColumn("label", F.lit(0.0))
    ids = [row.id for row in df.collect()]
    steps_before = int(counter.get_model().optimizer.iterations)

    seen = new_visits(counter, df, epochs=2)

    np.testing.assert_array_equal(seen, 2 * np.bincount(ids, minlength=600))
    steps = int(counter.get_model().optimizer.iterations) - steps_before
    assert steps == 2 * -(-len(ids) // 16)
