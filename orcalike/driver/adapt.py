"""`adapt` on the driver: a pass over the data for each depth of preprocessing layers."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.distributed.messages import Adapt, AdaptResult, MergeTerms, TermBuckets
from orcalike.driver.call import Call
from orcalike.driver.inputs import Inputs
from orcalike.driver.model_facts import has_empty_layer
from orcalike.driver.model_store import ModelStore
from orcalike.driver.recovery import RecoveryLoop
from orcalike.driver.worker_group import WorkerGroup
from orcalike.driver.workers import Workers
from orcalike.errors import DataError, ModelError
from orcalike.model import preprocessing
from orcalike.model.feature_space import is_empty_feature
from orcalike.model.preprocessing import Adaptable, adaptable_layers
from orcalike.model.probing import IndexLimit
from orcalike.model.state import restore_variables
from orcalike.model.statistics import most_frequent
from orcalike.reporting.progress import Display
from orcalike.utils.checks import counted

_BYTES_A_TERM = 64  # while it is counted


def adapt(
    workers: Workers, inputs: Inputs, max_rows: int | None, *, only_empty: bool
) -> list[Adaptable]:
    """Returns the layers that it adapted. After an error, the model is as it was."""
    store = inputs.store
    if only_empty and not empty_layers(store):
        return []
    call = AdaptCall(workers, inputs, Display(0), max_rows)
    workers.connect()
    if store.state.weights is None:  # only a creator's batches can build this model
        call.run([])
        store.signature()
    model, before, adapted = store.model, store.state, []
    targets = empty_layers(store) if only_empty else list(range(len(adaptable_layers(model))))
    restore_variables(model, before)
    try:
        while targets:
            layers, results = adaptable_layers(model), call.run(targets)
            widens = False
            for number, limit in results[0].index_limits.items():
                if layers[number].kind == "terms":
                    if is_empty_feature(layers[number].layer):
                        limit, widens = None, True
                    tables = [table for best in call.results for table in best[number]]
                    _apply_terms(layers[number], tables, sum(one.rows for one in results), limit)
                else:
                    _apply_statistics(layers[number], [one.summaries[number] for one in results])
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


def empty_layers(store: ModelStore) -> list[int]:
    """Returns the numbers of the adaptable layers that need data before the model can train.

    Weights that were trained behind an empty Normalization expect it to stay empty.
    """
    if not store.fact(has_empty_layer):
        return []
    layers, optimizer = adaptable_layers(store.model), getattr(store.model, "optimizer", None)
    empty = [number for number, layer in enumerate(layers) if layer.is_empty]
    if empty and (store.remembered.passes or int(getattr(optimizer, "iterations", 0))):
        return [number for number in empty if layers[number].kind != "moments"]
    return empty


def check_adapted(store: ModelStore) -> None:
    for layer in adaptable_layers(store.model) if store.fact(has_empty_layer) else ():
        if layer.is_empty and layer.kind != "moments" and layer.shown.built:
            raise ModelError(f"The {layer.title} is still empty. Call `adapt` or `fit` first.")


@dataclass
class AdaptCall(Call):
    """Makes passes over the data. After one, `results` has each worker's most frequent terms."""

    max_rows: int | None

    def run(self, targets: list[int]) -> list[AdaptResult]:
        self._targets = targets
        RecoveryLoop(self).run()
        return self._summaries

    def prepare_data(self, group: WorkerGroup) -> None:
        stream = self.inputs.stream() if self.max_rows is None else None
        self._task = Adapt(
            data=stream or self.inputs.read(group.context)["data"],
            targets=self._targets,
            max_rows=self.max_rows,
            max_terms=group.context.settings.shuffle_memory // _BYTES_A_TERM,
        )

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
        return MergeTerms(terms) if terms else None


def _apply_statistics(target: Adaptable, summaries: list[Any]) -> None:
    total, *others = summaries
    for other in others:
        total.merge(other)
    if not total.count:
        raise _saw_nothing(target)
    if target.kind == "moments":
        target.set_moments(np.asarray(total.mean), np.asarray(total.squares / total.count))
    else:
        preprocessing.set_boundaries(target.layer, total.boundaries(target.layer.num_bins))


def _apply_terms(
    target: Adaptable, tables: list[pa.Table], rows: int, limit: IndexLimit | None
) -> None:
    layer, special = target.layer, target.special_terms
    if not sum(map(len, tables)):
        raise _saw_nothing(target)
    best = most_frequent(tables, target.max_learned_terms)
    preprocessing.check_vocabulary_size(len(best), target)
    size = len(special) + len(best)
    if limit is not None and layer.output_mode == "int" and size > limit.size:
        raise ModelError(
            f"The {target.title} learned {counted(size, 'term')}, but the {limit.layer} after it "
            f"has room for {limit.size:,}. A vocabulary is still empty while `model_creator` runs, "
            f"so give both layers one size: `max_tokens={size}` and `{limit.argument}={size}`."
        )
    terms = best["term"].to_pylist()
    if isinstance(terms[0], bytes):
        try:
            terms = [term.decode(layer.encoding) for term in terms]
        except UnicodeDecodeError as error:
            raise DataError(
                f"The {target.title} got {error.object[:40]!r}, which is not {layer.encoding}. "
                "Decode the column first, or set the layer's `encoding`."
            ) from None
    weights = None
    if layer.output_mode == "tf_idf":
        idf = np.log(1 + rows / (1 + best["rows"].to_numpy())).astype(np.float32)
        weights = [float(idf.mean())] * len(special) + idf.tolist()
    try:
        preprocessing.set_vocabulary(layer, special + terms, weights)
    except RuntimeError:
        raise ModelError(
            f"The {target.title} learned {counted(size, 'term')}, and the model was built for "
            f"another number. Fix its width with `max_tokens={size}, pad_to_max_tokens=True`."
        ) from None


def _saw_nothing(target: Adaptable) -> DataError:
    return DataError(
        f"The {target.title} got no value to learn from: the data has no rows, or only empty ones."
    )
