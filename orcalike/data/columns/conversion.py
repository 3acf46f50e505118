"""The one way from a source's column to the values that a transform or a tensor gets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import FlatValues, as_one_array, read_flat_values
from orcalike.data.columns.forms import family_of, in_form
from orcalike.data.columns.missing_values import Fill, filled_schema
from orcalike.data.columns.types import declared_type, is_vector

Path = tuple[str, ...]


@dataclass(frozen=True)
class Conversion:
    """Finds a column, gives it the type that it had in training, and fills it.

    Attributes:
        forms: The types in training, of the columns that may come with others.
        zone: The time zone of a timestamp that has none.
        paths: Of the fields of structs, by names such as `user.age`.
    """

    fills: Mapping[str, Fill] = field(default_factory=dict)
    forms: Mapping[str, pa.DataType] = field(default_factory=dict)
    zone: str | None = None
    paths: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, schema: pa.Schema) -> "Conversion":
        """For columns that stay as they are. A column's own name comes before a field's."""
        taken = set(schema.names)
        paths = {".".join(path): path for path, _ in _fields_in(schema, ()) if len(path) > 1}
        return cls(paths={name: path for name, path in paths.items() if name not in taken})

    def with_fields(self, schema: pa.Schema) -> pa.Schema:
        inner = [
            pa.field(name, kind)
            for path, kind in (_fields_in(schema, ()) if self.paths else ())
            if self.paths.get(name := ".".join(path)) == path
        ]
        return pa.schema([*schema, *inner])

    def schema_of(self, schema: pa.Schema) -> pa.Schema:
        """The columns that there are to choose from. A number keeps the type that it came with."""
        fields = [
            pa.field(one.name, self.forms[one.name]) if self._takes_its_form(one) else one
            for one in self.with_fields(schema)
        ]
        return filled_schema(pa.schema(fields), self.fills)

    def may_refuse(self, given: pa.Field) -> bool:
        """Whether only its values can show that it is the same column as in training."""
        if given.name not in self.forms:
            return False
        families = family_of(given.type), family_of(self.forms[given.name])
        return families[0] != families[1] and "null" not in families

    def roots(self, names: Iterable[str]) -> list[str]:
        """The source's own columns that hold these."""
        return list(dict.fromkeys(map(self.root, names)))

    def root(self, name: str) -> str:
        return self.paths.get(name, (name,))[0]

    def only(self, names: Sequence[str]) -> "Conversion":
        forms = {name: self.forms[name] for name in names if name in self.forms}
        return replace(
            self,
            forms=forms,
            zone=self.zone if forms else None,
            paths={name: self.paths[name] for name in names if name in self.paths},
        )

    def column(self, table: pa.Table, name: str, *, exactly: bool = False) -> pa.Array:
        """It is not yet filled. A transform needs its type `exactly`, and a tensor does not."""
        root, *steps = self.paths.get(name, (name,))
        array = as_one_array(table[root])
        for step in steps:  # which a block of dicts may lack
            is_there = pa.types.is_struct(array.type) and step in array.type.names
            array = pc.struct_field(array, [step]) if is_there else pa.nulls(len(array))
        if name not in self.forms:
            return array
        return in_form(name, array, self.forms[name], self.zone, exactly=exactly)

    def flat_values(self, table: pa.Table, name: str) -> FlatValues:
        return read_flat_values(name, self.column(table, name), self.fills.get(name))

    def _takes_its_form(self, given: pa.Field) -> bool:
        if given.name not in self.forms:
            return False
        family = family_of(self.forms[given.name])
        is_unreadable = pa.types.is_null(given.type) and declared_type(given) not in (
            "null",
            "void",
        )
        is_other = family in ("time", "duration") or family != family_of(given.type)
        return family != "null" and is_other and not is_unreadable


def _fields_in(fields: Iterable[pa.Field], above: Path) -> Iterator[tuple[Path, pa.DataType]]:
    for one in fields:
        yield (path := (*above, one.name)), one.type
        if pa.types.is_struct(one.type) and not is_vector(one.type):
            yield from _fields_in(one.type, path)
