"""Shows callbacks the whole of each DynamicEmbedding, which the workers otherwise divide."""

import contextlib
from collections.abc import Iterator

from orcalike.embeddings.dynamic import dynamic_tables
from orcalike.model.callbacks import is_callback
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.state.snapshots import MAX_BYTES
from orcalike.utils.lazy_tf import Callback
from orcalike.worker.replica import Replica

_BETWEEN_EPOCHS = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end")


class WholeTables:
    """A hook cannot ask for the rows, since it may be running on one worker alone."""

    def __init__(self, callbacks: list[Callback], replica: Replica) -> None:
        self._group = replica.communicator
        self._tables = dynamic_tables(replica.model) if self._group.size > 1 else []
        self._needing = {hook for one in callbacks for hook in _hooks_that_save(one)}
        self._of_the_user = {
            hook
            for hook in _BETWEEN_EPOCHS
            if any(not is_of_keras(getattr(one, hook)) for one in callbacks)
        }

    @contextlib.contextmanager
    def around(self, hook: str) -> Iterator[None]:
        """A collective. The user's own hooks may not need them, so they get only small ones."""
        with contextlib.ExitStack() as stack:
            if self._tables and (hook in self._needing or self._are_cheap_for(hook)):
                for table in self._tables:
                    shards = self._group.gather_values(table.own_contents(), "gather a table")
                    stack.enter_context(table.as_whole(shards))
            yield

    def _are_cheap_for(self, hook: str) -> bool:
        if hook not in self._of_the_user:
            return False
        stores = [store for table in self._tables for store in table.stores.values()]
        own = sum(len(store) * store.row_bytes for store in stores)
        return bool(self._group.sum([own], "measure their tables")[0] < MAX_BYTES)


def _hooks_that_save(callback: Callback) -> list[str]:
    if is_callback(callback, "ModelCheckpoint"):
        return ["on_epoch_end" if callback.save_freq == "epoch" else "on_train_batch_end"]
    keeps_best = is_callback(callback, "EarlyStopping") and callback.restore_best_weights
    return ["on_epoch_end"] if keeps_best else []
