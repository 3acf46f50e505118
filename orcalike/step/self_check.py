"""Checks a step against one process's. Where they differ, it looks for a mend or for the cause."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from orcalike.data.batches.steps import StepBlock
from orcalike.model.statistics import kept_by, local_layers, local_statistics
from orcalike.model.variables import assign, read, restoring
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.patches.tools import overriding
from orcalike.step import mismatch
from orcalike.step.function import StepFunction
from orcalike.step.global_batch import GlobalBatch
from orcalike.step.mismatch import Mismatch
from orcalike.step.row_axes import Sightings
from orcalike.step.trial import Trial
from orcalike.step.whole_batch import Gathering, Mends
from orcalike.utils.lazy_tf import Model


@dataclass(frozen=True)
class Verdict:
    """What the step needs, and what differs even so.

    Attributes:
        may_log_any: What the trial has decided for `Gathering`, ahead of the first real step.
        sightings: What it has learned of an eager step's shapes.
    """

    mends: Mends = field(default_factory=Mends)
    problem: str | None = None
    may_log_any: bool | None = None
    sightings: Sightings | None = None


def check_step(function: StepFunction, block: StepBlock) -> Verdict:
    """Checks on rows of the block's first step, and leaves the model as it was."""
    steps = function.steps
    model = steps.model
    if function.hides_random_state:
        return Verdict(problem=mismatch.message(model, mismatch.HIDDEN_STATE))
    with _without_local_statistics(steps), _keeping_metrics(model):
        trial = Trial(function, block)
        if not trial.take_rows():
            return Verdict()
        usual = replace(steps.gathering, whole_metrics=set())
        found = trial.in_shares(usual)
        verdict = Verdict(
            may_log_any=steps.group.broadcast(usual.may_log_any, "decide alike"),
            sightings=None if steps.sightings.are_traced else steps.sightings,
        )
        if not isinstance(found, Mismatch):
            return verdict

        def helps(mends: Mends) -> bool:
            gathering = replace(Gathering.mended(mends), logged_metrics=usual.logged_metrics)
            return trial.in_shares(gathering) is True

        suspects = _suspects(model)
        mends = next(filter(helps, _choices(usual, suspects)), None)
        if mends is None:
            return replace(verdict, problem=mismatch.message(model, found))
        for suspect in suspects * bool(mends.layers):
            fewer = replace(mends, layers=mends.layers - suspect)
            if fewer.layers and helps(fewer):
                mends = fewer
    layers = keras_api_of(model).layers(model)
    mixing = [layers[n] for n in sorted(mends.layers) if not _may_run_whole(layers[n], model)]
    if mixing:
        problem = mismatch.message(model, found, mixing)
        return replace(verdict, mends=replace(mends, layers=frozenset()), problem=problem)
    return replace(verdict, mends=mends)


def _suspects(model: Model) -> list[frozenset[int]]:
    """The numbers of the user's layers, by kind, and those that hold others first."""
    api = keras_api_of(model)
    kinds: dict[Any, set[int]] = {}
    layers = api.layers(model)
    for number, layer in sorted(enumerate(layers), key=lambda x: -len(api.layers(x[1]))):
        is_lambda = isinstance(layer, api.keras.layers.Lambda)
        if layer is not model and (is_lambda or not is_of_keras(type(layer))):
            kinds.setdefault(number if is_lambda else type(layer), set()).add(number)
    return list(map(frozenset, kinds.values()))


def _choices(usual: Gathering, suspects: list[frozenset[int]]) -> list[Mends]:
    """Those that change least come first."""
    every_layer = frozenset[int]().union(*suspects)
    options = itertools.product(
        dict.fromkeys([frozenset[int](), every_layer]),
        dict.fromkeys([False, usual.has_input_gradients]),
        [False, True],
    )
    return [
        Mends(layers=layers, input_gradients_of_means=of_means, everything=everything)
        for layers, of_means, everything in options
    ][1:]


def _may_run_whole(layer: Any, model: Model) -> bool:
    """Statistics and random numbers belong to the whole batch. Other mixing may be a mistake."""
    return bool(kept_by(layer, model)) or keras_api_of(model).draws_random_numbers(layer)


@contextlib.contextmanager
def _keeping_metrics(model: Model) -> Iterator[None]:
    with restoring(keras_api_of(model).metric_variables(model)):
        try:
            yield
        finally:
            model.reset_metrics()  # an eager model has only now made some of them


@contextlib.contextmanager
def _without_local_statistics(steps: GlobalBatch) -> Iterator[None]:
    """The user has let those layers differ, so they run as in inference, and all as on rank 0."""
    statistics = local_statistics(steps.model, steps.batch_norm)
    with contextlib.ExitStack() as stack:
        stack.enter_context(restoring(statistics))
        if statistics:
            assign(statistics, steps.group.broadcast(read(statistics), "run the self-check"))
        for layer in local_layers(steps.model, steps.batch_norm):
            stack.enter_context(overriding(layer, "call", _not_training(layer.call)))
        yield


def _not_training(call: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(call)

    def not_training(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.arguments["training"] = False
        return call(*given.args, **given.kwargs)

    return not_training if "training" in signature.parameters else call
