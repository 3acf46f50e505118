"""What an estimator does to every table that it is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from orcalike.data.columns.missing_values import Fill, checked_fills
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.dispatch import Source, as_source
from orcalike.data.sources.transform import TransformedSource
from orcalike.model.classes import ClassNames, checked_names
from orcalike.utils.checks import check_function, function_name


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The `classes`, `fill_nulls` and `transform` of an estimator, checked."""

    classes: ClassNames | None = None
    fills: dict[str, Fill] = field(default_factory=dict)
    transform: Callable[[Any], Any] | None = None

    @classmethod
    def checked(cls, classes: Any, fill_nulls: Any, transform: Any) -> "Rules":
        if transform is not None:
            check_function(transform, "transform", "batch")
        fills = checked_fills(fill_nulls)
        return cls(classes=checked_names(classes), fills=fills, transform=transform)

    @property
    def transform_name(self) -> str | None:
        return function_name(self.transform)

    def fills_for(self, source: TableSource) -> dict[str, Fill]:
        """A column that the transform replaces has been filled on its way in."""
        made = source.made if isinstance(source, TransformedSource) else ()
        return {name: value for name, value in self.fills.items() if name not in made}

    def source_of(self, data: Any, argument: str, max_rows: int | None = None) -> Source:
        """Arrays and creators have no named columns: they are what the model takes."""
        source = as_source(data, argument)
        if not isinstance(source, TableSource):
            return source
        source = source if max_rows is None else source.first(max_rows)
        if self.transform and source.own_columns is None:
            return TransformedSource(source, self.transform, self.fills, argument)
        return source
