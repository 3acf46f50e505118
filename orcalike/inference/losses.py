"""Predicts labelled rows, and gives each its loss as if that were the model's last output."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches.padder import Padder
from orcalike.data.batches.tensors import batch_spec, to_batch
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.packing import Packed
from orcalike.errors import ArgumentError
from orcalike.inference.batching import batches_of
from orcalike.inference.output_columns import output_names
from orcalike.inference.predictor import Predictor, built_model
from orcalike.model.building.devices import CPU
from orcalike.model.signature import TensorSpec, TensorSpecs
from orcalike.step.places import Places
from orcalike.step.row_losses import row_losses_function
from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import leaves

_LOSS = TensorSpec(name="loss", dtype="float32", shape=())


def with_loss(outputs: TensorSpecs) -> TensorSpecs:
    items = (*outputs.items, _LOSS)
    return TensorSpecs(items, list(range(len(items))))


@dataclass(frozen=True, kw_only=True)
class LossPredictor(Predictor):
    """Its binding has labels, and its outputs are those of `with_loss`."""

    def outputs_for(self, rows: Packed, *, row_by_row: bool = False) -> Any:
        packed, mappings = rows
        inputs = [mapping for mapping in mappings if mapping.role == "input"]
        features = packed.select(range(len(inputs)))
        plain = replace(self, outputs=self._own, binding=self.binding.only_inputs())
        predictions = Predictor.outputs_for(plain, (features, inputs), row_by_row=row_by_row)
        binding = self._padded(list(map(ColumnMapping.aligned, mappings)))
        return [*leaves(predictions), self._losses(packed, features, binding)]

    @property
    def _own(self) -> TensorSpecs:
        return replace(self.outputs, items=self.outputs.items[:-1])

    def _column_names(self, existing: Sequence[str], output_cols: Any) -> list[str]:
        if _LOSS.name in map(str.casefold, existing):
            raise ArgumentError(f"The data already has a column {_LOSS.name!r}. Drop or rename it.")
        names = output_names(self._own, self.classes, [*existing, _LOSS.name], output_cols)
        names.insert(len(self._own.items), _LOSS.name)
        return names

    def _arrays(self, tables: Iterable[pa.Table]) -> Any:
        return super()._arrays(tables)[-1]

    def _losses(self, packed: pa.Table, features: pa.Table, binding: Binding) -> np.ndarray:
        model, functions = built_model(self)
        padder = Padder.of(binding)
        spec = batch_spec(binding)
        places = Places.of(padder, binding.has_listed_labels, binding.has_missing_labels)
        key = repr(("losses", spec, padder, places))
        losses = np.empty(len(packed), np.float32)
        options = {"in_order": False, "with_xla": False}
        with tf.device(None if self.has_gpu() else CPU):
            if key not in functions:
                functions[key] = row_losses_function(model, spec, padder, places)
            for numbers, _ in batches_of(
                features, binding.only_inputs(), self.batch_size, **options
            ):
                losses[numbers] = functions[key](_as_data(packed.take(numbers), binding, padder))
        return losses


def _as_data(rows: pa.Table, binding: Binding, padder: Padder | None) -> Any:
    if padder is None:
        return to_batch(rows, binding)
    tensors, lengths = padder.tensors_and_lengths(rows, 1)
    return tensors, tf.constant(lengths, tf.int32)
