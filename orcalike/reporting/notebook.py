"""Progress in a notebook: one output that is redrawn, with a bar and the loss curve.

It is plain HTML and SVG, so it needs no widgets, and stays in the saved notebook.
"""

import html
import math
import sys
import time
from typing import Any

from orcalike.protocol.events import Progress

_REDRAW_EVERY_S = 0.3
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM, _RIGHT = 460, 170, 56, 10, 24, 90
_COLOURS = {"loss": "#1f77b4", "val_loss": "#e6720b"}

Curve = dict[float, float]  # the loss, by epochs done


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    return hasattr(shell, "kernel")


class Panel:
    """One output of a notebook cell, which is redrawn as a call goes on."""

    def __init__(self, epochs: int) -> None:
        self._epochs = epochs
        self._curves: dict[str, Curve] = {}
        self._latest: tuple[Progress, str] | None = None
        self._output: Any = None
        self._drawn = -math.inf

    def show(self, progress: Progress, line: str) -> None:
        if progress.finished and progress.epoch is not None:
            for name in _COLOURS:
                if math.isfinite(value := progress.logs.get(name, math.nan)):
                    self._curves.setdefault(name, {})[progress.epoch + 1] = value
        self._latest = progress, line
        if time.monotonic() - self._drawn > _REDRAW_EVERY_S:
            self.flush()

    def flush(self) -> None:
        from IPython.display import display

        if self._latest is None:
            return
        bundle = {"text/plain": self._latest[1], "text/html": self._html(*self._latest)}
        if self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)
        self._latest, self._drawn = None, time.monotonic()

    def _html(self, progress: Progress, line: str) -> str:
        fraction = 1.0 if progress.finished else progress.step / (progress.steps or math.inf)
        done = (progress.epoch or 0) + fraction
        curves = dict(self._curves)
        loss = progress.logs.get("loss", math.nan)
        if progress.epoch is not None and fraction and math.isfinite(loss):
            curves["loss"] = {**curves.get("loss", {}), done: loss}
        bar = f'<progress value="{done:.3f}" max="{self._epochs}" style="width:{_WIDTH}px">'
        chart = _chart(curves, self._epochs) if curves else ""
        return f"<div>{bar}</progress><div>{html.escape(line)}</div>{chart}</div>"


def _chart(curves: dict[str, Curve], epochs: int) -> str:
    values = [value for curve in curves.values() for value in curve.values()]
    low, high = min(0.0, *values), max(values)
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def place(done: float, value: float) -> tuple[float, float]:
        height = (value - low) / ((high - low) or 1) * (bottom - _TOP)
        return round(_LEFT + done / epochs * (right - _LEFT), 1), round(bottom - height, 1)

    parts = [
        f'<path d="M{_LEFT} {_TOP}V{bottom}H{right}" fill="none" stroke="gray"/>',
        _label(_LEFT - 6, _TOP + 4, f"{high:.3g}", "end"),
        _label(_LEFT - 6, bottom, f"{low:.3g}", "end"),
        _label(right, bottom + 16, f"epoch {epochs}", "end"),
    ]
    for number, (name, curve) in enumerate(curves.items()):
        places, colour = [place(*point) for point in sorted(curve.items())], _COLOURS[name]
        points, (x, y) = " ".join(f"{x},{y}" for x, y in places), places[-1]
        parts += [
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>',
            f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>',
            _label(right + 12, _TOP + 8 + 16 * number, name, "start", colour),
        ]
    return f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="12">{"".join(parts)}</svg>'


def _label(x: float, y: float, text: str, anchor: str, colour: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
