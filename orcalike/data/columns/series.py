"""Finds the series of a table that is sorted by series and time, and checks their times."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orcalike.data.columns.flat_values import as_one_array, offsets_of
from orcalike.data.columns.lists import Lists
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.types import declared_type, is_time, kind_of
from orcalike.errors import DataError

_GAP = 1.5  # times a series' shortest step; months, and days with a change of clocks, differ less


@dataclass(frozen=True, kw_only=True)
class Windowing:
    """The arguments of `datasets.windows`, checked.

    Attributes:
        only_last: Whether `predict` leaves out all windows but each series' last.
    """

    length: int
    horizon: int
    time_col: str
    series_col: str | None
    stride: int
    only_last: bool = False

    @property
    def lists(self) -> Lists:
        return Lists(self.length, self.horizon)

    @property
    def keys(self) -> dict[str, str]:
        """The columns that order the rows, by their arguments."""
        series = {} if self.series_col is None else {"series_col": self.series_col}
        return {**series, "time_col": self.time_col}

    def examples(
        self, read: Callable[[np.ndarray], pa.Table], starts: np.ndarray, binding: Binding
    ) -> pa.Table:
        """The packed windows that begin at these rows. `read` gives packed rows by number."""
        has_labels = any(mapping.role != "input" for mapping in binding.mappings)
        inputs = read((starts[:, None] + np.arange(self.length)).ravel())
        ahead = (starts[:, None] + self.length + np.arange(self.horizon)).ravel()
        labels = read(ahead) if has_labels else inputs
        arrays = []
        for number, mapping in enumerate(binding.mappings):
            rows = as_one_array((inputs if mapping.role == "input" else labels).column(number))
            each = len(rows) // len(starts)
            if mapping.row_spec is None:
                arrays.append(rows.take(np.arange(each - 1, len(rows), each)))
            else:
                size = each * rows.type.list_size
                arrays.append(pa.FixedSizeListArray.from_arrays(rows.flatten(), size))
        return pa.table(arrays, inputs.column_names[: len(arrays)])


def check_is_time(field: pa.Field) -> None:
    if kind_of(field.type) == "text" or pa.types.is_boolean(field.type):
        raise DataError(
            f"Column {field.name!r} in `time_col` has type {declared_type(field)}. Cast it to a "
            "date, a timestamp or a number."
        )


def steps_of(times: pa.Array, sizes: np.ndarray) -> pa.Table:
    """For runs of rows of these sizes, the times at both ends of their shortest and longest step.

    A run of one row has no step, and is left out.
    """
    firsts = offsets_of(sizes)[:-1]
    is_step = np.ones(len(times), bool)
    is_step[firsts] = False
    ends = np.flatnonzero(is_step)
    runs = np.arange(len(sizes)).repeat(sizes - 1)
    order = np.lexsort([np.diff(_as_numbers(times))[ends - 1], runs])
    bounds = offsets_of(sizes - 1)
    chosen = order[np.stack([bounds[:-1], bounds[1:] - 1], axis=1)[sizes > 1].ravel()]
    ends = ends[chosen]
    return pa.table({"run": runs[chosen], "from": times.take(ends - 1), "to": times.take(ends)})


def check_steps(steps: pa.Table, keys: pa.Array | None, windowing: Windowing) -> None:
    """The `run` of each step is the number of its series."""
    series = steps["run"].to_numpy()
    lengths = _as_numbers(as_one_array(steps["to"])) - _as_numbers(as_one_array(steps["from"]))
    shortest = np.full(series.max(initial=0) + 1, np.inf)
    np.minimum.at(shortest, series, lengths)
    column = f"Column {windowing.time_col!r}"

    def described(number: int) -> tuple[str, object, object]:
        where = "" if keys is None else f" in the series {keys[series[number]].as_py()!r}"
        return where, steps["from"][number].as_py(), steps["to"][number].as_py()

    for number in np.flatnonzero(lengths == 0)[:1]:
        where, time, _ = described(number)
        other = "" if windowing.series_col else ", or name the column of the series in `series_col`"
        raise DataError(
            f"{column} has the time {time} more than once{where}. Keep one row for each "
            f"time{other}."
        )
    for number in np.flatnonzero(lengths > _GAP * shortest[series])[:1]:
        where, before, after = described(number)
        raise DataError(
            f"{column} lacks the times between {before} and {after}{where}, whose other rows are "
            "closer together. Add the missing rows. If gaps are meant, as with working days, "
            "number the rows of each series and pass that column as `time_col`."
        )


def _as_numbers(times: pa.Array) -> np.ndarray:
    if is_time(times.type):
        times = times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
    return times.cast(pa.int64() if pa.types.is_integer(times.type) else pa.float64()).to_numpy()
