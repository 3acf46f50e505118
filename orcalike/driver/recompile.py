"""Changes how a model is compiled, in a way that every process can repeat."""

import dataclasses
from collections.abc import Callable
from typing import Any

from orcalike.driver.model_store import ModelStore
from orcalike.model.inspection import check_compiled
from orcalike.model.lazy_tf import Model
from orcalike.model.state import capture_variables, restore_variables


def recompile(store: ModelStore, change: Callable[[Model, Any], object]) -> None:
    changed = store.built_copy()
    factory = dataclasses.replace(store.factory, changes=(*store.factory.changes, change))
    with store.as_rank_0():
        factory.change(changed, len(factory.changes) - 1)
        check_compiled(changed)
        state = store.state.with_preprocessing_of(changed)
        model = factory.recreate(state.changed(weights=None))
    variables, fresh = capture_variables(changed), capture_variables(model).optimizer
    # An optimizer that was built for other weights, and not replaced, starts afresh.
    if [value.shape for value in variables.optimizer] != [value.shape for value in fresh]:
        variables = variables.changed(optimizer=fresh)
    restore_variables(model, variables)
    store.replace(factory, state.with_variables(variables), model)
