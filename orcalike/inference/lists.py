"""Predicts groups of rows, and windows over them, and puts each result beside a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.batches.sorted_rows import packed_with_keys
from orcalike.data.batches.tensors import rows_at_once
from orcalike.data.columns.flat_values import as_one_array, positions_within
from orcalike.data.columns.lists import packed_groups
from orcalike.data.columns.mapping import ColumnMapping
from orcalike.data.columns.packing import Packed
from orcalike.data.columns.series import Windowing, check_steps, steps_of
from orcalike.data.sources.base import NewColumns
from orcalike.data.sources.sorting import equal_runs
from orcalike.errors import DataError, ModelError
from orcalike.inference.output_columns import output_types
from orcalike.inference.predictor import Predictor
from orcalike.model.running.prediction import join_predictions
from orcalike.model.signature import TensorSpecs
from orcalike.utils.checks import listing
from orcalike.utils.nests import leaves


@dataclass(frozen=True)
class GroupPredictor:
    """Its predictor's outputs are those for a whole group, and `row_outputs` those for a row."""

    predictor: Predictor
    key: ColumnMapping
    row_outputs: TensorSpecs

    def as_columns(self, existing: Sequence[str], output_cols: Any) -> NewColumns:
        new = replace(self.predictor, outputs=self.row_outputs).as_columns(existing, output_cols)
        return _needing(new, self.predictor, [self.key], 1, self.columns)

    def columns(self, table: pa.Table) -> list[pa.Array]:
        predictor = self.predictor
        of_rows = replace(predictor, outputs=self.row_outputs)
        if not table.num_rows:
            return of_rows.columns(table)
        rows, order = _sorted(table, predictor, [self.key])
        keys, firsts, sizes = equal_runs(rows[0].columns[-1])
        groups = packed_groups(rows, predictor.binding, sizes, keys)
        padding = next(one.padding for one in groups[1] if one.row_spec)
        assert padding is not None
        kept = np.minimum(sizes, padding.max_length or sizes.max())
        results = leaves(predictor.outputs_for(groups, row_by_row=True))
        arrays = [
            _by_row(result, kept, spec.name) if spec.length_of else result.repeat(kept, axis=0)
            for spec, result in zip(predictor.outputs.items, results, strict=True)
        ]
        firsts += (sizes - kept) * (padding.keep == "last")
        scored = order[firsts.repeat(kept) + positions_within(kept)]
        return _beside(of_rows.columns_of(arrays), scored, table.num_rows)


@dataclass(frozen=True)
class WindowPredictor:
    """It forecasts from the window that ends with a row, and marks the rows that have none."""

    predictor: Predictor
    keys: list[ColumnMapping]
    windowing: Windowing

    def as_columns(self, existing: Sequence[str], output_cols: Any) -> NewColumns:
        new = self.predictor.as_columns(existing, output_cols)
        new = _needing(new, self.predictor, self.keys, len(self.keys) - 1, self.columns)
        return replace(new, chooses_rows=True)

    def columns(self, table: pa.Table) -> list[pa.Array]:
        predictor = self.predictor
        windowing = self.windowing
        types = output_types(predictor.outputs, predictor.classes)
        if not table.num_rows:
            return [pa.array([], kind) for kind in (*types, pa.bool_())]
        (rows, mappings), order = _sorted(table, predictor, self.keys)
        sizes = self._checked_series(rows)
        within = positions_within(sizes)
        is_chosen = within == (sizes - 1).repeat(sizes)  # also where there is no whole window
        is_whole = within >= windowing.length - 1
        if not windowing.only_last:
            is_chosen |= is_whole & ((within - windowing.length + 1) % windowing.stride == 0)
        if len(predictor.binding.layout) > 1:  # a window then needs the rows of its labels too
            is_whole &= (within - windowing.length + 1) % windowing.stride == 0
            is_chosen = is_whole = is_whole & (within + windowing.horizon < sizes.repeat(sizes))
        starts = np.flatnonzero(is_chosen & is_whole) - windowing.length + 1
        binding = windowing.lists.shaped(predictor.binding, mappings[: -len(self.keys)])
        at_once = rows_at_once(binding)
        results = []
        for first in range(0, len(starts), at_once):
            examples = windowing.examples(rows.take, starts[first : first + at_once], binding)
            results.append(predictor.outputs_for((examples, list(binding.mappings))))
        columns = [pa.array([], kind) for kind in types]
        if results:
            columns = predictor.columns_of(leaves(join_predictions(results)))
        scored = order[starts + windowing.length - 1]
        return [*_beside(columns, scored, len(order)), pa.array(is_chosen[np.argsort(order)])]

    def _checked_series(self, rows: pa.Table) -> np.ndarray:
        sizes = np.array([rows.num_rows])
        names = None
        if len(self.keys) > 1:
            names, _, sizes = equal_runs(rows.columns[-2])
        check_steps(steps_of(as_one_array(rows.columns[-1]), sizes), names, self.windowing)
        return sizes


def _needing(
    new: NewColumns, predictor: Predictor, keys: list[ColumnMapping], together: int, compute: Any
) -> NewColumns:
    """The rows that agree in the first so many keys must come together."""
    names = tuple(key.columns[0] for key in keys[:together])
    transform = predictor.transform
    for key in keys[:together]:
        is_made = transform is not None and key.columns[0] in transform.makes
        if is_made or key.conversion.paths or key.columns[0] in key.conversion.fills:
            raise DataError(
                f"`predict` brings rows together by the column {listing(names)}, so that must be "
                "one of the table's own, which no `transform` or `fill_nulls` changes."
            )
    inputs = tuple(predictor.binding.with_keys(keys).columns)
    return replace(new, inputs=inputs, compute=compute, together=names)


def _sorted(
    table: pa.Table, predictor: Predictor, keys: list[ColumnMapping]
) -> tuple[Packed, np.ndarray]:
    """The packed rows in the order of their keys, which are the last columns, and that order."""
    binding = predictor.binding.with_keys(keys)
    rows, mappings = packed_with_keys(table, predictor.transform, binding, len(keys))
    names = rows.column_names[-len(keys) :]
    order = pc.sort_indices(rows, [(name, "ascending") for name in names]).to_numpy()
    return (rows.take(order), mappings), order.astype(np.int64)


def _by_row(lists: np.ndarray, sizes: np.ndarray, output: str) -> np.ndarray:
    rows = np.concatenate(list(lists))
    if len(rows) != sizes.sum():
        raise ModelError(
            f"The model's output {output!r} has {len(rows):,} values for {sizes.sum():,} rows. Its "
            "first axis must have one place for each row of a group."
        )
    return rows


def _beside(columns: list[pa.Array], scored: np.ndarray, rows: int) -> list[pa.Array]:
    """The other rows get nulls."""
    places = np.full(rows, -1)
    places[scored] = np.arange(len(scored))
    return [column.take(pa.array(places, mask=places < 0)) for column in columns]
