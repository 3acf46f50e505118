"""Tables that are already on the driver: Arrow and pandas."""

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.python_values import CONVERSION_ERRORS, to_arrow_array
from orcalike.data.columns.types import DECLARED_TYPE
from orcalike.data.sources.base import NewColumns, TableSource

if TYPE_CHECKING:
    import pandas as pd

_BLOCK_BYTES = 16 * 2**20


class InMemorySource(TableSource):
    """A table on the driver. Its predictions are computed there too."""

    @abc.abstractmethod
    def table(self, columns: Sequence[str]) -> pa.Table: ...

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        return self.table(columns).slice(0, rows)

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], store: BlockStore) -> Iterator[Iterator[Block]]:
        parts = self._parts(columns)
        yield (Block(store.put(part), part.num_rows, part.nbytes) for part in parts)

    def computed(self, new: NewColumns) -> list[pa.ChunkedArray]:
        parts = self._parts(new.inputs) if new.together is None else [self.table(new.inputs)]
        results = list(map(new.compute, parts))
        return [
            pa.chunked_array([arrays[number] for arrays in results], field.type)
            for number, field in enumerate(new.all_fields)
        ]

    def _parts(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        table = self.table(columns)
        rows = max(table.num_rows * _BLOCK_BYTES // max(table.nbytes, 1), 1)
        return (table.slice(start, rows) for start in range(0, table.num_rows, rows))


class ArrowSource(InMemorySource):
    """An Arrow table on the driver."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    @property
    def schema(self) -> pa.Schema:
        return self._table.schema

    def table(self, columns: Sequence[str]) -> pa.Table:
        return self._table.select(list(columns))

    def with_columns(self, new: NewColumns) -> pa.Table:
        return new.added_to(self._table, self.computed(new))


class PandasSource(InMemorySource):
    """A pandas DataFrame, whose columns are converted to Arrow when they are needed."""

    def __init__(self, frame: "pd.DataFrame") -> None:
        self._frame = frame
        self._names = [str(name) for name in frame.columns]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return pa.schema(self._field(position) for position in range(len(self._names)))

    def table(self, columns: Sequence[str]) -> pa.Table:
        positions = (self.schema.get_all_field_indices(name)[0] for name in columns)
        arrays = [to_arrow_array(self._frame.iloc[:, position]) for position in positions]
        return pa.table(arrays, names=list(columns))

    def with_origins(self) -> "PandasSource":
        import pandas as pd

        if self._frame.index.equals(pd.RangeIndex(len(self._frame))):
            return self
        return PandasSource(self._frame.reset_index(allow_duplicates=True))

    def with_columns(self, new: NewColumns) -> "pd.DataFrame":
        frame = self._frame.copy()
        columns = self.computed(new)
        for field, column in zip(new.fields, columns, strict=False):
            frame[field.name] = column.to_numpy(zero_copy_only=False)
        return frame[columns[-1].to_numpy()] if new.chooses_rows else frame

    def _field(self, position: int) -> pa.Field:
        name, series = self._names[position], self._frame.iloc[:, position]
        typed = isinstance(series.dtype, np.dtype) and series.dtype != object
        try:
            return pa.field(name, to_arrow_array(series.iloc[:0] if typed else series).type)
        except CONVERSION_ERRORS:
            kinds: Any = sorted({type(value).__name__ for value in series})
            mixed = f"{series.dtype} ({', '.join(kinds)})"
            return pa.field(name, pa.null(), metadata={DECLARED_TYPE: mixed})
