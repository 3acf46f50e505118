"""How to make the same model in any process."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from orcalike.errors import blaming_user_code
from orcalike.model.dialects import dialect_of, dialects_in_use
from orcalike.model.inspection import declared_inputs, trace_signature
from orcalike.model.seeding import seeded
from orcalike.model.signature import Ports, Signature
from orcalike.model.state import ModelState, Vocabulary, restore_state, restore_vocabularies


@dataclass(frozen=True)
class Recipe:
    creator: Callable[[Any], Any]
    config: Any
    seed: int
    dtype_policy: str = "float32"

    def create(self) -> Any:
        dialects = dialects_in_use()
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(self.seed))
            for dialect in dialects:
                stack.enter_context(dialect.creating())
                stack.enter_context(dialect.using_dtype_policy(self.dtype_policy))
            with blaming_user_code("`model_creator`"):
                model = self.creator(copy.deepcopy(self.config))
            dialect_of(model).random_states(model)  # Keras 2 makes them lazily, and unseeded
        # A creator that imported the other Keras has run without our settings for it.
        return model if dialect_of(model) in dialects else self.create()

    def build(self, model: Any, inputs: Ports) -> Signature:
        with seeded(self.seed):
            return trace_signature(model, inputs)

    def recreate(self, learned: "Learned", rank: int = 0) -> Any:
        model = self.create()
        if learned.vocabularies:
            restore_vocabularies(model, learned.vocabularies)
        if learned.inputs is not None and declared_inputs(model) is None:
            self.build(model, learned.inputs)
        if learned.state is not None:
            restore_state(model, learned.state, rank)
        return model


@dataclass(frozen=True, kw_only=True)
class Learned:
    """What a model has that its creator does not give it. Parts are `None` until it is built."""

    inputs: Ports | None = None
    vocabularies: list[Vocabulary] | None = None
    state: ModelState | None = None


class PackedRecipe(Protocol):
    def open(self) -> Recipe: ...


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A model at one moment, in a form that any process can receive and rebuild."""

    model_id: str
    version: str  # changes whenever `learned` does
    recipe: PackedRecipe
    learned: Learned
