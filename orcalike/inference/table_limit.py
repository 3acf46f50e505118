"""Every process that scores holds all vectors of a model's DynamicEmbeddings."""

import os

from orcalike.errors import ModelError
from orcalike.state import segments
from orcalike.state.model_state import ModelState
from orcalike.utils.checks import check_bytes, format_bytes

_LIMIT_VARIABLE = "ORCALIKE_MAX_SCORED_TABLES"
_DEFAULT_LIMIT = "2g"


def check_tables_fit(state: ModelState) -> None:
    """It reads no vector, so that a table which is far too large is refused at once."""
    limit = check_bytes(_LIMIT_VARIABLE, os.environ.get(_LIMIT_VARIABLE, _DEFAULT_LIMIT))
    stored = state.segments_by_table
    tables = [stored.get(name, []) for name in state.dynamic_tables()]
    if sum(rows.no_slots().nbytes for own in tables for _, rows in own) <= limit:
        return
    size = sum(rows.no_slots().nbytes for own in tables for number, rows in own if not number)
    if size <= limit:  # the later segments decide, and some of their rows replace others
        pieces = (piece for own in tables for piece in segments.with_current_rows(own))
        size = sum(x.no_slots().nbytes * is_current.mean() for x, is_current in pieces if len(x))
    if size > limit:
        raise ModelError(
            f"The ids and vectors of the model's DynamicEmbeddings take at least "
            f"{format_bytes(size)}, and a process that scores may hold {format_bytes(limit)}. If "
            f"each has the memory, set {_LIMIT_VARIABLE} to a size such as 8g. Otherwise join "
            "`est.embeddings(name)` to your rows, or give `predict` a data creator, for which the "
            "workers keep the tables divided."
        )
