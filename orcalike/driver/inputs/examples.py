"""Checks what a call asks of a table whose examples are groups of rows, or windows over them."""

from typing import Any

from orcalike.data.batches.holdout import Holdout
from orcalike.data.columns.binding import key_field
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.lists import Lists
from orcalike.data.columns.mapping import Binding, ColumnMapping, key_mapping
from orcalike.data.columns.series import check_is_time
from orcalike.data.columns.types import is_nested
from orcalike.data.sources.base import TableSource
from orcalike.driver.models.store import ModelStore
from orcalike.errors import ArgumentError


def lists_of(source: TableSource, group_col: str | None) -> Lists | None:
    if source.windowing is not None:
        return source.windowing.lists
    return None if group_col is None else Lists()


def listed_inputs(store: ModelStore) -> list[str]:
    """Those whose first axis has counted the rows of a group or a window in the last fit."""
    remembered = store.remembered
    if remembered.group is None and remembered.window is None:
        return []
    marked = Lists(remembered.window, remembered.window and 1).marked(store.signature())
    return [spec.name for spec in marked.inputs.items if spec.length_of]


def check_has_columns(table: TableSource | None, **named: Any) -> None:
    for option in (name for name, column in named.items() if column is not None):
        if table is None or table.own_columns is not None:
            raise ArgumentError(f"`{option}` needs a table with named columns.")


def check_use_of_windows(
    table: TableSource | None, holdout: Holdout | None, *, labelled: bool
) -> None:
    if table is None or table.windowing is None:
        return
    if holdout is not None and holdout.column is not None:
        raise ArgumentError(
            "A window spans many rows, so `validation_col` cannot mark it. Pass "
            "`validation_split`, which takes the end of each series."
        )
    if table.windowing.only_last and labelled:
        raise ArgumentError("The last windows have no labels, so only `predict` takes them.")


def check_can_skip(table: TableSource | None, argument: str) -> None:
    if table is None:
        raise ArgumentError(
            f'`on_invalid="skip"` needs a table or arrays, and `{argument}` is a data creator. '
            "End its dataset with `.ignore_errors()`."
        )
    if table.windowing is not None:
        raise ArgumentError(
            '`on_invalid="skip"` would leave gaps in the series of the windows. Use `fill_nulls` '
            'for their features, and `missing_labels="ignore"` for their labels.'
        )


def check_can_make_lists(source: TableSource, group_col: Any, argument: str) -> None:
    if source.windowing is not None and group_col is not None:
        raise ArgumentError("Windows are lists already, so they take no `group_col`. Leave it out.")
    if not source.has_rows_now:
        raise ArgumentError(
            f"The model takes several rows at once, and `{argument}` is a stream, whose other rows "
            "may come later. Call `predict` inside `foreachBatch`."
        )
    if source.transform is not None and "training" in source.transform.options:
        raise ArgumentError(
            "The `transform` takes `training`, but the rows of groups and windows are transformed "
            "only once. Remove that parameter, and augment them in a layer."
        )


def key_of(
    source: TableSource, conversion: Conversion, column: Any, argument: str
) -> ColumnMapping:
    return key_mapping(key_field(conversion.schema_of(source.schema), column, argument), conversion)


def keys_of(source: TableSource, conversion: Conversion, group_col: Any) -> list[ColumnMapping]:
    """Those by which the rows are sorted."""
    if source.windowing is None:
        return [] if group_col is None else [key_of(source, conversion, group_col, "group_col")]
    named = source.windowing.keys
    check_is_time(key_field(conversion.schema_of(source.schema), named["time_col"], "time_col"))
    return [key_of(source, conversion, column, argument) for argument, column in named.items()]


def refuse_rows_as_windows(
    source: TableSource, conversion: Conversion, binding: Binding, length: int, argument: str
) -> None:
    """A model that takes any length would take each row for a window of one."""
    schema = conversion.schema_of(source.schema)
    for mapping in binding.mappings:
        has_axis = mapping.role == "input" and mapping.spec.shape[:1] in ((None,), (length,))
        if has_axis and length > 1 and not is_nested(schema.field(mapping.columns[0]).type):
            raise ArgumentError(
                f"The model takes windows of {length} rows, and `{argument}` has single "
                f"rows. Pass `orcalike.datasets.windows({argument}, {length}, ...)`, or arrays."
            )
