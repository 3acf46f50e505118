"""Tables for notebooks and terminals. Every value is shown as text, never as markup."""

import html
from collections.abc import Iterable, Mapping, Sequence

_LONGEST_CELL = 100
_LEFT = 'style="text-align:left"'


def card(title: str, facts: Mapping[str, object]) -> str:
    rows = (f"<tr>{_cell('th', name)}{_cell('td', value)}</tr>" for name, value in facts.items())
    return f"<div><b>{html.escape(title)}</b><table>{''.join(rows)}</table></div>"


def table(header: Sequence[object], rows: Iterable[Iterable[object]]) -> str:
    head = "".join(_cell("th", name) for name in header)
    body = "".join(f"<tr>{''.join(_cell('td', value) for value in row)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def plain_table(header: Sequence[object], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(map(_text, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={_text(value)}" for name, value in values.items())


def _cell(tag: str, value: object) -> str:
    # Jupyter typesets what stands between two dollar signs in one piece of text.
    return f"<{tag} {_LEFT}>{html.escape(_text(value)).replace('$', '<span>$</span>')}</{tag}>"


def _text(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    text = text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 1] + "…"
    return "".join(letter if letter.isprintable() else " " for letter in text)
