"""The one way in which values pass between workers."""

import abc
import contextlib
import pickle
import zlib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from orcalike.errors import ClusterError, ModelError
from orcalike.utils.lazy_tf import Tensor, tf
from orcalike.utils.phases import phase
from orcalike.utils.timeline import Timeline
from orcalike.utils.timeouts import COLLECTIVE_TIMEOUT, timeout

T = TypeVar("T")
Operation = Literal["sum", "max"]

COLLECTIVE = "collective"  # the name of an operation that calls Python only to communicate
_HEADER_VALUES = 4


class Cancelled(BaseException):
    """The driver or another worker has given the command up. User code cannot swallow this."""


class PeerLost(ClusterError):
    """A collective failed because another worker died, or could not be reached."""


class TimeSpent(NamedTuple):
    """One worker's seconds in collectives. `waiting` has only what is known to be a wait."""

    exchanging: float = 0.0
    waiting: float = 0.0


class Communicator(abc.ABC):
    """Reduces, gathers and broadcasts among the workers of one group.

    Every worker must make the same calls in the same order. An implementation provides two
    collectives on tensors, which may not be empty. The methods for NumPy and Python values are
    built on them, and each starts by reducing a header of a fixed size. A worker that fails sends
    one more header from `end_command`, so the others stop at their next call and the group stays
    usable.

    Attributes:
        rank: This worker's number, from 0 to `size - 1`.
        size: The number of workers.
        node: The address of this worker's node.
        device: The device on which every worker of the group computes.
        prefers_one_thread: Whether a step gains nothing from running operations side by side,
            because the worker has one core, and no collective that could overlap with them.
        timeout: The seconds after which a collective is aborted.
        broken: Whether a collective has failed. The group must then form again.
    """

    def __init__(self, rank: int, size: int, node: str) -> None:
        self.rank = rank
        self.size = size
        self.node = node
        self.device = "/CPU:0"
        self.prefers_one_thread = False
        self.timeout = timeout(COLLECTIVE_TIMEOUT)
        self.broken = self._timed_out = self._all_have_left = False

    @abc.abstractmethod
    def all_reduce(self, tensor: Tensor, operation: Operation = "sum") -> Tensor:
        """Returns the sum or the maximum over all workers, eagerly or inside a graph."""

    @abc.abstractmethod
    def all_gather(self, vector: Tensor) -> Tensor:
        """Returns a matrix with each worker's vector as a row, in the order of the ranks."""

    @abc.abstractmethod
    def abort(self) -> None:
        """Makes the running collective fail, and every later one. Any thread may call it."""

    def all_to_all(self, matrix: Tensor) -> Tensor:
        """Sends row `n` to rank `n`, and returns a row from each. Its own row may hold anything."""
        everything = self.all_gather(tf.reshape(matrix, [-1]))
        return tf.reshape(everything, [self.size, self.size, -1])[:, self.rank]

    def sum_gradients(self, vector: Tensor) -> Tensor:
        """Like `all_reduce`, but the values may be compressed on their way."""
        return self.all_reduce(vector)

    def time_spent(self) -> TimeSpent:
        """Returns the totals since this communicator was created."""
        return TimeSpent()

    def record_on(self, timeline: Timeline | None) -> None:  # noqa: B027
        """Puts the collectives inside a graph on the timeline, where they can be seen."""

    def min_max(self, values: Sequence[float], purpose: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lowest and the highest that any worker has for each value."""
        if len(values) <= _HEADER_VALUES:
            return self._exchange_header(purpose, len(values), values)
        self._exchange_header(purpose, len(values))
        return self._bounds(values, purpose)

    def sum(self, values: Sequence[ArrayLike], purpose: str) -> list[np.ndarray]:
        """Returns each value's sum over all workers, in float64."""
        arrays = [np.asarray(value, np.float64) for value in values]
        flat = np.concatenate([array.ravel() for array in arrays])
        self._exchange_header(purpose, len(flat))
        sums = np.split(self._reduce(flat, "sum", purpose), np.cumsum([a.size for a in arrays]))
        return [total.reshape(array.shape) for array, total in zip(arrays, sums, strict=False)]

    def broadcast(self, value: T, purpose: str, sender: int = 0) -> T:
        """Returns the sender's value, which may hold NumPy arrays."""
        content = pickle.dumps(value) if self.rank == sender and self.size > 1 else b""
        words = self._reduce(self._as_words(content, purpose), "sum", purpose)
        return value if self.rank == sender else pickle.loads(words.data)

    def gather_values(self, value: T, purpose: str) -> list[T]:
        """Returns each worker's value, by rank."""
        words = self._as_words(pickle.dumps(value), purpose)
        with self.running_collectives(f"waiting for the other workers to {purpose}"):
            rows = np.asarray(self.all_gather(tf.constant(words)))
        return [pickle.loads(row.data) for row in rows]

    def barrier(self, purpose: str) -> None:
        self.min_max([], purpose)

    def end_command(self, *, succeeded: bool) -> None:
        """After a failure, makes the others raise `Cancelled` from their next call."""
        if self.broken:
            self.abort()
        elif not (succeeded or self._all_have_left):
            with contextlib.suppress(Cancelled, ClusterError):
                self._exchange_header("leave the command", 0, leaving=True)
        self._all_have_left = False

    @contextlib.contextmanager
    def running_collectives(self, doing: str) -> Iterator[None]:
        """Puts a deadline on the block, and notes that an error inside it strands the others."""
        try:
            with phase(doing, self.timeout, self._time_out):
                yield
        except BaseException as error:
            self.broken = self.size > 1
            if self.broken and self._timed_out:
                raise ClusterError(
                    f"Worker {self.rank} gave up after {self.timeout:.0f} s of {doing}. Look for a "
                    "callback or a data creator that hangs on another worker, or set "
                    f"{COLLECTIVE_TIMEOUT} to wait longer."
                ) from None
            if self.broken and self.is_peer_failure(error):
                raise PeerLost(str(error).strip().partition("\n")[0]) from None
            raise

    def is_peer_failure(self, error: BaseException) -> bool:
        kinds = (tf.errors.UnavailableError, tf.errors.CancelledError, tf.errors.AbortedError)
        return isinstance(error, kinds) or "Collective ops is aborted" in str(error)

    def _forget_failure(self) -> None:
        self.broken = self._timed_out = self._all_have_left = False

    def _time_out(self) -> None:
        self._timed_out = True
        self.abort()

    def _exchange_header(
        self, purpose: str, length: int, values: Sequence[float] = (), *, leaving: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        padding = [0] * (_HEADER_VALUES - len(values))
        header = [leaving, zlib.crc32(purpose.encode()), length, *values, *padding]
        low, high = self._bounds(header, purpose)
        self._all_have_left = bool(high[0] or (low[1:3] != high[1:3]).any())
        if high[0]:
            raise Cancelled
        if self._all_have_left:
            raise ModelError(
                f"The workers disagreed on what to exchange when worker {self.rank} came to "
                f"{purpose}. The model, its metrics and its logs must have the same shapes on "
                "every worker."
            )
        return low[3 : 3 + len(values)], high[3 : 3 + len(values)]

    def _as_words(self, content: bytes, purpose: str) -> np.ndarray:
        """Pads the bytes to one length on all workers."""
        _, (length,) = self.min_max([len(content)], purpose)
        return np.frombuffer(content.ljust(int(length) // 8 * 8 + 8, b"\0"), np.int64)

    def _bounds(self, values: Sequence[float], purpose: str) -> tuple[np.ndarray, np.ndarray]:
        vector = np.asarray(values, np.float64)
        negated, high = np.split(self._reduce(np.r_[-vector, vector], "max", purpose), 2)
        return -negated, high

    def _reduce(self, vector: np.ndarray, operation: Operation, purpose: str) -> np.ndarray:
        if not len(vector):
            return vector
        with self.running_collectives(f"waiting for the other workers to {purpose}"):
            return np.asarray(self.all_reduce(vector, operation))


class SingleProcessCommunicator(Communicator):
    """The communicator of a group of one, which opens no port."""

    def __init__(self, node: str = "127.0.0.1", *, has_gpu: bool = False) -> None:
        super().__init__(0, 1, node)
        self.device = "/GPU:0" if has_gpu else "/CPU:0"

    def all_reduce(self, tensor: Tensor, operation: Operation = "sum") -> Tensor:
        return tensor

    def all_gather(self, vector: Tensor) -> Tensor:
        return vector[None]

    def abort(self) -> None:
        """There is nobody to wait for."""
