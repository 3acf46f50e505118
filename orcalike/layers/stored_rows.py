"""Puts a DynamicEmbedding's rows into Keras's files, and into the list of `get_weights`."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from orcalike.embeddings.dynamic import DynamicTable
from orcalike.embeddings.rows import STORED_PREFIX, VECTORS, Rows
from orcalike.errors import ModelError
from orcalike.patches.keras.api import KERAS_3
from orcalike.utils.checks import too_new
from orcalike.utils.lazy_tf import tf

FORMAT_VERSION = 1
_VERSION = "format_version"


def save_rows(contents: Mapping[str, list[Rows]], store: Any) -> None:
    store[_VERSION] = np.asarray(FORMAT_VERSION)
    for part, found in contents.items():
        for rows in found:
            for name, array in rows.to_arrays().items():
                store[f"{STORED_PREFIX}{part}:{name}"] = array


def load_rows(store: Any, table: DynamicTable) -> dict[str, list[Rows]]:
    names = list(store.keys())
    if _VERSION not in names:
        raise ValueError(f"There are no rows for the DynamicEmbedding {table.name!r}.")
    version = int(store[_VERSION][()])
    if version > FORMAT_VERSION:
        raise ModelError(too_new(f"The DynamicEmbedding {table.name!r}", version, FORMAT_VERSION))
    contents = {}
    for part in table.stores:
        prefix = f"{STORED_PREFIX}{part}:"
        own = (name for name in names if name.startswith(prefix))
        arrays = {name.removeprefix(prefix): np.asarray(store[name]) for name in own}
        contents[part] = [Rows.from_arrays(arrays)] if arrays else []
    for rows in contents[VECTORS]:
        width = rows.columns[VECTORS].shape[1]
        if width != table.anchor.shape[1]:
            raise ValueError(f"The DynamicEmbedding {table.name!r} cannot take rows of {width}.")
    return contents


class _AnyLength(tf.TensorShape):
    """`set_weights` refuses a value whose shape is not the weight's."""

    __hash__ = tf.TensorShape.__hash__

    def __eq__(self, other: Any) -> bool:
        return tf.TensorShape(other).rank == 1

    def __ne__(self, other: Any) -> bool:
        return not self == other


class RowsAsWeight(KERAS_3.keras.Variable):  # type: ignore[name-defined]
    """An empty weight that gives the bytes of an `.npz` file with the rows, and takes them back.

    Without it, EarlyStopping would restore the best weights of all layers but this one.
    """

    def __init__(self, table: DynamicTable) -> None:
        super().__init__(np.zeros(0, np.uint8), dtype="uint8", trainable=False, name="rows")
        self._table = table

    @property
    def shape(self) -> Any:
        return _AnyLength([0])

    def numpy(self) -> np.ndarray:
        contents = self._table.contents()
        contents[VECTORS] = [rows.no_slots() for rows in contents[VECTORS]]
        arrays: dict[str, Any] = {}
        save_rows(contents, arrays)
        file = io.BytesIO()
        np.savez(file, **arrays)
        return np.frombuffer(file.getbuffer(), np.uint8)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> Any:
        """Its own value, as TensorFlow reads it, changes nothing."""
        content = np.asarray(value, np.uint8)
        if content.size:
            contents = load_rows(np.load(io.BytesIO(content.data)), self._table)
            self._table.set_contents(contents, keeps_slots=True)
        return value
