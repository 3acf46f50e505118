"""Reads a search's tables once, for all of its trials."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.names import check_exists
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.dispatch import as_source
from orcalike.data.sources.stored import StoredSource
from orcalike.datasets import FileDataset
from orcalike.datasets.examples import Derived, Windows
from orcalike.datasets.lineage import origins_of
from orcalike.utils.nests import leaves

_REQUIRED = ("label_cols", "feature_cols")


def named_columns(options: Mapping[str, Any]) -> dict[str, str] | None:
    """Each column with its argument; `None` where a model or a transform chooses some."""
    if options.get("transform") or not all(map(options.get, _REQUIRED)):
        return None
    columns = dict.fromkeys(options.get("fill_nulls") or (), "fill_nulls")
    arguments = ("sample_weight_col", "group_col", "validation_col", *_REQUIRED)
    return columns | {name: one for one in arguments for name in leaves(options.get(one))}


def stored(
    given: Mapping[str, Any], columns: Mapping[str, str] | None, store: BlockStore
) -> dict[str, Any]:
    """Creators are left out, and so are FileDatasets, which may be too large to store."""

    def table_of(data: Any, argument: str, columns: Mapping[str, str] | None) -> Any:
        if isinstance(data, Windows) and columns is not None:
            columns = {**{name: key for key, name in data.windowing.keys.items()}, **columns}
        if isinstance(data, Derived):
            return data.with_inputs(lambda one: table_of(one, argument, columns) or one)
        source = (
            None if data is None or isinstance(data, FileDataset) else as_source(data, argument)
        )
        if not isinstance(source, TableSource):
            return None
        with explaining_task_failures(f"reading `{argument}`"):
            table = StoredSource(source, _needed(source, columns), store, argument)
        table.origins = origins_of(data)
        return table

    tables = {argument: table_of(data, argument, columns) for argument, data in given.items()}
    return {argument: table for argument, table in tables.items() if table is not None}


def _needed(source: TableSource, columns: Mapping[str, str] | None) -> list[str]:
    if columns is None or source.own_columns is not None:
        usable = [field.name for field in source.schema if field.type != pa.null()]
        return [name for name in usable if source.names.count(name) == 1]
    conversion = Conversion.of(source.schema)
    names = conversion.with_fields(source.schema).names
    for name, argument in columns.items():
        if argument in _REQUIRED:  # validation data may lack the others
            check_exists(names, name, argument)
    return conversion.roots(name for name in columns if name in names)
