import keras
import pandas as pd
import pytest
from support import assert_same_weights, classified_rows, classifier, estimator

from orcalike import Estimator, OrcalikeWarning, TrackingError, UserCodeError, tracking
from orcalike.datasets import Catalog, TabularDataset

X, Y = classified_rows(40)


def registered(name, folder):
    pd.DataFrame({"features": list(X), "label": Y}).to_parquet(path := folder / f"{name}.parquet")
    Catalog().register(name, TabularDataset.from_parquet_files(path))
    return Catalog().get(name)


def test_a_fit_is_recorded_and_its_model_registered_with_its_data(spark, tmp_path):
    first, second = registered("first", tmp_path), registered("second", tmp_path)
    est = estimator(classifier, config={"depth": 2}, experiment="recorded")
    df = first.to_spark().where("label >= 0").select("features", "label")
    history = est.fit(df, 3, 10, validation_data=(X, Y), verbose=0)

    (run,) = tracking.runs("recorded")
    assert (run.id, run.status) == (history.run_id, "FINISHED")
    assert run.params.items() >= {"config.depth": "2", "batch_size": "10"}.items()
    assert {name: run.history(name) for name in history} == history
    assert [str(origin) for origin in run.datasets] == ["first:1"]
    assert_same_weights(Estimator.load(run.model_uri), est, 0)

    one, weights = est.register("tracked", tags={"stage": "draft"}), est.get_model()
    later = Estimator.load(one.uri, num_workers=2)
    later.fit(second, verbose=0)
    two = later.register("tracked", description="trained on")
    assert tracking.models("tracked") == [one, two]
    assert (one.version, one.run_id, one.tags) == (1, run.id, {"stage": "draft"})
    assert [str(origin) for origin in two.datasets] == ["first:1", "second:1"]
    assert_same_weights(Estimator.load("models:/tracked/1"), weights, 0)
    assert_same_weights(Estimator.load("models:/tracked"), later, 0)
    with pytest.raises(TrackingError, match="versions 1, 2, not 3"):
        Estimator.load("models:/tracked/3")


def test_a_failed_fit_keeps_its_epochs():
    def fail(epoch, logs):
        assert epoch < 2

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=fail)]
    with pytest.raises(UserCodeError):
        estimator(classifier).fit((X, Y), 5, callbacks=callbacks, experiment="failing", verbose=0)
    (run,) = tracking.runs("failing")
    assert (run.status, len(run.history("loss"))) == ("FAILED", 2)


def test_a_server_that_is_down_costs_a_warning(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:hunter2@127.0.0.1:1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("ORCALIKE_TRACKING_TIMEOUT_S", "1")
    est, calm = estimator(classifier, experiment="down"), estimator(classifier)
    with pytest.warns(OrcalikeWarning, match="not fully recorded") as caught:
        history = est.fit((X, Y), 2, verbose=0)
    assert "hunter2" not in str(caught[-1].message)
    assert history == calm.fit((X, Y), 2, verbose=0)
    kept = Estimator.load(str(caught[-1].message).rpartition("Its model is in ")[2][:-1])
    assert (kept.predict(X) == calm.predict(X)).all()
    with pytest.raises(TrackingError, match=r"not registered.*est\.save"):
        est.register("lost")
