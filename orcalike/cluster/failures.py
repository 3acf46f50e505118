"""Turns the failure of a Ray task or a Spark job into an error in the user's words."""

import contextlib
import re
from collections.abc import Iterator

from orcalike import errors
from orcalike.cluster.settings import running_context
from orcalike.utils.checks import is_instance
from orcalike.utils.redaction import redacted

NO_CONNECTOR = re.compile(r"No FileSystem for scheme|ClassNotFoundException: Class \S+FileSystem")
_DISK_FULL = "No space left on device"
_SPARK_ERRORS = (("py4j.protocol", "Py4JJavaError"), ("pyspark.errors", "PySparkException"))
_PYTHON_TRACEBACK = re.compile(
    r"Traceback \(most recent.*?(?=\n\tat |\nJVM stacktrace|\Z)", re.DOTALL
)
_DEATHS = ("NodeDiedError", "ObjectLostError", "RayActorError", "WorkerCrashedError")


@contextlib.contextmanager
def explaining_task_failures(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_rays(error):
            raise
        raise _explain(error, doing) from None


@contextlib.contextmanager
def explaining_spark_failures(argument: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not any(is_instance(error, *kind) for kind in _SPARK_ERRORS):
            raise
        if _DISK_FULL in str(error):
            raise _full_disk(f"Spark's copy of `{argument}`") from None
        if NO_CONNECTOR.search(str(error)):
            raise errors.StorageError(
                f"Spark has no connector for the store of `{argument}`. Add its jars with "
                "`spark.jars.packages`: `org.apache.hadoop:hadoop-aws` for S3 or `hadoop-azure` "
                "for Azure, in the version of Spark's Hadoop, or `com.google.cloud.bigdataoss:"
                "gcs-connector`. A TabularDataset reads these stores without any."
            ) from None
        if "RayActorException" in str(error):  # RayDP's own calls are not retried, as tasks are
            raise errors.DataLost("one of Spark's executors") from None
        raise errors.DataError(
            f"Spark failed while computing `{argument}`: {_gist(str(error))}\n{_log_hint()}"
        ) from None


def is_rays(error: BaseException, kind: str = "RayError") -> bool:
    return is_instance(error, "ray.exceptions", kind)


def cluster_failure(message: str) -> errors.ClusterError:
    return errors.ClusterError(f"{message} {_log_hint()}")


def _log_hint() -> str:
    context = running_context()
    return f"The log of Ray and Spark is in {context.log_path}." if context else ""


def _gist(report: str) -> str:
    """The start of a Java error, or the end of a Python one, without the engine's own frames."""
    traceback = _PYTHON_TRACEBACK.search(report)
    if traceback:
        frames = re.split(r"\n(?=  File )", traceback[0].strip())
        own = [frame for frame in frames[:-1] if "/pyspark/" not in frame]
        return "\n".join([*own[:1], *own[1:][-5:], frames[-1]])
    lines = [x for x in report.splitlines() if not x.startswith(("\tat ", "\t..."))]
    return "\n".join(lines[:25])


def _full_disk(what: str) -> errors.StorageError:
    context = running_context()
    if context is None:
        return errors.StorageError(f"A disk has no room for {what}. Free some space.")
    if context.started_ray and context.settings.staging_dir is None:
        return context.scratch.full(what)
    places = [f"`scratch_dir` ({context.scratch.parent})"] if context.started_ray else []
    places += [] if context.started_ray else ["`spark.local.dir`", "Ray's spilling directory"]
    if context.settings.staging_dir is not None:
        places.append(f"`staging_dir` ({redacted(context.settings.staging_dir)})")
    return errors.StorageError(
        f"A disk has no room for {what}: that of {' or '.join(places)}. Free some space, or "
        "choose a larger one."
    )


def _explain(error: BaseException, doing: str) -> errors.OrcalikeError:
    chain = [error]
    while (inner := getattr(chain[-1], "cause", None) or chain[-1].__cause__) is not None:
        chain.append(inner)
    ours = [link for link in chain if isinstance(link, errors.OrcalikeError)]
    if ours:
        return ours[-1]
    root = chain[-1]
    if is_rays(root, "OutOfDiskError") or _DISK_FULL in str(root):
        return _full_disk(f"what spilled while {doing}")
    if is_rays(root, "GetTimeoutError"):
        return cluster_failure(f"Gave up waiting for a Ray task while {doing}.")
    if any(is_rays(root, kind) for kind in _DEATHS):
        return errors.DataLost(f"a process or node while {doing} ({type(root).__name__})")
    if is_rays(root):
        return cluster_failure(f"Ray failed while {doing}: {str(root)[:1500]}")
    return errors.UserCodeError(
        f"{type(root).__name__} while {doing}: {root}\n\n{error}", None, str(error)
    )
