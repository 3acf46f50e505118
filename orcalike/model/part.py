"""A part of a trained model, such as one tower, as a model of its own."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orcalike.errors import ModelError, blaming_user_code
from orcalike.model.factory import ModelFactory
from orcalike.model.inspection import tf_spec
from orcalike.model.keras_api import keras_api_of, overriding
from orcalike.model.lazy_tf import Model, tf
from orcalike.model.preprocessor import forward
from orcalike.model.settings import with_settings_of
from orcalike.model.signature import map_leaves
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
        part = self._part_of(whole)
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

    def inputs_in_the_whole(self) -> Any:
        """The numbers of the whole's inputs that the part is called on, arranged as it gets them.

        Returns `None` if the whole gives it anything else. A function is taken to be of all inputs.
        """
        whole, inputs = self.factory.recreate(self.state), self.state.inputs
        part, keras = self._part_of(whole), keras_api_of(whole).keras
        if inputs is None or part is whole or not isinstance(part, keras.layers.Layer):
            return inputs and inputs.layout
        own = {id(layer) for layer in keras_api_of(whole).layers(whole)}
        while id(part) not in own and isinstance(part, keras.Sequential) and part.layers:
            part = part.layers[0]  # of a new stack of the whole's layers
        calls: list[Any] = []
        call = part.call

        @tf.autograph.experimental.do_not_convert
        def watched(x: Any, *args: Any, **kwargs: Any) -> Any:
            calls.append(x)
            return call(x, *args, **kwargs)

        given: list[Any] = []

        def run(*tensors: Any) -> None:
            given.extend(tensors)
            forward(whole, inputs.arrange(tensors))

        with (
            contextlib.suppress(Exception),
            with_settings_of(whole),
            overriding(part, "call", watched),
        ):
            tf.compat.v1.wrap_function(run, list(map(tf_spec, inputs.items)))
            (x,) = calls
            numbers = {id(_origin_of(tensor)): number for number, tensor in enumerate(given)}
            return map_leaves(lambda tensor: numbers[id(_origin_of(tensor))], x)
        return None

    def _part_of(self, whole: Model) -> Any:
        with blaming_user_code("The function passed as `using`"):
            part = self.using(whole)
        if not callable(part):
            raise ModelError(
                "`using` must return a model, a layer or a function of the inputs, as "
                f"`lambda model: model.encoder` does. It returned a {type_name(part)}."
            )
        return part


def _origin_of(tensor: Any) -> Any:
    operation = tf.nest.flatten(tensor, expand_composites=True)[0].op
    while operation.type in ("Cast", "Identity"):
        operation = operation.inputs[0].op
    return operation
