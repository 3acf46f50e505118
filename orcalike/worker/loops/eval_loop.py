"""Scores or predicts a feed, on a worker."""

import contextlib
import functools
import zlib
from typing import Any

from orcalike.data.batches.creators.reader import CreatorReader
from orcalike.data.batches.creators.readings import Reading, Rows, compare
from orcalike.data.batches.creators.whole import unequal_batches
from orcalike.data.batches.cursors import cursor_at
from orcalike.data.batches.steps import BatchReader, Feed, Scanner, numbered
from orcalike.data.batches.table_feed import TableReader
from orcalike.data.columns.binding import no_rows
from orcalike.errors import DataError
from orcalike.model.running.stateful import stateful_layers
from orcalike.protocol.commands import Evaluate, Predict, Reread
from orcalike.protocol.events import DriverLink, Progress
from orcalike.state.position import Logs
from orcalike.step.prediction import prediction_in_shares
from orcalike.worker.callbacks.hooks import WorkerCallbacks
from orcalike.worker.loops.step_loop import StepLoop
from orcalike.worker.replica import Replica


def check_ends(reader: Scanner, limit: int | None, argument: str, limit_name: str | None) -> None:
    if reader.endless and limit is None:
        option = f", or pass `{limit_name}`" if limit_name else ""
        raise DataError(f"The dataset of `{argument}` never ends. Remove its `.repeat()`{option}.")


def steps_of(reader: BatchReader, limit: int | None, feed: Feed, limit_name: str) -> int | None:
    check_ends(reader, limit, feed.argument, limit_name)
    return min((n for n in (reader.steps, limit) if n is not None), default=None)


class EvalLoop:
    """Scores the same data as often as asked: once for `evaluate`, and every epoch for `fit`."""

    def __init__(
        self, feed: Feed, limit: int | None, name: str, replica: Replica, driver: DriverLink
    ) -> None:
        """`name` is the argument that gave the limit on steps."""
        self._feed = feed
        self._limit = limit
        self._replica = replica
        self._driver = driver
        self.reader = replica.open(feed)
        self.steps = steps_of(self.reader, limit, feed, name)
        replica.prepare(self.reader, driver)
        self._function = replica.step_function(self.reader, training=False, class_weight=None)
        self._step_loop: StepLoop | None = None

    def run(self, callbacks: WorkerCallbacks) -> Progress:
        model = self._replica.model
        step_loop = self._loop_with(callbacks)
        model.stop_evaluating = False
        callbacks.call("on_test_begin")
        if not (self._may_regroup(callbacks) and self._score(step_loop, apart=True)):
            self._score(step_loop, apart=False)
        if step_loop.step == 0 and not step_loop.stopped:
            raise no_rows(self._feed.argument)
        callbacks.call("on_test_end", dict(step_loop.logs))
        return step_loop.progress(step_loop.logs, finished=True)

    def run_slices(self, callbacks: WorkerCallbacks, ends: list[int]) -> list[Logs]:
        """Scores each slice as if it were all of the data."""
        step_loop = self._loop_with(callbacks)
        self._replica.model.stop_evaluating = False
        step_loop.begin(None, self.steps)
        step_loop.get_ready(self.reader)
        scores = []
        with contextlib.closing(cursor_at(self.reader, 0, 0)) as data:
            for end in ends:
                step_loop.reset_metrics()
                while step_loop.step != end and step_loop.advance(data, end):
                    step_loop.after_steps()
                scores.append(step_loop.logs)
        self._driver.report(step_loop.progress({}, finished=True))
        return scores

    def _loop_with(self, callbacks: WorkerCallbacks) -> StepLoop:
        self._step_loop = self._step_loop or StepLoop(
            self._replica, self._function, self._driver, callbacks, self._feed.argument
        )
        return self._step_loop

    def _may_regroup(self, callbacks: WorkerCallbacks) -> bool:
        """Whether nothing can tell which rows share a batch, as far as the model's step shows."""
        assert self._step_loop is not None
        return (
            isinstance(self.reader, TableReader)
            and self._replica.communicator.size > 1
            and not self._step_loop.function.depends_on_batches
            and callbacks.steps_until_hook("test", 0, 0) is None
        )

    def _score(self, step_loop: StepLoop, *, apart: bool) -> bool:
        """Returns False if the self-check has found that the batches must not be regrouped."""
        self._replica.model.reset_metrics()
        step_loop.begin(None, self.steps)
        step_loop.get_ready(self.reader, self.steps, regroup=apart)
        with contextlib.closing(cursor_at(self.reader, 0, 0)) as data:
            while step_loop.step != self._limit and step_loop.advance(data, self._limit):
                if apart and step_loop.function.depends_on_batches:
                    return False
                step_loop.after_steps()
        return True


def evaluate(
    task: Evaluate, replica: Replica, driver: DriverLink
) -> tuple[list[Logs], list[dict[str, Any]]] | None:
    """Returns the scores of each slice, and the callbacks' states, on rank 0."""
    loop = EvalLoop(task.data, task.steps, "steps", replica, driver)
    streams = replica.random_streams()
    callbacks = WorkerCallbacks(task, replica, driver, loop.steps)
    with callbacks:
        if task.slice_ends is None:
            result = loop.run(callbacks)
            driver.report(result)
            scores = [result.logs]
        else:
            scores = loop.run_slices(callbacks, task.slice_ends)
        callbacks.files.flush()
    keep_changed_state(replica, driver, streams)
    return (scores, callbacks.states()) if replica.communicator.rank == 0 else None


def predict(task: Predict, replica: Replica, driver: DriverLink) -> list[Any]:
    """Returns this worker's outputs for each step, or `None` for a step in which it has no row."""
    reader = replica.open(task.data)
    check_ends(reader, None, task.data.argument, None)
    replica.refuse_shared_state()
    signature = replica.build(reader, driver)
    streams = replica.random_streams()
    function = prediction_in_shares(replica.predicting(), reader, signature.outputs)
    outputs: list[Any] = []
    fingerprint = 0
    for block in numbered(reader.read(0, 0), 0, 0):
        driver.check_wanted()
        fingerprint = zlib.crc32(repr(block.fingerprint).encode(), fingerprint)
        with replica.communicator.running_collectives("predicting"):
            outputs += (result for _, result in function(block))
    lowest, highest = replica.communicator.min_max([fingerprint], "compare their batches")
    if lowest != highest:
        raise unequal_batches(task.data.argument, "different rows on different workers")
    if not outputs:
        raise no_rows(task.data.argument)
    keep_changed_state(replica, driver, streams)
    return outputs


def keep_changed_state(replica: Replica, driver: DriverLink, streams: list[Any]) -> None:
    """A recurrent layer's state and a generator's go on from call to call, as in Keras."""
    _, (has_drawn,) = replica.communicator.min_max([replica.random_streams() != streams], "end")
    if has_drawn or stateful_layers(replica.model):
        replica.check_finite("in this call")
        replica.commit(driver, None)


def reread(task: Reread, replica: Replica, driver: DriverLink) -> dict[str, Rows]:
    def read_again(feed: Feed, then: Reading) -> Reading:
        reader = replica.open(feed, then["first_pass"])
        assert isinstance(reader, CreatorReader)
        return reader.read_as_far_as(then, driver.check_wanted)

    return {
        argument: compare(then, functools.partial(read_again, task.feeds[argument], then))
        for argument, then in task.readings.items()
    }
