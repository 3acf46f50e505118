import gc
import os
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ["TF_NUM_INTEROP_THREADS"] = "64"  # a rank that is a thread holds one while it waits
os.environ["TF_USE_LEGACY_KERAS"] = "0"  # or importing `orcalike.compat` would choose for all
pytest.register_assert_rewrite(
    "adaptable", "contracts", "raw_model", "spark_checks", "spark_ml_checks", "support"
)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_configure():
    gc.set_threshold(100_000)  # importing TensorFlow and tracing graphs make millions of objects


def pytest_collection_finish():
    gc.freeze()  # so that collections need not go through all of TensorFlow


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Keras and an estimator without a `seed` draw theirs from here. No test may pass by luck."""
    random.seed(item.nodeid)
    np.random.seed(random.getrandbits(32))


pytest_runtest_call = pytest_runtest_setup  # or it would matter which fixtures were already there


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps the tests out of the catalog and the runs of whoever runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORCALIKE_HOME", str(folder := tmp_path_factory.mktemp("home")))
        for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            patch.delenv(name, raising=False)
        yield folder


@pytest.fixture
def sms_spam_csv():
    default = Path(__file__).parents[2] / "shared" / "data" / "sms_spam.csv"
    path = Path(os.environ.get("SMS_SPAM_CSV", default))
    if not path.is_file():
        pytest.skip("set SMS_SPAM_CSV to the SMS Spam Collection, which this project does not ship")
    return str(path)
