"""Waits for Spark's jobs, which by themselves wait for ever once a part of Spark has died."""

import contextlib
import multiprocessing
import time
import uuid
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, TypeVar

from orcalike.cluster.failures import cluster_failure, explaining_spark_failures
from orcalike.cluster.settings import running_context
from orcalike.cluster.spark.sessions import given_up
from orcalike.errors import ArgumentError
from orcalike.patches.spark import (
    has_executor,
    has_jvm_ended,
    has_stopped,
    is_connect,
    properties_carrier,
)
from orcalike.utils.phases import phase
from orcalike.utils.timeouts import CALL_TIMEOUT_S, START_TIMEOUT, timeout

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

T = TypeVar("T")

_CHECK_EVERY_S = 1
_CANCEL_ATTEMPTS = 10
_WAITING = "waiting for Spark to compute `{}`"
_REMEDY = "Make it again from `orcalike.init().spark`, which gives a working session."


def check_session(session: "SparkSession", argument: str) -> None:
    if not is_connect(session):
        _check_context(session.sparkContext, argument)
    elif session.is_stopped:
        raise _stopped(argument)


def _check_context(context: "SparkContext", argument: str) -> None:
    if has_stopped(context):
        raise _stopped(argument)
    cause = "its Java process has ended" if has_jvm_ended(context) else None
    if cause is None and context.master.startswith("ray"):
        from orcalike.cluster.ray.raydp_session import has_master_died

        cause = "RayDP's master has died" if has_master_died() else None
    if cause is not None:
        raise cluster_failure(
            f"Spark cannot compute `{argument}`, because {cause}. {_REMEDY}"
        ) from None


def _stopped(argument: str) -> ArgumentError:
    return ArgumentError(
        f"`{argument}` belongs to a Spark session that has been stopped. {_REMEDY}"
    )


def run_spark_job(session: "SparkSession", argument: str, job: Callable[[], T]) -> T:
    """Calls `job`, and cancels its work if Spark cannot finish it or the user interrupts."""
    if not is_connect(session):
        return run_in_context(session.sparkContext, argument, job)
    check_session(session, argument)
    tag = f"orcalike-{uuid.uuid4().hex}"
    session.addTag(tag)
    try:
        with phase(_WAITING.format(argument)), explaining_spark_failures(argument):
            return job()  # Connect's client gives up by itself on a server that has gone
    except KeyboardInterrupt:
        session.interruptTag(tag)
        raise
    finally:
        session.removeTag(tag)


def run_in_context(context: "SparkContext", argument: str, job: Callable[[], T]) -> T:
    """The same for a classic session or an RDD.

    Only other threads talk to Java here. On Ctrl-C, PySpark calls Java from the main thread, and
    that would break a connection on which the main thread was waiting for an answer.
    """
    _check_context(context, argument)
    tag = f"orcalike-{uuid.uuid4().hex}"
    take_properties = properties_carrier(context)

    def tagged() -> T:
        take_properties()
        context.addJobTag(tag)
        with explaining_spark_failures(argument):
            return job()

    with ThreadPool(2) as pool, phase(_WAITING.format(argument)):
        result = pool.apply_async(tagged)
        had_executor = time.monotonic()
        try:
            while True:
                with contextlib.suppress(multiprocessing.TimeoutError):
                    return result.get(_CHECK_EVERY_S)
                if pool.apply_async(_can_run_tasks, [context]).get(CALL_TIMEOUT_S):
                    had_executor = time.monotonic()
                elif (waited := time.monotonic() - had_executor) > timeout(START_TIMEOUT):
                    given_up.add(context)
                    raise cluster_failure(
                        f"Spark has had no executor to compute `{argument}` for {waited:.0f} s. "
                        f"Free resources for one, or set {START_TIMEOUT} to wait longer. {_REMEDY}"
                    )
                _check_context(context, argument)
        except Exception:
            has_jvm_ended(context, wait=0.2)  # a dying JVM closes its sockets before it exits
            _check_context(context, argument)
            raise
        finally:
            for _ in range(_CANCEL_ATTEMPTS):  # its next job may not have been submitted yet
                if not result.ready():
                    pool.apply_async(context.cancelJobsWithTag, [tag])
                    result.wait(_CHECK_EVERY_S / 2)


def _can_run_tasks(context: "SparkContext") -> bool:
    if has_executor(context):
        if running_context() is None:
            return True
        from orcalike.cluster.ray.on_spark import holds_every_core

        return not holds_every_core(context)
    if context.master.startswith("ray"):
        from orcalike.cluster.ray.raydp_session import replace_lost_executors

        replace_lost_executors(context)
    return False
