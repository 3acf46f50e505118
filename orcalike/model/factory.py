"""How to make the same model in any process."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from orcalike.errors import ModelError, blaming_user_code
from orcalike.model import preprocessing
from orcalike.model.inspection import declared_inputs, trace_signature
from orcalike.model.keras_api import keras_api_of, keras_apis_in_use
from orcalike.model.lazy_tf import Model
from orcalike.model.seeding import derive_seed, seeded
from orcalike.model.signature import Signature, TensorSpecs
from orcalike.model.state import ModelState, restore_variables


@dataclass(frozen=True)
class ModelFactory:
    """The user's creator, with all that decides which model it creates."""

    creator: Callable[[Any], Any]
    config: Any
    seed: int
    dtype_policy: str = "float32"
    changes: tuple[Callable[[Any, Any], Any], ...] = ()  # from `recompile`, in their order

    def create(self) -> Model:
        apis = keras_apis_in_use()
        for api in apis:
            api.check_version()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._as_everywhere(self.seed))
            for api in apis:
                stack.enter_context(preprocessing.explaining_unsized_lookups(api))
            with blaming_user_code("`model_creator`"):
                model = self.creator(copy.deepcopy(self.config))
            keras_api_of(model).random_states(model)  # Keras 2 makes them lazily, and unseeded
        keras_api_of(model).warn_of_lost_masks(model)
        # A creator that imported the other Keras has run without our settings for it.
        return model if keras_api_of(model) in apis else self.create()

    def change(self, model: Model, number: int) -> None:
        with self._as_everywhere(derive_seed(self.seed, number)):
            with blaming_user_code("The function passed to `recompile`"):
                result = self.changes[number](model, copy.deepcopy(self.config))
            keras_api_of(model).random_states(model)
        if result is not model and isinstance(result, keras_api_of(model).keras.Model):
            raise ModelError(
                "The function passed to `recompile` returned another model. It must change the "
                "one that it is given."
            )

    def build(self, model: Model, inputs: TensorSpecs) -> Signature:
        with seeded(self.seed):
            return trace_signature(model, inputs)

    def recreate(self, state: ModelState, rank: int = 0) -> Model:
        model = self.create()
        vocabularies = state.vocabularies
        # Before building if they can be, since a vocabulary may decide the shape of a weight.
        if early := len(vocabularies) == len(preprocessing.lookup_layers(model)):
            preprocessing.restore_vocabularies(model, vocabularies)
        if state.inputs is not None and declared_inputs(model) is None:
            self.build(model, state.inputs)
        for number in range(len(self.changes)):
            self.change(model, number)
        if not early and len(vocabularies) == len(preprocessing.lookup_layers(model)):
            preprocessing.restore_vocabularies(model, vocabularies)
        preprocessing.restore_boundaries(model, state.boundaries)
        if state.weights is not None:
            restore_variables(model, state, rank)
        return model

    @contextlib.contextmanager
    def _as_everywhere(self, seed: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(seed))
            for api in keras_apis_in_use():
                stack.enter_context(api.creating())
                stack.enter_context(api.using_dtype_policy(self.dtype_policy))
            yield
