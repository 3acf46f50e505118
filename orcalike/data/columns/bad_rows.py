"""Finds the rows on which some work fails: to name the first of them, or to go on without them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from orcalike.data.columns.forms import may_blame_a_row
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.row_text import packed_row_text, row_text
from orcalike.errors import DataError, UserCodeError, append_to, set_fault
from orcalike.utils.checks import is_instance

T = TypeVar("T")
# Gets a table and the error that it has caused, and marks rows that are certainly at fault.
Finder = Callable[[pa.Table, Exception], np.ndarray]


@dataclass(frozen=True)
class BadRow:
    """A row as it was seen, with only the columns that the work needed.

    Attributes:
        argument: That it is from, if that is known.
        binding: By which it has been packed, if it has.
    """

    values: pa.Table
    argument: str | None = None
    binding: Binding | None = None

    @property
    def is_list(self) -> bool:
        """Whether it is a group or a window, and so no one row of the user's table."""
        return self.binding is not None and any(one.row_spec for one in self.binding.mappings)

    @property
    def text(self) -> str:
        if self.binding is None:
            return f"The row at fault has {row_text(self.values)}."
        noun = "group or window" if self.is_list else "row"
        return f"The {noun} at fault has {packed_row_text(self.values, self.binding)}."


def is_of_rows(error: BaseException) -> bool:
    """Whether other rows might not have caused it."""
    is_refusal = is_instance(error, "tensorflow", "errors.InvalidArgumentError")
    return (is_refusal or isinstance(error, DataError | UserCodeError)) and may_blame_a_row(error)


@contextlib.contextmanager
def blaming_a_row(
    table: pa.Table, retry: Callable[[slice], object], argument: str | None = None
) -> Iterator[None]:
    """An error in the block gets the first row that causes it. `retry` repeats it on some rows."""
    try:
        yield
    except Exception as error:
        found = _first_cause(error, retry, len(table)) if is_of_rows(error) else None
        if found is None:
            raise
        number, alone = found
        # Our own checks say more about many rows, and a user's function about that one.
        shown = error if isinstance(error, DataError) else alone
        row = BadRow(table.take([number]), argument)
        set_fault(shown, row)
        append_to(shown, row.text)
        if shown is error:
            raise
        raise shown from shown.__cause__


def _first_cause(
    error: Exception, retry: Callable[[slice], object], rows: int
) -> tuple[int, Exception] | None:
    """Returns `None` if rows fail only together, or if all seem to fail."""

    def failure(part: range) -> Exception | None:
        try:
            retry(slice(part.start, part.stop))
        except Exception as again:
            return again
        return None

    sample = np.unique(np.linspace(0, rows - 1, 5).astype(int)).tolist()
    if rows > 2 and all(failure(range(row, row + 1)) for row in sample):
        return None
    is_bad: Any = getattr(error, "bad_rows", None)
    if np.shape(is_bad) == (rows,) and is_bad.any():
        return int(is_bad.argmax()), error
    part = range(rows)
    while len(part) > 1:
        middle = len(part) // 2
        tried = ((half, failure(half)) for half in (part[:middle], part[middle:]))
        failed = [(half, again) for half, again in tried if again is not None]
        if not failed:
            return None
        # A table may have several faults, and the row must be one that the message is about.
        alike = [x for x in failed if isinstance(error, DataError) and str(x[1]) == str(error)]
        part, error = (alike or failed)[0]
    return (part.start, error) if part else None


def where_possible(
    work: Callable[[pa.Table], T], find: Finder | None, table: pa.Table, numbers: np.ndarray
) -> Iterator[tuple[np.ndarray, T]]:
    """The results for the rows on which `work` succeeds, in their order and with their numbers.

    What neither the error nor `find` can place is found by halving.
    """
    while table.num_rows:
        try:
            result = work(table)
        except Exception as error:
            if not is_of_rows(error):
                raise
            if table.num_rows == 1:
                return
            is_bad: Any = getattr(error, "bad_rows", None)
            if find is not None and np.shape(is_bad) != numbers.shape:
                with contextlib.suppress(Exception):  # as for a model that cannot be traced
                    is_bad = find(table, error)
        else:
            yield numbers, result
            return
        if np.shape(is_bad) != numbers.shape or not is_bad.any():
            middle = table.num_rows // 2
            yield from where_possible(work, None, table[:middle], numbers[:middle])
            yield from where_possible(work, None, table[middle:], numbers[middle:])
            return
        table = table.filter(~is_bad)
        numbers = numbers[~is_bad]


def usable_head(work: Callable[[pa.Table], object], head: pa.Table) -> pa.Table:
    """For learning shapes from. Where no row is usable all stay, so that the work says why."""
    usable = [numbers for numbers, _ in where_possible(work, None, head, np.arange(len(head)))]
    return head.take(np.concatenate(usable)) if usable else head
