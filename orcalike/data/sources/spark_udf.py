"""A Spark function that gets some columns as Arrow, and gives new ones back as Arrow.

Only its arguments go to Python. Spark keeps the rest of each row, and joins the result to it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import pyarrow as pa

from orcalike.data.sources.base import NewColumns
from orcalike.utils.grouping import grouped_by_size

if TYPE_CHECKING:
    from pyspark.sql import Column

_COMPUTED_BYTES = 8 * 2**20  # at a time; Spark's own batches are too small to fill the model's


def as_udf(new: NewColumns) -> Callable[["Column"], "Column"]:
    """The function takes a struct of `new.inputs`, and returns a struct of `new.fields`."""
    from pyspark.sql import functions
    from pyspark.sql.pandas.types import from_arrow_type

    names = [f"_{number}" for number in range(len(new.fields))]
    kind = from_arrow_type(pa.struct(zip(names, (field.type for field in new.fields), strict=True)))

    def compute(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        for group in grouped_by_size(batches, _COMPUTED_BYTES, lambda batch: batch.nbytes):
            inputs = pa.table(pa.chunked_array(group).flatten(), names=list(new.inputs))
            yield pa.StructArray.from_arrays(new.compute(inputs), names)

    if hasattr(functions, "arrow_udf"):  # from Spark 4.1
        udf = functions.arrow_udf(compute, kind)
    else:
        udf = functions.pandas_udf(_past_pandas(compute), kind)
    # Or Spark could run it twice, for a filter and for the column, and dropout would differ.
    return udf.asNondeterministic()


def _past_pandas(compute: Callable[[Iterator[pa.Array]], Iterator[pa.Array]]) -> Any:
    """Before Spark 4.1 such a function gets pandas, which changes values on their way.

    It rounds the large integers of a column that has a null, and turns a NaN into a null.
    """
    import pandas as pd

    def wrapped(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        with _without_conversions():
            arrays = (chunk for batch in batches for chunk in batch.chunks)
            for result in compute(arrays):
                columns = map(pd.arrays.ArrowExtensionArray, result.flatten())
                yield pd.DataFrame(dict(zip((f.name for f in result.type), columns, strict=True)))

    return wrapped


@contextlib.contextmanager
def _without_conversions() -> Iterator[None]:
    """No other function is affected, since one of this kind has its Python process to itself."""
    from pyspark.sql.pandas.serializers import ArrowStreamPandasUDFSerializer

    with patch.multiple(
        ArrowStreamPandasUDFSerializer,
        arrow_to_pandas=lambda _, column, *args, **kwargs: column,
        _create_array=lambda _, series, *args, **kwargs: pa.array(series.array),
    ):
        yield
