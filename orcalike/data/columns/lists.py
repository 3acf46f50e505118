"""Makes one example of several rows, as a group and a window do.

The rows are bound and packed as for a model that takes one at a time. The first axis of a *listed*
tensor then counts them. Any other tensor has one value for the whole example.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from orcalike.data.columns.flat_values import as_one_array, offsets_of
from orcalike.data.columns.lengths import padding_of
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.packing import Packed, dense_column, pack, within_max_length
from orcalike.data.columns.padding import Padding, RowTooLong
from orcalike.data.columns.row_hashes import row_hashes
from orcalike.errors import ArgumentError, DataError, ModelError
from orcalike.model.signature import Signature, TensorSpec, TensorSpecs


@dataclass(frozen=True)
class Lists:
    """How many rows the inputs and the labels cover. For groups, that varies."""

    length: int | None = None
    horizon: int | None = None

    def with_list_axis(self, inputs: TensorSpecs) -> TensorSpecs:
        """For a model that declares no inputs, from the shapes of single rows."""
        return inputs.with_each(lambda spec: replace(spec, shape=(self.length, *spec.shape)))

    def marked(self, signature: Signature) -> Signature:
        """Gives the listed inputs and outputs a `length_of`, and takes it from the others."""
        specs = signature.inputs.items
        lengths = (None, self.length) if self.length else (_list_size(specs),)
        names = [spec.name for spec in specs if spec.shape and spec.shape[0] in lengths]
        if not names:
            example = f"({self.length}, features)"
            raise ModelError(
                f"The model takes {signature.inputs.describe()}, but an input's first axis must "
                f"count the rows of an example. Declare `keras.Input({example})`."
            )

        def output(spec: TensorSpec) -> TensorSpec:
            wanted = (None, self.horizon) if self.horizon else lengths
            has_axis = len(spec.shape) > (spec.labels == "class_index")
            is_listed = has_axis and spec.shape[0] in wanted
            if not is_listed and (self.horizon or 1) > 1 and spec.labels != "none":
                raise ModelError(
                    f"The model's output {spec.name!r} has shape {spec.shape}, but with "
                    f"`horizon={self.horizon}` its first axis must have {self.horizon} places."
                )
            return replace(spec, length_of=names[0] if is_listed else None)

        inputs = signature.inputs.with_each(
            lambda spec: replace(spec, length_of=names[0] if spec.name in names else None)
        )
        return replace(signature, inputs=inputs, outputs=signature.outputs.with_each(output))

    def of_rows(self, signature: Signature) -> Signature:
        """As if the model took one row at a time."""
        marked = self.marked(signature)
        id_places = dict(signature.id_places)
        for spec in marked.inputs.items:
            if spec.sparse or None in spec.shape[bool(spec.length_of) :]:
                raise ModelError(
                    f"The model's input {spec.name!r} is sparse or has an open length for a single "
                    "row, which groups and windows cannot fill. Declare it dense, with that length."
                )
            if spec.length_of and spec.name in id_places:
                width = math.prod(size or 0 for size in spec.shape[1:])
                places = range(width) if None in spec.shape else id_places[spec.name]
                id_places[spec.name] = tuple(sorted({place % width for place in places}))
        return replace(
            marked,
            inputs=marked.inputs.with_each(_of_one_row),
            outputs=marked.outputs.with_each(_of_one_row),
            id_places=id_places,
        )

    def of_examples(self, rows: Binding, signature: Signature) -> Binding:
        """From a binding to `of_rows(signature)`."""
        marked = self.marked(signature)
        inputs = {spec.name: spec for spec in marked.inputs.items}
        outputs = {spec.name: spec for spec in marked.outputs.items}
        mappings = []
        for mapping in rows.mappings:
            spec = mapping.spec
            if spec.length_of and mapping.role == "weight":
                leader = inputs[spec.length_of]
                shape = (self.horizon or leader.shape[0], *spec.shape)
                spec = replace(spec, shape=shape, ragged=leader.ragged)
            elif spec.length_of:
                spec = (inputs if mapping.role == "input" else outputs)[spec.name]
            row_spec = mapping.spec if spec.length_of else None
            mappings.append(replace(mapping, spec=spec, row_spec=row_spec))
        return rows.with_mappings(mappings)

    def shaped(self, binding: Binding, rows: Sequence[ColumnMapping]) -> Binding:
        """`rows` are the mappings that have seen single rows."""
        mappings = []
        for mapping, row in zip(binding.mappings, rows, strict=True):
            length = self.length if mapping.role == "input" else self.horizon
            mappings.append(_shaped(mapping, row, length or (*mapping.spec.shape, 1)[0] or 1))
        return binding.with_mappings(mappings)


def _list_size(inputs: Sequence[TensorSpec]) -> int | None:
    """A model for groups takes lists of any size, or of that of its input with the most axes."""
    shapes = [spec.shape for spec in inputs if spec.shape[:1] not in ((), (1,))]
    if not shapes or any(shape[0] is None for shape in shapes):
        return None
    return max(shapes, key=len)[0]


def _of_one_row(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=spec.shape[1:], ragged=False) if spec.length_of else spec


def paddings_of_groups(
    binding: Binding, paddings: Mapping[str, Padding], group_col: str
) -> dict[str, Padding]:
    """By the tensor. All lists of a group are cut alike, whichever column says how."""
    listed = [mapping for mapping in binding.mappings if mapping.row_spec]
    own = {x.spec.name: padding_of(x.spec.name, x.columns, paddings) for x in listed}
    given = filter(None, [paddings.get(group_col), *own.values()])
    cuts = {(one.max_length, one.keep) for one in given if one.max_length or one.keep}
    if len(cuts) > 1:
        raise ArgumentError(
            "`padding` cuts the columns of one group differently. Give `max_length` and `keep` for "
            f"the column {group_col!r} alone."
        )
    max_length, keep = cuts.pop() if cuts else (None, None)
    return {name: Padding(max_length, x.value if x else None, keep) for name, x in own.items()}


def packed_rows(table: pa.Table, binding: Binding, raw: pa.Table | None = None) -> Packed:
    """Single rows of the binding's examples, with all their zeros written out."""
    mappings = [
        replace(one, spec=one.row_spec or one.spec, padding=None, fixed_length=None)
        for one in binding.mappings
    ]
    packed, mappings = pack(table, mappings, raw)
    columns = map(dense_column, map(as_one_array, packed.columns), mappings)
    return pa.table(list(columns), packed.column_names), [one.aligned() for one in mappings]


def packed_groups(rows: Packed, binding: Binding, sizes: np.ndarray, keys: pa.Array) -> Packed:
    """The rows are in the order of their groups, which have these sizes and keys."""
    firsts = offsets_of(sizes)[:-1]
    arrays = []
    mappings = []
    for column, row, mapping in zip(rows[0].columns, rows[1], binding.mappings, strict=False):
        values = as_one_array(column)
        mapping = _shaped(mapping, row, int(sizes.max()))
        if mapping.row_spec is None:
            check_constant(values, mapping, sizes, keys, "group")
            values = values.take(firsts)
        else:
            offsets = offsets_of(sizes * math.prod(row.shape))
            lists = pa.LargeListArray.from_arrays(offsets, values.flatten())
            is_uneven = bool(sizes.min() < sizes.max())
            mapping = replace(mapping, padded=is_uneven, follows=mapping.spec.length_of)
            values, mapping = _within_max_size(lists, mapping, sizes, keys)
        arrays.append(values)
        mappings.append(mapping)
    return pa.table(arrays, rows[0].column_names[: len(arrays)]), mappings


def check_constant(
    values: pa.Array, mapping: ColumnMapping, sizes: np.ndarray, keys: pa.Array, noun: str
) -> None:
    hashes = row_hashes(pa.table({"values": values}))
    for row in np.flatnonzero(hashes != hashes[offsets_of(sizes)[:-1]].repeat(sizes))[:1]:
        key = keys[int(np.searchsorted(np.cumsum(sizes), row, side="right"))].as_py()
        raise DataError(
            f"{mapping.subject} has different values within the {noun} {key!r}, but "
            f"{mapping.spec.name!r} takes one for all of its rows. Give them the same value, or "
            "use another column."
        )


def _shaped(mapping: ColumnMapping, row: ColumnMapping, length: int) -> ColumnMapping:
    if mapping.row_spec is None:
        return row
    column_shapes = tuple((mapping.spec.shape[0], *shape) for shape in row.column_shapes)
    return replace(mapping, shape=(length, *row.shape), column_shapes=column_shapes)


def _within_max_size(
    lists: pa.Array, mapping: ColumnMapping, sizes: np.ndarray, keys: pa.Array
) -> tuple[pa.Array, ColumnMapping]:
    try:
        return within_max_length(lists, mapping)
    except RowTooLong as error:
        group = int(np.argmax(error.bad_rows))
        limit = mapping.padding and mapping.padding.max_length
        raise DataError(
            f"The group {keys[group].as_py()!r} has {sizes[group]:,} rows, but a list may have "
            f"{limit:,}. Drop some, or cut all groups with `Padding(max_length={limit}, "
            'keep="first")` or `keep="last"`, for the column in `group_col`.'
        ) from None


def check_has_no_null(keys: pa.Array | pa.ChunkedArray, name: str) -> None:
    if as_one_array(keys).is_null(nan_is_null=True).true_count:
        raise DataError(
            f"Column {name!r} has a null, so that row has no place among the others. Drop such "
            f"rows with `df.dropna(subset=[{name!r}])`, or fill them with `fill_nulls`."
        )
