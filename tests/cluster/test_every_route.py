"""A row gives the same tensors and the same prediction by every route."""

import every_type
import mlflow
import numpy as np
import pyarrow as pa
import pytest
import ray
import tensorflow as tf
from every_type import FILLS, INPUTS, MADE, batch_of, config_for, creator, survives_pandas
from pyspark.ml import Pipeline, PipelineModel
from pyspark.sql.types import ArrayType, FloatType
from support import estimator

import orcalike
from orcalike import DataError, OrcalikeWarning, tracking
from orcalike.data.sources.spark.staging import staged
from orcalike.datasets import TabularDataset
from orcalike.ml import KerasRegressor

ZONE = "spark.sql.session.timeZone"
OLD_DATES = [f"spark.sql.parquet.{kind}RebaseModeInWrite" for kind in ("datetime", "int96")]


@pytest.fixture
def session(spark):
    mlflow.set_tracking_uri(tracking.tracking_uri())
    for name in OLD_DATES:
        spark.conf.set(name, "CORRECTED")
    yield spark
    for name in (ZONE, *OLD_DATES):
        spark.conf.unset(name)
    mlflow.set_tracking_uri(None)


@pytest.mark.parametrize(
    ("seed", "zone", "later_zone"),
    [
        (0, "America/Los_Angeles", "Asia/Tokyo"),
        pytest.param(1, "Asia/Kolkata", "UTC", marks=pytest.mark.soak),
        pytest.param(2, "UTC", "America/Los_Angeles", marks=pytest.mark.soak),
        pytest.param(3, "Europe/London", "America/Sao_Paulo", marks=pytest.mark.soak),
    ],
)
def test_every_route_gives_the_same_tensors_and_prediction(
    session, tmp_path, seed, zone, later_zone
):
    spark, rows = session, every_type.drawn_rows(seed, zone)
    config = config_for(INPUTS | MADE, shows=True)
    expected = creator(config)(batch_of(rows, config["inputs"])).numpy()
    for_pandas = [
        x["row"] for x in rows if survives_pandas(x, zone) and survives_pandas(x, later_zone)
    ]
    assert len(rows) / 4 < len(for_pandas) < len(rows)

    spark.conf.set(ZONE, zone)
    schema = every_type.schema(spark).add("expected", ArrayType(FloatType()))
    labelled = [row | {"expected": y.tolist()} for row, y in zip(rows, expected, strict=True)]
    df = spark.createDataFrame(labelled, schema).coalesce(1).cache()
    df.write.parquet(folder := str(tmp_path / "rows"))
    # Spark writes an interval as a bare number.
    files = TabularDataset.from_parquet_files(folder, column_types={"wait": "duration[us]"})
    arrow = files.to_arrow()
    frame = df.where(df.row.isin(for_pandas)).toPandas()

    # The labels are the bits that are expected, so the loss shows what the workers' tensors are.
    options = {"config": config, "fill_nulls": FILLS, "transform": every_type.transform}
    est = estimator(creator, **options)
    history = est.fit(df, 1, 16, label_cols="label", validation_data=frame, verbose=0)
    assert (history["loss"], history["val_loss"]) == ([0], [0])
    for data in (arrow, files, ray.data.from_pandas(frame)):
        assert est.evaluate(data, verbose=0)["loss"] == 0
    context = orcalike.init()
    # This is the way from a Spark outside Ray.
    with staged(df.select("wait"), context.settings, context.scratch) as parts:
        waits = pa.concat_tables(table for read, _ in parts for table in read())
    assert waits["wait"].to_pylist() == [row["wait"] for row in rows]
    swapped = arrow.set_column(arrow.schema.get_field_index("id"), "id", arrow["id"][::-1])
    assert est.evaluate(swapped, verbose=0)["loss"] >= 1

    # From here on, the rows have no label, and Spark is in another zone.
    spark.conf.set(ZONE, later_zone)
    new, new_frame = df.drop("expected"), frame.drop(columns="expected")
    new_files, new_arrow = files.drop_columns("expected"), arrow.drop_columns("expected")
    first = np.array(est.predict(new_arrow)["prediction"].to_pylist())
    np.testing.assert_array_equal(first[:, 1:-4], expected[:, 1:-4])
    np.testing.assert_allclose(first[:, 0], expected[:, 0], rtol=1e-5)

    def check(route, numbers, outputs):
        outputs, wanted = np.array(list(outputs)), first[list(numbers)]
        assert len(wanted), route
        np.testing.assert_array_equal(outputs[:, 1:], wanted[:, 1:], route)
        np.testing.assert_allclose(outputs[:, 0], wanted[:, 0], rtol=1e-5, err_msg=route)

    def check_rows(route, scored):
        check(route, [row["row"] for row in scored], [row["prediction"] for row in scored])

    def check_df(route, scored):
        check_rows(route, scored.select("row", "prediction").collect())

    check("pandas", for_pandas, est.predict(new_frame)["prediction"])
    for number in range(len(rows)):
        check(
            "a row alone",
            [number],
            est.predict(new_arrow.slice(number, 1))["prediction"].to_pylist(),
        )
    for route, data in [
        ("Ray", ray.data.from_arrow(new_arrow)),
        ("Ray from pandas", ray.data.from_pandas(new_frame)),
        ("files", new_files),
    ]:
        check_rows(route, est.predict(data).select_columns(["row", "prediction"]).take_all())
    check_df("Spark", est.predict(new))
    with pytest.raises(DataError, match=r"rounded its large integers|twice or never"):
        est.predict(new.toPandas())

    function, uri = est.as_udf(), est.register("every-route").uri
    served = mlflow.pyfunc.load_model(uri)
    arguments = served.metadata.signature.inputs.required_input_names()
    check_df("as_udf", new.select("row", function(*arguments).alias("prediction")))
    spark.udf.register("score", function)
    query = f"SELECT row, score({', '.join(arguments)}) prediction FROM {{new}}"
    check_df("SQL", spark.sql(query, new=new))
    stream = est.predict(spark.readStream.schema(new.schema).parquet(folder))
    writer = stream.select("row", "prediction").writeStream.format("memory").queryName("routes")
    assert writer.trigger(availableNow=True).start().awaitTermination(120)
    check_df("a stream", spark.table("routes"))

    check("pyfunc", for_pandas, served.predict(new_frame))
    check("pyfunc, exact", range(len(rows)), served.predict(new_files.to_pandas()))
    for position, number in enumerate(for_pandas[:8]):
        check(
            "pyfunc, a row alone",
            [number],
            served.predict(new_frame.iloc[[position]].infer_objects()),
        )
    by_mlflow = mlflow.pyfunc.spark_udf(spark, uri)(*arguments).alias("prediction")
    check_df("spark_udf", new.where(new.row.isin(for_pandas)).select("row", by_mlflow))

    with pytest.warns(OrcalikeWarning, match="not in the exported model"):
        est.export(tmp_path / "export")
    loaded = tf.saved_model.load(tmp_path / "export")
    exported = loaded.serve(batch_of(rows, config["inputs"]))
    np.testing.assert_array_equal(exported["prediction"][:, 1:], expected[:, 1:])

    # A stage has no transform, and one number as its output.
    config = config_for(INPUTS, shows=False)
    stage = KerasRegressor(model_creator=creator, config=config, fill_nulls=FILLS, num_workers=2)
    stage.setParams(featuresCol={name: name for name in INPUTS}, labelCol="tiny")
    Pipeline(stages=[stage]).fit(df).save(path := str(tmp_path / "pipeline"))
    scored = PipelineModel.load(path).transform(new).orderBy("row").select("prediction").collect()
    totals = creator(config)(batch_of(rows, INPUTS)).numpy()
    np.testing.assert_allclose(scored, totals, rtol=1e-6)
    df.unpersist()
