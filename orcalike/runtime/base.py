"""What the driver needs of a runtime. Everything else about a call is the same on all of them."""

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orcalike.data.blocks import BlockStore
from orcalike.errors import UserCodeError
from orcalike.protocol.commands import Command
from orcalike.protocol.events import Event
from orcalike.state.model_state import ModelState


class WorkerLost(Exception):
    """A worker died, froze or ran out of memory. The call can be tried again."""

    def __init__(self, who: str, *, out_of_memory: bool = False) -> None:
        super().__init__(f"{who}, which ran out of memory" if out_of_memory else who)
        self.out_of_memory = out_of_memory


class WorkersInDoubt(Exception):
    """User code has failed on workers that had outlived a change of their group, perhaps for that.

    They have been ended, so that another try shows it.
    """

    def __init__(self, error: UserCodeError) -> None:
        self.error = error


@dataclass(frozen=True)
class Dispatch:
    """A command, and the driver's side of it."""

    command: Command
    state: ModelState  # for workers that ask for its arrays
    on_event: Callable[[Event], None]
    wants_pause: Callable[[], bool] | None = None  # for a command that can pause


class Lease(abc.ABC):
    """One call's use of some workers, until one of them is lost or the call pauses."""

    planned: int  # how many it expects to get

    @abc.abstractmethod
    def reserved(self) -> contextlib.AbstractContextManager[list[str] | None]:
        """Waits for the workers, and gives the address of each one's node, by rank.

        It gives `None` if the cluster has changed meanwhile, and the call needs another lease.
        """

    @abc.abstractmethod
    def run(self, dispatch: Dispatch) -> list[Any]:
        """Returns each worker's result. Whatever is raised, it leaves the workers idle."""

    def offer(self, command: Command) -> None:  # noqa: B027
        """Gives idle or starting workers a command whose outcome nobody waits for."""

    def has_survivor(self) -> bool:
        return True


class Runtime(abc.ABC):
    """One estimator's workers, and the store from which they read."""

    @abc.abstractmethod
    def blocks(self) -> BlockStore:
        """Starts what the store needs, if nobody has."""

    @abc.abstractmethod
    def expected_workers(self) -> int:
        """Refuses a request that can never be met."""

    @abc.abstractmethod
    def lease(self, *, is_recovering: bool = False) -> Lease:
        """Workers that are not up yet start in the background."""

    def start_early(self) -> None:  # noqa: B027
        """Starts the workers, if that needs no waiting."""

    def end_call(self) -> None:  # noqa: B027
        """Takes back what a call has asked of the cluster."""

    @abc.abstractmethod
    def release(self) -> None:
        """Frees the workers. The next lease starts others."""
