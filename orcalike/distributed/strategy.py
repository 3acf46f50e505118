"""The communicator of several processes, on MultiWorkerMirroredStrategy.

The strategy connects the workers, but the model is not created in its scope. Each worker has
plain variables, which stay equal because all workers apply the same gradient. Keras therefore
behaves as in one process, and saving or reading a metric on one worker never waits for the others.
"""

import functools
import importlib
from collections.abc import Callable

import numpy as np

from orcalike.distributed.communicator import Communicator, Operation
from orcalike.model.lazy_tf import Tensor, tf

_CPU, _GPU = "/CPU:0", "/GPU:0"
_FIRST_GROUP_KEY = 2**20  # far from the keys that the strategy hands out
_MAX_GATHERED = 200_000  # values; measured on loopback, where a longer vector reduces faster


def is_gathered(length: int, workers: int) -> bool:
    """Whether to sum by gathering, which takes half as many messages as a ring, but longer ones."""
    return length * workers <= _MAX_GATHERED


class StrategyCommunicator(Communicator):
    """Joins the workers in `TF_CONFIG`. Create it before any other TensorFlow operation.

    The strategy numbers collectives in the order in which a process traces them, so workers with
    different histories would never meet. Here a collective's keys follow only from its device,
    operation, dtype and length. An ordering token keeps collectives with equal keys apart.
    """

    def __init__(self, rank: int, size: int, node: str, *, has_gpu: bool = False) -> None:
        super().__init__(rank, size, node)
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()
        (all_have_gpus,), _ = self.min_max([has_gpu], "choose a device")
        self.device = _GPU if all_have_gpus else _CPU
        with tf.device(self.device):
            self._token = tf.Variable(0.0)
        # TensorFlow orders a gather by the tasks' names as text: 0, 1, 10, 11, 2.
        with self.running_collectives("waiting for the other workers to tell their ranks"):
            self._row_of_rank = np.argsort(self._gather(tf.constant([rank], tf.int64))[:, 0])

    def all_reduce(self, tensor: Tensor, operation: Operation = "sum") -> Tensor:
        merge = {"sum": "Add", "max": "Max"}[operation]
        reduce = functools.partial(tf.raw_ops.CollectiveReduceV2, merge_op=merge, final_op="Id")
        if tf.executing_eagerly() and tensor.ndim == 1:  # reshaping it would add half the time
            return self._run(reduce, operation, tf.convert_to_tensor(tensor))
        vector = tf.reshape(tensor, [-1])
        is_small = is_gathered(vector.shape[0] or _MAX_GATHERED, self.size)
        if operation == "sum" and is_small and self.device == _CPU and not tf.executing_eagerly():
            total = tf.add_n(tf.unstack(self.all_gather(vector)))
        else:
            total = self._run(reduce, operation, vector)
        return tf.ensure_shape(tf.reshape(total, tf.shape(tensor)), tensor.shape)

    def all_gather(self, vector: Tensor) -> Tensor:
        rows = self._gather(vector)
        is_in_order = (np.diff(self._row_of_rank) > 0).all()
        return rows if is_in_order else tf.gather(rows, self._row_of_rank)

    def abort(self) -> None:
        # A collective's own `timeout_seconds` would start a sleeping thread for every step.
        context = importlib.import_module("tensorflow.python.eager.context").context()
        context.abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, "The deadline has passed.")

    def _gather(self, vector: Tensor) -> Tensor:
        gathered = self._run(tf.raw_ops.CollectiveGatherV2, "gather", vector)
        return tf.reshape(gathered, [self.size, vector.shape[0] or -1])

    def _run(self, collective: Callable[..., Tensor], kind: str, vector: Tensor) -> Tensor:
        """TensorFlow ties an instance key to the first shape that it sees, so it is the length."""
        is_eager = tf.executing_eagerly()
        device = _CPU if is_eager else self.device
        group = ("sum", "max", "gather").index(kind) * 2 + (device == _GPU)
        with tf.device(device):
            return collective(
                input=vector,
                group_size=self.size,
                group_key=_FIRST_GROUP_KEY + 256 * group + vector.dtype.as_datatype_enum,
                instance_key=vector.shape[0] or tf.size(vector),
                ordering_token=[] if is_eager else [self._token.handle],
                communication_hint="NCCL" if device == _GPU else "RING",
            )
