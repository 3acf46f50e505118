"""The lengths of packed rows, as a matrix with a column for each input that may be padded."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.packing import row_lengths


def lengths_of(packed: pa.Table, binding: Binding) -> np.ndarray:
    columns = [row_lengths(as_one_array(packed.column(n)), x) for n, x in _inputs(binding).items()]
    return np.array(columns, np.int64).reshape(len(columns), packed.num_rows).T


def padded_lengths_of(packed: pa.Table, binding: Binding) -> np.ndarray:
    """Those that each row gets when it stands alone."""
    least = [mapping.least_length for mapping in _inputs(binding).values()]
    return np.maximum(lengths_of(packed, binding), np.array(least, np.int64))


def sizes_of(packed: pa.Table, binding: Binding) -> np.ndarray:
    """What a row's cost follows: its inputs' lengths, or else the bytes of its texts."""
    inputs = [(as_one_array(packed.column(n)), x) for n, x in _sized_inputs(binding).items()]
    sizes = np.zeros(packed.num_rows, np.int64)
    for column, mapping in inputs:
        if mapping.varies:
            sizes += row_lengths(column, mapping)
        else:
            sizes += pc.binary_length(column.flatten()).to_numpy().reshape(len(sizes), -1).sum(1)
    return sizes


def has_sizes(binding: Binding) -> bool:
    return bool(_sized_inputs(binding))


def _sized_inputs(binding: Binding) -> dict[int, ColumnMapping]:
    inputs = {n: x for n, x in enumerate(binding.mappings) if x.role == "input"}
    texts = {n: x for n, x in inputs.items() if x.dtype == "string" and not x.sparse}
    return {n: x for n, x in inputs.items() if x.varies} or texts


def has_longer_rows(binding: Binding) -> bool:
    """Whether some row would be padded further than alone, if it met another in a batch."""
    return any(x.is_uneven and x.shape[0] > x.least_length for x in _inputs(binding).values())


def in_few_sizes(lengths: np.ndarray, longest: ArrayLike) -> np.ndarray:
    """For XLA, which compiles anew for each shape. A model may take nothing above `longest`."""
    powers = 2 ** np.ceil(np.log2(lengths)).astype(lengths.dtype)
    return np.minimum(powers, np.maximum(lengths, longest))


def by_length(lengths: np.ndarray) -> np.ndarray:
    return np.lexsort(lengths.T[::-1])


def of_equal_lengths(lengths: np.ndarray) -> list[np.ndarray]:
    """The numbers of the rows, in one array for each combination of lengths."""
    order = by_length(lengths)
    return np.split(order, np.flatnonzero(np.diff(lengths[order], axis=0).any(axis=1)) + 1)


def shaped_for(binding: Binding, lengths: np.ndarray) -> Binding:
    """For rows whose inputs are to have these lengths."""
    mappings = list(binding.mappings)
    for (number, mapping), length in zip(_inputs(binding).items(), lengths.tolist(), strict=True):
        mappings[number] = mapping.shaped((length, *mapping.shape[1:]))
    return binding.with_mappings(mappings)


def _inputs(binding: Binding) -> dict[int, ColumnMapping]:
    numbered = enumerate(binding.mappings)
    return {n: x for n, x in numbered if x.role == "input" and x.varies and not x.spec.ragged}
