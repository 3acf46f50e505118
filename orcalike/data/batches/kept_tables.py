"""Keeps the conversion of a DataFrame for as long as Spark keeps it cached."""

import threading
from dataclasses import dataclass

from orcalike.data.batches.manifest import Manifest
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.mapping import Binding
from orcalike.data.sources.transform import Transform
from orcalike.patches.spark import CacheEntry

_MAX_TABLES = 8
_CHECK_EVERY_S = 2

_of_store: dict[BlockStore, "KeptTables"] = {}
_lock = threading.RLock()


def kept_tables(store: BlockStore) -> "KeptTables":
    with _lock:
        if store not in _of_store:
            _of_store[store] = KeptTables(store)
            store.on_shutdown(lambda: _of_store.pop(store).clear())
        return _of_store[store]


@dataclass(frozen=True, eq=False)
class _Kept:
    """A table, with what it was made from, and the nodes that may hold its blocks."""

    entry: CacheEntry
    binding: Binding
    nodes: set[str]
    table: Manifest


class KeptTables:
    """One store's tables. A thread lets go of each soon after Spark has."""

    def __init__(self, store: BlockStore) -> None:
        self._store = store
        self._kept: list[_Kept] = []  # the one that was used last comes last
        self._timer: threading.Timer | None = None

    def find(
        self, entry: CacheEntry, binding: Binding, transform: Transform | None
    ) -> Manifest | None:
        with _lock:
            for kept in self._kept:
                if (kept.entry, kept.binding, kept.table.transform) == (entry, binding, transform):
                    self._kept.remove(kept)
                    if kept.nodes <= self._store.nodes():
                        self._kept.append(kept)
                        return kept.table
                    break
        return None

    def keep(self, entry: CacheEntry, binding: Binding, table: Manifest) -> None:
        with _lock:
            self._kept.append(_Kept(entry, binding, self._store.nodes(), table))
            del self._kept[:-_MAX_TABLES]
            self._check_later()

    def clear(self) -> None:
        with _lock:
            self._kept = []

    def _check_later(self) -> None:
        if self._kept and self._timer is None:
            self._timer = threading.Timer(_CHECK_EVERY_S, self._drop_uncached)
            self._timer.daemon = True
            self._timer.start()

    def _drop_uncached(self) -> None:
        gone = [kept for kept in self._kept.copy() if not kept.entry.exists()]
        with _lock:
            self._kept, self._timer = [kept for kept in self._kept if kept not in gone], None
            self._check_later()
