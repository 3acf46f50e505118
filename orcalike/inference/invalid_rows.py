"""`on_invalid="null"`: finds the rows that cannot be scored, and scores the others."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.types import is_list, is_vector
from orcalike.errors import DataError, UserCodeError
from orcalike.inference.output_columns import among_nulls
from orcalike.model.lazy_tf import tf

Score = Callable[[pa.Table], list[pa.Array]]


def scored_where_valid(
    score: Score, table: pa.Table, types: Sequence[pa.DataType], unfilled: Iterable[str]
) -> list[pa.Array]:
    """`unfilled` are the columns in which a missing value makes its row invalid."""
    is_missing = np.zeros(table.num_rows, bool)
    for name in unfilled:  # the common case, which would take long to find by halving
        is_missing |= _has_missing(as_one_array(table[name]))
    parts = list(_by_halves(score, table.filter(~is_missing), types))
    return [
        among_nulls(pa.concat_arrays([part[number] for part in parts]), is_missing)
        for number in range(len(types))
    ]


def _by_halves(
    score: Score, table: pa.Table, types: Sequence[pa.DataType]
) -> Iterator[list[pa.Array]]:
    """An index out of range or a damaged image shows only when the model runs."""
    try:
        yield score(table)
        return
    except (DataError, UserCodeError, tf.errors.InvalidArgumentError) as error:
        if isinstance(error.__cause__, ImportError | MemoryError):  # which no row is to blame for
            raise
    if table.num_rows == 1:
        yield [pa.nulls(1, arrow_type) for arrow_type in types]
        return
    middle = table.num_rows // 2
    yield from _by_halves(score, table.slice(0, middle), types)
    yield from _by_halves(score, table.slice(middle), types)


def _has_missing(array: pa.Array) -> np.ndarray:
    missing = array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False, writable=True)
    if is_vector(array.type):
        missing |= _has_missing(array.flatten()[-1])
    elif is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        missing[np.arange(len(array)).repeat(lengths)[_has_missing(array.flatten())]] = True
    return missing
