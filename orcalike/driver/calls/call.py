"""What the calls that run on workers have in common."""

import abc
import uuid
from dataclasses import dataclass, field
from typing import Any, ClassVar

from orcalike.data.blocks import BlockStore
from orcalike.driver.inputs.tables import Inputs
from orcalike.driver.workers import Workers
from orcalike.errors import warn
from orcalike.io import storage
from orcalike.model.class_weight import ClassWeight
from orcalike.protocol.commands import Command, Task, WarmUpTrace
from orcalike.protocol.events import Event, Output, Progress, WroteFile
from orcalike.reporting.progress import Display, tell_user
from orcalike.runtime.base import Lease
from orcalike.state.position import TrainingPosition
from orcalike.state.transport import Commit, transport_for
from orcalike.utils.timeouts import COLLECTIVE_TIMEOUT, timeout


@dataclass
class Call(abc.ABC):
    """The driver's side of one `fit`, `evaluate`, `predict` or pass of `adapt`.

    The recovery loop calls `prepare_data`, `task`, `on_event` and `finish` in that order. After a
    failure it starts again from the first.

    Attributes:
        position: Where a fit stood at its last commit. Other calls start from their beginning.
        can_pause: Whether it can commit on request, and go on from there.
    """

    workers: Workers
    inputs: Inputs
    display: Display
    position: TrainingPosition | None = field(default=None, init=False)
    lease: Lease = field(init=False)
    blocks: BlockStore = field(init=False)
    nodes: list[str] = field(init=False)  # of the workers, by rank
    can_pause: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.store = self.inputs.store

    @property
    def committed(self) -> str:
        """Where the last commit is from, in words."""
        return self.position.describe() if self.position else "the start of this call"

    @property
    def place(self) -> str:
        """Where it goes on after a failure, in words."""
        return self.committed

    def prepare_data(self) -> None:
        self.inputs.read(self.blocks)

    @abc.abstractmethod
    def task(self) -> Task | None:
        """Returns `None` if the workers have nothing to do."""

    def on_event(self, event: Event) -> None:
        if isinstance(event, Commit):
            if event.state is not None:
                self.store.state = self.store.state.with_variables(event.state)
            self.position = event.position or self.position
        elif isinstance(event, Progress):
            self.display.show(event)
        elif isinstance(event, WroteFile):
            storage.write_bytes(event.location, event.content)
        elif isinstance(event, Output) and event.is_warning:
            warn(event.text)
        elif isinstance(event, Output):
            tell_user(event.text)

    def finish(self, results: list[Any]) -> Task | None:
        """Takes each worker's result, and returns a task if the same workers have more to do."""
        self.results = results
        return None

    def make_durable(self) -> None:  # noqa: B027
        """Returns when the last commit will outlive this process, if it is to."""

    def command(self, task: Task) -> Command:
        state = self.store.state
        is_new = self.store.shipped_id != self.store.model_id
        answers = self.store.answers(state) if is_new else None
        transport = transport_for(state.nbytes)
        self.store.release_model()
        return Command(
            id=uuid.uuid4().hex,
            task=task,
            model_id=self.store.model_id,
            version=state.version,
            model=self.blocks.put((self.store.code, transport.for_command(state))),
            transport=transport,
            answers=answers,
            collective_timeout=timeout(COLLECTIVE_TIMEOUT),
            check=self.workers.check,
            batch_norm=self.workers.batch_norm,
        )

    def trace_ahead(self, *, training: bool, class_weight: ClassWeight | None = None) -> None:
        """Lets the workers trace their step while the driver reads the data."""
        feed = self.inputs.expected_feed()
        if feed is not None:
            task = WarmUpTrace(feed=feed, training=training, class_weight=class_weight)
            self.lease.offer(self.command(task))
