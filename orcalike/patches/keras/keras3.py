"""What differs between the two Kerases, as Keras 3 has it."""

import collections
import contextlib
import functools
import importlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from orcalike.errors import ModelError, missing_extra
from orcalike.patches.keras.layers import gathering
from orcalike.patches.keras.names import check_keras_names
from orcalike.patches.tensorflow import converted, converting
from orcalike.patches.tools import Place, overriding, replacing
from orcalike.utils.lazy_tf import Model, Variable, tf, without_collections
from orcalike.utils.nests import leaves

# Takes gradients and their weights, gives the gradients to apply.
Reducer = Callable[[list[Any], list[Any]], list[Any]]
# Takes inputs, the axes to reduce, a mask, and a function for the mean and the variance of those
# inputs. Gives the mean, the variance and the number of values behind them.
MomentsFunction = Callable[[Any, list[int], Any, Callable[[], Any]], tuple[Any, Any, Any]]

_JIT_LEFT_OPEN: weakref.WeakSet[Any] = weakref.WeakSet()
_GLOBAL_STATE = "keras.src.backend.common.global_state"
_DROPS_MASKS = "3.16.0"
_BACKEND_SETTINGS = ("floatx", "epsilon", "image_data_format")
KERAS_PACKAGES = ("keras", "tf_keras")


def is_of_keras(definition: object) -> bool:
    """Whether a class or a function is Keras's own."""
    return (getattr(definition, "__module__", None) or "").partition(".")[0] in KERAS_PACKAGES


def clips(optimizer: Any) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


class Keras3:
    """What orcalike needs from Keras beyond its public interface, for Keras 3."""

    package = "keras"
    autograph = False
    containers = ("_compile_loss", "_compile_metrics")  # a model's attributes for what is compiled
    metric_function = "_fn"
    metric_lists = ("_flat_metrics", "_flat_weighted_metrics")  # of the second, by output
    no_metrics: tuple[()] | None = None  # in those, for an output that has none
    masks_all_metrics = False  # with an output's mask, and not only those that wrap a function
    settings_of_a_thread: tuple[str, ...] = ("dtype_policy", "flash_attention")
    model_from_config = "_model_from_config"  # the function by which `load_model` makes the layers
    lambda_utilities = "python_utils"
    applying = "apply"  # the optimizer's method through which all gradients pass
    places_of_weights = "_trainable_variables_indices"  # in an optimizer's slots

    @functools.cached_property
    def keras(self) -> Any:
        tf.constant  # noqa: B018  (loads TensorFlow quietly before Keras does it loudly)
        try:
            with without_collections():
                return importlib.import_module(self.package)
        except ImportError as error:
            if self.package == "keras":
                raise
            raise ModelError(*missing_extra("Keras 2", "`tf_keras`", "keras2").args) from error

    @property
    def trainer_class(self) -> Any:
        """The class that defines `compile`. Keras does not call another class's on loading."""
        return next(base for base in self.keras.Model.__mro__ if "compile" in vars(base))

    def check_version(self) -> None:
        check_keras_names(self.keras.__name__)

    def refuse_lost_masks(self, model: Model) -> None:
        """The package's requirements exclude that version, but a later upgrade may bring it."""
        if self.keras.__version__ == _DROPS_MASKS and any(
            getattr(layer, "mask_zero", False) or getattr(layer, "mask_value", None) is not None
            for layer in self.layers(model)
        ):
            raise ModelError(
                f"Keras {_DROPS_MASKS} drops the mask after a recurrent layer, so this model may "
                f"learn from its padding. Run: pip install 'keras!={_DROPS_MASKS}'"
            )

    def is_compiled(self, model: Model) -> bool:
        return bool(model.compiled)

    def traceable(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Keras 2 lets a model's code branch on tensors."""
        if not self.autograph or tf.executing_eagerly():
            return method
        return converted(method)

    def converting(self) -> Any:
        """Inside this, Keras 2 makes the losses and metrics that it calls `traceable` again."""
        return converting() if self.autograph else contextlib.nullcontext()

    def is_optimizer(self, value: object) -> bool:
        return isinstance(value, self.keras.optimizers.Optimizer)

    def layers(self, model: Model) -> list[Any]:
        return list(model._flatten_layers())

    def weights(self, layer: Any) -> list[Any]:
        return list(layer.weights)

    def input_name(self, tensor: Any) -> str:
        return tensor._keras_history[0].name

    def steps_per_execution(self, model: Model) -> int:
        return int(model.steps_per_execution)

    def count_steps(self, model: Model, steps: int, *, training: bool) -> None:
        """Keras 2's TensorBoard reads the step from counters that the model's own `fit` keeps."""

    def reset_step_count(self, model: Model, *, training: bool) -> None:
        """See `count_steps`."""

    def leaves_jit_open(self, model: Model) -> bool:
        return model in _JIT_LEFT_OPEN and not model.jit_compile

    def optimizers(self, model: Model) -> list[Any]:
        """The compiled optimizer, and any other that the model holds, as a GAN does."""
        held = [leaf for _, value in sorted(vars(model).items()) for leaf in leaves(value)]
        return list({id(value): value for value in held if self.is_optimizer(value)}.values())

    def inner_optimizers(self, model: Model) -> list[Any]:
        """Those that only its layers and sub-models hold. Keras's own step never uses them."""
        if is_of_keras(type(model).train_step):
            return []
        own = set(map(id, self.optimizers(model)))
        held = (one for layer in self.layers(model)[1:] for one in self.optimizers(layer))
        return list({id(one): one for one in held if id(one) not in own}.values())

    def unwrapped(self, optimizer: Any) -> Any:
        """A LossScaleOptimizer leaves the updates, and their state, to the one that it wraps."""
        return getattr(optimizer, "inner_optimizer", optimizer)

    def is_built(self, optimizer: Any) -> bool:
        return bool(optimizer.built)

    def built_optimizers(self, model: Model) -> list[Any]:
        return self.optimizers(model) + list(filter(self.is_built, self.inner_optimizers(model)))

    def loss_scale_variables(self, optimizer: Any) -> list[Variable]:
        """Those that `optimizer_variables` leaves out."""
        return []

    def loss_objects(self, container: Any) -> list[Any]:
        return [entry.loss for entry in container._flat_losses or ()]

    def with_loss_objects(self, container: Any, losses: list[Any]) -> Any:
        """While this lasts, the container calls these in place of its `loss_objects`."""
        entries = zip(container._flat_losses, losses, strict=True)
        return overriding(container, "_flat_losses", [x._replace(loss=new) for x, new in entries])

    def build_metrics(self, container: Any, y_true: Any, y_pred: Any) -> None:
        if not container.built:
            container.build(y_true, y_pred)

    @contextlib.contextmanager
    def weighting_only(self, container: Any, *, plain: bool) -> Iterator[None]:
        """The container updates its plain metrics or its weighted ones, and gives them weights."""
        lists = [getattr(container, name) for name in self.metric_lists]
        with (
            overriding(container, self.metric_lists[0], [self.no_metrics] * len(lists[0])),
            overriding(container, self.metric_lists[1], lists[not plain]),
        ):
            yield

    def loss_weights(self, model: Model) -> Any:
        return getattr(getattr(model, self.containers[0], None), "_user_loss_weights", None)

    def wraps_function(self, metric: Any) -> bool:
        return isinstance(metric, self.keras.metrics.MeanMetricWrapper)

    def function_of_metric(self, metric: Any) -> Callable[[Any, Any], Any]:
        return functools.partial(metric._fn, **metric._fn_kwargs)

    def draws_random_numbers(self, layer: Any) -> bool:
        return bool(layer._seed_generators)

    def seed_steps(self) -> list[Place]:
        """The methods by which a generator gives its next seed."""
        return [(self.keras.random.SeedGenerator, "next")]

    def mixes_rows(self, layer: Any) -> bool:
        """Traced for any number of rows, an elastic transform distorts only a batch's first."""
        layers = self.keras.layers
        return isinstance(layer, layers.MixUp | layers.CutMix | layers.RandomElasticTransform)

    def is_batch_normalization(self, layer: Any) -> bool:
        return isinstance(layer, self.keras.layers.BatchNormalization)

    def own_untrained_weights(self, layer: Any) -> list[Variable]:
        return list(layer._non_trainable_variables)

    def built_for(self, optimizer: Any, weights: list[Variable]) -> list[Variable]:
        """Those of the weights for which the optimizer has state, in its own order."""
        inner = self.unwrapped(optimizer)
        places = getattr(inner, self.places_of_weights, None)
        if places is None:  # a legacy optimizer of Keras 2
            return weights
        own = (weight for weight in weights if inner._var_key(weight) in places)
        return sorted(own, key=lambda weight: places[inner._var_key(weight)])

    def averages_weights(self, optimizer: Any) -> bool:
        return bool(getattr(self.unwrapped(optimizer), "use_ema", False))

    def confine_average(self, optimizer: Any, weights: list[Variable]) -> None:
        """Makes an optimizer that has state for all weights average only those that it trains."""
        inner = self.unwrapped(optimizer)
        pairs = zip(inner._trainable_variables, inner._model_variables_moving_average, strict=True)
        averages = {id(weight): average for weight, average in pairs}
        own = [weight for weight in weights if id(weight) in averages]
        vars(inner)["_trainable_variables"] = own
        vars(inner)["_model_variables_moving_average"] = [averages[id(weight)] for weight in own]

    def build_optimizer(self, optimizer: Any, variables: list[Variable]) -> None:
        if not optimizer.built:
            optimizer.build(variables)

    def optimizer_variables(self, optimizer: Any) -> list[Any]:
        return list(optimizer.variables)

    def accumulators(self, optimizer: Any) -> dict[int, Any]:
        """By the id of their weight. Empty unless they simply add up the gradients given."""
        if not optimizer.gradient_accumulation_steps or optimizer.loss_scale_factor:
            return {}
        pairs = zip(optimizer._trainable_variables, optimizer._accumulated_gradients, strict=True)
        found = {id(weight): accumulator for weight, accumulator in pairs}
        return {} if any(accumulator is None for accumulator in found.values()) else found

    def steps_taken(self, optimizer: Any) -> Any:
        """A variable that counts steps, where `iterations` counts updates."""
        return self.unwrapped(optimizer)._iterations

    def rate_or_schedule(self, optimizer: Any) -> Any:
        """`learning_rate` gives only a schedule's present value."""
        return self.unwrapped(optimizer)._learning_rate

    def new_variable(self, value: float) -> Variable:
        return self.keras.Variable([value])

    def new_optimizer_like(self, optimizer: Any) -> Any:
        """A schedule goes past the config, since one of the user's often has none."""
        inner = self.unwrapped(optimizer)
        schedule = getattr(inner, "_learning_rate", None)
        if not callable(schedule):
            return type(optimizer).from_config(optimizer.get_config())
        stand_in = self.keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
        with overriding(inner, "_learning_rate", stand_in):
            new = type(optimizer).from_config(optimizer.get_config())
        vars(self.unwrapped(new))["_learning_rate"] = schedule
        return new

    def updates_linearly(self, optimizer: Any) -> bool:
        """Whether a sparse gradient has the effect of its dense sum. Adam squares each slice."""
        return type(optimizer) is self.keras.optimizers.SGD and not clips(optimizer)

    def applies_as_given(self, optimizer: Any) -> bool:
        """Whether a gradient reaches `update_step` unseen, and unchanged."""
        is_stock = is_of_keras(type(optimizer)) and self.unwrapped(optimizer) is optimizer
        return is_stock and not (clips(optimizer) or optimizer.loss_scale_factor)

    def finish_training(self, model: Model) -> None:
        optimizer = model.optimizer
        if self.averages_weights(optimizer):
            optimizer.finalize_variable_values(self.averaged_weights(model))
        elif hasattr(optimizer, "finalize_variable_values"):
            optimizer.finalize_variable_values(model.trainable_variables)

    def averaged_weights(self, model: Model) -> list[Variable]:
        return self.unwrapped(model.optimizer)._trainable_variables

    def random_states(self, model: Model) -> list[Any]:
        layers = self.layers(model)
        return [generator.state for layer in layers for generator in layer._seed_generators]

    def metric_variables(self, model: Model) -> list[Any]:
        found = {id(v): v for metric in model.metrics for v in metric.variables}
        return list(found.values())

    def per_output_loss_metrics(self, model: Model) -> list[Any]:
        """Metrics that Keras weights by a batch size which it only knows when it is static."""
        return list(model._compile_loss.metrics) if model._compile_loss else []

    def refresh_after_restore(self, model: Model) -> bool:
        """Normalization computes with constants copied from its weights. True if one changes."""
        layers = [x for x in self.layers(model) if isinstance(x, self.keras.layers.Normalization)]

        def constants() -> list[Any]:
            found = (
                getattr(layer, name, None) for layer in layers for name in ("mean", "variance")
            )
            return [np.asarray(constant).tolist() for constant in found]

        before = constants()
        for layer in layers:
            layer.finalize_state()
        return constants() != before

    def reducing(self, optimizer: Any, reduce: Reducer) -> contextlib.AbstractContextManager[Any]:
        """While this lasts, gradients pass through `reduce` before the optimizer sees them."""
        apply = optimizer.apply

        def reduce_then_apply(grads: Any, trainable_variables: Any = None) -> Any:
            given = trainable_variables
            weights = optimizer._trainable_variables if given is None else list(given)
            return apply(reduce(list(grads), weights), weights)

        return overriding(optimizer, "apply", reduce_then_apply)

    @contextlib.contextmanager
    def withholding(self, optimizer: Any, take: Callable[[list, list], object]) -> Iterator[None]:
        """While this lasts, `take` gets the gradients and their weights, and nothing is updated."""
        with (
            overriding(optimizer, self.applying, lambda *args, **kwargs: None),
            self.reducing(optimizer, lambda *given: (take(*given), given[0])[1]),
        ):
            yield

    def with_moments(
        self, layer: Any, moments: MomentsFunction
    ) -> contextlib.AbstractContextManager[Any]:
        """While this lasts, a BatchNormalization layer gets its statistics from `moments`."""
        own = layer._moments

        def calculate(inputs: Any, mask: Any) -> tuple[Any, Any]:
            return moments(inputs, layer._reduction_axes, mask, lambda: own(inputs, mask))[:2]

        return overriding(layer, "_moments", calculate)

    @contextlib.contextmanager
    def reading_tables_in_place(self, model: Model) -> Iterator[None]:
        """Keras 3's Embedding reads its whole table, which after a sparse update is a copy."""
        with contextlib.ExitStack() as stack:
            for layer in self.layers(model):
                if type(layer) is self.keras.layers.Embedding and layer.built:
                    stack.enter_context(overriding(layer, "call", gathering(layer)))
            yield

    def settings(self) -> dict[str, Any]:
        """A dtype policy of `None` follows `floatx`."""
        state = importlib.import_module(_GLOBAL_STATE)
        policy = state.get_global_attribute("dtype_policy")
        return {
            **{name: getattr(self.keras.backend, name)() for name in _BACKEND_SETTINGS},
            "dtype_policy": policy and policy.name,
            "flash_attention": state.get_global_attribute("flash_attention"),
        }

    def set_setting(self, name: str, value: Any) -> None:
        if name in _BACKEND_SETTINGS:
            getattr(self.keras.backend, f"set_{name}")(value)
        elif name == "dtype_policy" and (value or self.package == "tf_keras"):
            self.keras.mixed_precision.set_global_policy(value)
        else:
            importlib.import_module(_GLOBAL_STATE).set_global_attribute(name, value)

    def before_loading_state(self, prepare: Callable[[Model], object]) -> Any:
        """While this lasts, `load_model` calls `prepare` with the model, and then fills it."""
        library = importlib.import_module(f"{self.package}.src.saving.saving_lib")
        create = getattr(library, self.model_from_config)

        def create_and_prepare(*args: Any, **kwargs: Any) -> Model:
            with replacing(library, self.model_from_config, create):  # Keras 2 calls it again
                model = create(*args, **kwargs)
            prepare(model)
            return model

        return replacing(library, self.model_from_config, create_and_prepare)

    def giving_lambdas(self, names: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
        """Keras loads a lambda's code without the globals that it uses, such as `tf`."""
        library = importlib.import_module(f"{self.package}.src.utils.{self.lambda_utilities}")
        load = library.func_load

        def with_names(*args: Any, globs: Any = None, **kwargs: Any) -> Any:
            return load(*args, globs={**(globs or {"__name__": "__main__"}), **names}, **kwargs)

        return replacing(library, "func_load", with_names)

    def in_safe_mode(self, is_safe: bool) -> contextlib.AbstractContextManager[Any]:
        """Keras 3 needs no help, and in its scope KerasHub's tokenizers would not load."""
        return contextlib.nullcontext()

    def as_on_a_cpu_host(self) -> contextlib.AbstractContextManager[Any]:
        """Keras turns XLA on if the host has a GPU, even a hidden one. XLA clamps a bad index."""
        return replacing(self.trainer_class, "_resolve_auto_jit_compile", lambda model: False)

    @contextlib.contextmanager
    def creating(self) -> Iterator[None]:
        """Numbers names from zero, so that a metric is `auc` everywhere, and never `auc_3`."""
        state = importlib.import_module(_GLOBAL_STATE)
        before = state.get_global_attribute("object_name_uids")
        state.set_global_attribute("object_name_uids", collections.defaultdict(int))
        compile_ = self.trainer_class.compile

        @functools.wraps(compile_)
        def noting(model: Model, *args: Any, **kwargs: Any) -> None:
            """Keras forgets that `jit_compile` was "auto"."""
            compile_(model, *args, **kwargs)
            given = inspect.signature(compile_).bind(model, *args, **kwargs).arguments
            is_open = given.get("jit_compile", "auto") == "auto"
            (_JIT_LEFT_OPEN.add if is_open else _JIT_LEFT_OPEN.discard)(model)

        try:
            with replacing(self.trainer_class, "compile", noting):
                yield
        finally:
            state.set_global_attribute("object_name_uids", before)
