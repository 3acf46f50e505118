"""Brings a worker's errors, printed lines and warnings to the driver."""

import contextlib
import io
import itertools
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from orcalike.errors import OrcalikeError, UserCodeError, fault_of, set_fault
from orcalike.patches import tensorflow as tf_runtime
from orcalike.protocol.events import Output
from orcalike.runtime.ray.coordinator_client import CoordinatorClient
from orcalike.runtime.ray.messages import Outcome
from orcalike.shipping.serialization import is_user_file
from orcalike.utils.lazy_tf import tf


def outcome_of(error: BaseException, rank: int, *, is_broken: bool) -> Outcome:
    fault = fault_of(error)
    while isinstance(error, UserCodeError) and error.__cause__:  # worded for the driver's process
        error = error.__cause__
    reported = _for_driver(error, rank)
    set_fault(reported, fault)
    return Outcome(
        rank=rank,
        error=reported,
        out_of_memory=isinstance(error, MemoryError | tf.errors.ResourceExhaustedError),
        broke_collectives=is_broken,
        has_renewed_runtime=tf_runtime.was_renewed(),
    )


def _for_driver(error: BaseException, rank: int) -> OrcalikeError:
    if isinstance(error, OrcalikeError):
        return error.with_traceback(None)
    report = traceback.TracebackException.from_exception(error)
    frames = itertools.dropwhile(lambda frame: not is_user_file(frame.filename), report.stack)
    report.stack = traceback.StackSummary.from_list(list(frames) or report.stack)
    text = "".join(report.format())
    headline = str(error).strip().partition("\n")[0]
    return UserCodeError(
        f"Worker {rank} raised {type(error).__name__}: {headline}\n\n{text}", rank, text
    )


class _LineRelay(io.TextIOBase):
    """A stream that posts each whole line to the driver."""

    def __init__(self, driver: CoordinatorClient) -> None:
        self._driver = driver
        self._pending = ""

    def write(self, text: str) -> int:
        lines, newline, self._pending = (self._pending + text).rpartition("\n")
        if newline:
            self._driver.post(Output(lines))
        return len(text)


@contextlib.contextmanager
def relaying_output(driver: CoordinatorClient) -> Iterator[None]:
    """Makes what user code prints and warns of on rank 0 appear on the driver, once."""
    if driver.rank != 0:
        yield
        return

    def relay(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, UserWarning):
            driver.post(Output(str(message), is_warning=True))

    with warnings.catch_warnings(), contextlib.redirect_stdout(_LineRelay(driver)):
        warnings.showwarning = relay
        yield
