"""Waits for Spark's jobs, which by themselves wait for ever once a part of Spark has died."""

import contextlib
import multiprocessing
import time
import uuid
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, TypeVar

from ray.util import list_named_actors

from orcalike.cluster import spark
from orcalike.cluster.failures import cluster_failure, explaining_spark_failures
from orcalike.errors import ArgumentError
from orcalike.utils.phases import phase
from orcalike.utils.timeouts import CALL_TIMEOUT_S, START_TIMEOUT, timeout

if TYPE_CHECKING:
    from pyspark import SparkContext

T = TypeVar("T")

_CHECK_EVERY_S = 1
_CANCEL_ATTEMPTS = 10
_REMEDY = "Make it again from `orcalike.init().spark`, which gives a working session."


def check_session(context: "SparkContext", argument: str) -> None:
    if context._jsc is None:
        raise ArgumentError(
            f"`{argument}` belongs to a Spark session that has been stopped. {_REMEDY}"
        )
    if (loss := spark.loss_of(context)) is not None:
        raise cluster_failure(
            f"Spark cannot compute `{argument}`, because {loss}. {_REMEDY}"
        ) from None


def run_spark_job(context: "SparkContext", argument: str, job: Callable[[], T]) -> T:
    """Calls `job`, and cancels its work if Spark cannot finish it or the user interrupts.

    Only other threads talk to Java here. On Ctrl-C, PySpark calls Java from the main thread, and
    that would break a connection on which the main thread was waiting for an answer.
    """
    from pyspark import inheritable_thread_target

    tag = f"orcalike-{uuid.uuid4().hex}"

    def tagged() -> T:
        context.addJobTag(tag)
        with explaining_spark_failures(argument):
            return job()

    check_session(context, argument)
    with ThreadPool(2) as pool, phase(f"waiting for Spark to compute `{argument}`"):
        result, had_executor = pool.apply_async(inheritable_thread_target(tagged)), time.monotonic()
        try:
            while True:
                with contextlib.suppress(multiprocessing.TimeoutError):
                    return result.get(_CHECK_EVERY_S)
                if pool.apply_async(_has_executor, [context]).get(CALL_TIMEOUT_S):
                    had_executor = time.monotonic()
                elif (waited := time.monotonic() - had_executor) > timeout(START_TIMEOUT):
                    spark.given_up.add(context)
                    raise cluster_failure(
                        f"Spark has had no executor to compute `{argument}` for {waited:.0f} s. "
                        f"Free resources for one, or set {START_TIMEOUT} to wait longer. {_REMEDY}"
                    )
                check_session(context, argument)
        except Exception:
            with contextlib.suppress(Exception):  # a dying JVM closes its sockets before it exits
                context._gateway.proc.wait(0.2)
            check_session(context, argument)
            raise
        finally:
            for _ in range(_CANCEL_ATTEMPTS):  # its next job may not have been submitted yet
                if not result.ready():
                    pool.apply_async(context.cancelJobsWithTag, [tag])
                    result.wait(_CHECK_EVERY_S / 2)


def _has_executor(context: "SparkContext") -> bool:
    """Also asks for new ones if RayDP has none left.

    RayDP drops its handle on an executor that has been restarted. Ray then ends that executor at
    some later garbage collection, and nobody replaces it.
    """
    driver = context._jsc.sc()
    if driver.isLocal() or driver.getExecutorMemoryStatus().size() > 1:  # it lists itself too
        return True
    if context.master.startswith("ray") and "raydp-executor" not in str(list_named_actors()):
        wanted = int(context.getConf().get("spark.executor.instances"))
        driver.requestTotalExecutors(wanted, 0, context._jvm.PythonUtils.toScalaMap({}))
    return False
