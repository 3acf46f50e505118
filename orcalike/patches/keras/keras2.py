"""The same for Keras 2 (`tf_keras`), wherever it differs."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from orcalike.patches.keras.keras3 import _BACKEND_SETTINGS, Keras3, MomentsFunction, Reducer
from orcalike.patches.tools import Place, overriding, replacing
from orcalike.utils.lazy_tf import Model, Variable, tf
from orcalike.utils.nests import leaves


class Keras2(Keras3):
    """The same for `tf_keras`, wherever it differs."""

    package = "tf_keras"
    autograph = True
    containers = ("compiled_loss", "compiled_metrics")
    model_from_config = "deserialize_keras_object"
    lambda_utilities = "generic_utils"
    metric_lists = ("_metrics", "_weighted_metrics")
    no_metrics = ()
    masks_all_metrics = True
    applying = "apply_gradients"
    places_of_weights = "_index_dict"
    settings_of_a_thread = ()

    def in_safe_mode(self, is_safe: bool) -> contextlib.AbstractContextManager[Any]:
        """Keras 2 applies its `safe_mode` only to a `.keras` archive, and runs any other's code."""
        library = importlib.import_module(f"{self.package}.src.saving.serialization_lib")
        return library.SafeModeScope(is_safe)

    def settings(self) -> dict[str, Any]:
        policies = importlib.import_module("tf_keras.src.mixed_precision.policy")
        policy = policies._global_policy and policies._global_policy.name
        own = {name: getattr(self.keras.backend, name)() for name in _BACKEND_SETTINGS}
        return {**own, "dtype_policy": policy}

    def as_on_a_cpu_host(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def count_steps(self, model: Model, steps: int, *, training: bool) -> None:
        (model._train_counter if training else model._test_counter).assign_add(steps)

    def reset_step_count(self, model: Model, *, training: bool) -> None:
        (model._train_counter if training else model._test_counter).assign(0)

    def is_compiled(self, model: Model) -> bool:
        return bool(model._is_compiled)

    def is_optimizer(self, value: object) -> bool:
        optimizers = self.keras.optimizers
        return isinstance(value, optimizers.Optimizer | optimizers.legacy.Optimizer)

    def weights(self, layer: Any) -> list[Any]:
        # `Model.weights` raises before the model is built, and lists lookup tables too.
        found = {
            id(weight): weight
            for inner in self.layers(layer)
            for weight in (*inner._trainable_weights, *inner._non_trainable_weights)
            if isinstance(weight, tf.Variable) and not isinstance(inner, self.keras.metrics.Metric)
            if weight.shape.is_fully_defined()  # the others are `preprocessing`'s to keep
        }
        return list(found.values())

    def steps_per_execution(self, model: Model) -> int:
        return int(model._steps_per_execution or 1)

    def leaves_jit_open(self, model: Model) -> bool:
        return model._jit_compile is None

    def reading_tables_in_place(self, model: Model) -> Any:
        return contextlib.nullcontext()

    def accumulators(self, optimizer: Any) -> dict[int, Any]:
        return {}

    def steps_taken(self, optimizer: Any) -> Any:
        return optimizer.iterations

    def rate_or_schedule(self, optimizer: Any) -> Any:
        inner = self.unwrapped(optimizer)
        if isinstance(inner, self.keras.optimizers.legacy.Optimizer):
            return inner._hyper.get("learning_rate", 1.0)
        return inner._learning_rate

    def new_variable(self, value: float) -> Variable:
        return tf.Variable([value])

    def updates_linearly(self, optimizer: Any) -> bool:
        return False

    def applies_as_given(self, optimizer: Any) -> bool:
        return False

    def build_optimizer(self, optimizer: Any, variables: list[Variable]) -> None:
        if isinstance(optimizer, self.keras.optimizers.legacy.Optimizer):
            optimizer._create_all_weights(variables)
        else:
            self.unwrapped(optimizer).build(variables)

    def optimizer_variables(self, optimizer: Any) -> list[Any]:
        inner = self.unwrapped(optimizer)
        # Unlike Keras 3, it does not count the learning rate, which callbacks change.
        rate = self.rate_or_schedule(optimizer)
        return [*inner.variables(), *([rate] if isinstance(rate, tf.Variable) else [])]

    def random_states(self, model: Model) -> list[Any]:
        states = []
        for layer in self.layers(model):
            source = getattr(layer, "_random_generator", None)
            if source is not None:
                source._maybe_init()
                if source._generator is not None:
                    states.append(source._generator.state)
        return states

    def per_output_loss_metrics(self, model: Model) -> list[Any]:
        return []

    def is_built(self, optimizer: Any) -> bool:
        inner = self.unwrapped(optimizer)
        if isinstance(inner, self.keras.optimizers.legacy.Optimizer):
            return bool(inner.variables())
        return bool(getattr(inner, "_built", False))

    def loss_scale_variables(self, optimizer: Any) -> list[Variable]:
        if not getattr(optimizer, "dynamic", False):
            return []
        return [optimizer._loss_scale.current_loss_scale, optimizer.dynamic_counter]

    def loss_objects(self, container: Any) -> list[Any]:
        return leaves(container._losses) if container.built else []

    def with_loss_objects(self, container: Any, losses: list[Any]) -> Any:
        given = iter(losses)
        return overriding(container, "_losses", [x and next(given) for x in container._losses])

    def build_metrics(self, container: Any, y_true: Any, y_pred: Any) -> None:
        if not container.built:
            container.build(y_pred, container._conform_to_outputs(y_pred, y_true))

    def draws_random_numbers(self, layer: Any) -> bool:
        return getattr(layer, "_random_generator", None) is not None

    def reducing(self, optimizer: Any, reduce: Reducer) -> contextlib.AbstractContextManager[Any]:
        apply = optimizer.apply_gradients

        def reduce_then_apply(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            pairs = list(grads_and_vars)
            if not pairs:
                return apply(pairs, *args, **kwargs)
            grads, variables = zip(*pairs, strict=True)
            reduced = reduce(list(grads), list(variables))
            return apply(list(zip(reduced, variables, strict=True)), *args, **kwargs)

        return overriding(optimizer, "apply_gradients", reduce_then_apply)

    def seed_steps(self) -> list[Place]:
        return []

    def mixes_rows(self, layer: Any) -> bool:
        return self.is_batch_normalization(layer) and layer.virtual_batch_size is not None

    def is_batch_normalization(self, layer: Any) -> bool:
        return isinstance(layer, self.keras.layers.BatchNormalization.__base__)

    def own_untrained_weights(self, layer: Any) -> list[Variable]:
        weights = set(map(id, self.weights(layer)))
        return [weight for weight in layer._non_trainable_weights if id(weight) in weights]

    def confine_average(self, optimizer: Any, weights: list[Variable]) -> None:
        """Keras 2 averages only the weights that it is given."""

    def averaged_weights(self, model: Model) -> list[Variable]:
        return self.built_for(model.optimizer, model.trainable_variables)

    @contextlib.contextmanager
    def with_moments(self, layer: Any, moments: MomentsFunction) -> Iterator[None]:
        own = layer._calculate_mean_and_var
        own_fused = layer._fused_batch_norm

        def calculate(inputs: Any, axes: list[int], keep_dims: bool, mask: Any = None) -> Any:
            return moments(inputs, axes, mask, lambda: own(inputs, axes, keep_dims, mask))[:2]

        def fused(inputs: Any, mask: Any, training: Any) -> Any:
            if not tf.get_static_value(training):
                return own_fused(inputs, mask, training)
            return _as_if_fused(layer, inputs, moments)

        with (
            overriding(layer, "_calculate_mean_and_var", calculate),
            overriding(layer, "_fused_batch_norm", tf.autograph.experimental.do_not_convert(fused)),
        ):
            yield

    @contextlib.contextmanager
    def creating(self) -> Iterator[None]:
        backend = importlib.import_module("tf_keras.src.backend")
        with (
            replacing(backend, "PER_GRAPH_OBJECT_NAME_UIDS", {}),
            # Without generators, dropout's random state hides in kernels and cannot be saved.
            replacing(backend, "_USE_GENERATOR_FOR_RNG", True),
        ):
            yield


def _as_if_fused(layer: Any, inputs: Any, moments: MomentsFunction) -> Any:
    """The kernel for images ignores a mask, and keeps the variance with Bessel's correction."""
    values = tf.cast(inputs, tf.float32)
    axes = [axis for axis in range(inputs.shape.rank) if axis not in layer.axis]
    mean, variance, count = moments(
        values, axes, None, lambda: tf.nn.moments(values, axes, keepdims=True)
    )
    correction = tf.cast(count / tf.maximum(count - 1, 1), tf.float32)
    for moving, new in ((layer.moving_mean, mean), (layer.moving_variance, variance * correction)):
        moving.assign_sub((moving - tf.reshape(new, [-1])) * (1 - layer.momentum))
    offset, scale = (
        x if x is None else tf.reshape(x, mean.shape) for x in (layer.beta, layer.gamma)
    )
    outputs = tf.nn.batch_normalization(values, mean, variance, offset, scale, layer.epsilon)
    return tf.cast(outputs, inputs.dtype)
