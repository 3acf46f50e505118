"""`adapt` on the driver: a pass over the data for each depth of preprocessing layers."""

import itertools
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from orcalike.data.batches.steps import Feed
from orcalike.data.batches.stream_feed import StreamFeed
from orcalike.driver.calls.call import Call
from orcalike.driver.inputs.tables import Inputs
from orcalike.driver.models.facts import has_empty_layer
from orcalike.driver.models.store import ModelStore
from orcalike.driver.recovery import RecoveryLoop
from orcalike.driver.workers import Workers
from orcalike.errors import ModelError
from orcalike.model.preprocessing.adapting import HOW_TO_RESET, apply_statistics, apply_terms
from orcalike.model.preprocessing.feature_space import is_empty_feature
from orcalike.model.preprocessing.layers import Adaptable, adaptable_layers
from orcalike.protocol.commands import Adapt, AdaptResult, BestTerms, MergeTerms, TermBuckets
from orcalike.reporting.progress import Display, tell_user
from orcalike.state.model_state import restore
from orcalike.utils.checks import listing

_BYTES_A_TERM = 64  # while it is counted


def adapt_empty_layers(workers: Workers, inputs: Inputs, max_rows: int | None) -> list[Adaptable]:
    """For `fit`. Returns the layers that it adapted."""
    store = inputs.store
    empty = _empty_layers(store)
    if not empty:
        return []
    if store.remembered.is_pretrained and not store.remembered.passes:
        layer = adaptable_layers(store.model)[empty[0]]
        raise ModelError(
            f"The {layer.title} is empty, and the weights that you have loaded were trained behind "
            "its old state, which their file does not hold. Open the whole model with "
            "`Estimator.load`, or first call `adapt` with the data that trained them."
        )
    call = AdaptCall(workers, inputs, Display(0), max_rows, False)
    _build(call)
    return _adapt(call, _empty_layers(store))  # anew, since building may have added layers


def adapt(workers: Workers, inputs: Inputs, max_rows: int | None, *, reset: bool) -> None:
    """Trained weights depend on each index and each statistic, so without `reset` those stay."""
    store = inputs.store
    call = AdaptCall(workers, inputs, Display(0), max_rows, not reset and is_trained(store))
    _build(call)
    layers = adaptable_layers(store.model)
    kept = [one for one in layers if call.extends and _has_fixed_statistics(one)]
    adapted = _adapt(call, [number for number, one in enumerate(layers) if one not in kept])
    names = listing((one.shown.name for one in kept), limit=5)
    if kept and not adapted:
        raise ModelError(
            f"The model's weights were trained with the present statistics of {names}, and new "
            f"ones would change every prediction. Leave out `adapt`. {HOW_TO_RESET}"
        )
    if kept:
        tell_user(f"Kept the statistics that the weights were trained with: {names}")
    elif not adapted:
        raise ModelError(
            "The model calls no layer that can be adapted. Add a Normalization, "
            "TextVectorization, StringLookup, IntegerLookup or Discretization layer, "
            "without its `mean`, `vocabulary` or `bin_boundaries`."
        )


def is_trained(store: ModelStore) -> bool:
    if store.remembered.passes or store.remembered.is_pretrained:
        return True
    return bool(int(getattr(getattr(store.model, "optimizer", None), "iterations", 0)))


def _has_fixed_statistics(layer: Adaptable) -> bool:
    """An empty Normalization has them too: it changes nothing."""
    return layer.kind == "moments" or (layer.kind == "quantiles" and not layer.is_empty)


def _build(call: "AdaptCall") -> None:
    if not call.store.state.is_built:  # only a creator's batches can build this model
        call.run([])
        call.store.signature()


def _adapt(call: "AdaptCall", targets: list[int]) -> list[Adaptable]:
    """Returns the layers that it adapted. After an error, the model is as it was."""
    store = call.store
    model = store.model
    before = store.state
    adapted = []
    restore(model, before)
    try:
        while targets:
            layers = adaptable_layers(model)
            results = call.run(targets)
            widens = False
            for number, limit in results[0].index_limits.items():
                if layers[number].kind == "terms":
                    if is_empty_feature(layers[number].layer):
                        limit = None
                        widens = True
                    tables = new_terms_of(call, number)[0]
                    rows = sum(one.rows for one in results)
                    apply_terms(layers[number], tables, rows, limit, extends=call.extends)
                else:
                    apply_statistics(layers[number], [one.summaries[number] for one in results])
                adapted.append(layers[number])
            store.adopt(model)
            # A frozen layer is no longer listed once it has a state, which shifts the numbers.
            waiting = {id(layers[number].layer) for number in results[0].waiting}
            targets = [n for n, x in enumerate(adaptable_layers(model)) if id(x.layer) in waiting]
            if widens:
                store.rebuild(store.factory, store.state, model)
                model = store.model
    except BaseException:
        store.replace(store.factory, before)
        raise
    return adapted


def new_terms_of(call: "AdaptCall", number: int) -> tuple[list[pa.Table], int, int]:
    """One layer's most frequent new terms, and the counts of all its values and of the unknown."""
    parts: list[BestTerms] = [result[number] for result in call.results]
    tables = [table for part in parts for table in part.tables]
    return tables, sum(part.values for part in parts), sum(part.unknown for part in parts)


def _empty_layers(store: ModelStore) -> list[int]:
    """Returns the numbers of the adaptable layers that need data before the model can train."""
    if not store.fact(has_empty_layer):
        return []
    layers = adaptable_layers(store.model)
    trained = is_trained(store)
    return [
        number
        for number, layer in enumerate(layers)
        if layer.is_empty and not (trained and _has_fixed_statistics(layer))
    ]


def check_adapted(store: ModelStore) -> None:
    for layer in adaptable_layers(store.model) if store.fact(has_empty_layer) else ():
        if layer.is_empty and layer.kind != "moments" and layer.shown.built:
            raise ModelError(f"The {layer.title} is still empty. Call `adapt` or `fit` first.")


@dataclass
class AdaptCall(Call):
    """Makes passes over the data. After one, `results` has each worker's most frequent terms."""

    max_rows: int | None
    extends: bool  # whether a vocabulary keeps its terms

    def run(self, targets: list[int]) -> list[AdaptResult]:
        self._targets = targets
        RecoveryLoop(self).run()
        return self._summaries

    def prepare_data(self) -> None:
        self._task = Adapt(
            data=self.feed(),
            targets=self._targets,
            max_rows=self.max_rows,
            max_terms=self.blocks.settings.shuffle_memory // _BYTES_A_TERM,
        )

    def feed(self) -> Feed | StreamFeed:
        stream = self.inputs.stream() if self.max_rows is None else None
        return stream or self.inputs.read(self.blocks)["data"]

    def task(self) -> Adapt:
        return self._task

    def finish(self, results: list[Any]) -> MergeTerms | None:
        self.results = results
        if not isinstance(results[0], AdaptResult):
            return None
        self._summaries = results
        terms: dict[int, TermBuckets] = {number: {} for number in results[0].terms}
        for result, number in itertools.product(results, terms):
            for bucket, tables in result.terms[number].items():
                terms[number].setdefault(bucket, []).extend(tables)
        return MergeTerms(terms, self.extends) if terms else None
