"""Shows the plan and the progress of a call on the driver."""

import sys
import time
from typing import Any

import numpy as np
from tqdm import tqdm

from orcalike.errors import ArgumentError, warn
from orcalike.protocol.events import Progress
from orcalike.reporting.notebook import Panel, in_notebook
from orcalike.state.position import Logs
from orcalike.utils.checks import counted

_LARGE_TABLE_ROWS = 10_000
_FEW_STEPS, _FEW_UPDATES = 10, 100
_MANY_UPDATES, _SMALL_BATCH = 1_000_000, 512
_LINE_EVERY_S = 30
_VALUES_SHOWN = 5  # of a metric that has several
_LONG_WAIT_S, _STARVING_SHARE = 3, 0.5


def tell_user(text: str) -> None:
    """Prints a line above any bar, whatever `verbose` says."""
    tqdm.write(text, file=sys.stdout)
    sys.stdout.flush()


def warn_of_batch_size(rows: int, batch_size: int, steps: int, epochs: int) -> None:
    updates = steps * epochs
    facts = f"batch_size={batch_size:,} on {counted(rows, 'row')} gives"
    if rows >= _LARGE_TABLE_ROWS and steps <= _FEW_STEPS and 0 < updates < _FEW_UPDATES:
        warn(
            f"{facts} only {counted(updates, 'update')} in all, too few for most models to learn. "
            "`batch_size` is the rows of one update over all workers: lower it, or raise `epochs`."
        )
    elif rows >= _LARGE_TABLE_ROWS and updates >= _MANY_UPDATES and batch_size < _SMALL_BATCH:
        warn(
            f"{facts} {updates:,} tiny updates, whose fixed cost will be most of the time. Raise "
            "`batch_size`, to 4,096 for example, and the learning rate with it."
        )


def starves(progress: Progress) -> bool:
    return progress.waited > max(_LONG_WAIT_S, _STARVING_SHARE * progress.seconds)


def warn_of_slow_input(progress: Progress, remedy: str) -> None:
    fraction = f"{progress.waited / progress.seconds:.0%} of the time"
    warn(f"The input is the bottleneck: the workers waited for data {fraction}. {remedy}")


class Display:
    """Shows a call's progress as a bar, as lines or in a notebook, according to `verbose`."""

    def __init__(self, verbose: Any, epochs: int = 1) -> None:
        if verbose not in ("auto", 0, 1, 2):
            raise ArgumentError(f"`verbose` must be 'auto', 0, 1 or 2, got {verbose!r}.")
        self._silent = verbose == 0
        self._draws = verbose in ("auto", 1) and sys.stdout.isatty()
        self._panel = Panel(epochs) if verbose in ("auto", 1) and in_notebook() else None
        self._epochs = epochs
        self._bar: Any = None
        self._last_line = time.monotonic()

    def say(self, text: str) -> None:
        if not self._silent:
            tell_user(text)

    def state_plan(self, data: str, workers: int, steps: int | None, batch: int) -> None:
        unknown = "steps an epoch unknown until one ends"
        pace = unknown if steps is None else f"{counted(steps, 'step')} an epoch"
        self.say(f"Training on {data} with {counted(workers, 'worker')}: batch {batch:,}, {pace}")

    def show(self, progress: Progress) -> None:
        if self._silent:
            return
        title = "Evaluating"
        if progress.epoch is not None:
            title = f"Epoch {progress.epoch + 1}/{self._epochs}"
        speed = _rate(progress.rows / max(progress.seconds, 1e-9))
        details = " - ".join(filter(None, [_format_logs(progress.logs), speed]))
        left = None
        if progress.steps and progress.step > progress.first_step:
            pace = progress.seconds / (progress.step - progress.first_step)
            left = f"{_duration(pace * (progress.steps - progress.step))} left"
        steps = f"{progress.step:,}/{progress.steps:,}, {left}" if left else f"{progress.step:,}"
        if progress.finished:
            title, steps = title.replace("Evaluating", "Evaluated"), _duration(progress.seconds)
        if self._panel is not None:
            self._panel.show(progress, f"{title} - {steps} - {details}")
        elif progress.finished:
            self.close()
            self._line(f"{title} - {steps} - {details}")
        elif self._draws:
            self._draw(title, progress, f"{steps} - {details}")
        elif min(progress.seconds, time.monotonic() - self._last_line) > _LINE_EVERY_S:
            self._line(f"{title} - step {steps} - {details}")

    def close(self) -> None:
        if self._panel is not None:
            self._panel.flush()
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _draw(self, title: str, progress: Progress, details: str) -> None:
        if self._bar is None:
            layout = "{bar:16} {desc}" if progress.steps else "step {desc}"
            self._bar = tqdm(
                total=progress.steps,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
                bar_format=f"{title} {layout}",
            )
        self._bar.n = progress.step
        self._bar.set_description_str(details)

    def _line(self, text: str) -> None:
        self._last_line = time.monotonic()
        self.say(text)


def _format_logs(logs: Logs) -> str:
    names = sorted(logs, key=lambda name: (name.startswith("val_"), not name.endswith("loss")))
    return " - ".join(f"{n}: {_numbers(logs[n])}" for n in names if not isinstance(logs[n], str))


def _numbers(value: float | np.ndarray) -> str:
    if np.ndim(value) == 0:
        return f"{value:.4g}"
    shown = [f"{number:.4g}" for number in np.ravel(value)[:_VALUES_SHOWN].tolist()]
    more = f", and {np.size(value) - len(shown):,} more" * (np.size(value) > len(shown))
    return f"[{', '.join(shown)}{more}]"


def _rate(rows_a_second: float) -> str:
    return f"{rows_a_second:{',.0f' if rows_a_second >= 10 else '.2g'}} rows/s"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else tqdm.format_interval(seconds)
