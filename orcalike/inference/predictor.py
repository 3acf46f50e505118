"""Predicts Arrow rows with a frozen model, in whichever process holds them."""

import collections
import math
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.checks import counted, listing
from orcalike.errors import ArgumentError
from orcalike.feed.packing import pack
from orcalike.feed.slots import Binding
from orcalike.feed.source import NewColumns
from orcalike.feed.steps import RUN_BYTES
from orcalike.feed.tensors import batch_spec, slice_rows, tensor_bytes, to_batch
from orcalike.model.prediction import check_has_outputs, join_predictions, prediction_function
from orcalike.model.recipe import Snapshot
from orcalike.model.signature import Port, Ports, leaves

_MODELS_KEPT = 2
# Spark and Ray reuse their Python processes, so a model is rebuilt once in each.
_models: collections.OrderedDict[tuple[str, str], tuple[Any, dict[str, Any]]] = (
    collections.OrderedDict()
)
_lock = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Predictor:
    snapshot: Snapshot
    binding: Binding
    outputs: Ports
    batch_size: int
    padded_lengths: dict[str, int]

    def as_columns(self, existing: Sequence[str], output_cols: Any) -> NewColumns:
        check_has_outputs(self.outputs)
        names = _output_names(self.outputs, existing, output_cols)
        fields = [
            pa.field(n, _arrow_type(p)) for n, p in zip(names, self.outputs.items, strict=True)
        ]
        return NewColumns(tuple(self.binding.columns), tuple(fields), self.columns, self.joined)

    def columns(self, table: pa.Table) -> list[pa.Array]:
        types = [_arrow_type(port) for port in self.outputs.items]
        if table.num_rows == 0:
            return [pa.array([], arrow_type) for arrow_type in types]
        return list(map(_to_arrow, leaves(self.arrays(table)), types))

    def joined(self, tables: Iterable[pa.Table]) -> Any:
        return join_predictions([self.arrays(table) for table in tables])

    def arrays(self, table: pa.Table) -> Any:
        packed, slots = pack(table, self.binding.slots)
        binding = Binding(tuple(slots), self.binding.layout).padded_to(self.padded_lengths)
        function = self._function(batch_spec(binding)[0])
        batches_a_run = RUN_BYTES // max(tensor_bytes(binding) * self.batch_size, 1)
        run_rows = self.batch_size * max(batches_a_run, 1)
        results = []
        for first in range(0, packed.num_rows, run_rows):
            run = packed.slice(first, run_rows)
            (x,) = to_batch(run, binding)
            for start in range(0, run.num_rows, self.batch_size):
                stop = min(start + self.batch_size, run.num_rows)
                results.append(function(slice_rows(x, start, stop), stop - start))
        return join_predictions(results)

    def _function(self, spec: Any) -> Any:
        key = (self.snapshot.model_id, self.snapshot.version)
        with _lock:
            if key not in _models:
                _models[key] = self.snapshot.recipe.open().recreate(self.snapshot.learned), {}
            _models.move_to_end(key)
            while len(_models) > _MODELS_KEPT:
                _models.popitem(last=False)
            model, functions = _models[key]
            if repr(spec) not in functions:
                functions[repr(spec)] = prediction_function(model, spec, self.outputs)
            return functions[repr(spec)]


def _output_names(outputs: Ports, existing: Sequence[str], output_cols: Any) -> list[str]:
    names = [port.name for port in outputs.items] if len(outputs.items) > 1 else ["prediction"]
    taken = {name.casefold() for name in existing}  # Spark ignores case
    if output_cols is None:
        if len(names) > 1:  # labels are often named like their outputs
            names = [f"{name}_prediction" if name.casefold() in taken else name for name in names]
    else:
        given = [output_cols] if isinstance(output_cols, str) else list(output_cols)
        if len(set(given)) != len(names) or len(given) != len(names):
            raise ArgumentError(
                f"`output_cols` must hold {counted(len(names), 'distinct name')}, one for each "
                f"output of the model; got {listing(given)}."
            )
        names = given
    if clashes := [name for name in names if name.casefold() in taken]:
        raise ArgumentError(
            f"The data already has a column {listing(clashes)}. Drop it, or choose another name "
            "with `output_cols`."
        )
    return names


def _arrow_type(port: Port) -> pa.DataType:
    """A scalar for one value a row, nested lists otherwise."""
    if port.dtype in ("string", "bool", "float64", "int32"):
        arrow_type = pa.type_for_alias(port.dtype)
    else:
        arrow_type = pa.int64() if "int" in port.dtype else pa.float32()
    if any(size != 1 for size in port.shape):
        for _ in port.shape:
            arrow_type = pa.list_(arrow_type)
    return arrow_type


def _to_arrow(array: np.ndarray, arrow_type: pa.DataType) -> pa.Array:
    if not pa.types.is_list(arrow_type):
        return pa.array(array.ravel()).cast(arrow_type)
    if array.ndim == 1:  # rows of different lengths, or an output of unknown rank
        lengths = [np.size(row) if np.ndim(row) == 0 else len(row) for row in array]
        inner = np.concatenate([np.atleast_1d(row) for row in array])
    else:
        lengths = [array.shape[1]] * len(array)
        inner = array.reshape(math.prod(array.shape[:2]), *array.shape[2:])
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, _to_arrow(inner, arrow_type.value_type))
