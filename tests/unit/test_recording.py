import http.server
import socket
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from programs import run_without

from orcalike import ArgumentError, Estimator, OrcalikeWarning, TrackingError, tracking
from orcalike.tracking import recording, registry, run_records, store
from orcalike.tracking.recording import Recording


def test_an_outage_only_delays_writes(monkeypatch):
    real, failures = store.client_for, [ConnectionError("down")] * 3

    def flaky(*uris):
        if failures:
            raise failures.pop()
        return real(*uris)

    monkeypatch.setattr(store, "client_for", flaky)
    monkeypatch.setattr(recording, "_RETRY_EVERY_S", 0.01)
    run = Recording("outage", {})
    run.settings({"config.db_password": "hunter2", "config.it's": "s3://a:hunter2@b", "lr": 0.1})
    for epoch in range(3):
        run.metrics({"loss": 1 / (epoch + 1), "per_class": [1.0, 2.0]}, epoch)
    run.end("FINISHED")
    assert run.close()
    (found,) = tracking.runs("outage")
    assert (found.status, found.history("loss")) == ("FINISHED", [1, 1 / 2, 1 / 3])
    assert found.params == {"config.db_password": "***", "config.it_s": "s3://a:***@b", "lr": "0.1"}


def test_a_refused_write_does_not_stop_the_rest():
    run = Recording("refusal", {})
    run.settings({"a": 1})
    run.settings({"a": 2})
    run.metrics({"loss": 0.5}, 1)
    with pytest.warns(OrcalikeWarning, match="not fully recorded.*Changing param"):
        run.close()
    assert tracking.get_run(run.run_id).metrics == {"loss": 0.5}


def test_a_server_that_never_answers_is_given_up(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setenv("ORCALIKE_TRACKING_TIMEOUT_S", "0.5")
        run = Recording("silent", {})
        run.upload({"weights": b"1"}, "model")
        with pytest.warns(OrcalikeWarning, match="did not answer"):
            assert not run.close()


@pytest.mark.timeout(60)
def test_an_upload_that_fails_is_not_waited_for_like_a_slow_one(monkeypatch):
    def fail_soon(*arguments):
        time.sleep(0.3)
        raise ConnectionError("the bucket is down")

    run = Recording("upload", {})
    assert run.wait()
    monkeypatch.setattr(store.client_for(run.uri), "log_artifacts", fail_soon)
    monkeypatch.setenv("ORCALIKE_TRACKING_TIMEOUT_S", "2")
    monkeypatch.setattr(recording, "_RETRY_EVERY_S", 0.01)
    run.upload({"weights": b"1"}, "model")
    run.end("FINISHED")
    with pytest.warns(OrcalikeWarning, match="the bucket is down"):
        run.close()
    assert tracking.get_run(run.run_id).status == "FINISHED"


def test_unknown_names():
    with pytest.raises(TrackingError, match="no model 'absent'"):
        tracking.get_model("absent")
    with pytest.raises(TrackingError, match="no experiment 'absent'"):
        tracking.runs("absent")


def test_without_an_extra_its_feature_says_what_to_install():
    run_without(
        ["mlflow", "matplotlib", "tf_keras"],
        """
        import os, pytest, orcalike

        with pytest.raises(orcalike.OrcalikeError, match="`tracking` extra"):
            orcalike.Estimator.from_keras(lambda config: None, experiment="a")
        with pytest.raises(orcalike.OrcalikeError, match="`plot` extra"):
            orcalike.History().plot()
        del os.environ["TF_USE_LEGACY_KERAS"]
        with pytest.warns(orcalike.OrcalikeWarning, match="`keras2` extra"):
            import orcalike.compat
        """,
    )


@pytest.fixture
def unavailable(monkeypatch):
    class Unavailable(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503)
            self.send_header("Retry-After", "3600")
            self.end_headers()

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("ORCALIKE_TRACKING_TIMEOUT_S", "0.3")
        yield
        server.shutdown()


@pytest.mark.timeout(60)
def test_no_reader_waits_long_for_a_server_that_answers_503(unavailable):
    for read in (
        tracking.runs,
        tracking.models,
        lambda: tracking.get_run("a"),
        lambda: tracking.get_model("a"),
        lambda: Estimator.load("models:/a@b"),
    ):
        with pytest.raises(TrackingError, match=r"only with errors.*ORCALIKE_TRACKING_TIMEOUT_S"):
            read()


@given(st.text())
def test_mlflow_takes_every_key(name):
    from mlflow.utils.validation import _validate_metric_name

    _validate_metric_name(key := recording.key_of(name))
    assert recording.key_of(key) == key


def test_a_search_names_no_more_experiments_than_databricks_takes(monkeypatch):
    for number in range(5):
        assert Recording(f"of many {number}", {}).close()
    client = type(store.client_for(store.tracking_uri()))
    search, sizes = client.search_runs, []

    def counting(self, experiments, *arguments, **options):
        sizes.append(len(experiments))
        return search(self, experiments, *arguments, **options)

    monkeypatch.setattr(client, "search_runs", counting)
    monkeypatch.setattr(run_records, "_EXPERIMENTS_AT_ONCE", 2)
    assert [run.experiment for run in tracking.runs(limit=4)] == [
        f"of many {number}" for number in (4, 3, 2, 1)
    ]
    assert max(sizes) == 2


def test_unity_catalog_needs_a_name_of_three_parts(monkeypatch):
    assert registry.check_new_name("wear") == "wear"
    monkeypatch.setattr(store.load_mlflow(), "get_registry_uri", lambda: "databricks-uc")
    assert registry.check_new_name("main.sales.wear") == "main.sales.wear"
    with pytest.raises(ArgumentError, match=r"three parts.*CATALOG\.SCHEMA\.MODEL"):
        registry.check_new_name("sales.wear")
