"""Works out where the table of a delimited file starts, below any titles, and names its columns."""

import collections
import itertools
import re
from collections.abc import Iterable

from orcalike.datasets.formats.csv_dialect import CsvOptions, Record
from orcalike.datasets.formats.csv_types import is_number, is_word
from orcalike.errors import DataError
from orcalike.io.files import File

_CELLS_TO_KNOW_NUMBERS, _FEWEST_ROWS = 20_000, 3


def count_titles(records: list[Record], options: CsvOptions) -> tuple[int, str | None]:
    """The number of records above the table, and any doubt about it.

    `header=True` and `header=False` give way only to a line that cannot be the header, or a row.
    """
    if options.skip_rows is not None:
        return 0, None
    width, has_header = usual_width(records), options.header is not False
    if not has_header:
        count = 0 if options.bad_rows == "pad" else _titles_above_rows(records, width)
    elif count := _titles_above_a_header(records, width):
        return _confirmed(records, count, width, is_header_given=bool(options.header))
    first, *rest = records[count:]
    doubts = _may_be_a_title(first, rest, width, is_header=has_header)
    return count, _kept(first, first.last_line) if doubts else None


def check_is_header(file: File, first: Record, body: list[Record]) -> None:
    if _looks_like_data(first, body):
        above = f", skip_rows={first.first_line - 1}" * (first.first_line > 1)
        raise DataError(
            f"{file}, line {first.first_line}: {str(first.cells[:6])[:200]} looks like a row of "
            "data, not like column names. Pass `header=False` if the file has no header, or "
            f"`header=True{above}` if these are the names; `skip_rows` says how many lines stand "
            "above the table."
        )


def usual_width(records: list[Record]) -> int:
    widths = collections.Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width))


def width_without_header(records: list[Record]) -> int:
    """The first row's, unless it is a short row."""
    first = len(records[0].cells)
    longer = sum(any(map(str.strip, record.cells[first:])) for record in records)
    return usual_width(records) if longer > len(records) / 2 else first


def numeric_columns(records: list[Record]) -> list[int]:
    numbers: collections.Counter[int] = collections.Counter()
    rows = _CELLS_TO_KNOW_NUMBERS // len(records[-1].cells) if records else 0
    for record in records[: max(rows, _FEWEST_ROWS)]:
        for position, cell in enumerate(record.cells):
            if cell.strip():
                numbers[position] += 1 if is_number(cell) else -1
    return [position for position, balance in numbers.items() if balance > 0]


def distinct_names(cells: Iterable[str]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    copies: dict[str, int] = {}
    for position, cell in enumerate(cells, start=1):
        name = base = cell.strip() or f"column_{position}"
        while name in names:
            copies[base] = copies.get(base, 1) + 1
            name = f"{base}_{copies[base]}"
        names[name] = None
    return tuple(names)


def _confirmed(
    records: list[Record], count: int, width: int, *, is_header_given: bool
) -> tuple[int, str | None]:
    """What looks like a title may be a header with empty names, such as `text,,`."""
    title, first, *rest = records[count - 1 :]
    if _are_names(first, rest):
        return count, None
    is_apart = _stands_apart(title, first)
    if not is_header_given:
        doubt = "this is skipped as a title. If it is the header, pass `header=True`."
        is_plain = is_apart or len(title.cells) != width
        return count, None if is_plain else f"line {title.first_line}: {doubt}"
    is_data = _looks_like_data(first, rest)
    fewest = width - is_data  # R leaves the column of row names out of its header
    start = next((n for n in range(count) if len(records[n].cells) >= fewest), count)
    doubts = start < count and (is_apart or not is_data)
    return start, _kept(records[start], first.first_line - 1) if doubts else None


def _kept(record: Record, skip_rows: int) -> str:
    return (
        f"line {record.first_line}: this is read as a part of the table. If it is a title, pass "
        f"`skip_rows={skip_rows}`, and otherwise `skip_rows={record.first_line - 1}`."
    )


def _may_be_a_title(first: Record, rest: list[Record], width: int, *, is_header: bool) -> bool:
    if not rest or not is_word(first.cells[0]):
        return False
    if width == 1:  # so only an empty line can show it
        gaps = [_stands_apart(*pair) for pair in itertools.pairwise([first, *rest])]
        return len(gaps) > 1 and gaps[0] and not any(gaps[1:])
    return not is_header and first.filled == 1 < min(x.filled for x in rest) and width > 2


def _titles_above_rows(records: list[Record], width: int) -> int:
    def is_title(record: Record) -> bool:
        return len(record.cells) <= width // 2 and not any(map(is_number, record.cells))

    return len(list(itertools.takewhile(is_title, records)))


def _titles_above_a_header(records: list[Record], width: int) -> int:
    """Leading lines that fill far fewer cells than the table, or stand apart from it."""
    # The fullest, since rows may have empty cells and a header has none.
    usual = sorted(record.filled for record in records)[len(records) * 3 // 4]
    for count, (first, second) in enumerate(itertools.pairwise(records)):
        names_an_index = len(first.cells) == width == 2 and not first.cells[0].strip()
        if first.filled < usual and first.filled <= max(usual // 2, 1) and not names_an_index:
            continue
        is_set_off = _stands_apart(first, second) or len(first.cells) != width
        if len(second.cells) != width or not is_set_off:
            return count
        numeric = numeric_columns(records[count + 2 :])
        if not numeric or any(is_number(second.cells[n]) for n in numeric if n < width):
            return count
    return len(records) - 1


def _stands_apart(first: Record, second: Record) -> bool:
    return second.first_line > first.last_line + 1


def _above_numbers(record: Record, body: list[Record]) -> list[str]:
    cells = [cell.strip() for cell in record.cells]
    return [cells[n] for n in numeric_columns(body) if n < len(cells) and cells[n]]


def _are_names(record: Record, body: list[Record]) -> bool:
    """Whether it cannot be a row: it has words, or years in order, above columns of numbers."""
    cells = _above_numbers(record, body)
    years = [int(cell) for cell in cells if re.fullmatch("(19|20)[0-9][0-9]", cell)]
    if len(years) > 2 and years == list(range(years[0], years[0] + len(years))):
        return True
    return any(map(is_word, cells)) and not any(map(is_number, cells))


def _looks_like_data(first: Record, body: list[Record]) -> bool:
    if numeric := _above_numbers(first, body or [first]):
        counts_up = len(numeric) > 1 and numeric == [str(n) for n in range(len(numeric))]  # pandas
        return all(map(is_number, numeric)) and not counts_up
    # In a table of text, a row gives itself away by a value that its column repeats.
    others = [row.cells for row in body if row.cells != first.cells]
    return any(
        cell and sum(cells[n : n + 1] == [cell] for cells in others) > 1
        for n, cell in enumerate(map(str.strip, first.cells))
    )
