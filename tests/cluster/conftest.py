"""One Ray, one Spark and warm workers serve every test in this directory."""

from pathlib import Path

import mlflow
import pytest
import support
from quick_spark import QUICK_SPARK

import orcalike
from orcalike.runtime.ray.blocks import RayBlocks

WARM_DAEMON = {
    "spark.python.daemon.module": "warm_daemon",
    # A directory of its own, so that the tests' modules still have to be serialized.
    "spark.executorEnv.PYTHONPATH": Path(__file__).parents[1] / "spark_daemon",
}


@pytest.fixture(scope="package", autouse=True)
def context():
    with orcalike.init(spark_conf=QUICK_SPARK | WARM_DAEMON) as context:
        yield context


@pytest.fixture(scope="module", params=["auto", pytest.param("strategy", marks=pytest.mark.slow)])
def communication(request):
    """Runs a module's tests through shared memory, and again through the strategy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(support.DEFAULTS, "communication", request.param)
        yield request.param


@pytest.fixture(scope="module")
def spark(context):
    return context.spark


@pytest.fixture
def store(context):
    return RayBlocks(context)


@pytest.fixture
def registry():
    mlflow.set_tracking_uri(uri := orcalike.tracking.tracking_uri())
    yield uri
    mlflow.set_tracking_uri(None)
