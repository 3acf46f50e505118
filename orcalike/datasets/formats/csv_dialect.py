"""How a delimited file is written, and how its lines are split into cells."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
from more_itertools import countable

from orcalike.datasets.formats import text
from orcalike.errors import ArgumentError

WHITESPACE = r"\s+"  # as pandas spells runs of spaces and tabs

# Python's parser splits at one character. This one can stand for others: no decoded text has it.
_STAND_IN = "\ud800"


class TooManyFields(csv.Error):
    """A line is past the limit of columns."""


@dataclass(frozen=True, kw_only=True)
class CsvOptions:
    """The arguments of `TabularDataset.from_delimited_files`."""

    separator: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    skip_lines: Sequence[int] = ()
    encoding: str | None = None
    decimal: str | None = None
    quote: str | None = "auto"
    multiline: bool | None = None
    null_values: tuple[str, ...] = ()
    bad_rows: str = "error"
    column_types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def __post_init__(self) -> None:
        choices = {
            "header": (None, True, False),
            "multiline": (None, True, False),
            "decimal": (None, ".", ","),
            "quote": ("auto", None, '"', "'"),
            "bad_rows": ("error", "skip", "pad"),
        }
        for name, allowed in choices.items():
            value = getattr(self, name)
            # By type too: pandas's `header=0` means the opposite of `False`.
            if not any(value == one and type(value) is type(one) for one in allowed):
                raise ArgumentError(f"`{name}` must be one of {allowed}, got {value!r}.")
        lines = self.skip_lines
        if not isinstance(lines, Sequence) or not all(type(n) is int and n for n in lines):
            raise ArgumentError(f"`skip_lines` must be a list such as [2, -1], got {lines!r}.")
        separator = self.separator
        is_plain = isinstance(separator, str) and re.fullmatch(r"\\|[^\r\n\"'\\]+", separator)
        if not is_plain and separator not in (None, WHITESPACE):
            raise ArgumentError(
                f"`separator` must be plain text such as ',' or '::', or r'{WHITESPACE}' for runs "
                f"of spaces and tabs; got {separator!r}."
            )


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How one delimited file is written, and where its rows start."""

    encoding: str
    separator: str
    quote: str | None
    backslashes: bool = False  # a quote inside quotes is written \" as Spark does, and not ""
    spaced: bool = False  # every separator is followed by spaces
    first_line: int = 1  # of the rows, counting from 1
    left_out: frozenset[int] = frozenset()  # lines that count as blank
    header: tuple[str, ...] | None = None
    names: tuple[str, ...] = ()
    sample: tuple[tuple[str, ...], ...] = ()  # rows that stand on one line
    quotes_fields: bool = False  # the sample shows that its writer knows when to quote
    doubt: str | None = None  # about where the table starts, to be warned of

    def split(self, lines: Iterable[str], *, strict: bool) -> Iterator[list[str]]:
        """Takes no more lines than the next row has."""
        csv.field_size_limit(max(csv.field_size_limit(), text.MAX_CHARACTERS))
        # For the parser a tab is a word between spaces, so that it can be put back inside quotes.
        real, seen = self.separator, _STAND_IN if len(self.separator) > 1 else self.separator
        real, seen = ("\t", f" {_STAND_IN} ") if real == WHITESPACE else (real, seen)
        last, starts_row = "", True

        def checked() -> Iterator[str]:
            nonlocal last, starts_row
            for last in lines:
                if starts_row and len(last) >= text.MAX_COLUMNS and self._is_too_wide(last):
                    raise TooManyFields
                starts_row = False
                yield last.replace(real, seen)

        for cells in csv.reader(
            checked(),
            delimiter=" " if self.is_aligned else seen,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.spaced or self.is_aligned,
            strict=strict,
        ):
            if self.is_aligned and cells[-1:] == [""] and last.rstrip("\r\n")[-1:] in " \t":
                cells.pop()
            if real != seen:
                cells = [x.replace(seen, real) for x in cells if x != _STAND_IN or real != "\t"]
            starts_row = True
            yield cells

    @property
    def is_aligned(self) -> bool:
        """Whether a run of separators counts as one."""
        return self.separator in (" ", WHITESPACE)

    @property
    def separator_pattern(self) -> str:
        runs = {" ": " +", WHITESPACE: "[ \t]+"}
        return runs.get(self.separator) or re.escape(self.separator) + " *" * self.spaced

    def is_unnamed(self, position: int) -> bool:
        return self.header is not None and not self.header[position].strip()

    def _is_too_wide(self, line: str) -> bool:
        plain = (
            re.sub(f"{self.quote}[^{self.quote}]*{self.quote}?", "", line) if self.quote else line
        )
        return (
            len(re.split(self.separator_pattern, plain, maxsplit=text.MAX_COLUMNS))
            > text.MAX_COLUMNS
        )


@dataclass(frozen=True)
class Record:
    """The cells of one row, and the lines that it spans."""

    first_line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def records_of(
    lines: list[str], dialect: Dialect, skipped: int = 0, *, is_a_guess: bool = False
) -> list[Record]:
    """Those that are not blank, up to the first that is malformed."""
    records: list[Record] = []
    counted, last = countable(lines), skipped
    try:
        for cells in dialect.split(counted, strict=False):
            record = Record(last + 1, last := skipped + counted.items_seen, cells)
            if any(map(str.strip, cells)):
                records.append(record)
    except csv.Error as error:  # reading the rows says what is wrong, and where
        if isinstance(error, TooManyFields) and not records and not is_a_guess:
            raise
    return records


def blanked(lines: list[str], first: int, left_out: frozenset[int]) -> list[str]:
    """Blank lines in place of those left out, so that all others keep their numbers."""
    return ["\r\n" if number in left_out else line for number, line in enumerate(lines, first)]
