"""Adds up what each worker's rows have done to the state of the metrics."""

import numpy as np

from orcalike.distributed.communicator import Communicator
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

    def variables(self) -> list[Variable]:
        """Returns those that must be merged. An eager model makes them in its first step."""
        if self._group.size == 1:
            return []
        model, whole = self._model, self._gathering.whole_metrics
        api = keras_api_of(model)
        compiled = getattr(getattr(model, api.containers[1], None), "metrics", [])
        equal = {
            id(v) for one in (*model.metrics, *compiled) if id(one) in whole for v in one.variables
        }
        return [variable for variable in api.metric_variables(model) if id(variable) not in equal]

    def changes(self) -> list[np.ndarray]:
        return list(map(self._change, self.variables()))

    def apply(self, changes: list[np.ndarray]) -> None:
        for variable, change in zip(self.variables(), changes, strict=True):
            variable.assign((self._base(variable) + change).astype(variable.numpy().dtype))

    def undo(self) -> None:
        self.apply([np.zeros(variable.shape) for variable in self.variables()])

    def _base(self, variable: Variable) -> np.ndarray:
        return np.asarray(self._before.get(id(variable), 0))

    def _change(self, variable: Variable) -> np.ndarray:
        """Returns this worker's part. Metric state adds up, unless the variable says otherwise."""
        now, base = np.asarray(variable.numpy()), self._base(variable)
        aggregation = str(variable.aggregation).lower()
        with np.errstate(invalid="ignore"):
            change = np.where(now == base, 0.0, now.astype(np.float64) - base)
        if aggregation.endswith("only_first_replica") and self._group.rank:
            return np.zeros_like(change)
        return change / self._group.size if aggregation.endswith("mean") else change
