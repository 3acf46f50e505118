"""Learns the Arrow type of JSON values from all of them, and converts them to it."""

import reprlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from orcalike.datasets.formats.records import as_text

_FEW_KEYS = 1000
_MAX_KEYS_PER_VALUE = 100  # past `_FEW_KEYS`, since every object gets a cell for every key
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


@dataclass(slots=True)
class Shape:
    """What has been seen in one place of the rows: in a column, a field or the lists there."""

    counts: dict[type, int] = field(default_factory=dict)
    examples: dict[type, str] = field(default_factory=dict)
    fields: dict[str, "Shape"] = field(default_factory=dict)
    items: "Shape | None" = None
    members: int = 0  # of all objects here
    largest_integer: int = 0

    def add(self, values: list[Any]) -> None:
        by_kind: dict[type, list[Any]] = defaultdict(list)
        if len(set(map(type, values))) == 1:
            by_kind[type(values[0])] = values
        else:
            for value in values:
                by_kind[type(value)].append(value)
        by_kind.pop(type(None), None)
        for kind, own in by_kind.items():
            self.counts[kind] = self.counts.get(kind, 0) + len(own)
            if kind not in self.examples:
                self.examples[kind] = reprlib.repr(own[0])
        if integers := by_kind.get(int):
            self.largest_integer = max(self.largest_integer, max(integers), ~min(integers))
        if list in by_kind:
            self.items = self.items or Shape()
            self.items.add([item for items in by_kind[list] for item in items])
        if dict in by_kind:
            self._add_objects(by_kind[dict])

    def _add_objects(self, objects: list[dict[str, Any]]) -> None:
        members = defaultdict(list)
        for one in objects:
            for name, value in one.items():
                members[name].append(value)
        for name, own in members.items():
            self.members += len(own)
            if name not in self.fields:
                self.fields[name] = Shape()
            self.fields[name].add(own)

    def merge(self, later: "Shape") -> None:
        """It takes over parts of `later`, which must not be used afterwards."""
        for kind, count in later.counts.items():
            self.counts[kind] = self.counts.get(kind, 0) + count
        self.examples = later.examples | self.examples
        self.members += later.members
        self.largest_integer = max(self.largest_integer, later.largest_integer)
        for name, shape in later.fields.items():
            if (own := self.fields.setdefault(name, shape)) is not shape:
                own.merge(shape)
        if self.items is not None and later.items is not None:
            self.items.merge(later.items)
        self.items = self.items or later.items

    @property
    def is_mixed(self) -> bool:
        """Whether no type but text can hold all of its values exactly."""
        if self.counts.keys() == {int, float}:
            return self.largest_integer > 2**53
        return len(self.counts) > 1 or self.largest_integer >= 2**63

    @property
    def is_text(self) -> bool:
        """Whether it is text, such as titles, of which some may be written as numbers."""
        return str in self.counts and self.counts.keys() <= _SCALARS.keys()

    @property
    def is_keyed_by_data(self) -> bool:
        """Whether its objects are maps, such as from ids to scores, and not records."""
        keys = len(self.fields)
        return keys > _FEW_KEYS and keys * self.counts[dict] > _MAX_KEYS_PER_VALUE * self.members

    def places(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Shape"]]:
        """Itself and all below it that will have a type of their own."""
        yield path, self
        if not self.is_mixed:
            for name, shape in self.fields.items():
                yield from shape.places((*path, name))
            if self.items is not None:
                yield from self.items.places(path)

    def arrow_type(self) -> pa.DataType:
        if self.is_mixed:
            return pa.string()
        if dict in self.counts:
            return pa.struct({name: shape.arrow_type() for name, shape in self.fields.items()})
        if self.items is not None:
            return pa.list_(self.items.arrow_type())
        return next((_SCALARS[x] for x in (float, int, str, bool) if x in self.counts), pa.null())


def with_text(value: Any, kind: pa.DataType) -> Any:
    """The value with text in each place where the type has it."""
    if pa.types.is_struct(kind) and isinstance(value, dict):
        return {one.name: with_text(value.get(one.name), one.type) for one in kind}
    if pa.types.is_list(kind) and isinstance(value, list):
        return [with_text(item, kind.value_type) for item in value]
    return as_text(value) if pa.types.is_string(kind) else value
