"""Keeps the conversion of a DataFrame for as long as Spark keeps it cached."""

import threading
from dataclasses import dataclass

from orcalike.cluster.context import Context
from orcalike.cluster.ray_session import live_node_ids
from orcalike.data.batches.materialize import MaterializedTable
from orcalike.data.columns.mapping import Binding
from orcalike.data.sources.spark_cache import CacheEntry
from orcalike.data.sources.transform import Transform

_MAX_TABLES = 8
_CHECK_EVERY_S = 2

_of_context: dict[Context, "KeptTables"] = {}
_lock = threading.RLock()


def kept_tables(context: Context) -> "KeptTables":
    with _lock:
        if context not in _of_context:
            _of_context[context] = KeptTables()
            context.on_shutdown(lambda: _of_context.pop(context).clear())
        return _of_context[context]


@dataclass(frozen=True, eq=False)
class _Kept:
    """A table, with what it was made from, and the nodes that may hold its blocks."""

    entry: CacheEntry
    binding: Binding
    nodes: set[str]
    table: MaterializedTable


class KeptTables:
    """One context's tables. A thread lets go of each soon after Spark has."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []  # the one that was used last comes last
        self._timer: threading.Timer | None = None

    def find(
        self, entry: CacheEntry, binding: Binding, transform: Transform | None
    ) -> MaterializedTable | None:
        with _lock:
            for kept in self._kept:
                if (kept.entry, kept.binding, kept.table.transform) == (entry, binding, transform):
                    self._kept.remove(kept)
                    if kept.nodes <= live_node_ids():
                        self._kept.append(kept)
                        return kept.table
                    break
        return None

    def keep(self, entry: CacheEntry, binding: Binding, table: MaterializedTable) -> None:
        with _lock:
            self._kept = [*self._kept, _Kept(entry, binding, live_node_ids(), table)][-_MAX_TABLES:]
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
