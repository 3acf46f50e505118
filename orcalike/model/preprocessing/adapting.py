"""Gives a preprocessing layer what the workers have counted for it."""

from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.errors import DataError, ModelError, warn
from orcalike.model.preprocessing import layers
from orcalike.model.preprocessing.layers import Adaptable
from orcalike.model.preprocessing.probing import IndexLimit
from orcalike.model.preprocessing.statistics import most_frequent
from orcalike.utils.checks import counted

HOW_TO_RESET = "To replace the old state all the same, and then train anew, pass `reset=True`."


def apply_statistics(target: Adaptable, summaries: list[Any]) -> None:
    total, *others = summaries
    for other in others:
        total.merge(other)
    if not total.count:
        raise _saw_nothing(target)
    if target.kind == "moments":
        target.set_moments(np.asarray(total.mean), np.asarray(total.squares / total.count))
    else:
        boundaries = total.boundaries(target.layer.num_bins)
        target.check_finite(boundaries)
        layers.set_boundaries(target.layer, boundaries)


def apply_terms(
    target: Adaptable, tables: list[pa.Table], rows: int, limit: IndexLimit | None, *, extends: bool
) -> None:
    layer = target.layer
    room = target.max_learned_terms
    known = target.special_terms
    known_weights = None
    extends = extends and not target.is_empty
    if extends:
        known, known_weights = target.vocabulary
        room = target.room_for_terms
    if not sum(map(len, tables)) or room == 0:
        if extends:
            _warn_if_left_out(target, sum(map(len, tables)))
            return
        raise _saw_nothing(target)
    best = most_frequent(tables, room)
    size = len(known) + len(best)
    layers.check_vocabulary_size(size - len(target.special_terms), target)
    if limit is not None and layer.output_mode == "int" and size > limit.size:
        if extends:
            raise _outgrown(target, size, f"the {limit.layer} after it has {limit.size:,} places")
        raise ModelError(
            f"The {target.title} learned {counted(size, 'term')}, but the {limit.layer} after it "
            f"has room for {limit.size:,}. A vocabulary is still empty while `model_creator` runs, "
            f"so give both layers one size: `max_tokens={size}` and `{limit.argument}={size}`."
        )
    if extends and layer.output_mode != "int" and not layer.pad_to_max_tokens:
        raise _outgrown(target, size, f"the model was built for {len(known):,}")
    weights = None
    if layer.output_mode == "tf_idf":
        idf = np.log(1 + rows / (1 + best["rows"].to_numpy())).astype(np.float32)
        weights = (known_weights or [float(idf.mean())] * len(known)) + idf.tolist()
    terms = known + _decoded(best, target)
    try:
        layers.set_vocabulary(layer, terms, weights)
    except RuntimeError:
        raise ModelError(
            f"The {target.title} learned {counted(size, 'term')}, and the model was built for "
            f"another number. Fix its width with `max_tokens={size}, pad_to_max_tokens=True`."
        ) from None
    if extends:
        _warn_if_left_out(target, sum(map(len, tables)) - len(best))


def _decoded(best: pa.Table, target: Adaptable) -> list[Any]:
    terms = best["term"].to_pylist()
    encoding = getattr(target.layer, "encoding", "")
    try:
        return [term.decode(encoding) if isinstance(term, bytes) else term for term in terms]
    except UnicodeDecodeError as error:
        raise DataError(
            f"The {target.title} got {error.object[:40]!r}, which is not {encoding}. Decode the "
            "column first, or set the layer's `encoding`."
        ) from None


def _warn_if_left_out(target: Adaptable, terms: int) -> None:
    if terms:
        warn(
            f"The {target.title} is full at `max_tokens={target.layer.max_tokens}`, so some new "
            f"values stay unknown. {HOW_TO_RESET}"
        )


def _outgrown(target: Adaptable, size: int, limit: str) -> ModelError:
    return ModelError(
        f"With the new values, the {target.title} would have {counted(size, 'term')}, but {limit}. "
        "Its trained terms must keep theirs. Leave out `adapt`, so that new values count as "
        "unknown, or train a model with more room."
    )


def _saw_nothing(target: Adaptable) -> DataError:
    return DataError(
        f"The {target.title} got no value to learn from: the data has no rows, or only empty ones."
    )
