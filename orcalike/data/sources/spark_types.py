"""A Spark DataFrame's schema in Arrow's types."""

import inspect
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orcalike.data.columns.types import DECLARED_TYPE

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def arrow_schema(df: "DataFrame") -> pa.Schema:
    from pyspark.errors import PySparkException
    from pyspark.sql.pandas.types import to_arrow_type

    # Spark 4.2 must be told the zone that earlier versions assume.
    zone = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}

    def arrow_field(field: Any) -> pa.Field:
        try:
            kind = to_arrow_type(field.dataType, **zone)
        except (TypeError, ValueError, PySparkException):
            kind = pa.null()  # unusable as a feature, which the binding says by its Spark name
        return pa.field(field.name, kind, metadata={DECLARED_TYPE: field.dataType.simpleString()})

    return pa.schema(map(arrow_field, df.schema))
