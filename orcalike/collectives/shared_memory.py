"""Exchanges arrays between the processes of one node, through memory that they share.

The memory is a file in `/dev/shm` that never has a name, so the kernel frees it with the last
process, however that ends. Members signal through pipes. Unlike a counter in memory, a pipe orders
the writes before it on any processor, lets its reader sleep, and ends when its writer dies.
Each member opens the others' files through `/proc`.
"""

import mmap
import os
import select
import tempfile
import time
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from orcalike.errors import ModelError
from orcalike.utils.timeline import Timeline

DIRECTORY = "/dev/shm"
SLOT_BYTES = 2**20  # longer arrays go in pieces
_SHARED_WORK_BYTES = 2**20  # from which summing one part each is worth a second exchange
_POLLING_S = 0.005  # before sleeping, because to wake up takes longer than most waits
_SLEEP_MS = 100
_GIVING_UP = b"\xff" * 8


@dataclass(frozen=True)
class OpenFile:
    """A file that a process holds open."""

    path: str
    identity: tuple[int, int]

    @classmethod
    def of(cls, file: IO[bytes]) -> "OpenFile":
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        status = os.fstat(file.fileno())
        return cls(path, (status.st_dev, status.st_ino))

    def open(self, mode: str) -> IO[bytes]:
        status = os.stat(self.path)
        if (status.st_dev, status.st_ino) != self.identity:
            raise OSError("the workers do not see each other's processes")
        # Without the flag, opening a pipe whose writer has died would wait for another.
        return open(self.path, mode, 0, opener=lambda p, f: os.open(p, f | os.O_NONBLOCK))


@dataclass(frozen=True)
class Invitation:
    """What the other members need of one member."""

    pipes: list[OpenFile]
    memory: OpenFile | None  # rank 0's


class SharedMemory:
    """One member of a group. Each creates one, and then passes all invitations to `join`.

    Attributes:
        exchanging: The seconds that it has spent copying and combining.
        waiting: The seconds that it has waited for the others to arrive.
        has_lost_peer: Whether a call has failed because a member had died or given up.

    Raises:
        OSError: There is no room in `/dev/shm`, or the members cannot open each other's files.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.exchanging = self.waiting = 0.0
        self.timeline: Timeline | None = None
        self.has_lost_peer = self._is_abandoned = False
        self._turn = 0
        self._polling_s = _POLLING_S if size <= len(os.sched_getaffinity(0)) else 0
        self._files: list[IO[bytes]] = []
        self.close = weakref.finalize(self, _close_all, self._files)
        os.register_at_fork(after_in_child=self.close)  # or a child would hide its parent's death
        self._signals = []
        pipes = []
        memory = None
        for _ in range((size - 1).bit_length()):
            reading, writing = os.pipe()
            pipes.append(OpenFile.of(self._keep(os.fdopen(reading, "rb", 0))))
            self._signals.append(self._keep(os.fdopen(writing, "wb", 0)))
        if rank == 0:
            file = self._keep(tempfile.TemporaryFile(dir=DIRECTORY))  # noqa: SIM115
            # Reserved now, since a write to a page for which there is no room kills the process.
            os.posix_fallocate(file.fileno(), 0, bytes_needed(size))
            memory = OpenFile.of(file)
        self.invitation = Invitation(pipes, memory)

    def join(self, invitations: list[Invitation]) -> None:
        assert invitations[0].memory is not None
        with invitations[0].memory.open("r+b") as file:
            memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        self._slots = memory.reshape(2, self.size, SLOT_BYTES)
        self._listening = []
        for number in range(len(self._signals)):
            sender = invitations[(self.rank - 2**number) % self.size]
            pipe = self._keep(sender.pipes[number].open("rb"))
            poller = select.poll()
            poller.register(pipe, select.POLLIN)
            self._listening.append((pipe, poller))

    def reduce(self, array: np.ndarray, combine: np.ufunc) -> np.ndarray:
        """Combines in the order of the ranks, so that all members and all runs round alike."""
        call = _Call(self, combine.__name__, array)
        result = np.empty(array.shape, array.dtype)
        with np.errstate(all="ignore"):
            for own, total in zip(_pieces(array), _pieces(result), strict=True):
                rows = self._exchange(own, call)
                if self.size > 2 and rows.nbytes > _SHARED_WORK_BYTES:
                    width = -(-len(own) // self.size)
                    columns = rows[:, self.rank * width :][:, :width]
                    part = np.empty_like(own[:width])
                    _fold(combine, columns, part[: columns.shape[1]])
                    total[:] = self._exchange(part, call).ravel()[: len(own)]
                else:
                    _fold(combine, rows, total)
        call.end()
        return result

    def gather(self, vector: np.ndarray) -> np.ndarray:
        call = _Call(self, "gather", vector)
        rows = np.empty((self.size, len(vector)), vector.dtype)
        start = 0
        for own in _pieces(vector):
            rows[:, start : start + len(own)] = self._exchange(own, call)
            start += len(own)
        call.end()
        return rows

    def pass_on(
        self, sent: list[list[np.ndarray]], targets: list[list[np.ndarray]], longest: int
    ) -> None:
        """Fills each other member's `targets` with the bytes that it has `sent` for this one.

        There is a list of arrays for each member, or one for all. None has over `longest` bytes.
        """
        call = _Call(self, "pass on", np.empty(len(sent), np.uint8))
        others = [rank for rank in range(self.size) if rank != self.rank]
        sources = [_Stream(sent[0])] if len(sent) == 1 else [_Stream(sent[n]) for n in others]
        sinks = {rank: _Stream(targets[rank]) for rank in others}
        width = SLOT_BYTES // len(sources)
        for _ in range(0, longest, width):
            slots = self._next_slots(len(sources) * width).reshape(self.size, len(sources), width)
            for source, slot in zip(sources, slots[self.rank], strict=True):
                for own, shared in source.beside(slot):
                    shared[:] = own
            self._meet(call)
            for rank, sink in sinks.items():
                number = (self.rank - (self.rank > rank)) % len(sources)
                for own, shared in sink.beside(slots[rank, number]):
                    own[:] = shared
        call.end()

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        """Returns rank 0's array. Its wait is for rank 0's exchange with other nodes."""
        call = _Call(self, "broadcast", array)
        result = np.empty(array.shape, array.dtype)
        call.has_met = True
        for own, received in zip(_pieces(array), _pieces(result), strict=True):
            received[:] = self._exchange(own, call, gives=self.rank == 0)[0]
        call.end()
        return result

    def abandon(self) -> None:
        """Ends this member's wait and the others', now and from now on. Any thread may call it."""
        if not self._is_abandoned:
            self._is_abandoned = True
            for pipe in self._signals:
                pipe.write(_GIVING_UP)

    def _keep(self, file: IO[bytes]) -> IO[bytes]:
        self._files.append(file)
        return file

    def _exchange(self, own: np.ndarray, call: "_Call", *, gives: bool = True) -> np.ndarray:
        """Returns a row for each member."""
        rows = self._next_slots(own.nbytes).view(own.dtype)
        if gives:
            rows[self.rank] = own
        self._meet(call)
        return rows

    def _next_slots(self, nbytes: int) -> np.ndarray:
        """Returns so many for each member, which last until the exchange after the next.

        Two sets of slots take turns, so that nobody writes where another may still be reading.
        """
        self._turn ^= 1
        return self._slots[self._turn, :, :nbytes]

    def _meet(self, call: "_Call") -> None:
        arrived = time.perf_counter()
        self._barrier(call.tag)
        call.note_wait(arrived)

    def _barrier(self, tag: bytes) -> None:
        """A dissemination barrier. Whoever passes it knows that all have come with the same tag."""
        for signal, (pipe, poller) in zip(self._signals, self._listening, strict=True):
            signal.write(tag)
            sleep_from = time.perf_counter() + self._polling_s
            while not self._is_abandoned and not poller.poll(0):
                if time.perf_counter() < sleep_from:
                    os.sched_yield()
                else:
                    poller.poll(_SLEEP_MS)
            heard = _GIVING_UP if self._is_abandoned else pipe.read(len(tag))
            if heard != tag:
                self.abandon()
                if heard and heard != _GIVING_UP:
                    raise ModelError(
                        "The workers came to exchange tensors of different sizes. Their steps must "
                        "make the same calls of `all_gather`, and give gradients of equal shapes."
                    )
                self.has_lost_peer = True
                raise ConnectionError("Another worker on this node has died or given up.")


class _Call:
    """One collective: what the members must agree on, and where its time went."""

    def __init__(self, member: SharedMemory, kind: str, array: np.ndarray) -> None:
        self.tag = zlib.crc32(f"{kind} {array.dtype.num} {array.size}".encode()).to_bytes(8)
        self.has_met = False
        self._member = member
        self._kind = kind
        self._start = time.perf_counter()
        self._waited = 0.0

    def note_wait(self, since: float) -> None:
        """Only the first wait is for a late member. Later ones are for its copying."""
        if not self.has_met:
            self.has_met = True
            self._waited = time.perf_counter() - since

    def end(self) -> None:
        member = self._member
        end = time.perf_counter()
        met = self._start + self._waited
        member.waiting += self._waited
        member.exchanging += end - met
        if member.timeline is not None:
            member.timeline.add_span("waiting for the slowest", "shared memory", self._start, met)
            member.timeline.add_span(self._kind, "shared memory", met, end)


class _Stream:
    """The bytes of some arrays, which are taken piece by piece."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._rest = [array.reshape(-1).view(np.uint8) for array in reversed(arrays)]

    def beside(self, slot: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The next pieces that fit into the slot, each with its place there."""
        while self._rest and len(slot):
            piece = self._rest.pop()
            if len(piece) > len(slot):
                self._rest.append(piece[len(slot) :])
                piece = piece[: len(slot)]
            yield piece, slot[: len(piece)]
            slot = slot[len(piece) :]


def bytes_needed(members: int) -> int:
    return 2 * members * SLOT_BYTES


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    flat = array.reshape(-1)
    length = SLOT_BYTES // array.itemsize
    return [flat[start : start + length] for start in range(0, len(flat), length)]


def _fold(combine: np.ufunc, rows: np.ndarray, total: np.ndarray) -> None:
    combine(rows[0], rows[1], out=total)
    for number in range(2, len(rows)):
        combine(total, rows[number], out=total)


def _close_all(files: list[IO[bytes]]) -> None:
    for file in files:
        file.close()
