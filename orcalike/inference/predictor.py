"""Predicts Arrow rows with a frozen model, in whichever process holds them."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cachetools
import numpy as np
import pyarrow as pa

from orcalike.data.batches.tensors import batch_spec, rows_at_once, to_batch
from orcalike.data.columns.bad_rows import blaming_a_row, where_possible
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.labels import decoded
from orcalike.data.columns.lengths import padded_to
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.packing import Packed, pack, row_lengths
from orcalike.data.columns.unusable_rows import unusable_rows
from orcalike.data.sources.base import NewColumns
from orcalike.data.sources.failing_rows import transformed_where_possible
from orcalike.data.sources.transform import Transform
from orcalike.errors import DataError
from orcalike.inference.batching import batches_of
from orcalike.inference.gpus import reserved_gpus
from orcalike.inference.output_columns import among_nulls, output_names, output_types, to_arrow
from orcalike.model.building.devices import CPU, avoid_gpu_kernels, use_only_gpus
from orcalike.model.building.factory import ModelFactory
from orcalike.model.classes import NO_CLASS, Classes
from orcalike.model.running.answers import Answers
from orcalike.model.running.prediction import (
    check_has_outputs,
    join_predictions,
    prediction_function,
)
from orcalike.model.running.refused_rows import refused_rows_function
from orcalike.model.signature import TensorSpecs
from orcalike.shipping.serialization import SerializedCode
from orcalike.state.model_state import ModelState, capture
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import layout_of, leaves, map_leaves


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """A model at one moment, and how to run it on a table. Any process can receive one.

    It holds only a handle of the model, which a process fetches if it has not built that version.
    """

    version: str
    fetch_model: Callable[[], tuple[SerializedCode[ModelFactory], ModelState]]
    answers: Answers | None
    binding: Binding
    outputs: TensorSpecs
    classes: dict[str, Classes]
    transform: Transform | None
    batch_size: int
    padded_lengths: Mapping[str, int]
    is_stateful: bool
    use_gpu: bool
    nulls_invalid_rows: bool = False

    def as_columns(self, existing: Sequence[str], output_cols: Any) -> NewColumns:
        check_has_outputs(self.outputs)
        names = self._column_names(existing, output_cols)
        fields = map(pa.field, names, output_types(self.outputs, self.classes))
        return NewColumns(tuple(self.binding.columns), tuple(fields), self.columns, self._arrays)

    def _arrays(self, tables: Iterable[pa.Table]) -> Any:
        return self._joined(self.transform, tables)

    def _column_names(self, existing: Sequence[str], output_cols: Any) -> list[str]:
        return output_names(self.outputs, self.classes, existing, output_cols)

    def columns(self, table: pa.Table) -> list[pa.Array]:
        if not self.nulls_invalid_rows:
            return self._scored_or_blamed(table)
        built_model(self)  # so that a failure to build it is not taken for a row's
        score = functools.partial(self._scored, None)
        is_null, parts = np.ones(table.num_rows, bool), [score(table.slice(0, 0))]
        for numbers, rows in transformed_where_possible(self.transform, table):
            for scored, columns in where_possible(score, self._invalid_rows, rows, numbers):
                is_null[scored] = False
                parts.append(columns)
        return [among_nulls(pa.concat_arrays(x), is_null) for x in zip(*parts, strict=True)]

    def _scored_or_blamed(self, table: pa.Table) -> list[pa.Array]:
        if self.is_stateful:  # which cannot try a row again
            return self._scored(self.transform, table)
        with blaming_a_row(table, lambda rows: self._scored(self.transform, table[rows])):
            return self._scored(self.transform, table)

    def _invalid_rows(self, table: pa.Table, error: Exception) -> np.ndarray:
        if isinstance(error, DataError):
            return unusable_rows(table, self.binding.mappings)
        packed, mappings = pack(table, self.binding.mappings)
        binding = self._padded(mappings)
        (model, functions), (spec,) = built_model(self), batch_spec(binding)
        size = rows_at_once(
            binding.with_mappings(replace(x, padded=False) for x in binding.mappings)
        )
        key = f"refusals of {spec!r}"
        blocks = (packed.slice(first, size) for first in range(0, packed.num_rows, size))
        with tf.device(CPU):
            find = functions[key] = functions.get(key) or refused_rows_function(model, spec)
            return np.concatenate([find(to_batch(x, binding)[0], x.num_rows) for x in blocks])

    def _scored(self, transform: Transform | None, table: pa.Table) -> list[pa.Array]:
        if table.num_rows == 0:
            return [pa.array([], kind) for kind in output_types(self.outputs, self.classes)]
        return self.columns_of(leaves(self._joined(transform, [table], row_by_row=True)))

    def columns_of(self, arrays: list[np.ndarray]) -> list[pa.Array]:
        """Takes the values of each output."""
        types = output_types(self.outputs, self.classes)
        is_nan = self._rows_with_nan(arrays)
        if is_nan.any():
            arrays = [array[~is_nan] for array in arrays]
            if is_nan.all():
                return [pa.nulls(len(is_nan), arrow_type) for arrow_type in types]
        labels = [
            decoded(array, self.classes[spec.name])
            for spec, array in zip(self.outputs.items, arrays, strict=True)
            if spec.name in self.classes
        ]
        columns = list(map(to_arrow, arrays + labels, types))
        return [among_nulls(column, is_nan) for column in columns] if is_nan.any() else columns

    def _rows_with_nan(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Those to leave null. A number may stay NaN, but a class would hide it."""
        is_nan = np.zeros(len(arrays[0]), bool)
        for spec, array in zip(self.outputs.items, arrays, strict=True):
            if "float" not in spec.dtype:
                continue
            if self.nulls_invalid_rows:
                is_nan |= _has_nan(array)
            elif spec.name in self.classes and _has_nan(array).any():
                raise DataError(NO_CLASS + ' With `on_invalid="null"`, such a row gets a null.')
        return is_nan

    def _joined(
        self, transform: Transform | None, tables: Iterable[pa.Table], *, row_by_row: bool = False
    ) -> Any:
        if transform is not None:
            tables = (part for table in tables for part in transform.applied_in_slices(table))
        parts = (pack(table, self.binding.mappings) for table in tables)
        return join_predictions([self.outputs_for(part, row_by_row=row_by_row) for part in parts])

    def carried_on(self, state: ModelState) -> ModelState:
        """Returns `state` with what this process's predictions have changed in the model."""
        model = built_model(self)[0]
        now = capture(model, has_optimizers=False, has_rows=False)
        return state.changed(arrays={**(state.arrays or {}), **(now.arrays or {})})

    def has_gpu(self) -> bool:
        """A task's process sees no GPU but those that the task has reserved."""
        if (reserved := reserved_gpus()) is None:
            return False
        return use_only_gpus(reserved if self.use_gpu else [])

    def outputs_for(self, rows: Packed, *, row_by_row: bool = False) -> Any:
        """An output for padded rows is cut to each `row_by_row`, or else has zeros after each."""
        packed = rows[0]
        binding = self._padded(rows[1])
        model, functions = built_model(self)
        (spec,) = batch_spec(binding)
        key = repr(spec)
        if key not in functions:
            functions[key] = prediction_function(model, spec, self.outputs)
        order = []
        results = []
        options = {"in_order": self.is_stateful, "with_xla": bool(model.jit_compile)}
        # On a GPU, an index that is out of range would give zeros and no error.
        with tf.device(None if self.has_gpu() else CPU):
            for numbers, x in batches_of(packed, binding, self.batch_size, **options):
                order.append(numbers)
                results.append(functions[key](x, len(numbers)))
        joined = join_predictions(results)
        arrays = leaves(joined)
        scored = np.concatenate(order)
        if (np.diff(scored) < 0).any():
            back = np.argsort(scored)
            arrays = [array[back] for array in arrays]
        for number, output in enumerate(self.outputs.items):
            for mapping, column in zip(binding.mappings, packed.columns, strict=True):
                if output.length_of == mapping.spec.name:
                    lengths = row_lengths(as_one_array(column), mapping)
                    arrays[number] = _without_padding(arrays[number], lengths, row_by_row)
        return map_leaves(arrays.__getitem__, layout_of(joined))

    def _padded(self, mappings: list[ColumnMapping]) -> Binding:
        binding = self.binding.with_mappings(mappings)
        return padded_to(binding, self.padded_lengths, ignores_padding=binding.ignores_padding)


def _has_nan(array: np.ndarray) -> np.ndarray:
    if array.dtype == object:  # rows of different lengths
        return np.array([np.isnan(row).any() for row in array])
    return np.isnan(array).any(axis=tuple(range(1, array.ndim)))


def _without_padding(array: np.ndarray, lengths: np.ndarray, row_by_row: bool) -> np.ndarray:
    if array.dtype != object and lengths.min() == lengths.max():
        return array[:, : lengths.max()]
    rows = [row[:length] for row, length in zip(array, lengths, strict=True)]
    if row_by_row:
        return np.fromiter(rows, object)
    dense = np.zeros((len(rows), lengths.max(), *rows[0].shape[1:]), rows[0].dtype)
    dense[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
    return dense


# Spark and Ray reuse their Python processes, so each builds a model and traces it only once.
@cachetools.cached(cachetools.LRUCache(2), lambda of: of.version, threading.Lock())
def built_model(of: Predictor) -> tuple[Model, dict[str, Callable[..., Any]]]:
    factory, state = of.fetch_model()
    if not factory.is_from_this_process:  # or every executor would draw the same dropout masks
        draw = np.random.default_rng().integers
        seeds = [draw(2**30, size=x.shape).astype(x.dtype) for x in state.values("random")]
        state = state.with_values("random", seeds)
    model = state.model_from(factory.load())
    if not of.has_gpu():
        avoid_gpu_kernels(model)
    if of.answers is not None:
        of.answers.check_rebuilt(model)
    return model, {}
