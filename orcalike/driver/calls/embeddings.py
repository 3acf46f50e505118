"""Gives an embedding's ids and vectors as a table."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.datasets.lazy_table import LazyTable, ReadTask
from orcalike.datasets.tabular import TabularDataset
from orcalike.driver.models.store import ModelStore
from orcalike.embeddings.dynamic import dynamic_table_of, dynamic_tables
from orcalike.embeddings.rows import VECTORS, Rows
from orcalike.errors import ArgumentError, ModelError
from orcalike.model.running.prediction import as_plain_tensor
from orcalike.patches.keras.api import keras_api_of
from orcalike.state import parcels, segments
from orcalike.utils.checks import listing
from orcalike.utils.lazy_tf import Model, tf


def embeddings_of(store: ModelStore, layer_name: str) -> TabularDataset:
    state = store.state
    model = store.fresh_copy(is_hollow=True)
    layer = _layer_named(model, layer_name)
    table = dynamic_table_of(layer)
    if not (state.is_built and layer.built):
        raise ModelError(f"The layer {layer_name!r} has no rows yet. Call `fit` first.")
    pieces: Iterable[tuple[Rows, np.ndarray]]
    if table is None:
        vectors = np.asarray(as_plain_tensor(tf.convert_to_tensor(layer.embeddings)))
        whole = Rows.of(np.arange(len(vectors)), {VECTORS: vectors})
        pieces = segments.with_current_rows([(0, x) for x in whole.pieces(parcels.CHUNK_BYTES)])
    else:
        name = segments.dynamic_name(dynamic_tables(model).index(table), VECTORS)
        pieces = segments.with_current_rows(state.segments_by_table.get(name, []))
    current = [(rows.no_slots(), is_current) for rows, is_current in pieces]
    if not current:
        raise ModelError(f"The layer {layer_name!r} has no rows yet. Call `fit` first.")
    values = pa.from_numpy_dtype(current[0][0].columns[VECTORS].dtype)
    schema = pa.schema({"id": _type_of_ids([x for x, _ in current]), "vector": pa.list_(values)})
    tasks = (ReadTask(functools.partial(_read, *piece), piece[0].nbytes) for piece in current)
    lazy_table = LazyTable(schema, tuple(tasks))
    return TabularDataset(lambda: lazy_table, f"the rows of the layer {layer_name!r}")


def _layer_named(model: Model, name: str) -> Any:
    api = keras_api_of(model)
    layers = api.layers(model)
    tables = [x for x in layers if dynamic_table_of(x) or isinstance(x, api.keras.layers.Embedding)]
    found = [layer for layer in tables if layer.name == name]
    if len(found) > 1:
        raise ArgumentError(f"The model has several embeddings named {name!r}. Name each apart.")
    if not found:
        raise ArgumentError(
            f"The model has no Embedding or DynamicEmbedding named {name!r}. It has "
            f"{listing(layer.name for layer in tables) or 'none'}."
        )
    return found[0]


def _type_of_ids(pieces: list[Rows]) -> pa.DataType:
    """A string tensor may also have held a binary column."""
    if pieces[0].ids.type == pa.int64():
        return pa.int64()
    try:
        for rows in pieces:
            rows.ids.cast(pa.large_string())
    except pa.ArrowInvalid:
        return pa.binary()
    return pa.string()


def _read(rows: Rows, is_current: np.ndarray, schema: pa.Schema) -> Iterator[pa.Table]:
    rows = rows.where(is_current)
    vectors = rows.columns[VECTORS]
    lists = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
    yield pa.table({"id": rows.ids, "vector": lists}).select(schema.names).cast(schema)
