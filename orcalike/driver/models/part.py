"""The part of a model that `using` picks, with the columns that feed it in the whole."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from orcalike.data.columns.lengths import length_key
from orcalike.driver.calls.adapt import check_adapted
from orcalike.driver.inputs.examples import listed_inputs
from orcalike.driver.inputs.padding import paddings_of
from orcalike.driver.models.store import ModelStore
from orcalike.errors import ModelError, blaming_user_code
from orcalike.inference.table_limit import check_tables_fit
from orcalike.model.building.factory import ModelFactory
from orcalike.model.building.settings import settings_of, with_settings_of
from orcalike.model.inspection import tf_spec
from orcalike.model.preprocessing.preprocessor import forward
from orcalike.model.signature import TensorSpecs
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tools import overriding
from orcalike.shipping.serialization import serialize
from orcalike.state.model_state import ModelState
from orcalike.utils.checks import check_function, type_name
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import layout_of, leaves, map_leaves


@dataclass(frozen=True)
class PartCreator:
    """A model creator that rebuilds the whole model, and returns what `using` picks from it."""

    factory: ModelFactory
    state: ModelState
    using: Callable[[Model], Any]

    def __call__(self, config: object) -> Model:
        whole = self.state.model_from(self.factory)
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
        whole = self.state.model_from(self.factory)
        inputs = self.state.inputs
        part = self._part_of(whole)
        keras = keras_api_of(whole).keras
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


def store_of_part(
    store: ModelStore, using: Callable[[Any], Any], workers: int, *, takes_fits_columns: bool
) -> ModelStore:
    check_function(using, "using", "model")
    check_adapted(store)
    check_tables_fit(store.state)
    if not store.state.is_built:
        store.built_copy()  # which says that there are none yet
    creator = PartCreator(store.factory, store.state_for_inference(), using)
    serialize(using, {"using": using})  # for an error that names this argument
    factory = replace(store.factory, creator=creator, settings=store.fact(settings_of), changes=())
    part = ModelStore(factory, replace(store.rules, classes=None), workers)

    known = store.remembered.features or {}
    lengths = store.remembered.padded_lengths
    names = {spec.name: spec.name for spec in part.state.inputs.items} if part.state.inputs else {}
    if known and (part.state.inputs or takes_fits_columns):
        names = _names_in_the_whole(store, part, creator) or names
    features = {own: known[name] for own, name in names.items() if name in known}
    own_lengths = {length_key(own): lengths.get(length_key(name)) for own, name in names.items()}
    paddings = paddings_of(store)
    own_paddings = {own: paddings[name] for own, name in names.items() if name in paddings}
    part.rules = replace(part.rules, paddings=paddings | own_paddings)
    takes_the_same = bool(names) and len(features) == len(names)
    takes_lists = takes_the_same and not features.keys().isdisjoint(
        own for own, name in names.items() if name in listed_inputs(store)
    )
    part.remembered = replace(
        store.remembered,
        features=features if takes_the_same else None,
        group=store.remembered.group if takes_lists else None,
        window=store.remembered.window if takes_lists else None,
        padded_lengths=lengths | {key: length for key, length in own_lengths.items() if length},
    )
    return part


def _names_in_the_whole(
    whole: ModelStore, part: ModelStore, creator: PartCreator
) -> dict[str, str]:
    """By the part's inputs. A part that declares none takes those of the whole."""
    with whole.as_rank_0():
        numbers = creator.inputs_in_the_whole()
    if numbers is None or whole.state.inputs is None:
        return {}
    items = whole.state.inputs.items
    declared = part.state.inputs
    if declared is None:
        specs = tuple(items[number] for number in leaves(numbers))
        part.signature(TensorSpecs(specs, layout_of(numbers)))
        return {spec.name: spec.name for spec in specs}
    pairs = zip(tf.nest.flatten(declared.layout), tf.nest.flatten(numbers), strict=False)
    names = {declared.items[own].name: items[number].name for own, number in pairs}
    return names if len(names) == len(declared.items) else {}


def _origin_of(tensor: Any) -> Any:
    operation = tf.nest.flatten(tensor, expand_composites=True)[0].op
    while operation.type in ("Cast", "Identity"):
        operation = operation.inputs[0].op
    return operation
