import pytest
from large.rows import MODULUS, trained_on_every_row_once


@pytest.mark.slow
@pytest.mark.timeout(800)
def test_one_spark_partition_of_over_two_gigabytes(spark):
    rows, width = 2100, 262_144  # 1 MiB a row
    payload = f"array_repeat(float(id % {MODULUS}), {width}) payload"
    df = spark.range(0, rows, 1, 1).selectExpr("id", payload)
    trained_on_every_row_once(df, rows, width, epochs=1, batch_size=32)
