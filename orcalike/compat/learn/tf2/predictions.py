"""Puts a model's outputs beside their rows, in the types that Orca gives them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from orcalike.errors import ArgumentError
from orcalike.inference.output_columns import is_one_value
from orcalike.model.signature import TensorSpec, TensorSpecs
from orcalike.utils.checks import counted, listing
from orcalike.utils.nests import leaves

PREDICTION = "prediction"


def checked_names(outputs: TensorSpecs, output_cols: list[str]) -> list[str]:
    if len(output_cols) not in (0, 1, len(outputs.items)):
        raise ArgumentError(
            f"`output_cols` has {listing(output_cols)}, but the model has "
            f"{counted(len(outputs.items), 'output')}."
        )
    return output_cols or [PREDICTION]


def temporary_names(outputs: TensorSpecs) -> list[str]:
    return [f"_orcalike_output_{number}" for number in range(len(outputs.items))]


def in_orcas_types(predicted: Any, outputs: TensorSpecs, names: list[str], keep: list[str]) -> Any:
    """From a DataFrame with the temporary columns, one with the columns `keep` and `names`."""
    from pyspark.sql import functions

    columns = list(map(_orca_column, temporary_names(outputs), outputs.items))
    if len(names) < len(columns):
        if len({len(spec.shape) for spec in outputs.items}) > 1:
            raise ArgumentError("Outputs of different rank fit no one column. Pass `output_cols`.")
        if isinstance(outputs.layout, Mapping):
            keys = (functions.lit(spec.name) for spec in outputs.items)
            columns = [functions.map_from_arrays(functions.array(*keys), functions.array(*columns))]
        else:
            columns = [functions.array(*columns)]
    predicted = predicted.withColumns(dict(zip(names, columns, strict=True)))
    return predicted.drop(*(name for name in predicted.columns if name not in (*keep, *names)))


def beside_shard(names: list[str], shard: Any, outputs: Any) -> Any:
    results = [outputs] if len(names) == 1 else leaves(outputs)
    if isinstance(shard, pd.DataFrame):
        return shard.assign(**dict(zip(names, map(_cells, results), strict=True)))
    if not isinstance(shard, Mapping):
        parts = shard if isinstance(shard, tuple) else (shard,)
        shard = dict(zip(("x", "y", "sample_weight"), parts, strict=False))
    return {**shard, **dict(zip(names, results, strict=True))}


def _orca_column(name: str, spec: TensorSpec) -> Any:
    from pyspark.ml.functions import array_to_vector
    from pyspark.sql import functions

    column, rank = functions.col(name), len(spec.shape)
    for _ in range(rank if is_one_value(spec.shape) else 0):
        column = functions.array(column)
    if spec.dtype == "string":
        return column
    element = "bigint" if rank > 1 and "int" in spec.dtype else "double"
    column = column.cast("array<" * rank + element + ">" * rank)
    return array_to_vector(column) if rank == 1 else column


def _cells(outputs: Any) -> list[Any]:
    """A Python value a row, arranged as the outputs are."""
    if isinstance(outputs, np.ndarray):
        return outputs.tolist()
    by_row = zip(*map(_cells, leaves(outputs)), strict=True)
    if isinstance(outputs, Mapping):
        return [dict(zip(outputs, row, strict=True)) for row in by_row]
    return list(map(list, by_row))
