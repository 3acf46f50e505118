"""Matches a table's columns to a model's inputs and outputs, from the schema alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from orcalike.data.columns.bad_rows import usable_head
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.types import (
    Kind,
    column_name,
    conversion_hint,
    declared_type,
    is_list,
    is_nested,
    kind_of,
)
from orcalike.errors import ArgumentError, DataError
from orcalike.model.classes import Classes
from orcalike.model.signature import Signature, TensorSpec, TensorSpecs
from orcalike.utils.checks import counted, listing, suggestion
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
        layout.append(_add_marks(schema, signature, outputs, weight_col, mappings))
    elif weight_col is not None:
        layout += [None] * (2 - len(layout))
        layout.append(_add_weights(schema, outputs, labelled, weight_col, mappings))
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
    elif len(chosen) > 1 and any(_kind(schema, name, argument) == "text" for name in chosen):
        groups, nesting = {name: (name,) for name in chosen}, dict.fromkeys(chosen, 0)
    else:
        groups, nesting = {"input": tuple(chosen)}, 0
    names = list(dict.fromkeys(name for columns in groups.values() for name in columns))
    if not names:
        raise ArgumentError(f"`{argument}` is empty. Name at least one column.")
    kinds = {name: _kind(schema, name, argument) for name in names}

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
    return any(_kind(schema, name, "feature_cols") == "text" for name in names_in(feature_cols))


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
        _kind(schema, name, argument)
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


def check_exists(columns: Sequence[str], name: str, argument: str) -> None:
    if name not in columns:
        raise DataError(
            f"Column {name!r} in `{argument}` does not exist."
            f"{suggestion(str(name), columns)} The columns are {listing(columns)}."
        )


def check_all_exist(columns: Sequence[str], names: Iterable[str], argument: str) -> None:
    known = set(columns)
    for name in names:
        if name not in known:
            check_exists(columns, name, argument)


def _kind(schema: pa.Schema, name: str, argument: str) -> Kind:
    """Checks that the column exists once and has a usable type."""
    count = len(schema.get_all_field_indices(name))
    if not count:
        check_exists(schema.names, name, argument)
    if count > 1:
        raise DataError(f"The data has {count} columns named {name!r}. Drop or rename the others.")
    field = schema.field(name)
    kind = kind_of(field.type)
    if kind is None:
        hint = conversion_hint(field)
        if pa.types.is_struct(field.type) and field.type.num_fields:
            hint = f"Name its fields, as in {name + '.' + field.type[0].name!r}."
        raise DataError(
            f"Column {name!r} in `{argument}` has type {declared_type(field)}, which no tensor "
            f"can hold. {hint}"
        )
    return kind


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


def _add_weights(
    schema: pa.Schema,
    outputs: TensorSpecs,
    labelled: list[TensorSpec],
    choice: Any,
    mappings: list[ColumnMapping],
) -> Any:
    """Returns the arrangement of the mappings that it has added."""
    is_for_each = isinstance(choice, list) and len(choice) == len(labelled) > 1
    if not is_for_each and not isinstance(choice, Mapping):
        mapping = _weight_mapping(schema, choice, labelled[0] if labelled else None)
        if not mapping.spec.shape or len(labelled) == 1:
            mappings.append(mapping)
            return len(mappings) - 1
    columns = _weights_by_output(choice, [spec.name for spec in labelled])
    numbers = {}
    for spec in labelled:
        if spec.name in columns:
            numbers[spec.name] = len(mappings)
            mappings.append(_weight_mapping(schema, columns[spec.name], spec))
    return outputs.arrange([numbers.get(spec.name) for spec in outputs.items])


def _add_marks(
    schema: pa.Schema,
    signature: Signature,
    outputs: TensorSpecs,
    choice: Any,
    mappings: list[ColumnMapping],
) -> Any:
    """The same where labels may be missing. Each output then needs weights, to mark those."""
    labels = {number: one for number, one in enumerate(mappings) if one.role == "label"}
    names = [label.spec.name for label in labels.values()]
    columns = {} if choice is None else _weights_by_output(choice, names)
    numbers = {}
    for number, label in labels.items():
        output = label.spec
        mappings[number] = replace(label, may_be_missing=True)
        weight = _weight_of(output, ())
        if output.name in columns:
            weight = _weight_mapping(schema, columns[output.name], output)
        has_units = len(output.shape) == 1 and (output.shape[0] or 0) > 1 and not output.length_of
        if has_units and output.name in signature.by_unit and label.classes is None:
            weight = replace(weight, spec=replace(weight.spec, shape=output.shape), by_unit=True)
        numbers[output.name] = len(mappings)
        mappings.append(replace(weight, output=output.name))
    return outputs.arrange([numbers.get(spec.name) for spec in outputs.items])


def _weights_by_output(choice: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(choice, list) and len(choice) == len(names) > 1:  # as arrays may come
        return dict(zip(names, leaves(choice), strict=False))
    if not isinstance(choice, Mapping):
        return dict.fromkeys(names, choice)
    if not choice or set(choice) - set(names):
        raise ArgumentError(
            f"`sample_weight_col` has the keys {listing(choice)}, but the model's outputs with a "
            f"loss are {listing(names)}."
        )
    return choice


def _weight_of(output: TensorSpec | None, columns: Group) -> ColumnMapping:
    length_of = output.length_of if output else None
    spec = TensorSpec(name="sample_weight", dtype="float32", shape=(), length_of=length_of)
    return ColumnMapping(role="weight", spec=spec, columns=columns, dtype="float32")


def _weight_mapping(schema: pa.Schema, column: Any, output: TensorSpec | None) -> ColumnMapping:
    name = column_name(column)
    if not isinstance(name, str):
        raise ArgumentError(
            "`sample_weight_col` must be one name, or a dict with one for each output; got "
            f"{column!r}."
        )
    if _kind(schema, name, "sample_weight_col") == "text":
        raise DataError(f"Column {name!r} in `sample_weight_col` must hold numbers.")
    mapping = _weight_of(output, (name,))
    kind = schema.field(name).type
    if output is not None and is_nested(kind) and getattr(kind, "list_size", None) != 1:
        is_one_class = output.labels == "class_index" and len(output.shape) == 1
        shape = () if is_one_class else output.shape
        return replace(mapping, spec=replace(mapping.spec, shape=shape, ragged=output.ragged))
    return mapping


def key_field(schema: pa.Schema, column: Any, argument: str) -> pa.Field:
    """Of a column by which rows are grouped or sorted."""
    name = column_name(column)
    if not isinstance(name, str):
        raise ArgumentError(f"`{argument}` must be one name, got {column!r}.")
    _kind(schema, name, argument)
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
    kinds = [_kind(schema, name, "label_cols") for name in columns]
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
