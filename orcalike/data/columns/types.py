"""Which column types a model can take, and how to convert those that it cannot."""

import base64
import math
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pyarrow as pa

# Field metadata: the type as the user's own engine spells it.
DECLARED_TYPE = b"orcalike.declared_type"

Kind = Literal["integer", "real", "text"]

# How Spark stores an ML vector. Type 0 is sparse, and type 1 is dense.
VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_nested(arrow_type: pa.DataType) -> bool:
    """Extension types count, since tensors are stored as one."""
    return bool(arrow_type.num_fields) or isinstance(arrow_type, pa.BaseExtensionType)


def is_vector(arrow_type: pa.DataType) -> bool:
    """Whether it is the struct in which Spark stores an ML vector."""
    names = [field.name for field in arrow_type] if pa.types.is_struct(arrow_type) else []
    return names == ["type", "size", "indices", "values"]


def sparse_vectors(matrix: Any) -> pa.Array:
    """The rows of a SciPy matrix in CSR form."""
    rows, size = matrix.shape
    lists = [pa.ListArray.from_arrays(matrix.indptr, x) for x in (matrix.indices, matrix.data)]
    fields = [pa.repeat(0, rows), pa.repeat(size, rows), *lists]
    return pa.StructArray.from_arrays(fields, VECTOR.names).cast(VECTOR)


def element_type(arrow_type: pa.DataType) -> pa.DataType:
    while True:
        if isinstance(arrow_type, pa.BaseExtensionType):
            arrow_type = arrow_type.storage_type
        elif is_list(arrow_type) or pa.types.is_dictionary(arrow_type):
            arrow_type = arrow_type.value_type
        else:
            return arrow_type


def kind_of(arrow_type: pa.DataType) -> Kind | None:
    """What the values are, under any nesting; `None` where no tensor can hold them."""
    if is_vector(arrow_type):
        return "real"
    element = element_type(arrow_type)
    if pa.types.is_integer(element):
        return "integer"
    if pa.types.is_decimal(element):
        return "integer" if element.scale == 0 else "real"
    if pa.types.is_floating(element) or pa.types.is_boolean(element):
        return "real"
    if "string" in str(element).partition("<")[0] or "binary" in str(element).partition("<")[0]:
        return "text"
    return None


def declared_type(field: pa.Field) -> str:
    return (field.metadata or {}).get(DECLARED_TYPE, str(field.type).encode()).decode()


def schema_to_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def conversion_hint(field: pa.Field) -> str:
    """How to turn a column of an unusable type into a usable one, in Spark."""
    name, element = field.name, element_type(field.type)
    column = f"F.col({'`' + name + '`' if '.' in name else name!r})"
    if pa.types.is_date(element):
        expression = f"F.unix_date({column})"
    elif pa.types.is_temporal(element):
        expression = f"{column}.cast('double')"
    elif pa.types.is_map(element):
        expression = f"{column}['some_key']"
    elif pa.types.is_struct(element) and element.num_fields:
        expression = f"{column}[{element[0].name!r}]"
    else:
        expression = f"{column}.cast('float')"
    return f"Convert it first, for example `df.withColumn({name!r}, {expression})`."


def to_arrow_array(values: Any) -> pa.Array:
    """Like `pa.array`, but the rows may be NumPy arrays of any rank."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        if values.dtype.kind == "S":  # Arrow would cut each value at its first zero byte
            flat = pa.array(values.ravel().tolist(), pa.binary())
        else:
            flat = pa.array(values.ravel().astype(values.dtype.newbyteorder("="), copy=False))
        return _nested(flat, values.shape)
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return _nested(to_arrow_array(values.ravel()), values.shape)
    first = next(iter(values), None)
    if isinstance(first, np.ndarray) and first.ndim > 1:
        rows = [np.asarray(row) for row in values]
        offsets = np.cumsum([0, *map(len, rows)])
        if all(row.shape[1:] == first.shape[1:] for row in rows):
            return pa.LargeListArray.from_arrays(offsets, to_arrow_array(np.concatenate(rows)))
        inner = [part for row in rows for part in row]
        return pa.LargeListArray.from_arrays(offsets, to_arrow_array(inner))
    if isinstance(first, np.ndarray) and first.ndim == 0:
        return to_arrow_array(np.asarray(values))
    return pa.array(values)


def _nested(flat: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    for axis in range(len(shape) - 1, 0, -1):
        if shape[axis] == 0:
            offsets = np.zeros(math.prod(shape[:axis]) + 1, np.int64)
            flat = pa.LargeListArray.from_arrays(offsets, flat)
        else:
            flat = pa.FixedSizeListArray.from_arrays(flat, shape[axis])
    return flat


# What Arrow raises for Python values that it cannot convert.
CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def column_name(value: Any) -> Any:
    """pandas numbers the columns that have no names, and Arrow spells those numbers out."""
    return str(value) if isinstance(value, Integral) and not isinstance(value, bool) else value
