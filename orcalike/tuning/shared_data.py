"""Reads a search's tables once, for all of its trials."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from orcalike.cluster.context import Context
from orcalike.cluster.failures import explaining_ray_failures
from orcalike.datasets import FileDataset
from orcalike.datasets.lineage import origins_of
from orcalike.feed.binding import check_exists
from orcalike.feed.dispatch import as_source
from orcalike.feed.source import TableSource
from orcalike.feed.sources.stored import StoredSource
from orcalike.model.signature import leaves


def named_columns(fit_options: Mapping[str, Any]) -> dict[str, str] | None:
    """Each column with its argument; `None` where the models choose some by their names."""
    if not fit_options.get("feature_cols") or not fit_options.get("label_cols"):
        return None
    arguments = ("sample_weight_col", "label_cols", "feature_cols")
    return {name: one for one in arguments for name in leaves(fit_options.get(one))}


def stored(
    given: Mapping[str, Any], columns: Mapping[str, str] | None, context: Context
) -> dict[str, StoredSource]:
    """Creators are left out, and so are FileDatasets, which may be too large to store."""
    tables = {}
    for argument, data in given.items():
        if data is None or isinstance(data, FileDataset):
            continue
        if isinstance(source := as_source(data, argument), TableSource):
            with explaining_ray_failures(context, f"reading `{argument}`"):
                tables[argument] = StoredSource(source, _needed(source, columns), argument)
            tables[argument].origins = origins_of(data)
    return tables


def _needed(source: TableSource, columns: Mapping[str, str] | None) -> list[str]:
    if columns is None or source.own_columns is not None:
        usable = [field.name for field in source.schema if field.type != pa.null()]
        return [name for name in usable if source.names.count(name) == 1]
    for name, argument in columns.items():
        if argument != "sample_weight_col":  # which validation data may lack
            check_exists(source.names, name, argument)
    return [name for name in columns if name in source.names]
