"""Runs one estimator's tasks on a worker group, and goes on when workers are lost."""

import dataclasses
import os
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import ray

from orcalike import storage
from orcalike.checks import counted
from orcalike.cluster.budget import WorkerRequest
from orcalike.cluster.context import Context, init
from orcalike.errors import DataLost, OrcalikeWarning
from orcalike.held_model import HeldModel
from orcalike.model.dialects import legacy_keras_chosen
from orcalike.training.callback_files import with_earlier_logs
from orcalike.training.group import WorkerGroup, WorkerLost
from orcalike.training.messages import (
    Bookmark,
    Command,
    Commit,
    Fit,
    Predict,
    Printed,
    Progress,
    Started,
    Task,
    Warned,
    WroteFile,
)
from orcalike.training.pool import plan_for, pool_of
from orcalike.training.progress import Display


class Runner:
    """Holds no model: each task brings its own.

    Attributes:
        bookmark: Where the latest fit stood at its last commit.
    """

    def __init__(self, request: WorkerRequest, max_failures: int) -> None:
        self._request, self._max_failures = request, max_failures
        self._legacy_keras = legacy_keras_chosen()
        self._context = init()
        self.workers = plan_for(request).count
        self.bookmark: Bookmark | None = None
        self._dead_nodes = 0

    @property
    def context(self) -> Context:
        self._context = init()
        return self._context

    def warm_up(self) -> WorkerGroup:
        """Starts the workers in the background, unless they are up."""
        context = self.context
        plan = plan_for(self._request)
        self.workers = plan.count
        return pool_of(context).acquire(context, plan, self._legacy_keras, self)

    def release(self) -> None:
        if not self._context.closed:
            pool_of(self._context).release(self)

    def run(
        self,
        make_task: Callable[[], Task],
        held: HeldModel,
        display: Display,
        *,
        on_start: Callable[[int | None], None] | None = None,
        on_commit: Callable[[Bookmark], None] | None = None,
    ) -> list[Any]:
        """Returns each worker's result. Whatever happens, `held` keeps the last good state.

        `make_task` reads the data, and is called again if that is lost.
        """

        def listen(event: Any) -> None:
            nonlocal on_start
            if isinstance(event, Commit):
                held.update(state=event.state, inputs=event.inputs)
                self.bookmark = event.bookmark or self.bookmark
                if event.bookmark and on_commit:
                    on_commit(event.bookmark)
            elif isinstance(event, Progress):
                display.show(event)
            elif isinstance(event, Started) and on_start:
                on_start(event.steps)
                on_start = None
            elif isinstance(event, WroteFile):
                storage.write_bytes(event.location, event.content)
            elif isinstance(event, Printed):
                display.relay(event.text)
            elif isinstance(event, Warned):
                warnings.warn(event.message, OrcalikeWarning, stacklevel=1)

        self.bookmark = None
        task: Task | None = None
        failures = 0
        self._nodes_lost()
        while True:
            try:
                task = task or make_task()
                return self._attempt(self._at_bookmark(task), held, listen)
            except (WorkerLost, DataLost) as lost:
                failures += 1
                if failures > self._max_failures:
                    raise self._context.failure(
                        f"Lost {lost}. That makes {counted(failures, 'failure')}, more than "
                        f"max_failures={self._max_failures}. The estimator keeps its last good "
                        "state."
                    ) from None
                where = f"resuming from {self.bookmark.describe()}" if self.bookmark else "retrying"
                display.relay(f"Lost {lost}; {where} (failure {failures} of {self._max_failures})")
                if isinstance(lost, DataLost) or self._nodes_lost():
                    task = None
            finally:
                display.close()

    def _nodes_lost(self) -> bool:
        """Since the last look. Such a node took its share of the data along."""
        before, self._dead_nodes = self._dead_nodes, sum(not n["Alive"] for n in ray.nodes())
        return self._dead_nodes > before

    def _at_bookmark(self, task: Task) -> Task:
        if isinstance(task, Predict):
            return task
        task = dataclasses.replace(task, destinations=with_earlier_logs(task.destinations))
        if isinstance(task, Fit):
            self.bookmark = self.bookmark or task.start
            return dataclasses.replace(task, start=self.bookmark)
        return task

    def _attempt(self, task: Task, held: HeldModel, listen: Callable[[Any], None]) -> list[Any]:
        group = self.warm_up()
        snapshot = held.snapshot()
        command = Command(
            task=task,
            model_id=snapshot.model_id,
            version=snapshot.version,
            next_version=uuid.uuid4().hex,
            snapshot=ray.put(snapshot),
            folder=os.getcwd(),
        )
        results = group.run(command, listen)
        held.version = command.next_version
        return results
