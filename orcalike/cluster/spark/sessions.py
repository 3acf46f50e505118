"""What is common to all Spark sessions: RayDP's, a platform's own, and those of Spark Connect."""

import importlib
import importlib.metadata
import importlib.util
import sys
import weakref
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any

from packaging.version import Version

from orcalike.errors import ClusterError, warn
from orcalike.patches.spark import (
    DATAFRAME_MODULES,
    SESSION_MODULES,
    end_driver_jvm,
    is_connect,
    running_session,
    starting_jvm,
)
from orcalike.utils.checks import is_instance

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession


_TIME_ZONE = "spark.sql.session.timeZone"
_DEFAULTS = {
    "spark.sql.execution.arrow.pyspark.enabled": "true",
    # Spark's 10,000 rows a batch pass Arrow's 2 GB with rows as small as a photograph.
    "spark.sql.execution.arrow.maxRecordsPerBatch": "1000",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}
SPARK_VERSIONS = ">=3.5,<4.4"  # the tested ones; a later one is given a try
given_up: "weakref.WeakSet[SparkContext]" = weakref.WeakSet()  # for lack of executors


def installed_version() -> Version | None:
    """A platform's PySpark is often just a directory on the path, with no package metadata."""
    if importlib.util.find_spec("pyspark") is None:
        return None
    import pyspark

    return Version(pyspark.__version__)


def is_dataframe(value: object) -> bool:
    return any(is_instance(value, module, "DataFrame") for module in DATAFRAME_MODULES)


def is_session(value: object) -> bool:
    return any(is_instance(value, module, "SparkSession") for module in SESSION_MODULES)


def time_zone_of(session: "SparkSession") -> str:
    return session.conf.get(_TIME_ZONE)


def time_zone_of_this_task() -> str | None:
    """In a task of Spark's, that of its session. One that was never set is the machine's."""
    task = getattr(sys.modules.get("pyspark"), "TaskContext", None)
    context = task and task.get()
    return context and (context.getLocalProperty(_TIME_ZONE) or "tzlocal()")


def with_defaults(conf: Mapping[str, Any]) -> dict[str, str]:
    as_text = {key: str(x).lower() if isinstance(x, bool) else str(x) for key, x in conf.items()}
    # A Python process that is used again would keep the GPU of its first task.
    has_gpus = float(as_text.get("spark.task.resource.gpu.amount", 0)) > 0
    return _DEFAULTS | ({"spark.python.worker.reuse": "false"} if has_gpus else {}) | as_text


def start_plain(conf: Mapping[str, Any], log: IO[str]) -> "SparkSession":
    """Starts the session that PySpark itself would: on the platform's master, or else locally."""
    from pyspark.sql import SparkSession

    with starting_jvm(with_defaults(conf), log) as settings:
        return SparkSession.Builder().config(map=settings).getOrCreate()


def stop_plain(session: "SparkSession") -> None:
    if is_connect(session):
        session.stop()
    elif running_session() in (session, None):  # or the JVM is a later session's
        try:
            session.stop()
        finally:
            end_driver_jvm()


def quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def check_spark() -> None:
    """The slim package leaves Spark to the platform, so pip has not seen its version."""
    version = installed_version()
    if version is not None and version.release < (3, 5):
        raise ClusterError(f"orcalike needs Spark 3.5 or later, and this is {version}. Upgrade it.")
    harm = harm_of_pandas()
    if harm is not None:
        warn(harm)


def harm_of_pandas() -> str | None:
    import pandas

    version = installed_version()
    if version is None or version.major > 3 or Version(pandas.__version__).major < 3:
        return None
    return (
        f"With pandas {pandas.__version__}, `createDataFrame` of Spark {version} turns a missing "
        "string into the text 'NaN'. Run: pip install 'pandas<3'"
    )


def is_on_ray(session: "SparkSession") -> bool:
    return not is_connect(session) and session.sparkContext.master.startswith("ray")
