"""Matches a table's columns to a model's inputs and outputs, from the schema alone."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from orcalike.checks import counted, listing, suggestion
from orcalike.errors import ArgumentError, DataError
from orcalike.feed.cells import read_cells
from orcalike.feed.column_types import Kind, conversion_hint, declared_type, kind_of
from orcalike.feed.filling import Fill, filled_schema
from orcalike.feed.slots import Binding, Slot
from orcalike.feed.source import TableSource
from orcalike.model.classes import Classes
from orcalike.model.signature import Port, Ports, Signature, layout_of

# A name; a list of names, or of lists of names; or either of those by input name.
ColumnChoice = str | Sequence[str | Sequence[str]] | Mapping[str, str | Sequence[str]]
Group = tuple[str, ...]

_ROWS_TO_LEARN_SHAPES = 100


class TextLabels(DataError):
    """Whoever has the rows can add the values seen."""

    column = ""


def bind_features(
    schema: pa.Schema,
    inputs: Ports,
    feature_cols: ColumnChoice | None,
    fills: Mapping[str, Fill] | None = None,
) -> Binding:
    schema = filled_schema(schema, fills or {})
    groups = _match(schema, inputs.items, feature_cols, "feature_cols", "features", "input")
    slots = []
    for port, columns in zip(inputs.items, groups, strict=True):
        for name in columns:
            _check_fits_input(schema.field(name), port)
        # NumPy and Arrow have no bfloat16; the model casts its input.
        dtype = "float32" if port.dtype == "bfloat16" else port.dtype
        slots.append(Slot(role="input", port=port, columns=columns, dtype=dtype))
    return Binding(_with_fills(slots, fills), (inputs.layout,))


def bind_all(
    schema: pa.Schema,
    signature: Signature,
    feature_cols: ColumnChoice | None,
    label_cols: ColumnChoice | None,
    weight_col: str | None,
    fills: Mapping[str, Fill] | None = None,
    classes: Mapping[str, Classes] | None = None,
) -> Binding:
    schema = filled_schema(schema, fills or {})
    features = bind_features(schema, signature.inputs, feature_cols)
    slots, layout = list(features.slots), list(features.layout)

    outputs = signature.outputs
    if not outputs.items:  # a model with no `call`: only its `train_step` knows the labels
        outputs = Ports((Port(name="label", dtype="float32", shape=(), labels="any"),), 0)
    labelled = [port for port in outputs.items if port.labels != "none"]
    by_default = _default_groups(schema, labelled, "label") is not None
    if signature.needs_labels or label_cols or (label_cols is None and by_default):
        groups = _match(schema, labelled, label_cols, "label_cols", "label", "output")
        numbers = {}
        for port, columns in zip(labelled, groups, strict=True):
            numbers[id(port)] = len(slots)
            if (own := (classes or {}).get(port.name)) is not None:
                slots.append(_class_slot(port, columns, own))
            else:
                slots.append(_label_slot(schema, port, columns, signature.needs_labels))
        layout.append(outputs.arrange([numbers.get(id(port)) for port in outputs.items]))

    if weight_col is not None:
        if not isinstance(weight_col, str):
            raise ArgumentError(f"`sample_weight_col` must be one name, got {weight_col!r}.")
        if _kind(schema, weight_col, "sample_weight_col") == "text":
            raise DataError(f"Column {weight_col!r} in `sample_weight_col` must hold numbers.")
        layout += [None] * (2 - len(layout)) + [len(slots)]
        port = Port(name="sample_weight", dtype="float32", shape=())
        slots.append(Slot(role="weight", port=port, columns=(weight_col,), dtype="float32"))
    return Binding(_with_fills(slots, fills), tuple(layout))


def infer_inputs(
    source: TableSource, feature_cols: ColumnChoice | None, fills: Mapping[str, Fill]
) -> tuple[Ports, dict[str, Group]]:
    """The inputs of a model that declares none, and the columns of each."""
    schema = filled_schema(source.schema, fills)
    if feature_cols is None and "features" not in schema.names:
        raise _no_default(schema, "feature_cols", "features", [], "input")
    chosen = _parse("features" if feature_cols is None else feature_cols, "feature_cols")
    structure: Any
    if isinstance(chosen, dict):
        groups, structure = chosen, dict.fromkeys(chosen, 0)
    elif not all(isinstance(item, str) for item in chosen):
        groups = {f"input_{number}": _group(item) for number, item in enumerate(chosen, 1)}
        structure = [0] * len(groups)
    elif len(chosen) > 1 and any(_kind(schema, name, "feature_cols") == "text" for name in chosen):
        groups, structure = {name: (name,) for name in chosen}, dict.fromkeys(chosen, 0)
    else:
        groups, structure = {"input": tuple(chosen)}, 0
    names = list(dict.fromkeys(name for columns in groups.values() for name in columns))
    if not names:
        raise ArgumentError("`feature_cols` is empty. Name at least one column.")
    kinds = {name: _kind(schema, name, "feature_cols") for name in names}

    head = source.head(names, _ROWS_TO_LEARN_SHAPES)
    if head.num_rows == 0:
        raise no_rows("data")
    ports = []
    for name, columns in groups.items():
        cells = [read_cells(column, head[column], fills.get(column)) for column in columns]
        shape = (cells[0].shape or (1,)) if len(cells) == 1 else (sum(c.width for c in cells),)
        ports.append(Port(name=name, dtype=_natural_dtype(kinds[c] for c in columns), shape=shape))
    return Ports(tuple(ports), layout_of(structure)), groups


def no_rows(argument: str) -> DataError:
    return DataError(
        f"`{argument}` has no rows. Check the path, filters and joins that produce it."
    )


def _match(
    schema: pa.Schema,
    ports: Sequence[Port],
    choice: ColumnChoice | None,
    argument: str,
    default: str,
    noun: str,
) -> list[Group]:
    """The columns of each port, in the order of `ports`."""
    names = [port.name for port in ports]
    if choice is None:
        groups = _default_groups(schema, ports, default)
        if groups is None:
            raise _no_default(schema, argument, default, names, noun)
    elif isinstance(chosen := _parse(choice, argument), dict):
        if set(chosen) != set(names):
            raise ArgumentError(
                f"`{argument}` has the keys {listing(chosen)}, but the model's {noun}s are "
                f"{listing(names)}."
            )
        groups = [chosen[name] for name in names]
    elif len(chosen) == len(names):
        groups = [_group(item) for item in (names if set(chosen) == set(names) else chosen)]
    elif len(names) == 1 and chosen:
        groups = [tuple(name for item in chosen for name in _group(item))]
    else:
        raise DataError(
            f"`{argument}` names {counted(len(chosen), 'column')} ({listing(chosen)}), but the "
            f"model has {counted(len(names), noun)} ({listing(names)}). Give one column for "
            f"each, or a dict from each {noun}'s name to its columns."
        )
    for columns in groups:
        for name in columns:
            _kind(schema, name, argument)
    return groups


def _default_groups(schema: pa.Schema, ports: Sequence[Port], default: str) -> list[Group] | None:
    if all(port.name in schema.names for port in ports):
        return [(port.name,) for port in ports]
    return [(default,)] if len(ports) == 1 and default in schema.names else None


def _no_default(
    schema: pa.Schema, argument: str, default: str, names: list[str], noun: str
) -> DataError:
    like_ports = f", nor columns named like the model's {noun}s ({listing(names)})" if names else ""
    return DataError(
        f"Say which columns to use with `{argument}=[...]`: the data has no column "
        f"{default!r}{like_ports}. Its columns are {listing(schema.names)}."
    )


def _parse(choice: Any, argument: str) -> list[Any] | dict[str, Group]:
    """A dict of groups, or a list of names and groups."""

    def item(value: Any) -> str | Group:
        if isinstance(value, str):
            return value
        names = tuple(value) if isinstance(value, list | tuple) else ()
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


def _kind(schema: pa.Schema, name: str, argument: str) -> Kind:
    """Checks that the column exists once and has a usable type."""
    check_exists(schema.names, name, argument)
    count = schema.names.count(name)
    if count > 1:
        raise DataError(f"The data has {count} columns named {name!r}. Drop or rename the others.")
    field = schema.field(name)
    kind = kind_of(field.type)
    if kind is None:
        raise DataError(
            f"Column {name!r} in `{argument}` has type {declared_type(field)}, which no tensor "
            f"can hold. {conversion_hint(field)}"
        )
    return kind


def _check_fits_input(field: pa.Field, port: Port) -> None:
    is_text = kind_of(field.type) == "text"
    if is_text == (port.dtype == "string"):
        return
    remedy = (
        "Cast the column to a number, or declare `keras.Input(..., dtype='string')` and follow "
        "it with a StringLookup or TextVectorization layer."
        if is_text
        else "Cast the column to string, or give the input a numeric dtype."
    )
    raise DataError(
        f"Column {field.name!r} has type {declared_type(field)}, but the model's input "
        f"{port.name!r} takes {port.dtype}. {remedy}"
    )


def _label_slot(schema: pa.Schema, port: Port, columns: Group, for_a_loss: bool) -> Slot:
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
    if dtype == "float32" and port.dtype == "float64":
        dtype = port.dtype
    return Slot(role="label", port=port, columns=columns, dtype=dtype)


def _class_slot(port: Port, columns: Group, classes: Classes) -> Slot:
    if len(columns) > 1:
        raise ArgumentError(
            f"With `classes`, one column holds a row's class; `label_cols` has {listing(columns)}."
        )
    dtype = "float32" if classes.one_hot or classes.threshold is not None else "int64"
    return Slot(role="label", port=port, columns=columns, dtype=dtype, classes=classes)


def _with_fills(slots: list[Slot], fills: Mapping[str, Fill] | None) -> tuple[Slot, ...]:
    return tuple(dataclasses.replace(slot, fills=fills or {}) for slot in slots)


def _natural_dtype(kinds: Iterable[Kind]) -> str:
    present = set(kinds)
    return "string" if "text" in present else "int64" if present == {"integer"} else "float32"
