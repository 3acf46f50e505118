"""The columns that a trained model is given, as they were in its training table."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from orcalike.data.columns.types import (
    declared_type,
    element_type,
    kind_of,
    schema_from_text,
    schema_to_text,
)
from orcalike.errors import DataError
from orcalike.model.signature import Shape, TensorSpecs


@dataclass(frozen=True)
class TransformColumns:
    """What a `transform` was seen to read, and the features that it made of them."""

    reads: tuple[str, ...]
    made: pa.Schema
    row_bytes: int


@dataclass(frozen=True)
class RawColumns:
    """With these, a model can be prepared for rows that it cannot see yet.

    Attributes:
        schema: The required columns in the order of the fit, and then the optional ones.
        optional: What a transform reads but can do without, such as the label.
    """

    schema: pa.Schema
    optional: tuple[str, ...] = ()
    transform: TransformColumns | None = None

    @classmethod
    def like_inputs(
        cls, inputs: TensorSpecs, columns: Mapping[str, Sequence[str]], shapes: Mapping[str, Shape]
    ) -> "RawColumns":
        """For a model that has seen no table, or that was saved without its columns' types."""
        types = {}
        for spec in inputs.items:
            element = "float32" if spec.dtype == "bfloat16" else spec.dtype
            is_whole = len(columns[spec.name]) == 1 and any(size != 1 for size in spec.shape)
            for name in columns[spec.name]:
                types[name] = pa.type_for_alias(element)
                for _ in shapes.get(name, spec.shape if is_whole else ()):
                    types[name] = pa.list_(types[name])
        return cls(pa.schema(types))

    @property
    def required(self) -> list[str]:
        return self.schema.names[: len(self.schema) - len(self.optional)]

    def conformed(self, table: pa.Table) -> pa.Table:
        """Checks the types of a caller's columns, and gives a transform those that it knows."""
        reads = set(self.transform.reads if self.transform else ())
        columns = []
        for given, column in zip(table.schema, table.columns, strict=True):
            known = self.schema.field(given.name)
            if pa.types.is_null(given.type):
                column = pa.nulls(len(column), known.type)
            elif pa.types.is_null(known.type):  # training saw nothing but its fill
                pass
            elif _family(given.type) != _family(known.type):
                raise DataError(
                    f"Column {given.name!r} has type {given.type}, but it had type "
                    f"{declared_type(known)} in training. Cast it, or check the columns' order."
                )
            elif given.name in reads and not pa.types.is_boolean(element_type(known.type)):
                with contextlib.suppress(pa.ArrowException):  # then the values stay as they are
                    column = column.cast(known.type)
            columns.append(column)
        return pa.table(columns, names=table.column_names)

    def to_json(self) -> dict[str, Any]:
        own = self.transform
        transform = own and {
            **vars(own),
            "reads": list(own.reads),
            "made": schema_to_text(own.made),
        }
        schema, optional = schema_to_text(self.schema), list(self.optional)
        return {"schema": schema, "optional": optional, "transform": transform}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "RawColumns":
        own = saved["transform"]
        transform = own and TransformColumns(
            tuple(own["reads"]), schema_from_text(own["made"]), own["row_bytes"]
        )
        return cls(schema_from_text(saved["schema"]), tuple(saved["optional"]), transform)


def _family(arrow_type: pa.DataType) -> str | None:
    kind = kind_of(arrow_type)
    return "real" if kind == "integer" else kind
