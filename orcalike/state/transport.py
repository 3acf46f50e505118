"""Moves a state between the driver and the workers. `transport_for` chooses the way."""

import abc
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from orcalike.collectives.communicator import Communicator
from orcalike.data.blocks import fetch
from orcalike.errors import DataLost
from orcalike.state import parcels
from orcalike.state.arrays import Arrays, divided
from orcalike.state.model_state import ModelState
from orcalike.state.parcels import Outline, ScratchFile, taken_apart
from orcalike.state.position import TrainingPosition
from orcalike.state.segments import by_owner, is_dynamic, table_of
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.mapped_files import release_pages
from orcalike.utils.references import Ref

LARGE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Commit:
    """A good state of the model's variables, which the driver keeps from now on."""

    state: ModelState | None  # `None` if they are those of the commit before
    position: TrainingPosition | None


@dataclass(frozen=True)
class CommitPart:
    """What one of so many workers sends: some chunks of what all have, and all of its own."""

    workers: int
    common: tuple[Outline, list[Ref]]
    own: tuple[Outline, list[Ref]]


class Supplied(NamedTuple):
    """Some arrays in the block store, for one rank or for all."""

    rank: int | None
    arrays: Ref


class Link(abc.ABC):
    """What a transport needs of a worker's link to the driver."""

    @abc.abstractmethod
    def put(self, value: Any) -> Ref:
        """Stores a value that the driver and the other workers can get."""

    @abc.abstractmethod
    def post(self, event: Any) -> None:
        """Returns when the driver is sure to get this event, after all earlier ones."""

    @abc.abstractmethod
    def report(self, event: Any) -> None:
        """Sends an event that all workers have, from rank 0, which seldom waits for an answer."""

    def await_room(self) -> None:  # noqa: B027
        """Returns once the driver has stored all parts of the last commit."""

    @abc.abstractmethod
    def ask_for_arrays(self) -> list[Supplied]:
        """Returns what `stored_arrays` gives on the driver, for the command's state."""

    def release_arrays(self) -> None:  # noqa: B027
        """Call it once every worker has them."""


class Transport(abc.ABC):
    """The methods that take a group are collectives."""

    @abc.abstractmethod
    def for_command(self, state: ModelState) -> ModelState:
        """What the driver sends with each command, though a worker may hold it already."""

    @abc.abstractmethod
    def completed(self, state: ModelState, link: Link, rank: int) -> ModelState:
        """With all arrays that this worker needs, which has got it with a command."""

    @abc.abstractmethod
    def release(self, group: Communicator, link: Link) -> None:
        """Tells the driver that each worker has what it needs of the command's state."""

    @abc.abstractmethod
    def commit(self, commit: Commit, group: Communicator, link: Link) -> None:
        """Hands each worker's arrays to the driver, with rank 0's position."""


class InMessages(Transport):
    """The arrays travel inside the command or the commit, which cannot be lost with a worker."""

    def for_command(self, state: ModelState) -> ModelState:
        return state

    def completed(self, state: ModelState, link: Link, rank: int) -> ModelState:
        return state

    def release(self, group: Communicator, link: Link) -> None:
        """They go with the command."""

    def commit(self, commit: Commit, group: Communicator, link: Link) -> None:
        assert commit.state is not None
        link.report(replace(commit, state=gathered(commit.state, group)))


class ThroughStore(Transport):
    """The arrays pass through the block store, and only if they are needed.

    No process needs a second whole copy, and each worker sends its part of a commit.
    """

    def for_command(self, state: ModelState) -> ModelState:
        return state.without_arrays()

    def completed(self, state: ModelState, link: Link, rank: int) -> ModelState:
        arrays: Arrays = {}
        for supplied in link.ask_for_arrays():
            if supplied.rank in (None, rank):
                arrays |= fetch(supplied.arrays, "the model")
        return replace(state, arrays=arrays)

    def release(self, group: Communicator, link: Link) -> None:
        group.barrier("get the model's variables")
        link.release_arrays()

    def commit(self, commit: Commit, group: Communicator, link: Link) -> None:
        assert commit.state is not None and commit.state.arrays is not None
        common, own = divided(commit.state.arrays)
        rest = replace(commit, state=commit.state.without_arrays()) if group.rank == 0 else None
        common_outline, common_chunks = taken_apart(common)
        own_outline, own_chunks = taken_apart((own, rest))
        if group.rank == 0:
            link.await_room()
        group.barrier("begin a commit")
        part = CommitPart(
            workers=group.size,
            common=(common_outline, list(map(link.put, common_chunks[group.rank :: group.size]))),
            own=(own_outline, list(map(link.put, own_chunks))),
        )
        group.barrier("store a commit")  # or the driver would take a core from those that copy
        link.post(part)
        group.barrier("end a commit")  # so that no later event overtakes a part


def is_large(nbytes: int) -> bool:
    """Whether a state of this size is worth sparing any copy."""
    return nbytes >= LARGE_BYTES


def transport_for(nbytes: int) -> Transport:
    return ThroughStore() if is_large(nbytes) else InMessages()


def gathered(state: ModelState, group: Communicator) -> ModelState:
    """A collective, after which every worker has the whole."""
    whole, own = divided(state.arrays or {})
    is_divided = own or state.tables  # also on a worker none of whose rows have changed
    for arrays in group.gather_values(own, "gather their state") if is_divided else ():
        whole |= arrays
    return replace(state, arrays=whole)


def stored_arrays(state: ModelState, put: Callable[[Arrays], Ref], workers: int) -> list[Supplied]:
    """The workers of a node share one copy of what all need, and each gets only its own shards."""
    arrays = state.arrays or {}
    named = [(key, x) for key, x in arrays.items() if not is_dynamic(table_of(key))]
    chunks = grouped_by_size(named, parcels.CHUNK_BYTES, lambda item: item[1].nbytes)
    dynamic = (item for item in state.segments_by_table.items() if is_dynamic(item[0]))
    shards = (shard for table, own in dynamic for shard in by_owner(table, own, workers))
    supplied = []
    for rank, some in itertools.chain(((None, dict(chunk)) for chunk in chunks), shards):
        supplied.append(Supplied(rank, put(some)))
        release_pages()
    return supplied


class CommitReceiver:
    """Puts the commits of one command together, on the driver.

    Attributes:
        has_lost_one: Whether a part has gone with its worker. No later commit then counts.
    """

    def __init__(self) -> None:
        self.has_lost_one = False
        self._file: ScratchFile | None = None
        self._places: list[tuple[int, Outline]] = []  # of the common arrays, then of each worker's

    def take(self, event: Any) -> Any:
        """Returns a commit once it is whole, `None` before, and any other event as it is."""
        if self.has_lost_one and isinstance(event, Commit | CommitPart):
            return None
        if not isinstance(event, CommitPart):
            return event
        if self._file is None:
            self._file = ScratchFile()
            self._places = [(self._file.reserved(event.common[0]), event.common[0])]
        self._places.append((self._file.reserved(event.own[0]), event.own[0]))
        try:
            self._file.fill(self._places[0][0], _fetched(event.common[1]))
            self._file.fill(self._places[-1][0], _fetched(event.own[1]))
        except DataLost:
            self.has_lost_one = True
            return None
        if len(self._places) <= event.workers:
            return None
        arrays, *parts = self._file.opened(self._places)
        self._file = None
        for own, _ in parts:
            arrays |= own
        (commit,) = (rest for _, rest in parts if rest is not None)
        assert commit.state is not None
        return replace(commit, state=replace(commit.state, arrays=arrays))


def _fetched(chunks: list[Ref]) -> Iterator[parcels.Chunk]:
    while chunks:  # popped, so that each is freed once it is in the file
        yield fetch(chunks.pop(), "a commit")
