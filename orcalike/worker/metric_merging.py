"""Adds up what each worker's rows have done to the state of the metrics."""

import numpy as np

from orcalike.distributed.communicator import Communicator
from orcalike.distributed.logged_metrics import variables_of, weight_in_merge
from orcalike.distributed.whole_batch import Gathering
from orcalike.model import state
from orcalike.model.keras_api import keras_api_of
from orcalike.model.lazy_tf import Model, Variable


class MetricMerge:
    """Create it before some steps. After them, sum `changes` over the workers, and `apply` that."""

    def __init__(self, model: Model, group: Communicator, gathering: Gathering) -> None:
        self._model, self._group, self._gathering = model, group, gathering
        variables = self.variables()
        self._before = dict(zip(map(id, variables), state.read(variables), strict=True))
        self._own: tuple[list[Variable], list[np.ndarray]] = [], []

    def variables(self) -> list[Variable]:
        """Returns those that must be merged. An eager model makes them in its first step."""
        if self._group.size == 1:
            return []
        model, gathering = self._model, self._gathering
        equal = variables_of(model, gathering.whole_metrics | gathering.merged_in_step(model))
        return [v for v in keras_api_of(model).metric_variables(model) if id(v) not in equal]

    def changes(self) -> list[np.ndarray]:
        return list(map(self._change, self.variables()))

    def apply(self, changes: list[np.ndarray]) -> None:
        variables = self.variables()
        self._own = variables, state.read(variables)
        for variable, own, change in zip(*self._own, changes, strict=True):
            variable.assign((self._base(variable) + change).astype(own.dtype))

    def reopen(self) -> None:
        """Takes back `apply`, so that more steps add to this worker's state before the next."""
        state.assign(*self._own)

    def undo(self) -> None:
        self.apply([np.zeros(variable.shape) for variable in self.variables()])

    def _base(self, variable: Variable) -> np.ndarray:
        return np.asarray(self._before.get(id(variable), 0))

    def _change(self, variable: Variable) -> np.ndarray:
        now, base = np.asarray(variable.numpy()), self._base(variable)
        with np.errstate(invalid="ignore"):
            change = np.where(now == base, 0.0, now.astype(np.float64) - base)
        weight = weight_in_merge(variable, self._group)
        return change * weight if weight else np.zeros_like(change)
