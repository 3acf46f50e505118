"""The runtime of `num_workers=0`. Nothing is caught, redirected or moved to another thread."""

import contextlib
import contextvars
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from orcalike.collectives.communicator import SingleProcessCommunicator
from orcalike.errors import warn
from orcalike.model.building.seeding import keeping_random_streams
from orcalike.protocol.commands import Command
from orcalike.protocol.events import DriverLink, Event, Wish
from orcalike.runtime.base import Lease, Runtime
from orcalike.runtime.local.blocks import LocalBlocks
from orcalike.runtime.turns import Turns
from orcalike.shipping.serialization import loading_as_a_worker
from orcalike.state.model_state import ModelState
from orcalike.state.transport import Commit, CommitReceiver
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
        self._worker = Worker(has_gpu=has_gpu)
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

    def run(
        self,
        command: Command,
        state: ModelState,
        on_event: Callable[[Event], None],
        wants_pause: Callable[[], bool] | None,
    ) -> list[Any]:
        def hear(event: Event) -> None:
            self._turns.note_progress()
            on_event(event)

        link = _DirectLink(state, hear, wants_pause)
        with keeping_random_streams(), loading_as_a_worker(self._classes):
            return [self._worker.run(command, self._group, link)]


class _DirectLink(DriverLink):
    """The driver deals with each event at once, and the worker waits for that."""

    is_beside_driver = True

    def __init__(
        self,
        state: ModelState,
        on_event: Callable[[Event], None],
        wants_pause: Callable[[], bool] | None,
    ) -> None:
        self._state = state
        self._on_event = on_event
        self._wants_pause = wants_pause
        self._commits = CommitReceiver()
        self._drivers_context = contextvars.copy_context()

    @property
    def wish(self) -> Wish:
        return Wish.PAUSE if self._wants_pause and self._wants_pause() else Wish.GO_ON

    def put(self, value: Any) -> Ref:
        return _BLOCKS.put(value)

    def post(self, event: Event) -> None:
        if isinstance(event, Commit):  # whose position holds the callbacks' own lists
            event = Commit(event.state, copy.deepcopy(event.position))
        whole = self._commits.take(event)
        if whole is not None:
            self._drivers_context.run(self._on_event, whole)

    report = post

    def ask_for_arrays(self) -> list[Ref]:
        return [self.put(self._state.arrays)]
