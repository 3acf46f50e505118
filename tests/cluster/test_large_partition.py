import numpy as np
import pytest
from support import estimator, visit_counter

ROWS, ROW_BYTES = 2100, 2**20


@pytest.mark.soak
def test_one_spark_partition_of_over_two_gigabytes(spark):
    def check_payload(batch):
        assert {len(payload) for payload in batch["payload"]} == {ROW_BYTES}
        return {"row": batch["id"]}

    payload = f"repeat(lpad(string(id), 1024), {ROW_BYTES // 1024}) payload"
    df = spark.range(0, ROWS, 1, 1).selectExpr("id", payload)
    est = estimator(visit_counter, config={"ids": ROWS}, transform=check_payload)
    est.fit(df, batch_size=32, feature_cols="row", label_cols="id", verbose=0)
    np.testing.assert_allclose(est.get_model().get_weights()[0], -1, atol=1e-4)
