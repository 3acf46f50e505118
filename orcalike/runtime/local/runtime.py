"""The runtime of `num_workers=0`. Nothing is caught, redirected or moved to another thread."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any

from orcalike.collectives.communicator import SingleProcessCommunicator
from orcalike.errors import warn
from orcalike.model.building.seeding import ending_lasting_seeds
from orcalike.protocol.events import DriverLink, Event, Wish
from orcalike.runtime.base import Dispatch, Lease, Runtime
from orcalike.runtime.local.blocks import LocalBlocks
from orcalike.runtime.turns import Turns
from orcalike.shipping.serialization import loading_as_a_worker
from orcalike.state.transport import CommitReceiver, Supplied
from orcalike.utils.lazy_tf import tf
from orcalike.utils.references import Ref
from orcalike.worker.commands import Worker

_BLOCKS = LocalBlocks()


class LocalRuntime(Runtime, Lease):
    """It has the one worker that it leases out."""

    planned = 1

    def __init__(self, *, use_gpu: bool) -> None:
        has_gpu = bool(tf.config.get_visible_devices("GPU"))
        if use_gpu and not has_gpu:
            warn("`use_gpu=True`, but TensorFlow finds no GPU, so the model runs on the CPU.")
        self._group = SingleProcessCommunicator(has_gpu=use_gpu and has_gpu)
        self._worker = Worker(has_gpu=has_gpu, models_kept=1)
        self._classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
        self._turns = Turns()

    def blocks(self) -> LocalBlocks:
        return _BLOCKS

    def expected_workers(self) -> int:
        return 1

    def lease(self, *, is_recovering: bool = False) -> Lease:
        self._turns.refuse_nested_call()
        return self

    def release(self) -> None:
        self._worker.drop_replicas()

    @contextlib.contextmanager
    def reserved(self) -> Iterator[list[str]]:
        with self._turns.taken():
            yield [self._group.node]

    def run(self, dispatch: Dispatch) -> list[Any]:
        link = _DirectLink(dispatch, self._turns)
        with ending_lasting_seeds(), loading_as_a_worker(self._classes):
            return [self._worker.run(dispatch.command, self._group, link)]


class _DirectLink(DriverLink):
    """The driver deals with each event at once, and the worker waits for that."""

    is_beside_driver = True

    def __init__(self, dispatch: Dispatch, turns: Turns) -> None:
        self._dispatch = dispatch
        self._turns = turns
        self._commits = CommitReceiver()
        self._drivers_context = contextvars.copy_context()

    @property
    def wish(self) -> Wish:
        wants_pause = self._dispatch.wants_pause
        return Wish.PAUSE if wants_pause and wants_pause() else Wish.GO_ON

    def put(self, value: Any) -> Ref:
        return _BLOCKS.put(value)

    def post(self, event: Event) -> None:
        self._turns.note_progress()
        whole = self._commits.take(event)
        if whole is not None:
            self._drivers_context.run(self._dispatch.on_event, whole)

    report = post

    def ask_for_arrays(self) -> list[Supplied]:
        return [Supplied(None, self.put(self._dispatch.state.arrays))]
