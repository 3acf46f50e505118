"""Adds columns that are computed from all rows of one key.

Spark collects each key's rows into one value. If they only stood side by side, its optimizer could
part them, as it does when it moves a `limit` below a function.
"""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import as_one_array, offsets_of
from orcalike.data.sources.base import NewColumns
from orcalike.data.sources.spark.udf import arrow_function

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def with_columns_of_keys(
    plain: "DataFrame", keys: list[str], inputs: list[str], new: NewColumns
) -> "DataFrame":
    """`plain` has names that need no quotes. The new columns come last, under others."""
    from pyspark.sql import functions

    fields = [field.with_name(f"new_{number}") for number, field in enumerate(new.all_fields)]

    def compute(arguments: pa.Table) -> pa.Array:
        lists = as_one_array(arguments.column(0))
        numbers, *columns = lists.flatten().flatten()
        order = np.argsort(numbers.to_numpy(zero_copy_only=False))
        results = new.compute(pa.table(columns, names=list(new.inputs)).take(order))
        rows = pa.StructArray.from_arrays(results, fields=fields).take(np.argsort(order))
        offsets = offsets_of(pc.list_value_length(lists).to_numpy()).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, rows)

    function = arrow_function(compute, pa.list_(pa.struct(fields)), "").asNondeterministic()
    numbered = plain.withColumn("number", functions.monotonically_increasing_id())
    lists = numbered.groupBy(*keys).agg(functions.expr("collect_list(struct(*))").alias("rows"))
    members = ", ".join(f"row.{name} AS {name}" for name in ["number", *inputs])
    argument = functions.expr(f"transform(rows, row -> struct({members}))")
    rows = lists.select("rows", function(argument).alias("new"))
    rows = rows.selectExpr("inline(arrays_zip(rows, new))").select("rows.*", "new.*").drop("number")
    return rows.where(fields[-1].name).drop(fields[-1].name) if new.chooses_rows else rows
