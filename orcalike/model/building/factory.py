"""How to make the same model in any process."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from orcalike.errors import ModelError, blaming_user_code
from orcalike.model.building.seeding import derive_seed, seeded
from orcalike.model.building.settings import (
    Settings,
    keep_settings_for,
    settings_of,
    using_settings,
    with_settings_of,
)
from orcalike.model.building.step_building import build_by_step, has_parts_to_build
from orcalike.model.files.fine_tuning import revive_adapters
from orcalike.model.inspection import declared_inputs, trace_signature
from orcalike.model.preprocessing import feature_space, layers
from orcalike.model.preprocessing.feature_space import FeatureTerms
from orcalike.model.preprocessing.layers import Vocabulary
from orcalike.model.signature import Signature, TensorSpecs
from orcalike.patches.keras.api import keras_api_of, keras_apis_in_use
from orcalike.utils.lazy_tf import Model


@dataclass(frozen=True)
class ModelFactory:
    """The user's creator, with all that decides which model it creates."""

    creator: Callable[[Any], Any]
    config: Any
    seed: int
    settings: Settings | None = None  # `None` until the driver has first created the model
    use_gpu: bool = False
    lazy_embeddings: bool = False
    changes: tuple[Callable[[Any, Any], Any], ...] = ()  # from `recompile`, in their order

    def create(self, feature_terms: FeatureTerms | None = None) -> Model:
        apis = keras_apis_in_use()
        for api in apis:
            api.check_version()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._as_everywhere(self.seed, self.settings or {}))
            for api in apis:
                stack.enter_context(layers.explaining_unsized_lookups(api))
                stack.enter_context(feature_space.adapting_later(api, feature_terms or {}))
            with blaming_user_code("`model_creator`"):
                model = self.creator(copy.deepcopy(self.config))
            keras_api_of(model).random_states(model)  # Keras 2 makes them lazily, and unseeded
            revive_adapters(model)
            model.jit_compile  # noqa: B018  (which Keras 3 decides when it is first read)
            keep_settings_for(model)
        keras_api_of(model).refuse_lost_masks(model)
        # A creator that imported the other Keras has run without our settings for it.
        return model if keras_api_of(model) in apis else self.create(feature_terms)

    def change(self, model: Model, number: int) -> None:
        with self._as_everywhere(derive_seed(self.seed, number), settings_of(model)):
            with blaming_user_code("The function passed to `recompile`"):
                result = self.changes[number](model, copy.deepcopy(self.config))
            keras_api_of(model).random_states(model)
            keep_settings_for(model)
        if result is not model and isinstance(result, keras_api_of(model).keras.Model):
            raise ModelError(
                "The function passed to `recompile` returned another model. It must change the "
                "one that it is given."
            )

    def build(self, model: Model, inputs: TensorSpecs, *, on_trial: bool = False) -> Signature:
        with seeded(self.seed), with_settings_of(model):
            signature = trace_signature(model, inputs, on_trial=on_trial)
        self._build_the_rest(model, inputs)
        return signature

    def build_by_step(self, model: Model, inputs: TensorSpecs) -> None:
        with seeded(derive_seed(self.seed, 0, 1)), with_settings_of(model):
            build_by_step(model, inputs)
            keras_api_of(model).random_states(model)

    def recreate(
        self,
        inputs: TensorSpecs | None,
        vocabularies: list[Vocabulary],
        boundaries: list[list[float]],
    ) -> Model:
        """With its preprocessing layers as they have been adapted, and with new variables."""
        model = self.create()
        terms = feature_space.missing_terms(model, vocabularies)
        if terms:
            model = self.create(terms)
        # Before building if they can be, since a vocabulary may decide the shape of a weight.
        early = len(vocabularies) == len(layers.lookup_layers(model))
        if early:
            layers.restore_vocabularies(model, vocabularies)
        if inputs is not None and declared_inputs(model) is None:
            self.build(model, inputs)
        else:
            self._build_the_rest(model, inputs)
        for number in range(len(self.changes)):
            self.change(model, number)
            self._build_the_rest(model, inputs)
        if not early and len(vocabularies) == len(layers.lookup_layers(model)):
            layers.restore_vocabularies(model, vocabularies)
        layers.restore_boundaries(model, boundaries)
        return model

    def _build_the_rest(self, model: Model, inputs: TensorSpecs | None) -> None:
        if inputs is not None and inputs.rest is not None and has_parts_to_build(model):
            self.build_by_step(model, inputs)

    @contextlib.contextmanager
    def _as_everywhere(self, seed: int, settings: Settings) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(seed))
            stack.enter_context(using_settings(settings))
            for api in keras_apis_in_use():
                stack.enter_context(api.creating())
                if not self.use_gpu:
                    stack.enter_context(api.as_on_a_cpu_host())
            yield
