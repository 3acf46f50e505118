import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")
pytest.register_assert_rewrite("adaptable", "support")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture
def sms_spam_csv():
    default = Path(__file__).parents[2] / "shared" / "data" / "sms_spam.csv"
    path = Path(os.environ.get("SMS_SPAM_CSV", default))
    if not path.is_file():
        pytest.skip("set SMS_SPAM_CSV to the SMS Spam Collection, which this project does not ship")
    return str(path)
