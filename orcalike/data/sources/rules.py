"""What an estimator does to every table that it is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.missing_values import STATISTICS, Fill, checked_fills
from orcalike.data.columns.names import check_all_exist
from orcalike.data.columns.padding import Padding, checked_paddings
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.transform import Transform, options_of
from orcalike.data.sources.transformed import TransformedSource
from orcalike.errors import DataError, ModelError, UserCodeError, warn
from orcalike.model.classes import ClassNames, checked_names
from orcalike.shipping.serialization import serialize
from orcalike.utils.checks import check_choice, check_function, function_name

MissingLabels = Literal["raise", "ignore"]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """An estimator's `classes`, `fill_nulls`, `padding`, `transform` and `missing_labels`, checked.

    Attributes:
        statistics: The columns whose fill was given as `"mean"` or `"median"`. In `fills`, a fit
            replaces that word with the number.
    """

    classes: ClassNames | None = None
    fills: dict[str, Fill] = field(default_factory=dict)
    paddings: dict[str, Padding] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None
    missing_labels: MissingLabels = "raise"
    statistics: dict[str, Fill] = field(default_factory=dict)

    @classmethod
    def checked(
        cls, classes: Any, fill_nulls: Any, padding: Any, transform: Any, missing_labels: Any
    ) -> "Rules":
        if transform is not None:
            check_function(transform, "transform", "batch", by_name=options_of(transform))
        fills = checked_fills(fill_nulls)
        return cls(
            classes=checked_names(classes),
            fills=fills,
            paddings=checked_paddings(padding),
            transform=transform,
            missing_labels=check_choice("missing_labels", missing_labels, ("raise", "ignore")),
            statistics={name: fill for name, fill in fills.items() if fill in STATISTICS},
        )

    def with_fills(self, learned: dict[str, Fill]) -> "Rules":
        return replace(self, fills=self.fills | learned)

    def with_statistics_of(self, notes: Mapping[str, Any]) -> "Rules":
        """For a loaded model: knows again which of its saved fills were learned."""
        saved = notes.get("fill_statistics", {}).items()
        kept = {x: kind for x, kind in saved if self.fills.get(x) == notes["fill_nulls"][x]}
        return replace(self, statistics=kept | self.statistics)

    @property
    def transform_name(self) -> str | None:
        return function_name(self.transform)

    def applied_to(
        self,
        source: TableSource,
        argument: str,
        conversion: Conversion,
        known: RawColumns | None,
        *,
        labelled: bool,
        on_invalid: str,
        trains: bool,
    ) -> TableSource:
        """Arrays have no named columns: they are what the model takes."""
        if self.transform is None or source.own_columns is not None:
            return source
        known = known if known is not None and known.transform is not None else None
        code = serialize(self.transform, {"transform": self.transform})
        transform = Transform(
            code=code, conversion=conversion, options=tuple(options_of(self.transform))
        )
        if known is not None and not labelled:
            transform = transform.without_labels(known)
        skips = on_invalid == "skip"
        if source.has_rows_now:
            try:
                return TransformedSource.tried(
                    source, transform, argument, trains=trains, skips=skips
                )
            except (DataError, UserCodeError) as error:
                if known is not None and not labelled:
                    names = conversion.with_fields(source.schema).names
                    check_all_exist(names, known.required, "transform")
                is_of_rows = isinstance(error, UserCodeError) or error.bad_rows is not None
                if on_invalid != "null" or known is None or not is_of_rows:
                    raise
                warn(f"{error}\nThat was on the first rows. Each row that it fails on gets a null.")
        if known is None:
            raise unknown_transform_columns()
        return TransformedSource.as_in_training(source, transform, known)


def unknown_transform_columns() -> ModelError:
    return ModelError(
        "The estimator does not know yet which columns its `transform` reads. Show it a table "
        "first, with `fit(table, epochs=0)`."
    )
