"""Tells the user how each trial ended, and notices Ctrl-C."""

import contextlib
import math
import pickle
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orcalike.errors import warn
from orcalike.reporting.progress import Display
from orcalike.utils import markup


def headline(error: BaseException) -> str:
    cause = getattr(error, "cause", None) or error
    return str(cause).strip().partition("\n")[0]


@contextlib.contextmanager
def watching(metric: str, display: Display) -> Iterator[Any]:
    """A Tune callback. At Ctrl-C, Tune saves its state and returns as if it had finished."""
    from ray import tune

    has_signals = threading.current_thread() is threading.main_thread()
    before = signal.getsignal(signal.SIGINT)

    class Watcher(tune.Callback):
        interrupted = False

        def __reduce__(self) -> tuple[Any, ...]:
            return tune.Callback, ()  # Tune stores its callbacks

        def setup(self, *arguments: Any, **info: Any) -> None:
            tunes: Any = signal.getsignal(signal.SIGINT)

            def note(*event: Any) -> None:
                self.interrupted = True
                tunes(*event)

            if has_signals and callable(tunes):
                signal.signal(signal.SIGINT, note)

        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            result = trial.last_result
            display.say(
                f"Trial {trial.trial_id} - {markup.pairs(trial.evaluated_params)} - ended after "
                f"epoch {result.get('epoch', 0)} - {metric}: {result.get(metric, math.nan):.4g}"
            )

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            cause = "its process was lost"
            if trial.pickled_error_file:  # Tune has just written it
                cause = headline(pickle.loads(Path(trial.pickled_error_file).read_bytes()))
            warn(f"Trial {trial.trial_id} ({markup.pairs(trial.evaluated_params)}) failed: {cause}")

    try:
        yield Watcher()
    finally:
        if has_signals and before is not None:
            signal.signal(signal.SIGINT, before)
