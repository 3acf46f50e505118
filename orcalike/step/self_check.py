"""Compares a few real rows computed whole with the same rows computed in shares.

Both run eagerly, which for one step is far cheaper than tracing. The shares use the real
collectives. Rank 0 computes the whole, and tells the others what it has found.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from orcalike.collectives.communicator import Communicator, Operation, SingleProcessCommunicator
from orcalike.data.batches.shuffle import share_size
from orcalike.data.batches.steps import StepBlock
from orcalike.model.running.rows import slice_rows
from orcalike.model.variables import loose_variables, restoring
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tools import overriding
from orcalike.step.function import StepFunction, own_step
from orcalike.step.gathering import gather_rows
from orcalike.step.global_batch import as_share_of_batch
from orcalike.step.metrics import MetricMerge
from orcalike.step.mismatch import Mismatch, StepResult, compare
from orcalike.step.whole_batch import Gathering
from orcalike.utils.lazy_tf import Model, Tensor, Variable, tf
from orcalike.utils.phases import logger

T = TypeVar("T")

# From the first ranks. Uneven shares show a wrong weighting, and few rows need little memory.
_ROWS = (4, 3, 1)


@dataclass(frozen=True)
class Verdict:
    """Whether the step must gather all that it can, and what differs even so.

    Attributes:
        may_log_any: What the trial has decided for `Gathering`, ahead of the first real step.
    """

    gather_everything: bool = False
    mismatch: Mismatch | None = None
    may_log_any: bool | None = None


def check_step(
    model: Model, group: Communicator, function: StepFunction, block: StepBlock
) -> Verdict:
    """Checks on rows of the block's first step, and leaves the model as it was."""
    guard = _Guard(group)
    with _without_chance(model), _keeping_metrics_and_seeds(model):
        trial = _Trial(model, guard, function, block)
        if guard.attempt(trial.take_rows) is None:
            return Verdict()
        usual = replace(function.gathering, whole_metrics=set())
        found = trial.mismatch(usual)
        verdict = Verdict(may_log_any=guard.group.broadcast(usual.may_log_any, "decide alike"))
        if not isinstance(found, Mismatch):
            return verdict
        everything = replace(Gathering.of_everything(), logged_metrics=usual.logged_metrics)
        gathered = trial.mismatch(everything)
    if gathered is True or (isinstance(gathered, Mismatch) and gathered.size < found.size / 2):
        remaining = None if gathered is True else gathered
        return replace(verdict, gather_everything=True, mismatch=remaining)
    return replace(verdict, mismatch=found)


class _Trial:
    """One step on a few rows, in several ways, and each time from the same state."""

    def __init__(self, model: Model, guard: "_Guard", function: StepFunction, block: StepBlock):
        self._model = model
        self._guard = guard
        self._function = function
        self._block = block
        self._api = keras_api_of(model)
        self._counts = [
            min(share_size(block.batch_rows, rank, guard.size), most)
            for rank, most in enumerate((*_ROWS, *[0] * guard.size)[: guard.size])
        ]
        self._counts[1] -= self._counts[0] == self._counts[1] > 1
        self._own = self._counts[guard.rank]
        self._total = sum(self._counts)
        self._whole: StepResult | None = None

    def take_rows(self) -> bool:
        block = self._block
        start = block.first * block.stride
        own = self._function.prepared(slice_rows(block.data, start, start + max(self._own, 1)))
        self._rows = gather_rows(own, self._guard, tf.constant(self._own / self._total))
        return True

    def mismatch(self, gathering: Gathering) -> Mismatch | bool:
        """Returns True if the shares give the whole's result, and False if it cannot tell."""
        guard = self._guard
        first = sum(self._counts[: guard.rank]) if self._own else 0
        own = slice_rows(self._rows, first, first + max(self._own, 1))
        was_undecided = gathering.may_log_any is None
        shares = guard.attempt(lambda: self._step(own, self._own, guard, gathering))
        if shares and was_undecided and gathering.may_log_any:  # too late for that step's logs
            return self.mismatch(gathering)
        judged = shares and guard.attempt(lambda: guard.rank == 0 and self._judge(shares))
        return guard.group.broadcast(judged or False, "share the self-check's verdict")

    def _judge(self, shares: StepResult) -> Mismatch | bool:
        def whole() -> StepResult:
            return self._step(self._rows, self._total, SingleProcessCommunicator(), Gathering())

        self._whole = self._whole or whole()
        mismatch = compare(self._model, self._whole, shares, self._total)
        if mismatch is None:
            return True
        if compare(self._model, self._whole, whole(), self._total) is not None:
            logger.info("The self-check cannot judge a step that draws random numbers")
            return False
        return mismatch

    def _step(self, batch: Any, rows: int, group: Communicator, gathering: Gathering) -> StepResult:
        model = self._model
        api = self._api
        training = self._function.training
        gradients: list[tuple[Variable, Tensor]] = []
        share = rows / self._total
        with contextlib.ExitStack() as stack:
            # The random states go on, so that a step that depends on them shows it.
            stack.enter_context(restoring(api.weights(model) + loose_variables(model)))
            model.reset_metrics()
            merge = MetricMerge(model, group, gathering)
            for optimizer in api.optimizers(model) + api.inner_optimizers(model):
                take = lambda given, weights: gradients.extend(zip(weights, given, strict=True))  # noqa: E731
                stack.enter_context(api.withholding(optimizer, take))
            numbers = tf.constant(share), tf.constant(float(rows))
            with as_share_of_batch(
                model, group, *numbers, gathering, training=training, accumulating=False
            ):
                returned = own_step(model, batch, group, numbers[0], gathering, training=training)
            if not rows:
                merge.undo()
            results = model.get_metrics_result()
            own = {
                name: np.float64(x.numpy()) for name, x in returned.items() if name not in results
            }
            parts = [value * share if rows else np.zeros_like(value) for value in own.values()]
            _, *sums = group.sum([0, *parts, *merge.changes()], "merge the self-check's metrics")
            merge.apply(sums[len(own) :])
            logs = {**model.get_metrics_result(), **dict(zip(own, sums, strict=False))}
            return StepResult(gradients, {name: np.asarray(x) for name, x in logs.items()})


class _Abandoned(BaseException):
    """Some worker could not go on with a trial. User code cannot swallow this."""


class _Guard(Communicator):
    """Agrees before each collective that all workers have come to it.

    A model may fail on a few rows and still train, as one does that takes the ten best of a
    batch. Such an error must not leave the other workers waiting.
    """

    def __init__(self, group: Communicator) -> None:
        super().__init__(group.rank, group.size, group.node)
        self.group = group

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Returns `None` on all workers if any has failed."""
        try:
            try:
                result = work()
                failed = False
            except Exception as error:
                if self.group.broken:
                    raise
                logger.info("The self-check could not run the step: %r", error)
                result = None
                failed = True
            self._agree(-1, failed)
        except _Abandoned:
            return None
        return result

    def all_reduce(self, tensor: Tensor, operation: Operation = "sum") -> Tensor:
        self._agree(int(tf.size(tensor)))
        with self.group.running_collectives("running the self-check"):
            return self.group.all_reduce(tensor, operation)

    def all_gather(self, vector: Tensor) -> Tensor:
        self._agree(int(tf.size(vector)))
        with self.group.running_collectives("running the self-check"):
            return self.group.all_gather(vector)

    def abort(self) -> None:
        self.group.abort()

    def _agree(self, length: int, failed: bool = False) -> None:
        low, high = self.group.min_max([length, failed], "run the self-check")
        if low[0] != high[0] or high[1]:
            raise _Abandoned


@contextlib.contextmanager
def _keeping_metrics_and_seeds(model: Model) -> Iterator[None]:
    api = keras_api_of(model)
    with restoring(api.random_states(model) + api.metric_variables(model)):
        try:
            yield
        finally:
            model.reset_metrics()  # an eager model has only now made some of them


@contextlib.contextmanager
def _without_chance(model: Model) -> Iterator[None]:
    """Dropout and ordinary BatchNormalization are known to differ, so they run as in inference."""
    api = keras_api_of(model)
    with contextlib.ExitStack() as stack:
        for layer in api.layers(model):
            is_local = (
                isinstance(layer, api.keras.layers.BatchNormalization) and not layer.synchronized
            )
            if is_local or api.draws_random_numbers(layer):
                stack.enter_context(overriding(layer, "call", _not_training(layer.call)))
        yield


def _not_training(call: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(call)

    def not_training(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.arguments["training"] = False
        return call(*given.args, **given.kwargs)

    return not_training if "training" in signature.parameters else call
