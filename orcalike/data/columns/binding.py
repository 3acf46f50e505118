"""Matches a table's columns to a model's inputs and outputs, from the schema alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from orcalike.data.columns.bad_rows import usable_head
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.names import checked_kind
from orcalike.data.columns.types import (
    Kind,
    column_name,
    declared_type,
    is_list,
    is_nested,
    kind_of,
)
from orcalike.data.columns.weights import add_marks, add_weights
from orcalike.errors import ArgumentError, DataError
from orcalike.model.classes import Classes
from orcalike.model.signature import Signature, TensorSpec, TensorSpecs
from orcalike.utils.checks import counted, listing
from orcalike.utils.nests import layout_of, leaves

# A name; a list of names, or of lists of names; or either of those by input name.
ColumnChoice = str | Sequence[str | Sequence[str]] | Mapping[str, str | Sequence[str]]
# One column for all outputs, or one for each by its name.
WeightChoice = str | Mapping[str, str]
Group = tuple[str, ...]

_ROWS_TO_LEARN_SHAPES = 100

# For each side of a model: the argument that names its columns, and the default column.
_ARGUMENTS = {"input": ("feature_cols", "features"), "output": ("label_cols", "label")}


class TextLabels(DataError):
    """A label column holds text. A caller that has the rows can add the values it has seen."""

    column = ""


def bind_features(
    schema: pa.Schema, inputs: TensorSpecs, feature_cols: ColumnChoice | None
) -> Binding:
    groups = _match(schema, inputs.items, feature_cols, "input")
    mappings = []
    for spec, columns in zip(inputs.items, groups, strict=True):
        for name in columns:
            _check_fits_input(schema.field(name), spec)
        dtype = spec.column_dtype
        mappings.append(ColumnMapping(role="input", spec=spec, columns=columns, dtype=dtype))
    return Binding(tuple(mappings), (inputs.layout,))


def bind_all(
    schema: pa.Schema,
    signature: Signature,
    feature_cols: ColumnChoice | None,
    label_cols: ColumnChoice | None,
    weight_col: WeightChoice | None,
    classes: Mapping[str, Classes] | None = None,
    *,
    ignores_missing: bool = False,
) -> Binding:
    features = bind_features(schema, signature.inputs, feature_cols)
    mappings, layout = list(features.mappings), list(features.layout)

    outputs = signature.outputs
    if not outputs.items:  # a model with no `call`: only its `train_step` knows the labels
        label = TensorSpec(name="label", dtype="float32", shape=(), labels="any")
        outputs = TensorSpecs((label,), 0)
    labelled = [spec for spec in outputs.items if spec.labels != "none"]
    by_default = _default_groups(schema, labelled, "label") is not None
    if signature.needs_labels or label_cols or (label_cols is None and by_default):
        groups = _match(schema, labelled, label_cols, "output")
        numbers = {}
        for spec, columns in zip(labelled, groups, strict=True):
            numbers[id(spec)] = len(mappings)
            if (own := (classes or {}).get(spec.name)) is not None:
                mappings.append(_class_mapping(schema, spec, columns, own))
            else:
                mappings.append(_label_mapping(schema, spec, columns, signature.needs_labels))
        layout.append(outputs.arrange([numbers.get(id(spec)) for spec in outputs.items]))

    if ignores_missing and len(layout) > 1:
        layout.append(add_marks(schema, signature, outputs, weight_col, mappings))
    elif weight_col is not None:
        layout += [None] * (2 - len(layout))
        layout.append(add_weights(schema, outputs, labelled, weight_col, mappings))
    return Binding(tuple(mappings), tuple(layout))


def infer_inputs(
    schema: pa.Schema,
    read_head: Callable[[Sequence[str], int], pa.Table],
    feature_cols: ColumnChoice | None,
    conversion: Conversion,
    floatx: str = "float32",
    argument: str = "feature_cols",
) -> tuple[TensorSpecs, dict[str, Group]]:
    """The inputs of a model that declares none, and the columns of each.

    A column of single values gives the shape `(batch,)`, as an array of them does in Keras.
    """
    schema = conversion.schema_of(schema)
    if feature_cols is None and "features" not in schema.names:
        raise _no_default(schema, [], "input")
    chosen = _parse("features" if feature_cols is None else feature_cols, argument)
    nesting: Any
    if isinstance(chosen, dict):
        groups, nesting = chosen, dict.fromkeys(chosen, 0)
    elif not all(isinstance(item, str) for item in chosen):
        groups = {f"input_{number}": _group(item) for number, item in enumerate(chosen, 1)}
        nesting = [0] * len(groups)
    elif len(chosen) > 1 and any(checked_kind(schema, name, argument) == "text" for name in chosen):
        groups, nesting = {name: (name,) for name in chosen}, dict.fromkeys(chosen, 0)
    else:
        groups, nesting = {"input": tuple(chosen)}, 0
    names = list(dict.fromkeys(name for columns in groups.values() for name in columns))
    if not names:
        raise ArgumentError(f"`{argument}` is empty. Name at least one column.")
    kinds = {name: checked_kind(schema, name, argument) for name in names}

    head = read_head(conversion.roots(names), _ROWS_TO_LEARN_SHAPES)
    if head.num_rows == 0:
        raise no_rows("data")
    head = usable_head(lambda rows: [conversion.flat_values(rows, x) for x in names], head)
    specs = []
    for name, columns in groups.items():
        flat = [conversion.flat_values(head, column) for column in columns]
        shape = flat[0].shape if len(flat) == 1 else (sum(c.width for c in flat),)
        dtype = _natural_dtype(kinds[column] for column in columns)
        dtype = floatx if (dtype, floatx) == ("float32", "float64") else dtype
        specs.append(TensorSpec(name=name, dtype=dtype, shape=shape))
    return TensorSpecs(tuple(specs), layout_of(nesting)), groups


def names_in(feature_cols: ColumnChoice) -> list[str]:
    return leaves(_parse(feature_cols, "feature_cols"))


def has_text(schema: pa.Schema, feature_cols: ColumnChoice) -> bool:
    return any(
        checked_kind(schema, name, "feature_cols") == "text" for name in names_in(feature_cols)
    )


def no_rows(argument: str) -> DataError:
    return DataError(
        f"`{argument}` has no rows. Check the path, filters and joins that produce it."
    )


def _match(
    schema: pa.Schema, specs: Sequence[TensorSpec], choice: ColumnChoice | None, noun: str
) -> list[Group]:
    """Returns the columns of each input or output, in the order of `specs`."""
    names, (argument, default) = [spec.name for spec in specs], _ARGUMENTS[noun]
    if choice is None:
        groups = _default_groups(schema, specs, default)
        if groups is None:
            raise _no_default(schema, names, noun)
    elif isinstance(chosen := _parse(choice, argument), dict):
        if set(chosen) != set(names):
            raise ArgumentError(
                f"`{argument}` has the keys {listing(chosen)}, but the model's {noun}s are "
                f"{listing(names)}."
            )
        groups = [chosen[name] for name in names]
    elif len(chosen) == len(names):
        chosen = names if set(chosen) == set(names) else chosen
        for name, item in zip(names, chosen, strict=True):
            if item != name and item in names:
                raise ArgumentError(
                    f"`{argument}` would give the column {item!r} to the model's {noun} {name!r}, "
                    f"though another {noun} has that column's name. List the columns in the order "
                    f"{listing(names)}, or pass a dict from each {noun}'s name to its columns."
                )
        groups = [_group(item) for item in chosen]
    elif len(names) == 1 and chosen:
        groups = [tuple(name for item in chosen for name in _group(item))]
    else:
        raise DataError(
            f"`{argument}` names {counted(len(chosen), 'column')} ({listing(chosen)}), but the "
            f"model has {counted(len(names), noun)} ({listing(names)}). Give one column for "
            f"each, or a dict from each {noun}'s name to its columns."
        )
    for name in leaves(groups):
        checked_kind(schema, name, argument)
    return groups


def _default_groups(
    schema: pa.Schema, specs: Sequence[TensorSpec], default: str
) -> list[Group] | None:
    if {spec.name for spec in specs} <= set(schema.names):
        return [(spec.name,) for spec in specs]
    return [(default,)] if len(specs) == 1 and default in schema.names else None


def _no_default(schema: pa.Schema, names: list[str], noun: str) -> DataError:
    argument, default = _ARGUMENTS[noun]
    like_tensors = f", nor columns named like the model's {noun}s ({listing(names)})" * bool(names)
    return DataError(
        f"Say which columns to use with `{argument}=[...]`: the data has no column "
        f"{default!r}{like_tensors}. Its columns are {listing(schema.names)}."
    )


def _parse(choice: Any, argument: str) -> list[Any] | dict[str, Group]:
    """A dict of groups, or a list of names and groups."""

    def item(value: Any) -> str | Group:
        if isinstance(name := column_name(value), str):
            return name
        names = tuple(map(column_name, value)) if isinstance(value, list | tuple) else ()
        if not names or not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"`{argument}` must hold column names, but it holds {value!r}.")
        return names

    if isinstance(choice, Mapping):
        return {name: _group(item(value)) for name, value in choice.items()}
    if isinstance(choice, set | frozenset):
        raise ArgumentError(f"`{argument}` is a set, which has no order. Pass a list.")
    if isinstance(choice, str) or not isinstance(choice, Iterable):
        return [item(choice)]
    return [item(value) for value in choice]


def _group(item: str | Group) -> Group:
    return (item,) if isinstance(item, str) else item


def _check_fits_input(field: pa.Field, spec: TensorSpec) -> None:
    is_text = kind_of(field.type) == "text"
    if is_text == (spec.dtype == "string"):
        return
    remedy = (
        "Cast the column to a number, or declare `keras.Input(..., dtype='string')` and follow "
        "it with a StringLookup or TextVectorization layer."
        if is_text
        else "Cast the column to string, or give the input a numeric dtype."
    )
    raise DataError(
        f"Column {field.name!r} has type {declared_type(field)}, but the model's input "
        f"{spec.name!r} takes {spec.dtype}. {remedy}"
    )


def key_field(schema: pa.Schema, column: Any, argument: str) -> pa.Field:
    """Of a column by which rows are grouped or sorted."""
    name = column_name(column)
    if not isinstance(name, str):
        raise ArgumentError(f"`{argument}` must be one name, got {column!r}.")
    checked_kind(schema, name, argument)
    field = schema.field(name)
    if is_nested(field.type):
        raise DataError(
            f"Column {name!r} in `{argument}` has type {declared_type(field)}, but it must hold "
            "one number, text or time a row."
        )
    return field


def _label_mapping(
    schema: pa.Schema, spec: TensorSpec, columns: Group, for_a_loss: bool
) -> ColumnMapping:
    kinds = [checked_kind(schema, name, "label_cols") for name in columns]
    if "text" in kinds and (for_a_loss or len(set(kinds)) > 1):
        field = schema.field(columns[kinds.index("text")])
        error = TextLabels(
            f"Label column {field.name!r} has type {declared_type(field)}, but a loss needs "
            "numbers. Pass `classes=[...]` to `from_keras`, in the order of the model's outputs."
        )
        error.column = field.name
        raise error
    dtype = _natural_dtype(kinds)
    if dtype == "float32" and spec.dtype == "float64":
        dtype = spec.dtype
    return ColumnMapping(role="label", spec=spec, columns=columns, dtype=dtype)


def _class_mapping(
    schema: pa.Schema, spec: TensorSpec, columns: Group, classes: Classes
) -> ColumnMapping:
    if len(columns) > 1:
        raise ArgumentError(
            f"With `classes`, one column holds a row's class; `label_cols` has {listing(columns)}."
        )
    if len(spec.shape) == 1 and classes.may_be_several and is_list(schema.field(columns[0]).type):
        classes = classes.as_multi_label()
    dtype = "float32" if classes.one_hot or classes.is_one_unit else "int64"
    return ColumnMapping(role="label", spec=spec, columns=columns, dtype=dtype, classes=classes)


def _natural_dtype(kinds: Iterable[Kind]) -> str:
    present = set(kinds)
    return "string" if "text" in present else "int64" if present == {"integer"} else "float32"
