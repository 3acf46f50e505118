"""Scores or predicts a feed, on a worker."""

import contextlib
from typing import Any

from orcalike.data.batches.steps import BatchReader, Feed, Prefetcher, Scanner
from orcalike.data.batches.tensors import slice_rows
from orcalike.data.columns.binding import no_rows
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.messages import Evaluate, Logs, Predict, Progress
from orcalike.errors import DataError
from orcalike.model.prediction import prediction_function
from orcalike.worker.callbacks import WorkerCallbacks
from orcalike.worker.replica import Replica
from orcalike.worker.step_loop import StepLoop


def open_feed(
    feed: Feed, replica: Replica, peers: CoordinatorClient, first_pass: int = 0
) -> BatchReader:
    return feed.open(peers.rank, peers.size, replica.factory.seed, first_pass)


def check_ends(reader: Scanner, limit: int | None, argument: str, limit_name: str | None) -> None:
    if reader.endless and limit is None:
        option = f", or pass `{limit_name}`" if limit_name else ""
        raise DataError(f"The dataset of `{argument}` never ends. Remove its `.repeat()`{option}.")


def steps_of(
    reader: BatchReader, limit: int | None, feed: Feed, limit_name: str | None
) -> int | None:
    check_ends(reader, limit, feed.argument, limit_name)
    return min((n for n in (reader.steps, limit) if n is not None), default=None)


class EvalLoop:
    """Scores the same data as often as asked: once for `evaluate`, each epoch for `fit`."""

    def __init__(
        self,
        feed: Feed,
        limit: int | None,
        limit_name: str,
        replica: Replica,
        peers: CoordinatorClient,
    ) -> None:
        self._feed, self._limit, self._replica, self._peers = feed, limit, replica, peers
        self._reader = open_feed(feed, replica, peers)
        self.steps = steps_of(self._reader, limit, feed, limit_name)
        replica.prepare(self._reader, peers)
        self._function = replica.step_function(self._reader, peers.collectives, training=False)
        self._step_loop: StepLoop | None = None

    def run(self, callbacks: WorkerCallbacks) -> Progress:
        model, hooks = self._replica.model, callbacks.hooks
        self._step_loop = step_loop = self._step_loop or StepLoop(
            self._replica, self._function, self._peers, callbacks, self._feed.argument
        )
        model.stop_evaluating = False
        hooks.on_test_begin()
        model.reset_metrics()
        step_loop.begin(None, self.steps)
        with contextlib.closing(Prefetcher(self._reader.read(0, 0))) as cursor:
            while step_loop.step != self._limit and step_loop.advance(cursor, self._limit):
                step_loop.after_steps()
        if step_loop.step == 0 and not step_loop.stopped:
            raise no_rows(self._feed.argument)
        hooks.on_test_end(dict(step_loop.logs))
        return step_loop.progress(step_loop.logs, finished=True)


def evaluate(
    task: Evaluate, replica: Replica, peers: CoordinatorClient
) -> tuple[Logs, list[dict[str, Any]]]:
    evaluation = EvalLoop(task.data, task.steps, "steps", replica, peers)
    callbacks = WorkerCallbacks(task, replica, peers, epochs=1, steps=evaluation.steps)
    with contextlib.closing(callbacks.files):
        result = evaluation.run(callbacks)
        callbacks.files.flush()
    peers.report(result)
    return result.logs, callbacks.states()


def predict(task: Predict, replica: Replica, peers: CoordinatorClient) -> list[Any]:
    """This worker's outputs for each step; `None` for a step in which it has no row."""
    reader = open_feed(task.data, replica, peers)
    steps_of(reader, None, task.data, None)
    signature = replica.build(reader, peers)
    function = prediction_function(replica.model, reader.spec[0], signature.outputs)
    outputs = []
    for run in reader.read(0, 0):
        peers.check_wanted()
        for step in range(run.count):
            rows = slice_rows(run.data[0], step * run.stride, (step + 1) * run.stride)
            outputs.append(function(rows, run.own_rows) if run.own_rows else None)
    if not outputs:
        raise no_rows(task.data.argument)
    return outputs
