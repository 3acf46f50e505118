"""`adapt` on the driver: a pass over the data for each depth of preprocessing layers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.distributed.messages import Adapt, AdaptResult
from orcalike.driver.inputs import Inputs
from orcalike.driver.model_store import ModelStore
from orcalike.driver.recovery import RecoveryLoop
from orcalike.errors import DataError, ModelError
from orcalike.model.preprocessing import (
    Adaptable,
    adaptable_layers,
    check_vocabulary_size,
    set_boundaries,
    set_vocabulary,
)
from orcalike.model.probing import IndexLimit
from orcalike.model.statistics import most_frequent
from orcalike.reporting.progress import Display
from orcalike.utils.checks import counted

_BYTES_A_TERM = 64  # while it is counted


@dataclass(kw_only=True)
class AdaptCall:
    store: ModelStore
    runner: RecoveryLoop
    inputs: Inputs
    max_rows: int | None

    def run(self, *, only_empty: bool) -> list[Adaptable]:
        """Returns the layers that it adapted. After an error, the model is as it was."""
        store = self.store
        self.inputs.bind()
        if only_empty and not store.empty_layers():
            return []
        if store.learned.state is None:  # only a creator's batches can build this model
            self._pass([])
            store.signature()
        targets = store.empty_layers() if only_empty else range(len(adaptable_layers(store.model)))
        adapted: list[Adaptable] = []
        with store.changing() as model:
            while targets:
                results = self._pass(list(targets))
                layers = adaptable_layers(model)
                for number, limit in results[0].index_limits.items():
                    summaries = [one.summaries[number] for one in results]
                    _apply(layers[number], summaries, sum(one.rows for one in results), limit)
                    adapted.append(layers[number])
                store.adopt(model)
                # A frozen layer is no longer listed once it has a state, which shifts the numbers.
                waiting = {id(layers[number].layer) for number in results[0].waiting}
                targets = [
                    n for n, x in enumerate(adaptable_layers(model)) if id(x.layer) in waiting
                ]
        return adapted

    def _pass(self, targets: list[int]) -> list[AdaptResult]:
        def make_task(again: bool) -> Adapt:
            context = self.runner.context
            stream = self.inputs.stream() if self.max_rows is None else None
            return Adapt(
                data=stream or self.inputs.read(context, again=again)[0],
                targets=targets,
                max_rows=self.max_rows,
                max_terms=context.settings.shuffle_memory // _BYTES_A_TERM,
            )

        return self.runner.run(make_task, self.store, Display(0))


def _apply(target: Adaptable, summaries: list[Any], rows: int, limit: IndexLimit | None) -> None:
    if target.kind == "terms":
        _apply_terms(target, [one for one in summaries if one is not None], rows, limit)
        return
    total, *others = summaries
    for other in others:
        total.merge(other)
    if not total.count:
        raise _saw_nothing(target)
    if target.kind == "moments":
        target.set_moments(np.asarray(total.mean), np.asarray(total.squares / total.count))
    else:
        set_boundaries(target.layer, total.boundaries(target.layer.num_bins))


def _apply_terms(
    target: Adaptable, tables: list[pa.Table], rows: int, limit: IndexLimit | None
) -> None:
    layer, special = target.layer, target.special_terms
    if not sum(map(len, tables)):
        raise _saw_nothing(target)
    best = most_frequent(tables, target.max_learned_terms)
    check_vocabulary_size(len(best), target)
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
        set_vocabulary(layer, special + terms, weights)
    except RuntimeError:
        raise ModelError(
            f"The {target.title} learned {counted(size, 'term')}, and the model was built for "
            f"another number. Fix its width with `max_tokens={size}, pad_to_max_tokens=True`."
        ) from None


def _saw_nothing(target: Adaptable) -> DataError:
    return DataError(
        f"The {target.title} got no value to learn from: the data has no rows, or only empty ones."
    )
