"""Inputs that are made from other inputs: windows over a time series, and mixtures."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from numbers import Real
from typing import Any, Self

from orcalike.data.columns.series import Windowing
from orcalike.data.columns.types import column_name
from orcalike.data.sources.base import ProvidesSource, TableSource
from orcalike.data.sources.dispatch import as_source, is_named_table
from orcalike.data.sources.mixture import MixedSource, Proportions
from orcalike.errors import ArgumentError
from orcalike.utils.checks import check_int, check_optional_int, counted, type_name


class Derived(ProvidesSource):
    """An input that is made from `inputs`, each of which is read by itself."""

    inputs: list[Any]

    def with_inputs(self, change: Callable[[Any], Any]) -> Self:
        changed = copy.copy(self)
        changed.inputs = list(map(change, self.inputs))
        return changed


class Windows(Derived):
    """The forecasting examples of a table. Get them from `windows`, and pass them as `data`."""

    def __init__(self, data: Any, windowing: Windowing) -> None:
        self.inputs = [data]
        self.windowing = windowing

    def last(self) -> "Windows":
        """Leaves only the window that ends with each series' last row, for `predict`.

        Returns:
            An input whose prediction has a row for each series, with the forecast from its end.
        """
        return Windows(self.inputs[0], replace(self.windowing, only_last=True))

    def as_source(self) -> TableSource:
        source = copy.copy(_table(self.inputs[0], "data"))
        source.windowing = self.windowing
        return source

    def __repr__(self) -> str:
        own = self.windowing
        return f"<Windows of {counted(own.length, 'row')}, horizon {own.horizon}>"


class Mixture(Derived):
    """Several tables as one. Get it from `mix`, and pass it as `data`."""

    def __init__(self, inputs: Sequence[Any], proportions: Proportions) -> None:
        self.inputs = list(inputs)
        self._proportions = proportions

    def as_source(self) -> TableSource:
        tables = [_table(data, f"inputs[{number}]") for number, data in enumerate(self.inputs)]
        if any(table.own_columns != tables[0].own_columns for table in tables):
            raise ArgumentError(
                "`mix` takes tables, or else arrays that are all arranged alike, such as `(x, y)`."
            )
        return MixedSource(tables, self._proportions)

    def __repr__(self) -> str:
        shares = ", ".join(f"{float(weight):.3g}" for weight in self._proportions.weights)
        return f"<Mixture in the proportions {shares}>"


def windows(
    data: Any,
    length: int,
    horizon: int = 1,
    *,
    time_col: str,
    series_col: str | None = None,
    stride: int = 1,
) -> Windows:
    """Makes forecasting examples from a table with a row for each series and time.

    The feature columns of an example cover `length` consecutive rows of one series, and its label
    columns the next `horizon` rows. Each row is stored once. The table may be in any order.

    Args:
        data: A table of any kind.
        length: The number of rows that the model sees.
        horizon: The number of rows that it forecasts.
        time_col: A column of dates, timestamps or numbers. Within a series they must be evenly
            spaced, and none may be repeated or missing.
        series_col: The column that says which series a row belongs to. Without it, all rows are
            one series.
        stride: The number of rows from the start of one window to that of the next.

    Returns:
        An input for `fit`, `evaluate`, `predict` and `adapt`. `predict` returns the rows with which
        a window ends, each with the forecast of what follows it.

    Raises:
        ArgumentError: An argument has a value or a type that cannot be used.

    Example:
        >>> examples = windows(sales, 56, horizon=7, time_col="day", series_col="shop")
        >>> est.fit(examples, feature_cols=["sold", "price"], label_cols="sold")
        >>> est.predict(examples.last())
    """
    _table(data, "data")
    if not is_named_table(data):
        raise ArgumentError("`windows` needs a table with named columns. Pass a DataFrame.")
    windowing = Windowing(
        length=check_int("length", length),
        horizon=check_int("horizon", horizon),
        time_col=column_name(time_col),
        series_col=column_name(series_col),
        stride=check_int("stride", stride),
    )
    return Windows(data, windowing)


def mix(inputs: Sequence[Any], weights: Sequence[float], rows: int | None = None) -> Mixture:
    """Makes one input that draws its rows from several, in given proportions.

    The draws follow the estimator's seed. An input with too few rows is repeated. One with too many
    gives other rows in each epoch, until all have had their turn.

    Args:
        inputs: Tables of any kinds, which all have the columns that the model needs.
        weights: A positive number for each. Only their proportions matter.
        rows: The number of rows in an epoch. By default it is just large enough to hold every row
            of every input.

    Returns:
        An input for `fit`, `evaluate` and `adapt`.

    Raises:
        ArgumentError: An argument has a value or a type that cannot be used.

    Example:
        >>> est.fit(mix([this_week, archive], weights=[0.8, 0.2], rows=1_000_000))
    """
    if not isinstance(inputs, list | tuple) or not inputs:
        raise ArgumentError(f"`inputs` must be a list of tables, got a {type_name(inputs)}.")
    given = list(weights) if hasattr(weights, "__len__") else []
    if len(given) != len(inputs) or not all(
        isinstance(x, Real) and 0 < x < math.inf for x in given
    ):
        raise ArgumentError(
            f"`weights` must have a positive number for each of the {counted(len(inputs), 'input')}"
            f", got {weights!r}."
        )
    exact = [Fraction(str(float(weight))) for weight in given]  # as they were written
    shares = tuple(weight / sum(exact) for weight in exact)
    mixture = Mixture(inputs, Proportions(shares, check_optional_int("rows", rows)))
    mixture.as_source()
    return mixture


def _table(data: Any, argument: str) -> TableSource:
    source = None if isinstance(data, Derived) else as_source(data, argument)
    if not isinstance(source, TableSource):
        raise ArgumentError(
            f"`{argument}` is a {type_name(data)}, but it must be a table, such as a DataFrame."
        )
    return source
