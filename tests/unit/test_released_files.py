"""What a released version stored still opens. Models, checkpoints and searches need workers."""

import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
from released import TABLE
from support import classified_rows, table

from orcalike import Estimator, make_spark_converter, tracking
from orcalike.cli.main import main

JOB = "20261201-120000-abcdef"


def test_a_converter(released_home):
    converter = make_spark_converter(None, released_home / "converter")
    with converter.make_tf_dataset(num_epochs=1) as batches:
        ((ids, halves),) = batches.as_numpy_iterator()
    assert (ids.tolist(), halves.tolist()) == ([0, 1, 2, 3, 4], [0, 0.5, 1, 1.5, 2])


def test_a_job_record(released_home, capsys):
    assert main(["status", JOB]) == main(["logs", JOB]) == 0
    assert capsys.readouterr().out == "SUCCEEDED\nEpoch 1/1\n"


def test_a_run_and_its_registered_model(released_home):
    (run,), version = tracking.runs("released"), tracking.get_model("line")
    assert (run.status, run.params["config.rate"]) == ("FINISHED", "0.01")
    assert run.history("loss") == pytest.approx([3.887508, 2.928147])
    assert (version.run_id, version.description) == (run.id, "a sum")
    assert version.tags == {"stage": "draft"}
    assert list(map(str, version.datasets)) == list(map(str, run.datasets)) == ["rows:1"]
    for uri in (run.model_uri, version.uri):
        errors = Estimator.load(uri).predict(TABLE)["prediction"] - TABLE["label"]
        assert np.mean(errors**2) == pytest.approx(2.446039, rel=1e-5)


def test_an_mlflow_model_of_format_1(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "mlflow-model-v1.zip", tmp_path)
    scored = mlflow.pyfunc.load_model(str(tmp_path)).predict(table(features=classified_rows(1)[0]))
    np.testing.assert_allclose(scored["prediction"][0], [0.445464, 0.219056, 0.335480], atol=1e-5)
