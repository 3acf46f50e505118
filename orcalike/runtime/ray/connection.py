"""A worker's connection to the others, which it makes anew each time that the group forms."""

import gc
from collections.abc import Callable

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.worker_context import set_process_context
from orcalike.collectives import rendezvous
from orcalike.collectives.communicator import Communicator, PeerLost
from orcalike.collectives.node import SharedMemoryCommunicator
from orcalike.collectives.rendezvous import Seat, this_worker
from orcalike.patches import tensorflow as tf_runtime
from orcalike.step import executor
from orcalike.utils.lazy_tf import tf
from orcalike.utils.phases import phase


class Connection:
    """Sets TensorFlow up, and gives the communicator of this worker's present seat."""

    def __init__(self, plan: WorkerPlan, node: str) -> None:
        self._plan = plan
        self._node = node
        self._connected: Seat | None = None
        self.has_gpu = self._configure_tensorflow()

    @property
    def seat(self) -> Seat:
        return this_worker.seat

    def communicator_for(self, seat: Seat, drop_models: Callable[[], None]) -> Communicator:
        """Calls `drop_models` first, if what was built and traced for the last seat is unusable."""
        before = self._connected
        communicator = this_worker.communicator
        if before is not None and communicator is not None:
            if seat is before:
                return communicator
            is_alike = (seat.rank, seat.layout.node_sizes) == (
                before.rank,
                before.layout.node_sizes,
            )
            if is_alike and isinstance(communicator, SharedMemoryCommunicator) and seat.memory:
                communicator.rejoin(seat.memory)
                self._connected = seat
                return communicator
        this_worker.communicator = communicator = None
        if before is not None:
            drop_models()
            gc.collect()
        self._connected = seat
        this_worker.is_connecting = seat.uses_strategy
        try:
            if (seat.uses_strategy or (before and before.uses_strategy)) and tf_runtime.has_run():
                tf_runtime.renew()
                self._configure_tensorflow()
            with phase("connecting to the other workers"):
                this_worker.communicator = communicator = rendezvous.connect(
                    seat, self._node, has_gpu=self.has_gpu, compression=self._plan.compression
                )
        except tf.errors.OpError as error:
            raise PeerLost(str(error).strip().partition("\n")[0]) from None
        finally:
            this_worker.is_connecting = False
        set_process_context(communicator.rank, communicator.size)
        return communicator

    def _configure_tensorflow(self) -> bool:
        """Returns whether this worker has a GPU."""
        plan = self._plan
        tf.config.threading.set_intra_op_parallelism_threads(plan.threads)
        held = executor.THREADS_HELD * (plan.threads == 1 and plan.shares_memory)
        tf.config.threading.set_inter_op_parallelism_threads(max(plan.threads, 2) + held)
        # Ray shows a worker only the GPU that it holds, but shows all to one that holds none.
        gpus = tf.config.list_physical_devices("GPU")[: int(plan.resources.get("GPU", 0))]
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        return bool(gpus)
