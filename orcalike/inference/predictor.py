"""Predicts Arrow rows with a frozen model, in whichever process holds them."""

import collections
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from orcalike.data.batches.steps import STEP_BLOCK_BYTES
from orcalike.data.batches.tensors import batch_spec, slice_rows, tensor_bytes, to_batch
from orcalike.data.columns.labels import decoded
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import pack
from orcalike.data.sources.base import NewColumns
from orcalike.data.sources.transform import Transform
from orcalike.inference.output_columns import output_names, output_types, to_arrow
from orcalike.model.classes import Classes
from orcalike.model.factory import Snapshot
from orcalike.model.prediction import check_has_outputs, join_predictions, prediction_function
from orcalike.model.signature import TensorSpecs, leaves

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
    outputs: TensorSpecs
    classes: dict[str, Classes]
    transform: Transform | None
    batch_size: int
    padded_lengths: dict[str, int]

    def as_columns(self, existing: Sequence[str], output_cols: Any) -> NewColumns:
        check_has_outputs(self.outputs)
        names = output_names(self.outputs, self.classes, existing, output_cols)
        fields = map(pa.field, names, output_types(self.outputs, self.classes))
        return NewColumns(tuple(self.binding.columns), tuple(fields), self.columns, self.joined)

    def columns(self, table: pa.Table) -> list[pa.Array]:
        types = output_types(self.outputs, self.classes)
        if table.num_rows == 0:
            return [pa.array([], arrow_type) for arrow_type in types]
        arrays = leaves(self.joined([table]))
        labels = [
            decoded(array, self.classes[spec.name])
            for spec, array in zip(self.outputs.items, arrays, strict=True)
            if spec.name in self.classes
        ]
        return list(map(to_arrow, arrays + labels, types))

    def joined(self, tables: Iterable[pa.Table]) -> Any:
        if (transform := self.transform) is not None:
            rows = transform.rows_at_once
            tables = (
                transform.apply(t.slice(n, rows)) for t in tables for n in range(0, len(t), rows)
            )
        return join_predictions([self._arrays(table) for table in tables])

    def _arrays(self, table: pa.Table) -> Any:
        packed, mappings = pack(table, self.binding.mappings)
        binding = Binding(tuple(mappings), self.binding.layout).padded_to(self.padded_lengths)
        function = self._function(batch_spec(binding)[0])
        batches_a_run = STEP_BLOCK_BYTES // max(tensor_bytes(binding) * self.batch_size, 1)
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
                _models[key] = self.snapshot.factory.load().recreate(self.snapshot.learned), {}
            _models.move_to_end(key)
            while len(_models) > _MODELS_KEPT:
                _models.popitem(last=False)
            model, functions = _models[key]
            if repr(spec) not in functions:
                functions[repr(spec)] = prediction_function(model, spec, self.outputs)
            return functions[repr(spec)]
