"""A Spark function that gets some columns as Arrow, and gives new ones back as Arrow.

Only its arguments go to Python. Spark keeps the rest of each row, and joins the result to it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orcalike.data.columns.types import is_vector
from orcalike.data.sources.base import NewColumns
from orcalike.patches.spark import without_pandas_conversions
from orcalike.utils.grouping import grouped_by_size

if TYPE_CHECKING:
    from pyspark.sql import Column, SparkSession

_COLUMNAR_INPUT = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"
_COMPUTED_BYTES = 8 * 2**20  # at a time; Spark's own batches are too small to fill the model's


def udf_of_struct(new: NewColumns) -> Callable[["Column"], "Column"]:
    """The function takes a struct of `new.inputs`, and returns a struct of `new.fields`."""
    fields = [field.with_name(f"_{number}") for number, field in enumerate(new.fields)]

    def compute(arguments: pa.Table) -> pa.Array:
        inputs = pa.table(arguments.column(0).flatten(), names=list(new.inputs))
        return pa.StructArray.from_arrays(new.compute(inputs), fields=fields)

    # Or Spark could run it twice, for a filter and for the column, and dropout would differ.
    return arrow_function(compute, pa.struct(fields), "").asNondeterministic()


def udf_of_columns(new: NewColumns, description: str) -> Any:
    """The function takes columns, and returns the one new column or a struct of several."""

    def compute(arguments: pa.Table) -> pa.Array:
        first, *others = arrays = new.compute(arguments)
        return pa.StructArray.from_arrays(arrays, fields=new.fields) if others else first

    result = pa.struct(new.fields) if len(new.fields) > 1 else new.fields[0].type
    return arrow_function(compute, result, description)


def allow_vectors(session: "SparkSession | None", schema: pa.Schema) -> None:
    """With this setting on, Spark 4.3 fails any Python function on Parquet rows with a vector."""
    if session is not None and any(is_vector(field.type) for field in schema):
        with contextlib.suppress(Exception):  # where it is unknown, or cannot be changed
            if session.conf.get(_COLUMNAR_INPUT) == "true":
                session.conf.set(_COLUMNAR_INPUT, "false")


def arrow_function(
    compute: Callable[[pa.Table], pa.Array], result: pa.DataType, description: str
) -> Any:
    from pyspark.sql import functions
    from pyspark.sql.pandas.types import from_arrow_type

    def predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        tables = (_as_table(x if isinstance(x, tuple) else (x,)) for x in batches)
        for group in grouped_by_size(tables, _COMPUTED_BYTES, lambda table: table.nbytes):
            yield compute(pa.concat_tables(group))

    is_arrow = hasattr(functions, "arrow_udf")  # from Spark 4.1
    function = predict if is_arrow else _past_pandas(predict)
    function.__doc__ = description
    make = functions.arrow_udf if is_arrow else functions.pandas_udf
    return make(function, from_arrow_type(result))


def _as_table(arguments: tuple[Any, ...]) -> pa.Table:
    return pa.table(list(arguments), names=list(map(str, range(len(arguments)))))


def _past_pandas(compute: Callable[[Iterator[Any]], Iterator[pa.Array]]) -> Any:
    """Before Spark 4.1 such a function gets pandas, which changes values on their way.

    It rounds the large integers of a column that has a null, and turns a NaN into a null.
    """
    import pandas as pd

    def predict(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        wrap = pd.arrays.ArrowExtensionArray
        with without_pandas_conversions():
            for result in compute(batches):
                if pa.types.is_struct(result.type):
                    columns = zip(result.type.names, map(wrap, result.flatten()), strict=True)
                    yield pd.DataFrame(dict(columns))
                else:
                    yield pd.Series(wrap(result))

    return predict
