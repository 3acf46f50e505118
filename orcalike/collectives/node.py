"""The communicators of workers that share a node's memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from orcalike.collectives.communicator import COLLECTIVE, Communicator, Operation, TimeSpent
from orcalike.collectives.shared_memory import SharedMemory
from orcalike.utils.lazy_tf import Tensor, tf
from orcalike.utils.timeline import Timeline

T = TypeVar("T")

_UFUNCS: dict[Operation, np.ufunc] = {"sum": np.add, "max": np.maximum}


class SharedMemoryCommunicator(Communicator):
    """The workers of one node. It opens no port."""

    def __init__(self, memory: SharedMemory, node: str) -> None:
        super().__init__(memory.rank, memory.size, node)
        self.memory = memory
        self.prefers_one_thread = tf.config.threading.get_intra_op_parallelism_threads() == 1
        with tf.device("/CPU:0"):
            self._token = tf.Variable(0.0, trainable=False)

    def rejoin(self, memory: SharedMemory) -> None:
        """Goes on in a new group, with the same rank and size. Traced graphs stay valid."""
        self.memory = memory
        self._forget_failure()

    def all_reduce(self, tensor: Tensor, operation: Operation = "sum") -> Tensor:
        return self._run(lambda x: self.memory.reduce(x, _UFUNCS[operation]), tensor, tensor.shape)

    def all_gather(self, vector: Tensor) -> Tensor:
        return self._run(lambda x: self.memory.gather(x), vector, [self.size, vector.shape[0]])

    def from_first(self, tensor: Tensor) -> Tensor:
        """Returns rank 0's tensor. The others pass one of the same shape."""
        return self._run(lambda x: self.memory.broadcast(x), tensor, tensor.shape)

    def time_spent(self) -> TimeSpent:
        return TimeSpent(self.memory.exchanging, self.memory.waiting)

    def record_on(self, timeline: Timeline | None) -> None:
        self.memory.timeline = timeline

    def abort(self) -> None:
        self.memory.abandon()

    def is_peer_failure(self, error: BaseException) -> bool:
        return self.memory.has_lost_peer

    def _run(self, exchange: Callable[..., np.ndarray], tensor: Tensor, shape: object) -> Tensor:
        if isinstance(tensor, np.ndarray):
            return exchange(tensor)
        if tf.executing_eagerly():
            return tf.constant(exchange(tensor.numpy()))
        result = self.in_turn(
            lambda: tf.numpy_function(exchange, [tensor], tensor.dtype, name=COLLECTIVE)
        )
        result.set_shape(shape)
        return result

    def in_turn(self, call: Callable[[], T]) -> T:
        """TensorFlow keeps Python calls in order, but not once one of them is inside a branch."""
        if tf.executing_eagerly():
            return call()
        token = self._token.read_value()
        with tf.control_dependencies([token]):
            result = call()
        with tf.control_dependencies(tf.nest.flatten(result)):
            self._token.assign(token, read_value=False)
        return result


class HierarchicalCommunicator(Communicator):
    """Reduces inside each node first, so that only a node's first worker uses the network.

    `node_sizes` gives the number of workers on each node, whose ranks follow one another. `inside`
    is `None` for a worker that is alone, and `between` for one that is not its node's first.
    """

    def __init__(
        self,
        rank: int,
        node_sizes: Sequence[int],
        inside: SharedMemoryCommunicator | None,
        between: Communicator | None,
    ) -> None:
        self._levels = [level for level in (inside, between) if level is not None]
        super().__init__(rank, sum(node_sizes), self._levels[0].node)
        self._node_sizes = node_sizes
        self._inside = inside
        self._between = between

    def all_reduce(self, tensor: Tensor, operation: Operation = "sum") -> Tensor:
        total = self._inside.all_reduce(tensor, operation) if self._inside else tensor
        return self._shared(self._between.all_reduce(total, operation) if self._between else total)

    def sum_gradients(self, vector: Tensor) -> Tensor:
        total = self._inside.all_reduce(vector) if self._inside else vector
        return self._shared(self._between.sum_gradients(total) if self._between else total)

    def all_gather(self, vector: Tensor) -> Tensor:
        rows = self._inside.all_gather(vector) if self._inside else vector[None]
        length = vector.shape[0] or tf.size(vector)
        most = max(self._node_sizes)
        if self._between:
            padded = tf.reshape(tf.pad(rows, [[0, most - rows.shape[0]], [0, 0]]), [-1])
            by_node = self._between.all_gather(padded)
            used = self._used_seats()
            rows = tf.gather(tf.reshape(by_node, [len(self._node_sizes) * most, length]), used)
        else:
            rows = tf.zeros([self.size, length], vector.dtype)
        return tf.ensure_shape(self._shared(rows), [self.size, vector.shape[0]])

    def all_to_all(self, matrix: Tensor) -> Tensor:
        """A node's first worker sends each other node what all of its workers have for that."""
        nodes = len(self._node_sizes)
        most = max(self._node_sizes)
        length = tf.shape(matrix)[1]
        vector = tf.reshape(matrix, [-1])
        rows = self._inside.all_gather(vector) if self._inside else vector[None]
        own_size = rows.shape[0]
        if self._between:
            used = self._used_seats()
            rows = tf.pad(rows, [[0, most - own_size], [0, 0]])
            by_receiver = tf.transpose(tf.reshape(rows, [most, self.size, length]), [1, 0, 2])
            seated = tf.scatter_nd(used[:, None], by_receiver, [nodes * most, most, length])
            came = self._between.all_to_all(tf.reshape(seated, [nodes, -1]))
            came = tf.reshape(came, [nodes, most, most, length])[:, :own_size]
            came = tf.reshape(tf.transpose(came, [1, 0, 2, 3]), [own_size, nodes * most, length])
            received = tf.gather(came, used, axis=1)
        else:
            received = tf.zeros([own_size, self.size, length], matrix.dtype)
        own = self._shared(received)[self._inside.rank if self._inside else 0]
        return tf.ensure_shape(own, matrix.shape)

    def _used_seats(self) -> np.ndarray:
        """Each rank's number, if all nodes had as many workers as the largest."""
        sizes = np.array(self._node_sizes)
        return np.flatnonzero(np.arange(sizes.max()) < sizes[:, None]).astype(np.int32)

    def time_spent(self) -> TimeSpent:
        return TimeSpent(*np.sum([level.time_spent() for level in self._levels], axis=0))

    def record_on(self, timeline: Timeline | None) -> None:
        for level in self._levels:
            level.record_on(timeline)

    def abort(self) -> None:
        for level in self._levels:
            level.abort()

    def is_peer_failure(self, error: BaseException) -> bool:
        return any(level.is_peer_failure(error) for level in self._levels)

    def _shared(self, tensor: Tensor) -> Tensor:
        return self._inside.from_first(tensor) if self._inside else tensor
