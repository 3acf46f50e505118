"""The communicator of processes on any nodes, on MultiWorkerMirroredStrategy.

The strategy connects the workers, but the model is not created in its scope. Each worker has
plain variables, which stay equal because all workers apply the same gradient. Keras therefore
behaves as in one process, and saving or reading a metric on one worker never waits for the others.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from orcalike.cluster.budget import Compression
from orcalike.collectives import rounds
from orcalike.collectives.communicator import Communicator, Operation, TimeSpent
from orcalike.patches import tensorflow as tf_runtime
from orcalike.utils.lazy_tf import Tensor, tf

_CPU = "/CPU:0"
_GPU = "/GPU:0"
_FIRST_GROUP_KEY = 2**20  # far from the keys that the strategy hands out
_FIRST_PAIR_KEY = 2**21
_VALUES_TO_GO_ROUND = 16  # for each worker; a ring sends no part that is empty
_PAIR_DTYPES = ("float16", "float32", "float64", "int32", "int64")
_NCCL_DTYPES = _PAIR_DTYPES  # which also lack bfloat16


class StrategyCommunicator(Communicator):
    """Joins the workers in `TF_CONFIG`. Create it before any other TensorFlow operation.

    The strategy numbers collectives in the order in which a process traces them, so workers with
    different histories would never meet. Here a collective's keys follow only from its members,
    device, operation, dtype and length. A variable keeps collectives with equal keys apart.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        node: str,
        *,
        has_gpu: bool = False,
        compression: Compression = None,
    ) -> None:
        super().__init__(rank, size, node)
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()
        self._runtime = tf_runtime.current()
        self._compression = compression
        self._traced = functools.cache(self._trace)
        with tf.device(_CPU):
            self._seconds = tf.Variable(0.0, trainable=False, dtype=tf.float64)
        (all_have_gpus,), _ = self.min_max([has_gpu], "choose a device")
        if all_have_gpus:
            self.device = _GPU
            with tf.device(_GPU):
                self._gpu_token = tf.Variable(0.0, trainable=False)
            # TensorFlow orders a gather by the tasks' names as text: 0, 1, 10, 11, 2.
            with self.running_collectives("waiting for the other workers to tell their ranks"):
                ranks = self._of_all("gather", _CPU, tf.constant([rank], tf.int64))
            self._row_of_rank = np.argsort(ranks)

    def open_all_links(self) -> None:
        """Exchanges once in each way, since TensorFlow connects two workers at their first word."""
        vector = tf.ones(self.size * _VALUES_TO_GO_ROUND, tf.float64)
        with self.running_collectives("connecting to the other workers"):
            self._on_cpu(self._by_doubling, vector, "sum")
            self._on_cpu(self._in_ring, vector, "sum")
            self._on_cpu(self._gathered, vector)
        self.barrier("connect")
        self._seconds.assign(0)

    def all_reduce(self, tensor: Tensor, operation: Operation = "sum") -> Tensor:
        tensor = tf.convert_to_tensor(tensor)
        vector = tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])
        length = vector.shape[0]
        if self._is_on_gpu():
            total = self._of_all(operation, _GPU, vector)
        elif length and rounds.doubling_beats_ring(length * vector.dtype.size, self.size):
            total = self._on_cpu(self._by_doubling, vector, operation)
        else:
            total = self._on_cpu(self._in_ring, vector, operation)
        total = total if vector is tensor else tf.reshape(total, tf.shape(tensor))
        return total if tf.executing_eagerly() else tf.ensure_shape(total, tensor.shape)

    def all_gather(self, vector: Tensor) -> Tensor:
        if self._is_on_gpu():
            rows = tf.reshape(self._of_all("gather", _GPU, vector), [self.size, -1])
            rows = tf.gather(rows, self._row_of_rank)
        else:
            rows = self._on_cpu(self._gathered, vector)
        return tf.ensure_shape(rows, [self.size, vector.shape[0]])

    def all_to_all(self, matrix: Tensor) -> Tensor:
        """Always on the CPU, where the rows of a DynamicEmbedding are."""
        rows = self._on_cpu(self._swapped, tf.reshape(matrix, [-1]))
        return tf.ensure_shape(rows, matrix.shape)

    def sum_gradients(self, vector: Tensor) -> Tensor:
        if self._compression is None:
            return self.all_reduce(vector)
        return tf.cast(self.all_reduce(tf.cast(vector, self._compression)), vector.dtype)

    def time_spent(self) -> TimeSpent:
        """A collective does not tell its wait from its work, and those on a GPU are not timed."""
        return TimeSpent(exchanging=float(self._seconds.numpy()))

    def abort(self) -> None:
        # A collective's own `timeout_seconds` would start a sleeping thread for every step.
        self._runtime.abort_collective_ops(tf.errors.ABORTED, "The group has been given up.")

    def _is_on_gpu(self) -> bool:
        return self.device == _GPU and not tf.executing_eagerly()

    def _on_cpu(self, collective: Callable[..., Tensor], vector: Tensor, *options: str) -> Tensor:
        """Runs it after the collective before, and adds up the time from its input to its end."""
        with tf.device(_CPU):
            if tf.executing_eagerly():  # where two partners would each wait in their `send`
                return self._traced(collective, vector.dtype, *options)(vector)
            seconds = self._seconds.read_value()
            with tf.control_dependencies([seconds]):
                with tf.control_dependencies([vector]):
                    start = tf.timestamp()
                links = _PairLinks(self.rank, self.size)
                result = collective(vector, links, *options)
            with tf.control_dependencies([result, *links.sent]):
                self._seconds.assign(seconds + (tf.timestamp() - start), read_value=False)
        return result

    def _trace(self, collective: Callable[..., Tensor], dtype: object, *options: str) -> Tensor:
        function = tf.function(lambda x: self._on_cpu(collective, x, *options), autograph=False)
        return function.get_concrete_function(tf.TensorSpec([None], dtype))

    def _by_doubling(self, vector: Tensor, links: rounds.Links, operation: Operation) -> Tensor:
        combine = {"sum": tf.add, "max": tf.maximum}[operation]
        return rounds.reduce_by_doubling(vector, combine, links)

    def _in_ring(self, vector: Tensor, _: rounds.Links, operation: Operation) -> Tensor:
        return self._of_all(operation, _CPU, vector)

    def _gathered(self, vector: Tensor, links: rounds.Links) -> Tensor:
        return rounds.gather_by_doubling(vector, links)

    def _swapped(self, vector: Tensor, links: rounds.Links) -> Tensor:
        return rounds.all_to_all_by_doubling(tf.reshape(vector, [self.size, -1]), links)

    def _of_all(self, kind: str, device: str, vector: Tensor) -> Tensor:
        """TensorFlow ties an instance key to the first shape that it sees, so it is the length."""
        collective = tf.raw_ops.CollectiveGatherV2
        merge = {"sum": "Add", "max": "Max"}.get(kind)
        if merge:
            collective = functools.partial(
                tf.raw_ops.CollectiveReduceV2, merge_op=merge, final_op="Id"
            )
        group = ("sum", "max", "gather").index(kind) * 2 + (device == _GPU)
        with tf.device(device):
            return collective(
                input=vector,
                group_size=self.size,
                group_key=_FIRST_GROUP_KEY + 256 * group + vector.dtype.as_datatype_enum,
                instance_key=vector.shape[0] or tf.size(vector),
                ordering_token=[self._gpu_token.handle] if device == _GPU else [],
                communication_hint=implementation_for(device, vector.dtype.name),
            )


def implementation_for(device: str, dtype: str) -> str:
    """TensorFlow knows these names only in lower case. Its ring also runs on GPUs."""
    return "nccl" if device == _GPU and dtype in _NCCL_DTYPES else "ring"


@dataclass
class _PairLinks:
    """Messages as TensorFlow's broadcasts in groups of two, inside a graph.

    A receiver fetches its message. Where it knows the length beforehand it asks at once, so that a
    round costs one trip over the link and not two.
    """

    rank: int
    size: int
    sent: list[Tensor] = field(default_factory=list)  # which run only if something depends on them

    def send(self, value: Tensor, to: int) -> None:
        vector = tf.bitcast(tf.reshape(value, [-1]), _wire_dtype(value))
        self.sent.append(
            tf.raw_ops.CollectiveBcastSendV2(input=vector, **self._keys(self.rank, to, value))
        )

    def receive(self, like: Tensor, sender: int) -> Tensor:
        keys = self._keys(sender, self.rank, like)
        shape = like.shape if like.shape.is_fully_defined() else tf.shape(like)
        vector = tf.raw_ops.CollectiveBcastRecvV2(
            shape=[keys["instance_key"]], T=_wire_dtype(like), **keys
        )
        return tf.reshape(tf.bitcast(vector, like.dtype), shape)

    def _keys(self, sender: int, receiver: int, value: Tensor) -> dict[str, Tensor]:
        pair = sender * self.size + receiver
        dtype = _PAIR_DTYPES.index(_wire_dtype(value).name)
        return {
            "group_size": 2,
            "group_key": _FIRST_PAIR_KEY + pair * len(_PAIR_DTYPES) + dtype,
            "instance_key": value.shape.num_elements() or tf.size(value),
        }


def _wire_dtype(tensor: Tensor) -> Tensor:
    """A broadcast refuses bfloat16, so its bits go under the name of float16."""
    return tf.float16 if tensor.dtype == tf.bfloat16 else tensor.dtype
