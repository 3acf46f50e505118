"""Some rows of an embedding table, outside TensorFlow."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.utils.lazy_tf import Tensor, tf

VECTORS = "vectors"
STORED_PREFIX = "orcalike rows:"  # of their arrays' names in a Keras file

_IDS = "ids"
_TEXT = "id_bytes"
_TEXT_OFFSETS = "id_offsets"
_FILL = "fill of "


@dataclass(frozen=True)
class Rows:
    """Distinct ids, which are int64 or bytes, and each column's values for them.

    Attributes:
        fills: For each slot of an optimizer, the value of a row that it has not updated yet.
    """

    ids: pa.Array
    columns: dict[str, np.ndarray]
    fills: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, ids: np.ndarray, columns: dict[str, np.ndarray], **more: Any) -> "Rows":
        kind = pa.large_binary() if ids.dtype == object else pa.int64()
        return cls(pa.array(ids, kind), columns, **more)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + sum(column.nbytes for column in self.columns.values())

    def id_tensor(self) -> Tensor:
        dtype = tf.int64 if self.ids.type == pa.int64() else tf.string
        return tf.constant(self.ids.to_numpy(zero_copy_only=False), dtype)

    def where(self, is_chosen: np.ndarray) -> "Rows":
        if is_chosen.all():
            return self
        columns = {name: column[is_chosen] for name, column in self.columns.items()}
        return replace(self, ids=self.ids.filter(is_chosen), columns=columns)

    def pieces(self, most_bytes: int) -> Iterator["Rows"]:
        """Views of them. There is always one, which tells the type of the ids."""
        length = max(len(self) * most_bytes // max(self.nbytes, 1), 1)
        for start in range(0, max(len(self), 1), length):
            columns = {name: x[start : start + length] for name, x in self.columns.items()}
            yield replace(self, ids=self.ids[start : start + length], columns=columns)

    def no_slots(self) -> "Rows":
        return Rows(self.ids, {n: x for n, x in self.columns.items() if n not in self.fills})

    def slots_only(self) -> "Rows":
        return replace(self, columns={name: self.columns[name] for name in self.fills})

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Arrays of numbers, which any of NumPy's and Keras's files can hold."""
        fills = {_FILL + name: np.asarray(fill) for name, fill in self.fills.items()}
        return {**_id_arrays(self.ids), **self.columns, **fills}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Rows":
        columns = dict(arrays)
        if _IDS in columns:
            ids = pa.array(columns.pop(_IDS))
        else:
            offsets = columns.pop(_TEXT_OFFSETS)
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(columns.pop(_TEXT))]
            ids = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
        filled = [name for name in columns if name.startswith(_FILL)]
        fills = {name.removeprefix(_FILL): float(columns.pop(name)) for name in filled}
        return cls(ids, columns, fills)


def _id_arrays(ids: pa.Array) -> dict[str, np.ndarray]:
    if ids.type == pa.int64():
        return {_IDS: ids.to_numpy()}
    _, offsets, text = ids.buffers()
    own = np.frombuffer(offsets, np.int64)[ids.offset : ids.offset + len(ids) + 1]
    return {_TEXT: np.frombuffer(text, np.uint8)[own[0] : own[-1]], _TEXT_OFFSETS: own - own[0]}
