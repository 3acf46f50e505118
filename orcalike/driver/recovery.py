"""Runs one estimator's tasks on a worker group, and goes on when workers are lost."""

import dataclasses
import os
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import ray

from orcalike.cluster.budget import WorkerPlan, WorkerRequest
from orcalike.cluster.context import Context, init
from orcalike.cluster.ray_session import live_node_ids
from orcalike.data.batches.steps import Feed
from orcalike.distributed.messages import (
    Adapt,
    Command,
    Commit,
    Fit,
    Predict,
    Printed,
    Progress,
    Started,
    Task,
    TrainingPosition,
    WarmUpTrace,
    Warned,
    WroteFile,
)
from orcalike.driver.callbacks import with_earlier_logs
from orcalike.driver.losses import Failures
from orcalike.driver.model_store import ModelStore
from orcalike.driver.pool import pool_of
from orcalike.driver.scaling import Scaling
from orcalike.driver.worker_group import WorkerGroup, WorkerLost
from orcalike.errors import DataLost, OrcalikeWarning
from orcalike.io import storage
from orcalike.model.keras_api import legacy_keras_chosen
from orcalike.reporting.progress import Display, tell_user
from orcalike.utils.checks import counted


class _NodesChanged(Exception):
    """Ends an attempt so that the next can use the nodes that are up. It is no failure."""


class RecoveryLoop:
    """Holds no model: each task brings its own.

    Attributes:
        bookmark: Where the latest fit stood at its last commit.
    """

    def __init__(self, request: WorkerRequest, max_failures: int) -> None:
        self._scaling, self._max_failures = Scaling(request), max_failures
        self._legacy_keras = legacy_keras_chosen()
        self._context = init()
        self.workers = self._scaling.expected_workers()
        self.position: TrainingPosition | None = None
        self._plan: WorkerPlan | None = None
        self._nodes: set[str] = set()

    @property
    def context(self) -> Context:
        self._context = init()
        return self._context

    def warm_up(self) -> WorkerGroup:
        """Starts the workers in the background, unless they are up."""
        context = self.context
        plan = self._scaling.await_plan()
        if plan != self._plan:
            self.release()
        self._plan, self.workers = plan, plan.count
        return pool_of(context).acquire(context, plan, self._legacy_keras, self)

    def start_early(self) -> None:
        """Like `warm_up`, but it never waits for nodes."""
        if self._scaling.plan() is not None:
            self.warm_up()

    def trace_ahead(
        self, store: ModelStore, feed: Feed, *, training: bool, class_weight: Any = None
    ) -> None:
        snapshot = store.snapshot()
        warm_up_trace = WarmUpTrace(
            model_id=snapshot.model_id,
            version=snapshot.version,
            snapshot=ray.put(snapshot),
            feed=feed,
            training=training,
            class_weight=class_weight,
        )
        self.warm_up().trace_ahead(warm_up_trace)

    def release(self) -> None:
        if not self._context.closed:
            pool_of(self._context).release(self)

    def run(
        self,
        make_task: Callable[[bool], Task],
        store: ModelStore,
        display: Display,
        *,
        on_start: Callable[[int | None], None] | None = None,
        on_commit: Callable[[TrainingPosition], None] | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> list[Any]:
        """Returns each worker's result. Whatever happens, `store` keeps the last good state.

        `make_task` reads the data, and is called again, with `True`, if that is lost.
        """

        def listen(event: Any) -> None:
            nonlocal on_start
            if isinstance(event, Commit):
                store.update(state=event.state, inputs=event.inputs)
                self.position = event.position or self.position
                if event.position and on_commit:
                    on_commit(event.position)
            elif isinstance(event, Progress):
                display.show(event)
                if on_progress:
                    on_progress(event)
            elif isinstance(event, Started) and on_start:
                on_start(event.steps)
                on_start = None
            elif isinstance(event, WroteFile):
                storage.write_bytes(event.location, event.content)
            elif isinstance(event, Printed):
                tell_user(event.text)
            elif isinstance(event, Warned):
                warnings.warn(event.message, OrcalikeWarning, stacklevel=1)

        self.position = None
        task: Task | None = None
        again = False
        failures = Failures(self.context, self._max_failures)
        try:
            while True:
                try:
                    if task is None or self._node_lost():
                        # First, or a group that no longer fits would hold the CPUs for reading.
                        self._group_for_these_nodes()
                        self._nodes = live_node_ids()
                        task = None  # frees the rows that are left
                        task, again = make_task(again), True
                    return self._attempt(self._at_position(task), store, listen)
                except _NodesChanged:
                    pass
                except (WorkerLost, DataLost) as lost:
                    tell_user(failures.count(lost, self.position))
                    task, again = None if isinstance(lost, DataLost) else task, True
                finally:
                    display.close()
        finally:
            self._scaling.withdraw()

    def _node_lost(self) -> bool:
        """Since the data was read. Such a node took its share of the rows along."""
        return not self._nodes <= live_node_ids()

    def _at_position(self, task: Task) -> Task:
        if isinstance(task, Predict | Adapt):
            return task
        task = dataclasses.replace(task, destinations=with_earlier_logs(task.destinations))
        if isinstance(task, Fit):
            self.position = self.position or task.start
            return dataclasses.replace(task, start=self.position)
        return task

    def _group_for_these_nodes(self) -> WorkerGroup:
        before, group = self.workers, self.warm_up()
        if self.workers != before:
            where = f", from {self.position.describe()}" if self.position else ""
            tell_user(f"Going on with {counted(self.workers, 'worker')}{where}")
        return group

    def _attempt(self, task: Task, store: ModelStore, listen: Callable[[Any], None]) -> list[Any]:
        group = self._group_for_these_nodes()
        growing = False

        def before_start() -> None:
            # A worker's connection breaks at once, but Ray needs seconds to give its node up.
            if self._node_lost() or self._scaling.plan() != group.plan:
                raise _NodesChanged

        def listen_and_grow(event: Any) -> None:
            nonlocal growing
            listen(event)
            self._scaling.ask_for_more(self.workers)
            at = event.position if isinstance(event, Commit) else None
            unfinished = at and isinstance(task, Fit) and not task.options.ends_at(at)
            if unfinished and not growing and self._scaling.has_room_for_more(self.workers):
                growing = True
                raise _NodesChanged

        snapshot = store.snapshot()
        command = Command(
            task=task,
            model_id=snapshot.model_id,
            version=snapshot.version,
            next_version=uuid.uuid4().hex,
            snapshot=ray.put(snapshot),
            folder=os.getcwd(),
        )
        results = group.run(command, listen_and_grow, before_start)
        store.version = command.next_version
        return results
