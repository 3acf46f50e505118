"""Checks the names of columns that an argument gives."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from orcalike.data.columns.types import (
    Kind,
    conversion_hint,
    declared_type,
    kind_of,
)
from orcalike.errors import DataError
from orcalike.utils.checks import listing, suggestion


def check_exists(columns: Sequence[str], name: str, argument: str) -> None:
    if name not in columns:
        raise DataError(
            f"Column {name!r} in `{argument}` does not exist."
            f"{suggestion(str(name), columns)} The columns are {listing(columns)}."
        )


def check_all_exist(columns: Sequence[str], names: Iterable[str], argument: str) -> None:
    known = set(columns)
    for name in names:
        if name not in known:
            check_exists(columns, name, argument)


def checked_kind(schema: pa.Schema, name: str, argument: str) -> Kind:
    """Checks that the column exists once and has a usable type."""
    count = len(schema.get_all_field_indices(name))
    if not count:
        check_exists(schema.names, name, argument)
    if count > 1:
        raise DataError(f"The data has {count} columns named {name!r}. Drop or rename the others.")
    field = schema.field(name)
    kind = kind_of(field.type)
    if kind is None:
        hint = conversion_hint(field)
        if pa.types.is_struct(field.type) and field.type.num_fields:
            hint = f"Name its fields, as in {name + '.' + field.type[0].name!r}."
        raise DataError(
            f"Column {name!r} in `{argument}` has type {declared_type(field)}, which no tensor "
            f"can hold. {hint}"
        )
    return kind
