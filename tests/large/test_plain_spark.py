import pytest


@pytest.mark.slow
def test_a_dataframe_of_a_session_that_raydp_did_not_start(run_program):
    run_program(
        """
        import os, pathlib, sys
        import pytest
        import orcalike
        from large.rows import *
        from orcalike.cluster.context import engine_environment
        from pyspark.ml.functions import array_to_vector
        from pyspark.sql import SparkSession
        from quick_spark import QUICK_SPARK

        os.environ.update(engine_environment(), SPARK_LOCAL_IP="127.0.0.1")
        builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", False)
        spark = builder.config(map=QUICK_SPARK).getOrCreate()
        df = spark.range(0, 300, 1, 12).selectExpr("id", f"array_repeat(id % {MODULUS}, 3) payload")
        df = df.withColumn("payload", array_to_vector("payload"))
        context = orcalike.init(staging_dir="my staging")
        assert context.spark is spark

        est = trained_on_every_row_once(df, 300, 3, workers=1)
        result = est.predict(df).select("id", "prediction").toPandas()
        assert_predicted_once(result["id"], result["prediction"], 300)
        with pytest.raises(orcalike.DataError, match="Column 'id' has a null"):
            est.fit(df.selectExpr("nullif(id, 7) id", "payload"))
        assert os.listdir("my staging") == []

        lasting = orcalike.make_spark_converter(df, "kept")
        orcalike.make_spark_converter(df)
        orcalike.shutdown()
        assert os.listdir("my staging") == []
        assert spark.range(3).count() == 3
        gateway = spark.sparkContext._gateway
        spark.stop()
        gateway.proc.stdin.close()
        gateway.proc.wait()
        """
    )
    # In a later program, without Spark or Ray.
    run_program(
        """
        import orcalike

        with orcalike.make_spark_converter(None, "kept").make_tf_dataset(500, num_epochs=1) as rows:
            assert [batch.id.numpy().tolist() for batch in rows] == [list(range(300))]
        """
    )
