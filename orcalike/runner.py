"""Runs one estimator's tasks on a worker group, and goes on when workers are lost."""

import dataclasses
import os
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import ray

from orcalike.checks import counted
from orcalike.cluster.budget import WorkerRequest
from orcalike.cluster.context import Context, init
from orcalike.errors import OrcalikeWarning
from orcalike.held_model import HeldModel
from orcalike.model.dialects import legacy_keras_chosen
from orcalike.training.group import WorkerGroup, WorkerLost
from orcalike.training.messages import (
    Bookmark,
    Command,
    Commit,
    Fit,
    Printed,
    Progress,
    Started,
    Task,
    Warned,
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
        task: Task,
        held: HeldModel,
        display: Display,
        on_start: Callable[[int | None], None] | None = None,
    ) -> list[Any]:
        """Returns each worker's result. Whatever happens, `held` keeps the last good state."""
        if isinstance(task, Fit):
            self.bookmark = task.start

        def listen(event: Any) -> None:
            if isinstance(event, Commit):
                held.update(state=event.state, inputs=event.inputs)
                self.bookmark = event.bookmark or self.bookmark
            elif isinstance(event, Progress):
                display.show(event)
            elif isinstance(event, Started) and on_start and failures == 0:
                on_start(event.steps)
            elif isinstance(event, Printed):
                display.relay(event.text)
            elif isinstance(event, Warned):
                warnings.warn(event.message, OrcalikeWarning, stacklevel=1)

        failures = 0
        while True:
            try:
                return self._attempt(task, held, listen)
            except WorkerLost as lost:
                failures += 1
                if failures > self._max_failures:
                    raise self._context.failure(
                        f"Lost {lost}. That makes {counted(failures, 'failure')}, more than "
                        f"max_failures={self._max_failures}. The estimator keeps its last good "
                        "state."
                    ) from None
                where = "starting again"
                if isinstance(task, Fit) and self.bookmark is not None:
                    task = dataclasses.replace(task, start=self.bookmark)
                    where = f"resuming from {task.start.describe()}"
                display.relay(f"Lost {lost}; {where} (failure {failures} of {self._max_failures})")
            finally:
                display.close()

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
