import runpy
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from pages import ROOT
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel
from pyspark.sql import DataFrameWriter
from quick_spark import QUICK_JVM
from sklearn.metrics import roc_auc_score
from spark_ml_checks import (
    X,
    Y,
    assembler,
    assert_a_search_is_saved_and_loaded,
    in_order,
    numbers,
    vectors,
)
from support import (
    SEED,
    assert_same_logs,
    assert_same_weights,
    classifier,
    estimator,
    plain_twin,
    regressor,
)

from orcalike import ArgumentError, DataError, ModelError
from orcalike.ml import KerasClassifier, KerasClassifierModel, KerasRegressor
from orcalike.runtime.ray import group

OPTIONS = {"num_workers": 2, "seed": SEED}
IN_THIS_PROCESS = OPTIONS | {"num_workers": 0}


@pytest.fixture(scope="module")
def df(spark):
    return assembler().transform(numbers(spark).coalesce(1))


def test_a_regressor_with_weights_and_validation_rows_trains_as_plain_keras(df, monkeypatch):
    plain = plain_twin(estimator(regressor), regressor)
    monkeypatch.delattr(group, "start_coordinator")  # so it has to use those warm workers
    stage = KerasRegressor(model_creator=regressor, epochs=2, shuffle=False, **OPTIONS)
    stage.setParams(callbacks=[stopping := keras.callbacks.EarlyStopping(patience=5)])
    stage.setWeightCol("weight").setValidationIndicatorCol("held").setPredictionCol("a.guess")
    rows = df.selectExpr("*", "1 + id % 3 weight", "id >= 70 held")
    model = stage.fit(rows, {stage.batch_size: 16})

    weights = 1.0 + np.arange(90) % 3
    held = {"validation_data": (X[70:], Y[70:], weights[70:]), "shuffle": False, "verbose": 0}
    history = plain.fit(X[:70], Y[:70], 16, 2, sample_weight=weights[:70], **held)
    assert_same_logs(model.history, history.history)
    assert_same_weights(model.estimator, plain)
    assert stopping.best == keras.callbacks.EarlyStopping().best  # ready for the next fold
    assert model.transform(df).dtypes == [*df.dtypes, ("a.guess", "double")]
    scored = model.transform(df, {stage.predictionCol: "prediction"})
    error = RegressionEvaluator(metricName="mse").evaluate(scored)
    assert error == pytest.approx(plain.evaluate(X, Y, verbose=0), rel=1e-5)


@pytest.mark.slow
def test_train_validation_split_in_parallel(spark, tmp_path):
    assert_a_search_is_saved_and_loaded(spark, tmp_path)


def test_one_unit_gives_two_classes_and_thresholds_move_the_prediction(df):
    def creator(config):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
        model.compile("sgd", "binary_crossentropy")
        return model

    stage = KerasClassifier(model_creator=creator, featuresCol=list("abcd"), **IN_THIS_PROCESS)
    with pytest.raises(DataError, match=r"has the value 2\.0"):
        stage.fit(df)
    two = df.withColumn("label", (df["label"] > 0).cast("double"))
    model = stage.fit(two)
    expected = model.estimator.get_model()(X).numpy()[:, 0]
    scored = model.setThresholds([0.7, 0.3]).transform(two).cache()
    np.testing.assert_allclose(
        vectors(scored, "probability").T, [1 - expected, expected], atol=1e-6
    )
    assert (model.numClasses, list(in_order(scored)["prediction"])) == (2, list(expected > 0.3))
    area = BinaryClassificationEvaluator().evaluate(scored)
    assert area == pytest.approx(roc_auc_score(Y > 0, expected))
    assert model.setRawPredictionCol("").transform(df).columns[-2:] == ["probability", "prediction"]
    with pytest.raises(ArgumentError, match="each of the 2 classes"):
        model.setThresholds([1.0]).transform(df)
    scored.unpersist()


def test_a_stage_learns_a_fill_from_its_training_rows(df):
    rows = df.selectExpr("if(id = 3, null, a) a", "b", "c", "d", "label", "id >= 70 held")
    stage = KerasRegressor(model_creator=regressor, fill_nulls={"a": "mean"}, **IN_THIS_PROCESS)
    model = stage.setFeaturesCol(list("abcd")).setValidationIndicatorCol("held").fit(rows)
    expected = np.delete(X[:70, 0], 3).astype(float).mean()
    assert model.estimator._store.rules.fills == {"a": pytest.approx(expected)}


def test_mistakes_surface_before_training(df):
    with pytest.raises(ArgumentError, match="Did you mean 'featuresCol'"):
        KerasClassifier(features_col="x")
    with pytest.raises(ArgumentError, match="Pass a `model_creator`"):
        KerasClassifier().fit(df)
    with pytest.raises(ArgumentError, match="takes a Spark DataFrame"):
        KerasClassifier(model_creator=classifier).fit((X, Y))
    with pytest.raises(ArgumentError, match="`probabilityCol`"):
        KerasClassifier(model_creator=classifier, probabilityCol="A", **OPTIONS).fit(df)
    with pytest.raises(ModelError, match="one value for each row"):
        KerasRegressor(model_creator=classifier, **OPTIONS).fit(df)


def test_a_stored_model_of_format_1(df, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "stage-v1.zip", tmp_path)
    model = KerasClassifierModel.load(str(tmp_path))
    assert model.getProbabilityCol() == "chances"
    first = vectors(model.transform(df.where("id = 0")), "chances")
    np.testing.assert_allclose(first, [[0.445464, 0.219056, 0.335480]], atol=1e-5)
    with pytest.raises(ModelError, match=r"holds a orcalike\.ml\.KerasClassifierModel"):
        KerasClassifier.load(str(tmp_path))


@pytest.mark.slow
def test_the_tutorials_pipeline_gives_the_same_in_plain_spark(spark, tmp_path, run_program):
    tutorial = runpy.run_path(script := str(ROOT / "tutorials" / "pipeline.py"))
    search = tutorial["train"](path := str(tmp_path / "pipeline"))
    assert search.avgMetrics[0] < 0.9 < 0.98 < search.avgMetrics[1]
    run_program(
        f"""
        import runpy, numpy, ray
        from pyspark.sql import SparkSession

        ray.init = None
        builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False)
        spark = builder.config("spark.driver.extraJavaOptions", {QUICK_JVM!r}).getOrCreate()
        rows = runpy.run_path({script!r})["score"]({path!r}).orderBy("id").collect()
        numpy.save("scored.npy", [[*row.probability, row.prediction, row.label] for row in rows])
        assert not ray.is_initialized()
        spark.stop()
        """
    )
    theirs, ours = (
        np.load(tmp_path / "scored.npy"),
        search.transform(tutorial["readings"](spark, 3000, 3500)),
    )
    np.testing.assert_allclose(theirs[:, :2], vectors(ours, "probability"), atol=1e-6)
    assert list(theirs[:, 2]) == list(in_order(ours)["prediction"])
    assert np.mean(theirs[:, 2] == theirs[:, 3]) > 0.95


@pytest.mark.slow
def test_a_stage_above_sparks_limit_on_a_task_replaces_an_old_one_safely(
    spark, tmp_path, monkeypatch
):
    def fail(*arguments, **options):
        raise OSError("the disk is full")

    path, table = str(tmp_path / "stage"), np.random.default_rng(0).bytes(135 * 2**20)
    KerasRegressor(epochs=3).save(path)
    large = KerasRegressor(config={"table": table})
    with monkeypatch.context() as patch:
        patch.setattr(DataFrameWriter, "parquet", fail)
        with pytest.raises(OSError, match="the disk is full"):
            large.write().overwrite().save(path)
    assert KerasRegressor.load(path).getOrDefault("epochs") == 3
    large.write().overwrite().save(path)
    assert hash(KerasRegressor.load(path).getOrDefault("config")["table"]) == hash(table)
    assert [one.name for one in tmp_path.iterdir()] == ["stage"]


def test_a_reloaded_search_fits_and_transforms_as_the_first_did(spark, tmp_path):
    @keras.saving.register_keras_serializable("shop")
    class Scale(keras.layers.Layer):
        def call(self, x):
            return 3 * x

    def times(factor):
        def scale(x):
            return x * factor

        return keras.layers.Activation(scale)

    def creator(config):
        assert type(config["factors"]) is tuple
        copy = keras.layers.deserialize(keras.layers.serialize(Scale()))  # needs the registry
        own = [copy, *map(times, config["factors"]), keras.layers.Lambda(lambda x: tf.tanh(x / 50))]
        model = keras.Sequential([keras.Input((4,)), *own, keras.layers.Dense(3, "softmax")])
        model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
        return model

    df = assembler().transform(numbers(spark)).coalesce(1).cache()
    stage = KerasClassifier(model_creator=creator, num_workers=2, seed=0)
    grid = [{stage.config: {"factors": (2, 5)}, stage.class_weight: {0: 9.0}}]
    evaluator = MulticlassClassificationEvaluator(metricName="logLoss")
    search = CrossValidator(
        estimator=stage, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2, seed=0
    )
    search.save(str(tmp_path / "search"))
    first = search.fit(df)
    first.save(str(tmp_path / "model"))
    assert search.getEstimatorParamMaps() is grid

    del keras.saving.get_custom_objects()["shop>Scale"]  # as in a later program
    expected = vectors(first.transform(df), "probability")
    loaded = CrossValidatorModel.load(str(tmp_path / "model"))
    again = CrossValidator.load(str(tmp_path / "search")).fit(df)
    del keras.saving.get_custom_objects()["shop>Scale"]
    for other in (loaded, again):
        assert other.avgMetrics == pytest.approx(first.avgMetrics, rel=1e-6)
        np.testing.assert_allclose(vectors(other.transform(df), "probability"), expected, atol=1e-6)
    df.unpersist()
