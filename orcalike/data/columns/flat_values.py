"""Reads an Arrow column as flat values and a row shape, with no Python work per row."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.missing_values import Fill, filled
from orcalike.data.columns.types import is_list, is_vector
from orcalike.errors import DataError
from orcalike.model.signature import Shape


@dataclass(frozen=True)
class FlatValues:
    """A column's values, row after row.

    `shape` starts with `None` where rows differ in length. `counts` is the number of values in
    each row. Sparse rows have `positions`: the place of each value within its row.
    """

    name: str
    values: pa.Array
    shape: Shape
    counts: np.ndarray
    positions: np.ndarray | None = None

    @property
    def width(self) -> int:
        """The number of values a row, for a column that has one."""
        if None in self.shape:
            raise DataError(
                f"Column {self.name!r} has rows of {self.counts.min()} and of "
                f"{self.counts.max()} values, so it cannot be joined with other columns. Pad it "
                "to one length, or give it an input of its own."
            )
        return math.prod(size or 0 for size in self.shape)

    def rows_with(self, is_marked: np.ndarray) -> np.ndarray:
        """Turns a mask over the values into one over the rows."""
        owners = np.arange(len(self.counts)).repeat(self.counts)
        return np.bincount(owners[is_marked], minlength=len(self.counts)) > 0


def offsets_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def positions_within(counts: np.ndarray) -> np.ndarray:
    """0, 1, ... within each row, for rows of these lengths."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)


def as_one_array(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """`combine_chunks` would copy a single chunk too."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def read_flat_values(
    name: str, column: pa.ChunkedArray | pa.Array, fill: Fill | None = None
) -> FlatValues:
    array = _plain(name, as_one_array(column), fill)
    if is_vector(array.type):
        return _read_vectors(name, array, fill)
    rows = len(array)
    shape: list[int | None] = []
    counts = np.ones(rows, np.int64)
    while is_list(array.type) or isinstance(array.type, pa.BaseExtensionType):
        if isinstance(array.type, pa.BaseExtensionType):
            tensor_shape = getattr(array.type, "shape", None)
            array = array.storage
            if tensor_shape is not None and is_list(array.type):
                shape += tensor_shape
                counts *= math.prod(tensor_shape)
                array = _plain(name, array.flatten(), fill)
            continue
        lengths = pc.list_value_length(array).to_numpy()
        shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
        if shape and shortest != longest:
            raise DataError(
                f"Column {name!r} has inner arrays of {shortest} and of {longest} values. Only "
                "the outer array may vary in length; pad the inner ones."
            )
        counts *= longest if shape else lengths
        shape.append(longest if shortest == longest else None)
        array = _plain(name, array.flatten(), fill)
    return FlatValues(name, array, tuple(shape), counts)


def _plain(name: str, array: pa.Array, fill: Fill | None) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    array = filled(array, fill)
    if array.null_count:
        remedy = f"pass `fill_nulls={{{name!r}: ...}}` to `from_keras`"
        if array.type.num_fields:
            remedy = "put arrays in their place, because `fill_nulls` only fills inside an array"
        raise DataError(
            f"Column {name!r} has a null. Drop such rows with `df.dropna(subset=[{name!r}])`, or "
            f"{remedy}."
        )
    return array


def _read_vectors(name: str, array: pa.StructArray, fill: Fill | None) -> FlatValues:
    """Spark's vectors: type 0 is sparse, type 1 dense, and one column may mix them."""
    kinds, sizes, indices, values = array.flatten()
    dense = kinds.to_numpy() == 1
    counts = pc.list_value_length(values).to_numpy().astype(np.int64)
    widths = np.where(dense, counts, sizes.fill_null(0).to_numpy())
    if widths.min() != widths.max():
        raise DataError(
            f"Column {name!r} has vectors of size {widths.min()} and of size {widths.max()}. "
            "All must have one size."
        )
    positions = None
    if not dense.all():
        positions = positions_within(counts)
        positions[np.repeat(~dense, counts)] = indices.filter(~dense).flatten().to_numpy()
    numbers = _plain(name, values.flatten(), fill)
    return FlatValues(name, numbers, (int(widths[0]),), counts, positions)


def innermost(array: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The values inside any lists, the row of each, and which rows are or hold a null list."""
    owners, is_null = np.arange(len(array)), np.zeros(len(array), bool)
    while True:
        if isinstance(array.type, pa.BaseExtensionType):
            array = array.storage
        elif pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        elif is_vector(array.type):
            array = array.flatten()[-1]
        elif is_list(array.type):
            is_null[owners[array.is_null().to_numpy(zero_copy_only=False)]] = True
            owners = owners.repeat(pc.list_value_length(array).fill_null(0).to_numpy())
            array = array.flatten()
        else:
            return array, owners, is_null
