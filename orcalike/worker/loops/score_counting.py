"""Counts how a model's probabilities meet the labels, on a worker."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from orcalike.data.batches.cursors import cursor_at
from orcalike.errors import DataError
from orcalike.model.classes import NO_CLASS, Classes
from orcalike.model.precision_recall import Curve
from orcalike.model.signature import TensorSpecs
from orcalike.protocol.commands import CountScores
from orcalike.protocol.events import DriverLink
from orcalike.step.prediction import prediction_in_shares
from orcalike.utils.nests import leaves
from orcalike.worker.loops.eval_loop import check_ends, keep_changed_state
from orcalike.worker.replica import Replica

_POINTS = 2**19  # of all curves together
_LEAST_POINTS = 2**11  # of one
_STEPS_AT_ONCE = 64


def count_scores(task: CountScores, replica: Replica, driver: DriverLink) -> dict[str, list[Curve]]:
    """For each output, a curve of this worker's rows for each class that has a threshold."""
    reader = replica.open(task.data)
    check_ends(reader, None, task.data.argument, None)
    replica.refuse_shared_state()
    signature = replica.build(reader, driver)
    reader.fit_labels(signature)
    streams = replica.random_streams()
    predict = prediction_in_shares(replica.predicting(), reader, signature.outputs)
    count = sum(len(classes.decided) for classes in task.classes.values())
    points = max(_POINTS // count, _LEAST_POINTS)
    curves = {name: [Curve(points) for _ in x.decided] for name, x in task.classes.items()}
    reader.get_ready(driver.check_wanted)
    with contextlib.closing(reader), contextlib.closing(cursor_at(reader, 0, 0)) as data:
        for blocks in iter(lambda: data.take(_STEPS_AT_ONCE), []):
            driver.check_wanted()
            with replica.communicator.running_collectives("predicting"):
                steps = [x for block in blocks for x in predict(block) if x[1] is not None]
            for name, classes in task.classes.items() if steps else ():
                scored = [_scored(name, classes, signature.outputs, *step) for step in steps]
                probabilities, are_positive, weights = map(np.vstack, zip(*scored, strict=True))
                for number, curve in enumerate(curves[name]):
                    curve.add(probabilities[:, number], are_positive[:, number], weights[:, number])
    keep_changed_state(replica, driver, streams)
    for curve in leaves(curves):
        curve.compact()
    return curves


def _scored(
    name: str, classes: Classes, outputs: TensorSpecs, batch: tuple[Any, ...], results: Any
) -> list[np.ndarray]:
    """Probabilities, labels and weights, with a row for each place and a column for each class."""
    number = [spec.name for spec in outputs.items].index(name)
    output = leaves(results)[number]
    labels, weights, mask = (_own(x, name, number) for x in (*batch[1:], None, None, None)[:3])
    if labels is None:
        raise DataError(f"`data` has no labels for the output {name!r}. Name them in `label_cols`.")
    probabilities = classes.probabilities(output if output.ndim > 1 else output[:, None])
    counted = np.ones(probabilities.shape)
    for factor in (weights, mask):
        if factor is not None:  # a weight of NaN marks a label that is missing
            missing_axes = [1] * (counted.ndim - factor.ndim)
            counted = counted * np.nan_to_num(factor).reshape(*factor.shape, *missing_axes)
    if labels.size == 2 * probabilities.size:  # one-hot
        labels = labels[..., 1]
    fits = labels.size == probabilities.size
    if not fits or not np.isin(labels.ravel()[counted.ravel() > 0], (0, 1)).all():
        raise DataError(
            f"A threshold needs labels that say yes or no, and those of {name!r} do not."
        )
    if np.isnan(probabilities[counted > 0]).any():
        raise DataError(NO_CLASS)
    parts = probabilities, labels == 1, counted
    return [part.reshape(-1, len(classes.decided)) for part in parts]


def _own(part: Any, name: str, number: int) -> np.ndarray | None:
    """One output's labels, weights or mask. A single tensor is that of every output."""
    if isinstance(part, Mapping):
        part = part.get(name)
    elif isinstance(part, list | tuple):
        part = part[number] if number < len(part) else None
    return None if part is None else np.asarray(part)
