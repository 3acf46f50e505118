"""Changes the types inside structs, lists and maps, and converts values to match."""

from collections.abc import Callable, Hashable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.types import is_list

Cast = Callable[[pa.Array, pa.DataType], pa.Array]
FieldKey = Callable[[pa.Field], Hashable]


def with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Visits the innermost types in order. The result has plain lists and nullable fields."""
    if pa.types.is_dictionary(kind):
        return with_leaves(kind.value_type, change)
    if isinstance(kind, pa.BaseExtensionType) and kind.storage_type.num_fields:
        return with_leaves(kind.storage_type, change)
    if pa.types.is_map(kind):
        return pa.map_(with_leaves(kind.key_type, change), with_leaves(kind.item_type, change))
    if _is_any_list(kind):
        return pa.list_(with_leaves(kind.value_type, change))
    if pa.types.is_struct(kind):
        return pa.struct([field_with_leaves(field, change) for field in kind])
    return change(kind)


def field_with_leaves(field: pa.Field, change: Callable[[pa.DataType], pa.DataType]) -> pa.Field:
    return pa.field(field.name, with_leaves(field.type, change), metadata=field.metadata)


def converted(
    array: pa.Array,
    kind: pa.DataType,
    cast: Cast = pc.cast,
    keys: tuple[FieldKey, FieldKey] = (lambda field: field.name, lambda field: field.name),
) -> pa.Array:
    """Like a cast to `kind`, but `cast` converts the innermost values.

    `keys` match the array's struct fields to those of `kind`. A field that it lacks is null.
    """
    if pa.types.is_null(array.type):
        array = pa.nulls(len(array), kind)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if isinstance(array, pa.ExtensionArray) and kind.num_fields:
        array = array.storage
    if pa.types.is_struct(kind) and pa.types.is_struct(array.type):
        own = dict(zip(map(keys[0], array.type), array.flatten(), strict=True))
        missing = pa.nulls(len(array))
        fields = [converted(own.get(keys[1](x), missing), x.type, cast, keys) for x in kind]
        return pa.StructArray.from_arrays(fields, [x.name for x in kind], mask=array.is_null())
    if pa.types.is_map(kind) and pa.types.is_map(array.type):
        offsets, pairs = _flattened(array.cast(pa.list_(array.type.field(0).type)))
        names, items = pairs.flatten()
        names = converted(names, kind.key_type, cast, keys)
        return pa.MapArray.from_arrays(offsets, names, converted(items, kind.item_type, cast, keys))
    if _is_any_list(kind) and _is_any_list(array.type):
        offsets, values = _flattened(array)
        return pa.ListArray.from_arrays(offsets, converted(values, kind.value_type, cast, keys))
    return array if array.type == kind else cast(array, kind)


def _is_any_list(kind: pa.DataType) -> bool:
    return is_list(kind) or isinstance(kind, pa.ListViewType | pa.LargeListViewType)


def _flattened(lists: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The offsets, which are null for a missing list, and the values."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    missing = np.append(lists.is_null().to_numpy(zero_copy_only=False), False)
    offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32(), mask=missing)
    return offsets, lists.flatten()
