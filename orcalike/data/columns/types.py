"""Which column types a model can take, and how to convert those that it cannot."""

import base64
from numbers import Integral
from typing import Any, Literal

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


def is_time(arrow_type: pa.DataType) -> bool:
    return pa.types.is_date(arrow_type) or isinstance(
        arrow_type, pa.TimestampType | pa.DurationType
    )


def is_vector(arrow_type: pa.DataType) -> bool:
    """Whether it is the struct in which Spark stores an ML vector."""
    names = [field.name for field in arrow_type] if pa.types.is_struct(arrow_type) else []
    return names == [field.name for field in VECTOR]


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
    if pa.types.is_integer(element) or pa.types.is_date(element):
        return "integer"
    if pa.types.is_decimal(element):
        return "integer" if element.scale == 0 else "real"
    if pa.types.is_floating(element) or pa.types.is_boolean(element) or is_time(element):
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


def column_name(value: Any) -> Any:
    """pandas numbers the columns that have no names, and Arrow spells those numbers out."""
    return str(value) if isinstance(value, Integral) and not isinstance(value, bool) else value
