"""`validation_split` and `class_weight="balanced"` on the real engines."""

import numpy as np
import pandas as pd
from support import estimator, visit_counter, visits

from orcalike.data.batches import materialize
from orcalike.datasets import TabularDataset


def visits_after_split(data):
    est = estimator(visit_counter, config={"ids": 200})
    options = {"validation_split": 0.25, "class_weight": "balanced", "verbose": 0}
    assert "val_loss" in est.fit(data, batch_size=64, **options)
    return np.array(visits(est))


def test_any_partitioning_gives_one_split_from_one_pass(spark, tmp_path, monkeypatch):
    def noting(batches):
        with open(tmp_path / "reads", "a") as reads:
            reads.write("x")
        yield from batches

    df = spark.range(0, 200, 1, 2).selectExpr("id", "int(id % 10 = 0) label")
    seen, is_rare = visits_after_split(df.mapInArrow(noting, df.schema)), np.arange(200) % 10 == 0
    assert (tmp_path / "reads").read_text() == "xx"  # once for each partition
    assert np.count_nonzero(seen) == 150
    np.testing.assert_allclose([seen[is_rare].sum(), seen[~is_rare].sum()], 75, atol=0.1)
    np.testing.assert_array_equal(visits_after_split(df.repartition(3)), seen)

    # The same from files that are too large to store.
    monkeypatch.setattr(materialize, "_STORE_FRACTION", 0)
    rows = pd.DataFrame({"id": range(200), "label": is_rare.astype(int)})[::-1]
    rows.to_parquet(tmp_path / "rows.parquet", index=False, row_group_size=30)
    files = TabularDataset.from_parquet_files(tmp_path / "rows.parquet")
    np.testing.assert_array_equal(visits_after_split(files), seen)
