"""Holds the tables of one call to the types of the columns that the model was trained on."""

from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from orcalike.cluster.spark import sessions as spark
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.forms import family_of
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.needed_columns import needed_columns
from orcalike.data.sources.rules import Rules
from orcalike.data.sources.transformed import TransformedSource
from orcalike.patches.spark import running_session


@dataclass
class TableColumns:
    """A fit sets the types anew, and its validation data follows. Only a time keeps its meaning.

    Attributes:
        conversions: By the table's argument, of its columns as they are after any transform.
    """

    rules: Rules
    known: RawColumns | None
    trains: bool
    conversions: dict[str, Conversion] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._forms = self.known.forms if self.known else {}
        self._zone = self.known.time_zone if self.known else None
        # A model may be loaded without its transform, or be given one, and then gets other columns.
        seen = self.known and self.known.transform
        if seen and self.rules.transform is None:
            self._forms = {n: form for n, form in self._forms.items() if n not in seen.made.names}
        elif not seen and self.rules.transform is not None:
            self._forms = {}

    def add(
        self, source: TableSource, argument: str, labelled: bool, *, on_invalid: str
    ) -> TableSource:
        """Returns the table as the transform leaves it."""
        conversion = replace(Conversion.of(source.schema), fills=self.rules.fills)
        if source.own_columns is None:
            conversion = self._as_in_training(conversion, source, argument)
        options: dict[str, Any] = {"labelled": labelled, "on_invalid": on_invalid}
        options["trains"] = self.trains and labelled and argument == "data"
        source = self.rules.applied_to(source, argument, conversion, self.known, **options)
        if isinstance(source, TransformedSource):
            conversion = _after(conversion, source)
        self.conversions[argument] = conversion
        return source

    def to_remember(
        self, source: TableSource, argument: str, features: list[str], labels: list[str] | None
    ) -> RawColumns:
        """`labels` is `None` for a call that reads none."""
        schema = self.conversions[argument].schema_of(source.schema)
        if isinstance(source, TransformedSource):
            raw = needed_columns(source, schema, features, labels or [])
        else:
            raw = RawColumns(pa.schema(map(schema.field, features)))
        times = pa.schema(x for x in map(schema.field, labels or ()) if _is_time(x.type))
        if labels is None and self.known is not None:
            times = self.known.label_times
        return replace(raw, label_times=times, time_zone=self._zone)

    def _as_in_training(
        self, conversion: Conversion, source: TableSource, argument: str
    ) -> Conversion:
        own = {one.name: one.type for one in conversion.with_fields(source.schema)}
        if self.trains and argument == "data":
            kept = {
                name: form
                for name, form in self._forms.items()
                if _is_time(form) and family_of(own.get(name, form)) in ("time", "text", "null")
            }
            self._forms = own | kept
        if any(map(_is_time, [*own.values(), *self._forms.values()])):
            self._choose_zone(source, is_anew=self.trains and argument == "data")
        if source.has_rows_now:
            forms = {name: x for name, x in self._forms.items() if own.get(name, x) != x}
        else:  # such as the arguments of a function, which may be of any type
            forms = own | self._forms
        return replace(conversion, forms=forms, zone=self._zone)

    def _choose_zone(self, source: TableSource, *, is_anew: bool) -> None:
        if is_anew or self._zone is None:
            self._zone = source.time_zone or self._zone
        session = running_session()
        if self._zone is None and session is not None:
            self._zone = spark.time_zone_of(session)


def _is_time(kind: pa.DataType) -> bool:
    """Also for a struct or a map that holds one."""
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind) or any(map(_is_time, inner))


def _after(conversion: Conversion, source: TransformedSource) -> Conversion:
    """A column that the transform replaces has been converted and filled on its way in."""
    made = source.transform.makes
    return replace(
        conversion,
        fills={name: x for name, x in conversion.fills.items() if name not in made},
        forms={name: x for name, x in conversion.forms.items() if name not in made},
        paths=Conversion.of(source.schema).paths,
    )
