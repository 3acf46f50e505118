"""Tables for notebooks and terminals. Every value is shown as text, never as markup."""

import html
from collections.abc import Iterable, Mapping, Sequence

_LONGEST_CELL = 100


def card(title: str, facts: Mapping[str, object]) -> str:
    return f"<div><b>{html.escape(title)}</b>{table((), facts.items())}</div>"


def table(header: Sequence[object], rows: Iterable[Iterable[object]]) -> str:
    import pandas as pd

    cells = [list(map(_text, row)) for row in rows]
    frame = pd.DataFrame(cells, columns=list(map(_text, header)) or None)
    # Jupyter typesets what stands between two dollar signs in one piece of text.
    return frame.to_html(header=bool(header), index=False, border=0).replace("$", "<span>$</span>")


def plain_table(header: Sequence[object], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(map(_text, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={_text(value)}" for name, value in values.items())


def _text(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    text = text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 1] + "…"
    return "".join(letter if letter.isprintable() else " " for letter in text)
