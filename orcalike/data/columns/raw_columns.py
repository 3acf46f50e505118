"""The columns that a trained model is given, as they were in its training table."""

import base64
import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from orcalike.data.columns.types import schema_from_text, schema_to_text
from orcalike.model.signature import Shape, TensorSpecs


@dataclass(frozen=True)
class TransformColumns:
    """What a `transform` was seen to read, and the features that it made of them.

    Attributes:
        stand_ins: Two values for each column from which it makes only labels.
    """

    reads: tuple[str, ...]
    made: pa.Schema
    row_bytes: int
    stand_ins: pa.Table


@dataclass(frozen=True)
class RawColumns:
    """With these, a model can be prepared for rows that it cannot see yet.

    Attributes:
        schema: The required columns in the order of the fit, and then the optional ones.
        optional: What a transform reads but can do without, such as the label.
        label_times: The label columns that hold dates or timestamps.
        time_zone: That of Spark's session in the fit, if there was one.
    """

    schema: pa.Schema
    optional: tuple[str, ...] = ()
    transform: TransformColumns | None = None
    label_times: pa.Schema = field(default_factory=lambda: pa.schema([]))
    time_zone: str | None = None

    @classmethod
    def like_inputs(
        cls, inputs: TensorSpecs, columns: Mapping[str, Sequence[str]], shapes: Mapping[str, Shape]
    ) -> "RawColumns":
        """For a model that has seen no table, or that was saved without its columns' types."""
        types = {}
        for spec in inputs.items:
            is_whole = len(columns[spec.name]) == 1 and any(size != 1 for size in spec.shape)
            for name in columns[spec.name]:
                types[name] = pa.type_for_alias(spec.column_dtype)
                for _ in shapes.get(name, spec.shape if is_whole else ()):
                    types[name] = pa.list_(types[name])
        return cls(pa.schema(types))

    @property
    def required(self) -> list[str]:
        return self.schema.names[: len(self.schema) - len(self.optional)]

    @property
    def forms(self) -> dict[str, pa.DataType]:
        """The type of each column, which every later route must give it again."""
        stand_ins = self.transform.stand_ins.schema if self.transform else ()
        return {one.name: one.type for one in (*self.label_times, *stand_ins, *self.schema)}

    def for_features(self, features: Collection[str]) -> "RawColumns":
        """Without the columns that only other features need."""
        needed = {*features, *(self.transform.reads if self.transform else ())}
        return replace(self, schema=pa.schema(x for x in self.schema if x.name in needed))

    def with_arrays_for(self, names: Collection[str]) -> "RawColumns":
        """A caller who has no table gives a window as an array for each of these columns."""
        fields = (pa.field(x.name, pa.list_(x.type)) if x.name in names else x for x in self.schema)
        return replace(self, schema=pa.schema(fields))

    def to_json(self) -> dict[str, Any]:
        own = self.transform
        transform = own and {
            "reads": list(own.reads),
            "made": schema_to_text(own.made),
            "row_bytes": own.row_bytes,
            "stand_ins": _table_to_text(own.stand_ins),
        }
        return {
            "schema": schema_to_text(self.schema),
            "optional": list(self.optional),
            "transform": transform,
            "label_times": schema_to_text(self.label_times),
            "time_zone": self.time_zone,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "RawColumns":
        """Before format 4, a model has no stand-ins, times of labels or time zone."""
        own, label_times = saved["transform"], saved.get("label_times")
        transform = own and TransformColumns(
            tuple(own["reads"]),
            schema_from_text(own["made"]),
            own["row_bytes"],
            _table_from_text(own["stand_ins"]) if "stand_ins" in own else pa.table({}),
        )
        return cls(
            schema_from_text(saved["schema"]),
            tuple(saved["optional"]),
            transform,
            schema_from_text(label_times) if label_times else pa.schema([]),
            saved.get("time_zone"),
        )


def _table_to_text(table: pa.Table) -> str:
    with pa.ipc.new_stream(content := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return base64.b64encode(content.getvalue()).decode()


def _table_from_text(text: str) -> pa.Table:
    return pa.ipc.open_stream(base64.b64decode(text)).read_all()
