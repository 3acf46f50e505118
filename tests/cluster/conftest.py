"""One Ray, one Spark and warm workers serve every test in this folder."""

import pytest
from quick_spark import QUICK_SPARK

import orcalike


@pytest.fixture(scope="package", autouse=True)
def context():
    with orcalike.init(spark_conf=QUICK_SPARK) as context:
        yield context


@pytest.fixture(scope="module")
def spark(context):
    return context.spark
