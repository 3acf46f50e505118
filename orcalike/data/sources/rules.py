"""What an estimator does to every table that it is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from orcalike.data.columns.binding import check_all_exist
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.missing_values import Fill, checked_fills
from orcalike.data.columns.padding import Padding, checked_paddings
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.transform import Transform, options_of
from orcalike.data.sources.transformed import TransformedSource
from orcalike.errors import DataError, ModelError, UserCodeError, warn
from orcalike.model.classes import ClassNames, checked_names
from orcalike.shipping.serialization import serialize
from orcalike.utils.checks import check_function, function_name


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The `classes`, `fill_nulls`, `padding` and `transform` of an estimator, checked."""

    classes: ClassNames | None = None
    fills: dict[str, Fill] = field(default_factory=dict)
    paddings: dict[str, Padding] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None

    @classmethod
    def checked(cls, classes: Any, fill_nulls: Any, padding: Any, transform: Any) -> "Rules":
        if transform is not None:
            check_function(transform, "transform", "batch", by_name=options_of(transform))
        return cls(
            classes=checked_names(classes),
            fills=checked_fills(fill_nulls),
            paddings=checked_paddings(padding),
            transform=transform,
        )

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
        may_be_invalid: bool,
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
        if source.has_rows_now:
            try:
                return TransformedSource.tried(source, transform, argument, trains=trains)
            except (DataError, UserCodeError) as error:
                if known is not None and not labelled:
                    names = conversion.with_fields(source.schema).names
                    check_all_exist(names, known.required, "transform")
                is_of_rows = isinstance(error, UserCodeError) or error.bad_rows is not None
                if not may_be_invalid or known is None or not is_of_rows:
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
