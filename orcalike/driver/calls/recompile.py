"""Changes how a model is compiled, in a way that every process can repeat."""

import dataclasses
from collections.abc import Callable
from typing import Any

from orcalike.driver.models.store import ModelStore
from orcalike.model.inspection import check_compiled
from orcalike.utils.lazy_tf import Model


def recompile(store: ModelStore, change: Callable[[Model, Any], object]) -> None:
    changed = store.built_copy()
    factory = dataclasses.replace(store.factory, changes=(*store.factory.changes, change))
    with store.as_rank_0():
        factory.change(changed, len(factory.changes) - 1)
        check_compiled(changed)
    store.rebuild(factory, store.state.with_preprocessing_of(changed), changed)
