"""Keeps the workers' variables equal, and notices when the steps have made them differ."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Iterator

import numpy as np

from orcalike.collectives.communicator import Communicator
from orcalike.errors import ModelError, warn
from orcalike.model.statistics import BatchNorm, kept_variables, local_statistics
from orcalike.model.variables import (
    name_of,
    optimizer_variables,
    other_variables,
    restoring,
)
from orcalike.patches.keras.api import keras_api_of
from orcalike.state.changes import Changes
from orcalike.step.gradients import accumulators_of
from orcalike.utils.lazy_tf import Model, Variable, tf
from orcalike.worker.scans import Scans, checksum

_WATCHED_VALUES = 2**16  # around each batch hook, where reading a large model would cost too much
_ROUNDING = 1e-4  # of a weight's largest value; different processors may round that differently


class WeightSync:
    """Averages what each worker fills from its own rows, and makes all else follow rank 0.

    Attributes:
        rows: The rows that this worker has trained on since the variables were last made equal.
        is_strict: Whether it is an error if any other variable is filled from a worker's own rows.
    """

    def __init__(
        self,
        model: Model,
        communicator: Communicator,
        batch_norm: BatchNorm,
        changes: Changes,
        scans: Scans,
    ) -> None:
        self._changes = changes
        self._batch_norm = batch_norm
        self.is_strict = True
        self._model = model
        self._group = communicator
        self._api = keras_api_of(model)
        self.rows = 0
        self._watched: list[Variable] = []
        self._scans = scans
        self._hook_changes = 0  # a checksum of what batch hooks have changed

    def local_statistics(self) -> list[Variable]:
        """Returns the variables that a step fills from this worker's rows, as the user wishes."""
        return local_statistics(self._model, self._batch_norm)

    @contextlib.contextmanager
    def keeping_own_statistics(self) -> Iterator[None]:
        """For an average whose time the clock has chosen, and which must change no result."""
        rows = self.rows
        with restoring(self.local_statistics() if self._group.size > 1 else []):
            yield
        self.rows = rows

    @contextlib.contextmanager
    def watching_batch_hook(self) -> Iterator[None]:
        """Notes what the block does to the smallest variables, which include the learning rate."""
        if not self._watched and self._group.size > 1:
            by_size = sorted(
                self._changes.plain.without_all(self.variables()), key=lambda v: math.prod(v.shape)
            )
            totals = itertools.accumulate(math.prod(v.shape) for v in by_size)
            self._watched = by_size[: sum(total <= _WATCHED_VALUES for total in totals)]
        before = list(map(checksum, self._watched))
        yield
        after = enumerate(map(checksum, self._watched))
        changes = [(number, now) for number, now in after if now != before[number]]
        if changes:
            self._hook_changes = zlib.crc32(repr(changes).encode(), self._hook_changes)

    def synchronize(self, *, after_steps: bool) -> None:
        """After steps, variables may differ only if a callback has made them differ."""
        group = self._group
        rows = self.rows
        watched = self._watched
        if group.size == 1:
            return
        self._changes.agree()
        variables = self._read_whole()
        checksums = [self._hook_changes, *self._checksums(variables)]
        self.rows = 0
        self._hook_changes = 0
        self._watched = []
        hooks_differ, *differs = np.not_equal(*group.min_max(checksums, "compare their weights"))
        differing = list(itertools.compress(variables, differs))
        if not differing:
            return
        statistics = self.local_statistics() if self.is_strict else kept_variables(self._model)
        floating = (v for v in statistics if tf.as_dtype(v.dtype).is_floating)
        counts = dict.fromkeys(map(id, floating), rows) if after_steps else {}
        counts |= dict.fromkeys(map(id, accumulators_of(self._model)), 1)
        self._average([(v, counts[id(v)]) for v in differing if id(v) in counts])
        others = [v for v in differing if id(v) not in counts]
        if others:
            values = group.broadcast([v.numpy() for v in others], "take rank 0's weights")
            if after_steps and not hooks_differ:
                self._check_equal(others, values, watched)
            for variable, value in zip(others, values, strict=True):
                variable.assign(value)

    def checksums(self) -> list[int]:
        """Of all that a commit holds whole."""
        return self._checksums(self._read_whole())

    def non_finite(self) -> Iterator[Variable]:
        return (v for v in self._read_whole() if not self._scans.of(v).is_finite)

    def _read_whole(self) -> list[Variable]:
        """A table that changes by rows cannot differ, since one worker computes each for all."""
        return self._changes.plain.without_followed(self.variables())

    def _checksums(self, variables: list[Variable]) -> list[int]:
        return [self._scans.of(variable).checksum for variable in variables]

    def variables(self) -> list[Variable]:
        return (
            self._api.weights(self._model)
            + optimizer_variables(self._model)
            + other_variables(self._model)
            + self._api.random_states(self._model)
        )

    def _average(self, counted: list[tuple[Variable, int]]) -> None:
        if counted:
            own = [part for v, n in counted for part in (n * v.numpy().astype(np.float64), n)]
            sums = self._group.sum(own, "average their statistics")
            for (variable, _), total, count in zip(counted, sums[::2], sums[1::2], strict=True):
                if count:
                    variable.assign((total / count).astype(variable.numpy().dtype))

    def _check_equal(
        self, variables: list[Variable], of_rank_0: list[np.ndarray], watched: list[Variable]
    ) -> None:
        model = self._model
        kept = kept_variables(model) + self._api.random_states(model) if self.is_strict else []
        checked = set(map(id, [*model.trainable_variables, *kept]))
        pairs = [(v, x) for v, x in zip(variables, of_rank_0, strict=True) if id(v) in checked]
        own = [float(np.abs(np.float64(v.numpy()) - np.float64(x)).max()) for v, x in pairs]
        _, distances = self._group.min_max(own, "measure how their weights differ")
        for (variable, value), distance in zip(pairs, distances, strict=True):
            is_rounded = tf.as_dtype(variable.dtype).is_floating
            if distance > _ROUNDING * float(np.abs(value).max()) * is_rounded:
                message = (
                    f"The variable {name_of(variable)!r} differs between the workers by up to "
                    f"{distance:.3g}. A `train_step`, a layer or an optimizer that changes it from "
                    "one worker's rows has this effect. Compute the change from "
                    "`orcalike.worker_context().all_gather(...)` of them, or use `num_workers=1`."
                )
                if not watched or any(variable is one for one in watched):
                    raise ModelError(message)
                advice = "If a batch hook changed it, all is well: every worker now has rank 0's."
                warn(f"{message} {advice}")
