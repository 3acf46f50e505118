"""Tells which entry of Spark's cache holds a DataFrame, and whether that entry still exists."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame


@dataclass(frozen=True)
class CacheEntry:
    """Spark gives the rows a new `rdd` when it refreshes them, as after a write to their table."""

    context: "SparkContext"
    rdd: int
    columns: tuple[str, ...]  # since queries that differ only in their names share an entry

    def exists(self) -> bool:
        with contextlib.suppress(Exception):  # the session may have stopped or died
            return self.context._jsc.sc().persistentRdds().contains(self.rdd)
        return False


def cache_entry(df: "DataFrame") -> CacheEntry | None:
    """`None` unless all its rows are in the cache. Spark Connect does not show its entries."""
    session = df.sparkSession
    # Where these calls are missing or forbidden, the DataFrame is simply converted again.
    with contextlib.suppress(Exception):
        found = session._jsparkSession.sharedState().cacheManager().lookupCachedData(df._jdf)
        builder = found.get().cachedRepresentation().cacheBuilder() if found.isDefined() else None
        if builder is not None and builder.isCachedColumnBuffersLoaded():
            rdd = builder.cachedColumnBuffers().id()
            return CacheEntry(session.sparkContext, rdd, tuple(df.columns))
    return None
