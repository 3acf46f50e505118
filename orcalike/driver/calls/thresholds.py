"""Reads, sets and tunes the thresholds of an estimator's classes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from orcalike.driver.calls.call import Call
from orcalike.driver.models.store import ModelStore
from orcalike.driver.recovery import RecoveryLoop
from orcalike.errors import DataError, warn
from orcalike.model import decisions
from orcalike.model.classes import Classes
from orcalike.model.decisions import Threshold
from orcalike.model.precision_recall import Curve
from orcalike.protocol.commands import CountScores
from orcalike.utils.checks import listing


def threshold_of(store: ModelStore) -> Threshold:
    with numbering_two_classes(store, for_good=False):
        return decisions.shown(store.classes_in(store.signature()))


def set_threshold(store: ModelStore, value: Any) -> None:
    if value is None:
        store.decide(replace(store.remembered.decisions, thresholds={}))
        return
    with numbering_two_classes(store):
        by_output = store.classes_in(store.signature())
        new = decisions.checked(value, by_output, "threshold")
        store.decide(decisions.with_thresholds(store.remembered.decisions, new, by_output))


@contextlib.contextmanager
def numbering_two_classes(store: ModelStore, *, for_good: bool = True) -> Iterator[None]:
    """A binary classifier without `classes` gets 0 and 1, or a threshold would decide nothing."""
    before = store.rules
    if before.classes is None and store.state.inputs is not None:
        signature = store.signature()
        specs = signature.outputs.items
        if (
            len(specs) == 1
            and specs[0].name in signature.binary
            and specs[0].shape[-1:] in ((), (1,))
        ):
            store.rules = replace(before, classes=[0, 1])
    try:
        yield
    except BaseException:
        store.rules = before
        raise
    if not for_good:
        store.rules = before


@dataclass
class TuneCall(Call):
    """The driver's side of one `tune_threshold`."""

    min_precision: Any
    min_recall: Any

    def run(self) -> Threshold:
        store = self.store
        with contextlib.closing(self.inputs):
            self.inputs.bind()
            seen = self.inputs.remembered().decisions
            by_output = store.classes_in(store.signature(), seen)
            self._classes = decisions.with_a_threshold(by_output)
            precisions, recalls = (
                {} if bound is None else decisions.checked(bound, by_output, argument)
                for argument, bound in (
                    ("min_precision", self.min_precision),
                    ("min_recall", self.min_recall),
                )
            )
            RecoveryLoop(self).run()
        found = {
            output: self._tuned(output, x, precisions.get(output, {}), recalls.get(output, {}))
            for output, x in self._classes.items()
        }
        store.decide(decisions.with_thresholds(seen, found, by_output))
        return threshold_of(store)

    def task(self) -> CountScores:
        return CountScores(self.inputs.feeds["data"], self._classes)

    def _tuned(
        self, output: str, classes: Classes, precisions: dict[Any, float], recalls: dict[Any, float]
    ) -> dict[Any, float]:
        thresholds = {}
        for number, name in enumerate(classes.decided):
            curve, *others = (result[output][number] for result in self.results)
            for other in others:
                curve.merge(other)
            if all(curve.totals):
                thresholds[name] = _best(curve, name, precisions.get(name), recalls.get(name))
        left = [name for name in classes.decided if name not in thresholds]
        lack = f"A threshold for {listing(left)} needs rows of that class and rows of another"
        if not thresholds:
            raise DataError(f"{lack}, and `data` does not have both. Pass more rows.")
        if left:
            warn(f"{lack}, and `data` does not have both. So it stays as it was.")
        return thresholds


def _best(curve: Curve, name: Any, precision: float | None, recall: float | None) -> float:
    point = curve.best(precision, recall)
    if point is not None:
        return point.threshold
    nearest = curve.best(None, recall or 0)
    assert nearest is not None  # since the lowest threshold finds every row
    raise DataError(
        f"No threshold gives {name!r} a precision of {precision}"
        f"{f' at a recall of {recall}' if recall else ''} on these rows. The most is "
        f"{nearest.precision:.4g}, at a recall of {nearest.recall:.4g}. Ask for less, or train on."
    )
