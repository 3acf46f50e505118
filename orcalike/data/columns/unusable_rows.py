"""Finds at once the rows that `pack` would refuse one error at a time."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.casting import as_numbers, cast_and_changes
from orcalike.data.columns.flat_values import innermost
from orcalike.data.columns.mapping import ColumnMapping
from orcalike.data.columns.missing_values import filled
from orcalike.data.columns.types import is_vector, kind_of


def unusable_rows(table: pa.Table, mappings: Sequence[ColumnMapping]) -> np.ndarray:
    """Those with a missing value, a value that its dtype cannot hold, or the wrong size."""
    is_unusable = np.zeros(table.num_rows, bool)
    # A label's errors mark their rows themselves, and a missing label's weight may be null.
    for mapping in (one for one in mappings if one.role in ("input", "weight") and not one.output):
        sizes = np.zeros(table.num_rows, np.int64)
        for name in mapping.columns:
            column = mapping.conversion.column(table, name)
            values, owners, is_null = innermost(column)
            values = filled(values, mapping.conversion.fills.get(name))
            is_unusable |= is_null
            is_unusable[owners[_are_unusable(values, mapping.dtype)]] = True
            own = np.bincount(owners, minlength=table.num_rows)
            sizes += _vector_sizes(column, own) if is_vector(column.type) else own
        if mapping.role == "input" and None not in mapping.spec.shape:
            is_unusable |= sizes != math.prod(size or 0 for size in mapping.spec.shape)
    return is_unusable


def _are_unusable(values: pa.Array, dtype: str) -> np.ndarray:
    is_unusable = values.is_null().to_numpy(zero_copy_only=False, writable=True)
    if dtype != "string" and kind_of(values.type) in ("integer", "real"):
        is_unusable[~is_unusable] = cast_and_changes(as_numbers(values.drop_null(), dtype), dtype)[
            1
        ]
    return is_unusable


def _vector_sizes(vectors: pa.Array, stored: np.ndarray) -> np.ndarray:
    kinds, sizes, *_ = vectors.flatten()
    return pc.if_else(pc.equal(kinds, 0), sizes, stored).fill_null(0).to_numpy()
