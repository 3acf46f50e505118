"""Moves tables between RDDs of Python objects and Spark's DataFrames, as Arrow."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from orcalike.compat.context import OrcaContext
from orcalike.data.columns.python_values import CONVERSION_ERRORS, to_arrow_array
from orcalike.datasets.lazy_table import conform, widened
from orcalike.datasets.to_spark import arrow_to_spark
from orcalike.errors import DataError
from orcalike.patches.spark import with_plain_names

_PIECE_BYTES = 8 * 2**20
_ORIGIN = "a shard"


def as_pieces(tables: Any) -> Any:
    """From an RDD of Arrow tables, a DataFrame whose rows are pieces of them, as bytes."""

    def pieces(table: pa.Table) -> Iterator[tuple[bytearray]]:
        step = max(len(table) * _PIECE_BYTES // max(table.nbytes, 1), 1)
        for start in range(0, len(table), step):
            yield (bytearray(_to_bytes(table.slice(start, step))),)

    return OrcaContext.get_spark_session().createDataFrame(tables.flatMap(pieces), "piece binary")


def tables_in(pieces: pa.Table | pa.RecordBatch) -> Iterator[pa.Table]:
    return (pa.ipc.open_stream(piece.as_buffer()).read_all() for piece in pieces.column(0))


def frame_to_arrow(frame: pd.DataFrame) -> pa.Table:
    columns = []
    for name, values in frame.items():
        try:
            column = to_arrow_array(values)
        except CONVERSION_ERRORS as error:
            raise DataError(
                f"Column {name!r} has values of several types ({error}). Cast it."
            ) from None
        if values.dtype.kind in "fO" and values.isna().any():  # NaN is pandas's null
            column = pa.array(values, from_pandas=True)
        columns.append(column)
    return pa.table(columns, names=list(map(str, frame.columns)))


def frames_to_spark(frames: Any) -> Any:
    tables = frames.map(frame_to_arrow)
    schema = pa.schema([])
    for own, is_empty in tables.map(lambda table: (table.schema, not len(table))).collect():
        schema = widened(schema, own, _ORIGIN) if not (is_empty and len(schema)) else schema

    def read(batch: pa.RecordBatch) -> Iterator[pa.Table]:
        return (conform(table, schema, _ORIGIN) for table in tables_in(batch))

    return arrow_to_spark(as_pieces(tables), read, schema)


def spark_to_frames(df: Any) -> Any:
    """An RDD with a pandas frame for each partition that has rows."""
    from pyspark.ml.functions import vector_to_array
    from pyspark.sql import functions

    names, plain = df.columns, with_plain_names(df)
    columns = [
        vector_to_array(functions.col(name), "float32").alias(name) if kind == "vector" else name
        for name, kind in plain.dtypes
    ]

    def pack(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield pa.record_batch([[_to_bytes(pa.table(batch))]], names=["piece"])

    def unpack(packed: Iterable[Any]) -> Iterator[pd.DataFrame]:
        if tables := [pa.ipc.open_stream(bytes(row[0])).read_all() for row in packed]:
            yield to_frame(pa.concat_tables(tables)).set_axis(names, axis=1)

    return plain.select(*columns).mapInArrow(pack, "piece binary").rdd.mapPartitions(unpack)


def to_frame(table: pa.Table) -> pd.DataFrame:
    """As pandas has it, integers with nulls become floats, unless that would change one."""
    frame = table.to_pandas()
    for position, column in enumerate(table.columns):
        values = frame.iloc[:, position]
        if pa.types.is_integer(column.type) and column.null_count and values.abs().max() >= 2**53:
            frame.isetitem(position, column.to_pandas(types_mapper=lambda _: pd.Int64Dtype()))
    return frame


def matrix(frame: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """A row for each of the frame's; a column of arrays gives several values."""
    parts = [frame[name].to_numpy() for name in columns]
    parts = [np.stack(part) if len(part) and part.dtype == object else part for part in parts]
    return np.concatenate([part.reshape(len(part), -1 if len(part) else 1) for part in parts], 1)


def _to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()
