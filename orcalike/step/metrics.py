"""Merges inside the step those metrics whose results a step of the user's own computes with.

The other metrics are merged after many steps. That would be too late for a step that returns a
result under another name, or the sum of two.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from orcalike.collectives.communicator import Communicator
from orcalike.model import variables as state
from orcalike.model.variables import restoring
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tools import overriding
from orcalike.state.position import Logs
from orcalike.step.whole_batch import Gathering
from orcalike.utils.lazy_tf import Model, Tensor, Variable, tf
from orcalike.utils.nests import leaves, map_leaves


def weight_in_merge(variable: Variable, group: Communicator) -> float:
    """Of this worker's change. Metric state adds up, unless the variable says otherwise."""
    aggregation = str(variable.aggregation).lower()
    if aggregation.endswith("only_first_replica"):
        return float(group.rank == 0)
    return 1 / group.size if aggregation.endswith("mean") else 1.0


def variables_of(model: Model, metrics: set[int]) -> set[int]:
    """Takes and returns ids. Keras 3 hides the compiled metrics in a container."""
    compiled = getattr(getattr(model, keras_api_of(model).containers[1], None), "metrics", [])
    found = [one for one in (*model.metrics, *compiled) if id(one) in metrics]
    return {id(variable) for one in found for variable in one.variables}


class LoggedMetrics:
    """Create it before one step, run the step inside `installed`, and then call `finish`."""

    def __init__(
        self, model: Model, group: Communicator, share: Tensor, gathering: Gathering
    ) -> None:
        self._model = model
        self._group = group
        self._share = share
        self._gathering = gathering
        self._graph = tf.compat.v1.get_default_graph()
        variables = keras_api_of(model).metric_variables(model)
        self._before = {id(variable): tf.identity(variable) for variable in variables}
        self._results: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for metric in self._model.metrics:
                stack.enter_context(self._with_merged_result(metric))
            yield

    def finish(self, logs: Logs) -> None:
        """Notes which metrics the logs depend on, and makes their state equal on all workers."""
        gathering = self._gathering
        others = self._other_than_named_results(logs)
        if not tf.executing_eagerly():
            used = _with_ancestors(others)
            gathering.logged_metrics |= {
                id(metric)
                for metric, result in self._results
                if used & set(map(id, leaves(result)))
            }
        elif self._model.run_eagerly and gathering.may_log_any is None:
            gathering.may_log_any = bool(others)
        metrics = gathering.merged_in_step(self._model)
        if metrics:
            gathering.is_used = True
            self._merge(metrics)

    def _with_merged_result(self, metric: Any) -> contextlib.AbstractContextManager[None]:
        own_result = metric.result

        @tf.autograph.experimental.do_not_convert
        def result() -> Any:
            # The other workers might not take this branch, and so never join a collective in it.
            if tf.compat.v1.get_default_graph() is not self._graph:
                return own_result()
            with contextlib.ExitStack() as stack:
                if id(metric) in self._gathering.merged_in_step(self._model):
                    stack.enter_context(restoring(metric.variables))
                    self._merge({id(metric)})
                self._results.append((metric, map_leaves(_value_of, own_result())))
            return self._results[-1][1]

        return overriding(metric, "result", result)

    def _other_than_named_results(self, logs: Logs) -> list[Any]:
        """A result that is returned under its own name is replaced after the later merge."""
        named = set()
        for metric, result in self._results:
            by_name = result if isinstance(result, dict) else {metric.name: result}
            named |= {(name, id(tensor)) for name, tensor in by_name.items()}
        return [value for name, value in logs.items() if (name, id(value)) not in named]

    def _merge(self, metrics: set[int]) -> None:
        model = self._model
        group = self._group
        wanted = variables_of(model, metrics) - variables_of(model, self._gathering.whole_metrics)
        variables = [v for v in keras_api_of(model).metric_variables(model) if id(v) in wanted]
        if not variables:
            return
        bases = [tf.cast(self._before.get(id(v), 0), tf.float64) for v in variables]
        changes = []
        for variable, base in zip(variables, bases, strict=True):
            now = tf.cast(variable, tf.float64)
            # A worker without a share of the batch has run the step on a dummy row.
            change = tf.where((now != base) & (self._share > 0), now - base, 0)
            changes.append(tf.reshape(change * weight_in_merge(variable, group), [-1]))
        total = group.all_reduce(tf.concat(changes, 0))
        totals = tf.split(total, [change.shape[0] for change in changes])
        for variable, base, part in zip(variables, bases, totals, strict=True):
            variable.assign(tf.cast(base + tf.reshape(part, variable.shape), variable.dtype))


def _value_of(result: Any) -> Any:
    """A metric may return one of its variables, which would be read too late."""
    return tf.convert_to_tensor(result) if hasattr(result, "assign") else result


def _with_ancestors(tensors: list[Tensor]) -> set[int]:
    """Returns the ids of these tensors of a graph, and of all that they are computed from."""
    found = set()
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        if id(tensor) not in found and tf.is_symbolic_tensor(tensor):
            found.add(id(tensor))
            waiting += tensor.op.inputs
    return found


class MetricMerge:
    """Create it before some steps. After them, sum `changes` over the workers, and `apply` that."""

    def __init__(self, model: Model, group: Communicator, gathering: Gathering) -> None:
        self._model = model
        self._group = group
        self._gathering = gathering
        variables = self.variables()
        self._before = dict(zip(map(id, variables), state.read(variables), strict=True))
        self._own: tuple[list[Variable], list[np.ndarray]] = [], []

    def variables(self) -> list[Variable]:
        """Returns those that must be merged. An eager model makes them in its first step."""
        if self._group.size == 1:
            return []
        model = self._model
        gathering = self._gathering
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
        now = np.asarray(variable.numpy())
        base = self._base(variable)
        with np.errstate(invalid="ignore"):
            change = np.where(now == base, 0.0, now.astype(np.float64) - base)
        weight = weight_in_merge(variable, self._group)
        return change * weight if weight else np.zeros_like(change)
