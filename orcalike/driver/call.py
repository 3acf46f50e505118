"""What the calls that run on workers have in common."""

import abc
import functools
import os
import uuid
from dataclasses import dataclass, field
from typing import Any, ClassVar

import ray

from orcalike.cluster.ray_session import fetch
from orcalike.distributed import large_state, messages
from orcalike.distributed.fit_plan import TrainingPosition
from orcalike.driver.inputs import Inputs
from orcalike.driver.worker_group import WorkerGroup
from orcalike.driver.workers import Workers
from orcalike.errors import warn
from orcalike.io import storage
from orcalike.reporting.progress import Display, tell_user
from orcalike.utils.timeouts import COLLECTIVE_TIMEOUT, timeout


@dataclass
class Call(abc.ABC):
    """The driver's side of one `fit`, `evaluate`, `predict` or pass of `adapt`.

    The recovery loop calls `prepare_data`, `task`, `on_event` and `finish` in that order. After a
    loss it starts again from the first.

    Attributes:
        position: Where a fit stood at its last commit. Other calls start from their beginning.
        can_pause: Whether it can commit on request, and go on from there.
    """

    workers: Workers
    inputs: Inputs
    display: Display
    position: TrainingPosition | None = field(default=None, init=False)
    can_pause: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.store = self.inputs.store

    @property
    def committed(self) -> str:
        """Where the last commit is from, in words."""
        return self.position.describe() if self.position else "the start of this call"

    @property
    def place(self) -> str:
        """Where it goes on after a loss, in words."""
        return self.committed

    def prepare_data(self, group: WorkerGroup) -> None:
        self.inputs.read(group.context)

    @abc.abstractmethod
    def task(self) -> messages.Task | None:
        """Returns `None` if the workers have nothing to do."""

    def on_event(self, event: messages.Event) -> None:
        if isinstance(event, messages.Commit):
            if event.state is not None:
                self.store.state = self.store.state.with_variables(event.state)
            self.position = event.position or self.position
        elif isinstance(event, messages.Progress):
            self.display.show(event)
        elif isinstance(event, messages.WroteFile):
            storage.write_bytes(event.location, event.content)
        elif isinstance(event, messages.Output) and event.is_warning:
            warn(event.text)
        elif isinstance(event, messages.Output):
            tell_user(event.text)

    def finish(self, results: list[Any]) -> messages.Task | None:
        """Takes each worker's result, and returns a task if the same workers have more to do."""
        self.results = results
        return None

    def make_durable(self) -> None:  # noqa: B027
        """Returns when the last commit will outlive this process, if it is to."""

    def command(self, task: messages.Task) -> messages.Command:
        state = self.store.state
        is_new = self.store.shipped_id != self.store.model_id
        answers = self.store.answers(state) if is_new else None
        if is_large := large_state.is_large(state):
            self.store.release_model()
            state = state.without_variables()
        return messages.Command(
            id=uuid.uuid4().hex,
            task=task,
            model_id=self.store.model_id,
            version=state.version,
            fetch_model=functools.partial(fetch, ray.put((self.store.code, state)), "the model"),
            is_large=is_large,
            answers=answers,
            working_directory=os.getcwd(),
            collective_timeout=timeout(COLLECTIVE_TIMEOUT),
            check=self.workers.check,
        )

    def trace_ahead(
        self, group: WorkerGroup, *, training: bool, class_weight: dict[int, float] | None = None
    ) -> None:
        """Lets the workers trace their step while the driver reads the data."""
        if (feed := self.inputs.expected_feed()) is not None:
            task = messages.WarmUpTrace(feed=feed, training=training, class_weight=class_weight)
            group.offer(self.command(task))
