"""A communicator whose ranks are threads of one process, for tests that need no cluster."""

import threading
import time
from collections.abc import Callable

import numpy as np

from orcalike.collectives.communicator import COLLECTIVE, Communicator, Operation, TimeSpent
from orcalike.utils.lazy_tf import Tensor, tf


class ThreadCommunicator(Communicator):
    """One rank of a group that `ThreadCommunicator.group` has made.

    A rank that waits inside a graph holds one of TensorFlow's inter-op threads, so the process
    needs more of those than the group has ranks.
    """

    def __init__(self, rank: int, barrier: threading.Barrier, values: list[np.ndarray]) -> None:
        super().__init__(rank, barrier.parties, "127.0.0.1")
        self._barrier, self._values, self._waited = barrier, values, 0.0
        self.prefers_one_thread = self.size > 1

    @classmethod
    def group(cls, size: int) -> list["ThreadCommunicator"]:
        barrier, values = threading.Barrier(size), [np.empty(0)] * size
        return [cls(rank, barrier, values) for rank in range(size)]

    def all_reduce(self, tensor: Tensor, operation: Operation = "sum") -> Tensor:
        return tf.ensure_shape(self._run(getattr(np, operation), tensor), tensor.shape)

    def all_gather(self, vector: Tensor) -> Tensor:
        return tf.ensure_shape(self._run(np.stack, vector), [self.size, vector.shape[0]])

    def time_spent(self) -> TimeSpent:
        return TimeSpent(waiting=self._waited)

    def abort(self) -> None:
        self._barrier.abort()

    def is_peer_failure(self, error: BaseException) -> bool:
        return self._barrier.broken

    def _run(self, combine: Callable[..., np.ndarray], tensor: Tensor) -> Tensor:
        def exchange(value: np.ndarray) -> np.ndarray:
            self._values[self.rank], arrived = value, time.perf_counter()
            self._barrier.wait()
            self._waited += time.perf_counter() - arrived
            combined = combine(self._values, axis=0)
            self._barrier.wait()
            return combined

        if tf.executing_eagerly():
            return tf.constant(exchange(np.asarray(tensor)))
        return tf.numpy_function(exchange, [tensor], tensor.dtype, name=COLLECTIVE)
