"""What reading a table needs of a runtime: a place for its blocks, and tasks on them."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orcalike.cluster.failures import is_rays
from orcalike.cluster.scratch import Scratch
from orcalike.cluster.settings import Settings
from orcalike.errors import DataLost
from orcalike.utils.references import Ref

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

ReadFunction = Callable[[], Iterable[pa.Table]]
Readers = list[tuple[ReadFunction, int]]  # of a table's parts in their order, each with its bytes
OnNode = tuple[str | None, tuple[Any, ...]]  # a node, and the arguments of a call there


@dataclass(frozen=True)
class Block:
    """Consecutive rows."""

    ref: Ref
    rows: int
    size: int


class Locality:
    """Lets any process work beside a block. This one is for a store that has no nodes."""

    def here(self) -> str | None:
        """The node of the calling process."""
        return None

    def run_on(self, node: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the function's result. If the node has gone, it runs on another."""
        return function(*arguments)


class BlockStore(abc.ABC):
    """Holds values for the workers, and computes new ones from them."""

    locality = Locality()

    @property
    @abc.abstractmethod
    def settings(self) -> Settings: ...

    @property
    @abc.abstractmethod
    def scratch(self) -> Scratch: ...

    @abc.abstractmethod
    def capacity(self) -> tuple[float, int]:
        """The bytes that it can hold without a disk, and how many tasks it runs at once."""

    @abc.abstractmethod
    def put(self, value: Any) -> Ref: ...

    @abc.abstractmethod
    def submit(
        self, function: Callable[..., Any], *arguments: Any, results: int = 1, rebuilds: int = 3
    ) -> list[Ref]:
        """Starts a task, which gets the value of each argument that is a `Ref`.

        A function with several results returns a list. If they are lost with their node, the task
        runs again, up to `rebuilds` times.
        """

    @abc.abstractmethod
    def read(self, readers: Readers, *, exact: bool = False) -> Iterator[Block]:
        """Stores what the readers give. Their sizes may be `exact`, and are else estimates."""

    @abc.abstractmethod
    def readers_of(self, df: "DataFrame") -> contextlib.AbstractContextManager[Readers]:
        """Has Spark compute the DataFrame once."""

    @abc.abstractmethod
    def sorted(self, blocks: Sequence[Block], keys: Sequence[str]) -> Iterator[Block]:
        """The rows of these `numbered` tables in the order of the keys, and then of the numbers.

        The result need not have the numbers.
        """

    def submit_on(self, function: Callable[..., Any], calls: list[OnNode]) -> list[Ref]:
        """Starts a task for each call, which gets its node's blocks for itself."""
        return [self.submit(function, *arguments)[0] for _, arguments in calls]

    def for_workers(self, references: list[Ref]) -> list[Ref]:
        """The same references, in a form that is cheap to send to many workers."""
        return references

    def nodes(self) -> set[str]:
        """Those that are up, and may hold blocks."""
        return set()

    def check_room(self, block: Block, argument: str) -> None:  # noqa: B027
        """Is called before each block of a table that does not fit in memory."""

    def on_shutdown(self, close: Callable[[], None]) -> None:  # noqa: B027
        """Registers work for the moment before its references lose their meaning."""


def fetch(reference: Ref, what: str) -> Any:
    """For a value that has been computed, and so can only have been lost."""
    try:
        return reference.get()
    except Exception as error:
        if not is_rays(error):
            raise
        raise DataLost(f"{what} ({type(error).__name__})") from None
