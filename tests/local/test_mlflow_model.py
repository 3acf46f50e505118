"""Runs and registered models as MLflow's own functions see them, through a real server."""

import contextlib
import datetime
import importlib.util
import json
import sys
import uuid
from pathlib import Path
from unittest.mock import patch

import decisions
import keras
import mlflow
import numpy as np
import pandas as pd
import pytest
import raw_model
import sequences
from mlflow_servers import tracking_server
from raw_model import NEW, assert_scored, by_plain_keras
from support import (
    assert_same_weights,
    classified_rows,
    classifier,
    estimator,
    regressor,
    small_regressor,
    table,
)

from orcalike import (
    DataError,
    Estimator,
    ModelError,
    OrcalikeWarning,
    Padding,
    TrackingError,
    tracking,
)
from orcalike.datasets import windows
from orcalike.datasets.lineage import marked
from orcalike.datasets.reference import Origin
from orcalike.tracking import mlflow_model, store

pytestmark = pytest.mark.slow

X, Y = classified_rows(40)
ROWS = table(features=X, label=Y)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture(scope="module", autouse=True)
def server(folder):
    # Some environments of `make test-versions` have only `mlflow-skinny`, which has no server.
    without = contextlib.nullcontext(f"sqlite:///{folder}/own.db")
    chosen = tracking_server(folder) if importlib.util.find_spec("flask") else without
    with contextlib.chdir(folder), chosen as address:
        mlflow.set_tracking_uri(address)
        yield address
        mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def raw(server):
    est = raw_model.trained(experiment="raw")
    return est, est.register("raw")


def test_a_version_and_a_runs_model_predict_raw_columns(raw):
    (est, version), (run,) = raw, tracking.runs("raw")
    expected = by_plain_keras(est)
    for uri in (version.uri, run.model_uri):
        model = mlflow.pyfunc.load_model(uri)
        assert_scored(model.predict(NEW), expected)
    for row in range(len(NEW)):  # whose columns have other types, without their neighbours
        alone = pd.DataFrame([raw_model.NEW_ROWS[row]], columns=NEW.columns)
        assert_scored(model.predict(alone.astype({"amount": float})), expected[row : row + 1])
    inputs, outputs = model.metadata.signature.inputs, model.metadata.signature.outputs
    assert (inputs.required_input_names(), inputs.optional_input_names()) == (
        raw_model.ARGUMENTS,
        ["sale"],
    )
    assert repr(outputs) == "['prediction': float (required), 'predicted_label': string (required)]"
    with pytest.raises(DataError, match="rounded its large integers"):
        model.predict(NEW.assign(visits=NEW["visits"] + 2**60))

    folder = Path(mlflow.artifacts.download_artifacts(version.uri))
    requirements = (folder / "requirements.txt").read_text()
    assert f"keras=={keras.__version__}\n" in requirements
    assert "\norcalike" in requirements


def test_a_model_of_arrays_gives_an_array():
    (est := estimator(classifier)).fit((X, Y), verbose=0)
    model = mlflow.pyfunc.load_model(est.register("arrays").uri)
    np.testing.assert_allclose(model.predict(table(features=X)), est.get_model()(X), atol=1e-6)


def test_lists_of_labels_are_served_with_their_thresholds():
    est = estimator(decisions.classifier, config={"units": 3}, classes=decisions.TAGS)
    est.fit(decisions.TAGGED, verbose=0)
    est.threshold = {"red": 0.2, "ripe": 0.7}
    rows = decisions.ROWS[["features"]]
    found = mlflow.pyfunc.load_model(est.register("tags").uri).predict(rows)["predicted_label"]
    chosen = est.predict(decisions.X) >= [0.2, 0.5, 0.7]
    assert list(map(list, found)) == [np.array(decisions.TAGS)[x].tolist() for x in chosen]


def test_padding_groups_and_windows_are_served_as_they_are_predicted():
    def served(est):
        return mlflow.pyfunc.load_model(est.register("sequences").uri).predict

    reader = estimator(sequences.unmasked, padding={"features": Padding(5, keep="last")})
    reader.fit(texts := sequences.texts(), verbose=0)
    alone = [
        served_row.prediction.item() for served_row in map(served(reader), (texts[:1], texts[1:2]))
    ]
    np.testing.assert_allclose(alone, reader.predict(texts).prediction[:2], atol=1e-6)

    ranker, rows = estimator(sequences.ranker()), sequences.searches()
    ranker.fit(rows, feature_cols=["a", "b"], label_cols="grade", group_col="query", verbose=0)
    np.testing.assert_allclose(served(ranker)(rows).prediction, ranker.predict(rows).prediction)

    forecaster, days = estimator(sequences.forecaster()), sequences.sales((9,)).sort_values("day")
    examples = windows(days, 4, 2, time_col="day")
    forecaster.fit(examples, feature_cols=["sold", "price"], label_cols="sold", verbose=0)
    last = pd.DataFrame({name: [days[name][-4:].to_numpy()] for name in ("sold", "price")})
    expected = list(forecaster.predict(examples.last()).prediction)
    np.testing.assert_allclose(served(forecaster)(last), expected, atol=1e-6)


def test_it_meets_the_rules_of_unity_catalog(raw):
    from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore

    version = raw[0].register("main.sales.clicks", tags={"stage": "draft"})
    folder = mlflow.artifacts.download_artifacts(version.uri)
    UcModelRegistryStore._validate_model_signature(None, folder)
    assert mlflow.MlflowClient().get_model_version(version.name, "1").tags == {"stage": "draft"}


def test_a_registry_whose_search_gives_no_tags(raw, monkeypatch):
    from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
    from mlflow.store.entities import PagedList

    version = raw[0].register("searched", tags={"a": "b"})
    source = mlflow.MlflowClient().get_model_version("searched", "1").source
    found = PagedList([ModelVersionSearch("searched", "1", 0, source=source)], None)
    monkeypatch.setattr(mlflow.MlflowClient, "search_model_versions", lambda *_: found)
    assert tracking.models("searched") == [version]


def test_aliases_and_versions_that_mlflow_itself_registers(tmp_path):
    est, client = estimator(classifier, experiment="aliases"), mlflow.MlflowClient()
    first, weights = est.register("aliased"), est.get_model()
    run = tracking.get_run(est.fit(ROWS, verbose=0).run_id)
    mlflow.register_model(run.model_uri, "aliased")
    client.set_registered_model_alias("aliased", "champion", str(first.version))
    assert_same_weights(Estimator.load("models:/aliased@champion"), weights, 0)
    for uri in ("models:/aliased", f"runs:/{run.id}/model.keras"):
        assert_same_weights(Estimator.load(uri), est, 0)
    with pytest.raises(TrackingError, match="challenger"):
        Estimator.load("models:/aliased@challenger")

    mlflow.models.Model(flavors={"sklearn": {}}).save(tmp_path / "MLmodel")
    client.log_artifacts(run.id, str(tmp_path), "other")
    with pytest.raises(ModelError, match="flavours 'sklearn'"):
        Estimator.load(f"runs:/{run.id}/other")
    (tmp_path / "MLmodel").write_text("flavors: {orcalike: {format_version: 9}}")
    with pytest.raises(ModelError, match="version 9"):
        mlflow_model.check_description(tmp_path / "MLmodel", "a model")


def test_a_fit_joins_the_active_run_and_later_fits_become_its_children():
    est = estimator(classifier)
    with mlflow.start_run(experiment_id=mlflow.create_experiment("mine")) as active:
        mlflow.log_input(mlflow.data.from_numpy(X, name="own:1"))
        assert est.fit(ROWS, verbose=0).run_id is None
        first, second = (est.fit(ROWS, n, experiment="mine", verbose=0) for n in (2, 3))
        assert tracking.get_run(first.run_id).status == "RUNNING"
    run = tracking.get_run(active.info.run_id)
    assert (run.id, run.history("loss"), run.datasets) == (first.run_id, first["loss"], [])
    assert mlflow.get_parent_run(second.run_id).info.run_id == run.id
    assert {one.status for one in tracking.runs("mine")} == {"FINISHED"}


def test_a_lineage_of_hundreds_of_versions():
    origins = [Origin("sales", n, f"{n:016x}", changed=n == 7) for n in range(450, 0, -1)]
    origins.append(Origin("s3://lake/" + "t" * 600, -5, "f" * 16, format="iceberg"))
    est = estimator(regressor)
    history = est.fit(marked(ROWS.copy(), origins), experiment="long", verbose=0)
    assert tracking.runs("long")[0].datasets == origins
    assert est.register("long").datasets == origins
    again = Estimator.load("models:/long").register("long")
    assert tracking.get_run(again.run_id).datasets == again.datasets == origins

    # What the released version left behind: a tag that the server had cut short.
    cut = json.dumps([vars(one) for one in origins])[:8000]
    mlflow.MlflowClient().set_tag(history.run_id, store.DATASETS_TAG, cut)
    assert [run.datasets for run in tracking.runs() if run.id == history.run_id] == [origins]


def test_metric_names_stay_as_they_are_where_mlflow_allows_it():
    names = ["val/top 1", "per:class/0", "recall@5", "recall#5", "recall_5", "/a//b", "../c"]
    logs = {name: float(number) for number, name in enumerate(names)}
    adding = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, own: own.update(logs))
    estimator(regressor).fit(ROWS, callbacks=[adding], experiment="names", verbose=0)
    (run,) = tracking.runs("names")
    assert run.metrics.items() >= {"val/top 1": 0, "per:class/0": 1, "recall_5": 4}.items()
    assert set(run.metrics.values()) > set(logs.values())
    assert run.history("/a//b") == [5]


def test_a_run_ends_though_its_artifact_folder_cannot_be_written(tmp_path):
    (tmp_path / "a file").touch()
    mlflow.create_experiment("unwritable", str(tmp_path / "a file" / "artifacts"))
    est = estimator(regressor, experiment="unwritable")
    with pytest.warns(OrcalikeWarning, match="not fully recorded.*a file"):
        history = est.fit(ROWS, verbose=0)
    (run,) = tracking.runs("unwritable")
    assert (run.status, run.history("loss")) == ("FINISHED", history["loss"])
    with pytest.raises(TrackingError, match="not registered"):
        est.register("unwritable")


@pytest.mark.timeout(120)  # MLflow by itself tries for four minutes
def test_the_same_where_the_folder_is_the_servers(server, folder, monkeypatch):
    if not server.startswith("http"):
        pytest.skip("this needs the full MLflow")
    (folder / "files").mkdir(exist_ok=True)
    (folder / "files" / mlflow.create_experiment("blocked")).touch()
    monkeypatch.setenv("ORCALIKE_TRACKING_TIMEOUT_S", "3")
    with pytest.warns(OrcalikeWarning, match="not fully recorded"):
        estimator(regressor).fit(ROWS, experiment="blocked", verbose=0)
    monkeypatch.undo()
    assert [run.status for run in tracking.runs("blocked")] == ["FINISHED"]


def test_a_model_that_cannot_be_served_is_still_registered(tmp_path):
    estimator(regressor, transform=dict).save(tmp_path / "model.keras")
    est = Estimator.load(tmp_path / "model.keras", transform=lambda batch: batch, num_workers=0)
    with pytest.warns(OrcalikeWarning, match="cannot serve it.*epochs=0"):
        version = est.register("blind")
    assert_same_weights(Estimator.load(version.uri, transform=None), est, 0)
    est.fit(ROWS, 0, verbose=0)
    assert len(mlflow.pyfunc.load_model(est.register("blind").uri).predict(ROWS)) == len(ROWS)


def test_code_from_another_python_is_refused(raw):
    folder = Path(mlflow.artifacts.download_artifacts(raw[1].uri))
    code = (folder / "code.pkl").read_bytes()
    (folder / "code.pkl").write_bytes(b"3.9\n" + code.partition(b"\n")[2])
    with pytest.raises(ModelError, match=f"Python 3.9, and this is Python 3.{sys.version_info[1]}"):
        mlflow.pyfunc.load_model(str(folder))


def with_own_code(config):
    @keras.saving.register_keras_serializable("shop")
    class Squares(keras.regularizers.Regularizer):
        def __call__(self, x):
            return 1e-3 * keras.ops.sum(x * x)

        def get_config(self):
            return {}

    class Twins(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense = keras.layers.Dense(2, kernel_regularizer=Squares())

        def call(self, x):
            return {"low": self.dense(x)[:, 0], "high": self.dense(x)}

    def pinball(y, guess):
        return keras.ops.maximum(0.1 * (y - guess), -0.9 * (y - guess))

    def bias(y, guess):
        return guess - y

    (model := Twins()).compile("sgd", {"low": pinball, "high": "mse"}, metrics={"low": [bias]})
    return model


def with_a_lambda(config):
    return small_regressor(keras.layers.Lambda(lambda x: 2 * x))


def of_keras_2(config):
    import tf_keras

    class Shift(tf_keras.layers.Layer):
        def call(self, x):
            return x + 1

    model = tf_keras.Sequential([tf_keras.Input((4,)), Shift(), tf_keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("creator", [with_own_code, with_a_lambda, of_keras_2])
def test_a_model_is_served_with_its_own_code(creator):
    pytest.importorskip("tf_keras" if creator is of_keras_2 else "keras")
    rows, est = table(prediction=X, low=X[:, 0], high=X[:, :2]), estimator(creator)
    labels = ["low", "high"] if creator is with_own_code else "low"
    est.fit(rows, feature_cols="prediction", label_cols=labels, verbose=0)
    keras.saving.get_custom_objects().pop("shop>Squares", None)
    served = mlflow.pyfunc.load_model(est.register("own-code").uri).predict(rows)
    expected = est.get_model()(X)
    for name, values in (
        expected if creator is with_own_code else {"prediction": expected}
    ).items():
        np.testing.assert_allclose(np.stack(served[name]), np.squeeze(values), atol=1e-6)


def test_a_transform_gets_the_types_that_it_was_trained_on():
    def transform(batch):
        day = batch["day"].astype("datetime64[D]").astype(float) - 20_000
        hour = batch["at"].astype("datetime64[h]").astype(int) % 24
        sizes, shift = list(map(len, batch["blob"])), batch.get("shift", 0)
        return {"features": np.stack([day / 99, hour / 24, sizes, batch["small"] * 100 + shift], 1)}

    rows = table(day=[datetime.date(2026, 1, n) for n in (1, 9)], blob=[b"\xff", b""], label=[0, 1])
    rows = rows.assign(at=pd.to_datetime(["2026-01-01 07:00", "2026-01-01 23:30"]))
    rows = rows.assign(small=np.array([1, 3], "int8"), shift=[0.0, 0.0])
    (est := estimator(regressor, transform=transform)).fit(rows, 0, verbose=0)
    served = mlflow.pyfunc.load_model(est.register("typed").uri)
    for given in (rows.drop(columns="shift"), rows.assign(shift=[5.0, 7.0])):
        np.testing.assert_allclose(
            served.predict(given)["prediction"], est.predict(given)["prediction"]
        )


def test_a_model_that_cannot_be_stored_does_not_fail_its_fit(monkeypatch):
    monkeypatch.setattr(mlflow_model, "requirements_of", lambda *_: 1 / 0)
    with pytest.warns(OrcalikeWarning, match="The run has no model.*division by zero"):
        history = estimator(regressor).fit(ROWS, experiment="unstored", verbose=0)
    assert tracking.get_run(history.run_id).status == "FINISHED"


@pytest.mark.parametrize("autolog", [mlflow.autolog, lambda **x: mlflow.tensorflow.autolog(**x)])
def test_autolog_records_each_fit_as_one_run(autolog):
    experiment = mlflow.set_experiment(f"autolog {uuid.uuid4()}")
    est, options = estimator(classifier), {"validation_data": ROWS, "verbose": 0}
    try:
        autolog()
        history = est.fit(ROWS, 2, **options)
        est.evaluate(ROWS, verbose=0)
        assert (mlflow.last_active_run().info.run_id, mlflow.active_run()) == (history.run_id, None)
        with (
            patch.object(mlflow, "start_run", side_effect=OSError("no server")),
            pytest.warns(OrcalikeWarning, match="cannot record this fit.*no server"),
        ):
            assert est.fit(ROWS, **options).run_id is None
        autolog(log_models=False)
        with mlflow.start_run() as own:
            assert est.fit(ROWS, **options).run_id == own.info.run_id
    finally:
        autolog(disable=True)
        mlflow.set_experiment("Default")
    assert est.fit(ROWS, **options).run_id is None

    runs = {run.id: run for run in tracking.runs(experiment.name)}
    assert runs.keys() == {history.run_id, own.info.run_id}
    run = runs[history.run_id]
    assert (run.status, run.history("val_loss")) == ("FINISHED", history["val_loss"])
    assert len(mlflow.pyfunc.load_model(run.model_uri).predict(ROWS)) == len(ROWS)
    assert not mlflow.MlflowClient().list_artifacts(own.info.run_id)
