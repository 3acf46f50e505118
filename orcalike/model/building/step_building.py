"""Builds those parts of a model that only its own training step reaches."""

import contextlib
import functools
import weakref
from typing import Any

from orcalike.errors import blaming_user_code
from orcalike.model.inspection import has_custom_step, tf_spec
from orcalike.model.preprocessing.layers import with_dummy_state
from orcalike.model.preprocessing.preprocessor import preprocessed
from orcalike.model.signature import TensorSpecs
from orcalike.model.variables import loose_variables
from orcalike.patches.keras.api import KerasApi, keras_api_of
from orcalike.utils.lazy_tf import Model, Variable, tf

_BUILT: weakref.WeakSet[Any] = weakref.WeakSet()


def has_parts_to_build(model: Model) -> bool:
    """Such as the towers of a model without `call`, or the optimizer of a sub-model.

    An optimizer that averages weights must know which ones it trains.
    """
    api = keras_api_of(model)
    return (
        has_custom_step(model)
        and api.is_compiled(model)
        and (
            not all(layer.built for layer in api.layers(model))
            or not all(map(api.is_built, api.inner_optimizers(model)))
            or any(map(api.averages_weights, api.optimizers(model)))
            or any(variable.trainable for variable in loose_variables(model))
        )
    )


def build_by_step(model: Model, inputs: TensorSpecs) -> None:
    """Traces the `train_step` on the inputs and the rest of their batch, and runs nothing."""
    assert inputs.rest is not None
    api = keras_api_of(model)
    trained = dict[int, dict[int, Variable]]()
    x, rest = (part.arrange(list(map(tf_spec, part.items))) for part in (inputs, inputs.rest))

    def take(optimizer: Any, gradients: list[Any], weights: list[Variable]) -> None:
        trained.setdefault(id(optimizer), {}).update({id(weight): weight for weight in weights})

    def step(*batch: Any) -> None:
        batch = preprocessed(model, batch)
        api.traceable(model.train_step)(batch if len(batch) > 1 else batch[0])

    own = api.optimizers(model)
    inner = api.inner_optimizers(model)
    with contextlib.ExitStack() as stack:
        stack.enter_context(blaming_user_code(f"The `train_step`, on {inputs.describe()},"))
        stack.enter_context(api.creating())
        stack.enter_context(with_dummy_state(model))
        for optimizer in own + inner:
            stack.enter_context(api.withholding(optimizer, functools.partial(take, optimizer)))
        trace = tf.function(step, autograph=False).get_concrete_function
        try:
            trace(x, *rest)
        except ValueError:
            if len(rest) != 1:
                raise
            trace(x, *rest, tf.TensorSpec([None]))  # the step may count on `class_weight`
    model.built = True
    for optimizer in own + [one for one in inner if id(one) in trained]:
        weights = trained.get(id(optimizer), {})
        loose = [variable for variable in loose_variables(model) if id(variable) in weights]
        if any(optimizer is one for one in inner):
            api.build_optimizer(optimizer, list(weights.values()))
        elif loose or _lacks_some(api, optimizer, list(weights.values())):
            optimizer = _unbuilt(model, optimizer)
            api.build_optimizer(optimizer, [*model.trainable_variables, *loose])
        if api.averages_weights(optimizer):
            api.build_optimizer(optimizer, list(model.trainable_variables))
            api.confine_average(optimizer, list(weights.values()))
    _BUILT.add(model)


def _lacks_some(api: KerasApi, optimizer: Any, weights: list[Variable]) -> bool:
    return api.is_built(optimizer) and len(api.built_for(optimizer, weights)) < len(weights)


def _unbuilt(model: Model, optimizer: Any) -> Any:
    """One that Keras has loaded is built for the weights of `call` alone, and refuses others."""
    if not optimizer.built or model in _BUILT:
        return optimizer
    fresh = type(optimizer).from_config(optimizer.get_config())
    for name in [name for name, value in vars(model).items() if value is optimizer]:
        setattr(model, name, fresh)
    return fresh
