"""Which columns fill each tensor of a batch."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.padding import Padding
from orcalike.errors import DataError
from orcalike.model.classes import Classes
from orcalike.model.signature import Shape, TensorSpec
from orcalike.utils.checks import listing
from orcalike.utils.nests import map_leaves

# A key is in no batch. It keeps its own type, and rows are sorted or drawn by it. An aside is in no
# batch either, and holds a column's numbers as they were before any fill or transform.
Role = Literal["input", "label", "weight", "key", "aside"]


@dataclass(frozen=True, kw_only=True)
class ColumnMapping:
    """One tensor of a batch, and the columns that fill it.

    Attributes:
        spec: The model's input, or the output that a label belongs to.
        shape: The shape of one row as the model gets it, which is known once data has been seen.
            Where rows may differ in length, its first number is the greatest length.
        padded: Whether some row is shorter than that.
        least_length: How far every row is padded, whatever rows stand beside it.
        fixed_length: The one length that the model takes, which `spec` leaves open for `padding`.
        follows: For labels or weights, the input that has been as long as they in every row.
        row_spec: Of one of the table's rows, if the first axis counts those of a group or window.
        may_be_missing: For a label, whether a row may lack it.
        output: For a weight that is NaN where the label of this output is missing. It needs no
            column.
        by_unit: Whether such a weight has a value for each unit, whose labels may lack one by one.
        hashed: For a key that has no column, the tensors whose hash it is.
    """

    role: Role
    spec: TensorSpec
    columns: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...] = ()
    padded: bool = False
    padding: Padding | None = None
    least_length: int = 1
    fixed_length: int | None = None
    follows: str | None = None
    column_shapes: tuple[Shape, ...] = ()  # of a row of each column, as it was seen
    conversion: Conversion = dataclasses.field(default_factory=Conversion)
    id_places: tuple[int, ...] = ()  # in a flat row, of the floats that the model takes for ids
    classes: Classes | None = None
    key_type: pa.DataType | None = None
    row_spec: TensorSpec | None = None
    may_be_missing: bool = False
    output: str | None = None
    by_unit: bool = False
    hashed: tuple["ColumnMapping", ...] = ()

    @property
    def varies(self) -> bool:
        """Whether the model takes rows of any length."""
        return self.spec.shape[:1] == (None,)

    @property
    def sparse(self) -> bool:
        return self.role == "input" and self.spec.sparse

    @property
    def may_be_padded(self) -> bool:
        return self.varies and not self.spec.ragged and not self.sparse

    @property
    def is_uneven(self) -> bool:
        """Whether its length is decided anew for each batch."""
        return self.padded and self.may_be_padded

    @property
    def stated_fill(self) -> float | str | None:
        return self.padding.value if self.padding else None

    @property
    def fill(self) -> float | str:
        value = self.stated_fill
        return ("" if self.dtype == "string" else 0) if value is None else value

    @property
    def subject(self) -> str:
        if len(self.columns) == 1:
            return f"Column {self.columns[0]!r}"
        return f"The concatenation of columns {listing(self.columns, limit=8)}"

    def shaped(self, shape: tuple[int, ...]) -> "ColumnMapping":
        return dataclasses.replace(self, shape=shape)

    def aligned(self) -> "ColumnMapping":
        """Gives labels and weights the shape that their loss needs."""
        if self.role == "weight" and self.spec.shape:
            return self.shaped(_weight_shape(self))
        if self.role != "label":
            return self
        shape = label_shape(self.subject, self.shape, self.spec, integer=self.dtype == "int64")
        return self.shaped(tuple(size or 0 for size in shape))

    def merged(self, other: "ColumnMapping") -> "ColumnMapping":
        """Returns a mapping that covers the rows that either has seen."""
        if self.varies and len(self.shape) == len(other.shape) > 0:
            if self.shape[1:] == other.shape[1:] or 0 in (self.shape[0], other.shape[0]):
                longer = max(self, other, key=lambda mapping: mapping.shape[0])
                padded = self.padded or other.padded or self.shape != other.shape
                follows = self.follows if self.follows == other.follows else None
                return dataclasses.replace(longer, padded=padded, follows=follows)
        elif self.shape == other.shape:
            return self
        raise DataError(
            f"{self.subject} has rows of shape {self.shape} and rows of shape {other.shape}. "
            "Pad or resize them to one shape."
        )


@dataclass(frozen=True)
class Binding:
    """The mappings of a batch. `layout` arranges their numbers as `(x, y, sample_weight)`."""

    mappings: tuple[ColumnMapping, ...]
    layout: tuple[Any, ...]
    ignores_padding: bool = False  # whether the model has been seen to

    @property
    def columns(self) -> list[str]:
        """Those to read from the source."""
        roots = (name for one in self.mappings for name in one.conversion.roots(one.columns))
        return list(dict.fromkeys(roots))

    @property
    def has_listed_labels(self) -> bool:
        return any(one.row_spec for one in self.mappings if one.role == "label")

    @property
    def has_missing_labels(self) -> bool:
        return any(one.may_be_missing for one in self.mappings)

    @property
    def classes(self) -> dict[str, Classes]:
        """By the output, as its labels show them."""
        return {one.spec.name: one.classes for one in self.mappings if one.classes}

    def reading(
        self, conversion: Conversion, id_places: Mapping[str, tuple[int, ...]]
    ) -> "Binding":
        mappings = (
            dataclasses.replace(
                one,
                conversion=conversion.only(one.columns),
                id_places=id_places.get(one.spec.name, ()) if one.role == "input" else (),
            )
            for one in self.mappings
        )
        return Binding(tuple(mappings), self.layout)

    def arrange(self, values: list[Any]) -> tuple[Any, ...]:
        return map_leaves(values.__getitem__, self.layout)

    def covering(self, mappings: Iterable[ColumnMapping]) -> "Binding":
        """Returns a binding that also covers the rows that these mappings have seen."""
        return self.with_mappings(merged_mappings(self.mappings, mappings))

    def with_mappings(self, mappings: Iterable[ColumnMapping]) -> "Binding":
        return dataclasses.replace(self, mappings=tuple(mappings))

    def with_keys(self, keys: Iterable[ColumnMapping]) -> "Binding":
        return self.with_mappings([*self.mappings, *keys])

    def only_inputs(self) -> "Binding":
        """They come first."""
        inputs = tuple(one for one in self.mappings if one.role == "input")
        return dataclasses.replace(self, mappings=inputs, layout=self.layout[:1])

    def without_keys(self) -> "Binding":
        return self.with_mappings(one for one in self.mappings if one.role != "key")

    def input_column_shapes(self) -> dict[str, Shape]:
        inputs = [mapping for mapping in self.mappings if mapping.role == "input"]
        return {c: s for x in inputs for c, s in zip(x.columns, x.column_shapes, strict=False)}

    def columns_by_tensor(self, role: Role) -> dict[str, list[str]]:
        return {one.spec.name: list(one.columns) for one in self.mappings if one.role == role}


def key_mapping(field: pa.Field, conversion: Conversion) -> ColumnMapping:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    return ColumnMapping(
        role="key",
        spec=TensorSpec(name=field.name, dtype="string", shape=()),
        columns=(field.name,),
        dtype="string",
        conversion=conversion.only([field.name]),
        key_type=kind,
    )


def key_without_fills(binding: Binding, names: Iterable[str]) -> ColumnMapping:
    """The hash that a row's inputs and labels would have if these columns were filled with 0."""
    zeros = dict.fromkeys(names, 0)
    hashed = []
    for mapping in (one for one in binding.mappings if one.role != "weight"):
        fills = {**mapping.conversion.fills, **zeros}
        conversion = dataclasses.replace(mapping.conversion, fills=fills)
        classes = mapping.classes if zeros.keys().isdisjoint(mapping.columns) else None  # 0 is none
        hashed.append(dataclasses.replace(mapping, conversion=conversion, classes=classes))
    spec = TensorSpec(name="hash", dtype="uint64", shape=())
    return ColumnMapping(role="key", spec=spec, columns=(), dtype="uint64", hashed=tuple(hashed))


def merged_mappings(
    left: Iterable[ColumnMapping], right: Iterable[ColumnMapping]
) -> list[ColumnMapping]:
    return [one.merged(other) for one, other in zip(left, right, strict=True)]


def rearranged(seen: tuple[int, ...], wanted: Shape) -> tuple[int, ...] | None:
    """The shape that a row takes to fit `wanted`, or `None` if that would scramble its values."""
    if len(seen) == len(wanted) and all(w in (s, None) for s, w in zip(seen, wanted, strict=True)):
        return seen
    if wanted.count(None) > 1:
        fits = len(wanted) == len(seen) + 1 and wanted[-1] == 1  # an image without its channel
        return rearranged((*seen, 1), wanted) if fits else None
    size, known = math.prod(seen), math.prod(n for n in wanted if n is not None)
    shape = tuple(size // max(known, 1) if n is None else n for n in wanted)
    long_seen, long_wanted = ([n for n in dims if n != 1] for dims in (seen, shape))
    harmless = long_seen == long_wanted or len(long_seen) <= 1 or len(long_wanted) <= 1
    return shape if harmless and math.prod(shape) == size else None


def are_channels(shapes: Sequence[Shape], spec: TensorSpec) -> bool:
    """Whether columns with rows of these shapes each fill one place of the input's last axis.

    Where they could also each fill one place of its first axis, they do that.
    """
    count, wanted = len(shapes), spec.shape
    if not spec.stacks_channels or count < 2 or len(wanted) < 2 or wanted[-1] != count:
        return False
    if wanted[0] == count or (wanted[0] is None and all(x == wanted[1:] for x in shapes)):
        return False
    if wanted[0] is None:
        return all(shape and shape[1:] == wanted[1:-1] for shape in shapes)
    sizes = {math.prod(size or 0 for size in shape) for shape in (*shapes, wanted[:-1])}
    return len(sizes) == 1 and all(shapes)


def _weight_shape(mapping: ColumnMapping) -> tuple[int, ...]:
    """An array of weights has one for each place of its output, which is its `spec`."""
    seen = mapping.shape
    wanted = mapping.spec.shape
    if len(seen) > 1 and seen[-1] == 1:
        seen = seen[:-1]
    if seen == (1,) and not mapping.varies:
        return ()
    if len(seen) > len(wanted) or any(
        w not in (s, None) for s, w in zip(seen, wanted, strict=False)
    ):
        raise DataError(
            f"{mapping.subject} has weights of shape {mapping.shape} a row, but the model's output "
            f"has shape {wanted}. Give a row one weight, or one for each place of the output."
        )
    return seen


def label_shape(subject: str, seen: Shape, output: TensorSpec, *, integer: bool) -> Shape:
    """The shape in which labels meet their output without broadcasting."""
    if output.labels == "class_index":
        wanted = output.shape[:-1]
        advice = "A sparse loss takes class numbers; for one-hot labels drop `sparse_` from it."
    else:
        wanted = output.shape
        advice = (
            "Give the last layer as many units as there are labels a row, or use a sparse loss "
            "such as `sparse_categorical_crossentropy` for class numbers."
        )
    if None in seen or None in wanted:
        lacks_last_axis = wanted[-1:] == (1,) and len(seen) == len(wanted) - 1
        return (*seen, 1) if lacks_last_axis else seen
    shape = rearranged(tuple(n for n in seen if n is not None), wanted)
    if shape is not None:
        return shape
    if output.labels in ("any", "none"):
        # A custom loss may compare one number with several outputs, as quantile losses do.
        return (1,) * len(wanted) if seen == () and not integer else seen
    raise DataError(
        f"{subject} has labels of shape {seen} a row, but the model's output {output.name!r} "
        f"has shape {output.shape}, and its loss needs labels of shape {wanted}. {advice}"
    )
