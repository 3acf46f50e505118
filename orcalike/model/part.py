"""A part of a trained model, such as one tower, as a model of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orcalike.errors import ModelError, blaming_user_code
from orcalike.model.factory import ModelFactory
from orcalike.model.keras_api import keras_api_of
from orcalike.model.lazy_tf import Model
from orcalike.model.state import ModelState
from orcalike.utils.checks import type_name


@dataclass(frozen=True)
class PartCreator:
    """A model creator that rebuilds the whole model, and returns what `using` picks from it."""

    factory: ModelFactory
    state: ModelState
    using: Callable[[Model], Any]

    def __call__(self, config: object) -> Model:
        whole = self.factory.recreate(self.state)
        with blaming_user_code("The function passed as `using`"):
            part = self.using(whole)
        if not callable(part):
            raise ModelError(
                "`using` must return a model, a layer or a function of the inputs, as "
                f"`lambda model: model.encoder` does. It returned a {type_name(part)}."
            )
        keras = keras_api_of(whole).keras
        if isinstance(part, keras.Model):
            return part

        class Part(keras.Model):  # type: ignore[name-defined]
            def call(self, inputs: Any) -> Any:
                return part(inputs)

        model = Part()
        # So that its random state is known. A function may use any layer of the whole.
        model.used = part if isinstance(part, keras.layers.Layer) else whole
        return model
