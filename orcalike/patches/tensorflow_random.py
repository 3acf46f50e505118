"""Where TensorFlow draws random numbers, and how its kernels use Philox's counter.

Both Kerases draw through these functions. Holds for tensorflow>=2.20,<2.23.
"""

import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from orcalike.patches.tools import Place
from orcalike.utils.lazy_tf import Tensor, tf

_STATEFUL = "tensorflow.python.ops.gen_random_ops"
_BY_SEED = "tensorflow.python.ops.gen_stateless_random_ops"
_BY_COUNTER = "tensorflow.python.ops.gen_stateless_random_ops_v2"
_COUNTER_BYTES = 16
_THREEFRY = 2


class Kernel(NamedTuple):
    """A stateless operation.

    Attributes:
        reserve: The random words that it sets aside for each value, or 0 if that is not fixed.
        parameters: Its inputs that may have a value for each row.
    """

    reserve: int = 0
    parameters: tuple[str, ...] = ()


_KERNELS = {
    _BY_COUNTER: {
        "stateless_random_gamma_v3": Kernel(parameters=("alpha",)),
        "stateless_random_normal_v2": Kernel(1),
        "stateless_random_uniform_full_int_v2": Kernel(1),
        "stateless_random_uniform_int_v2": Kernel(1),
        "stateless_random_uniform_v2": Kernel(1),
        "stateless_truncated_normal_v2": Kernel(256),
    },
    _BY_SEED: {
        "stateless_multinomial": Kernel(parameters=("logits",)),
        "stateless_parameterized_truncated_normal": Kernel(
            parameters=("means", "stddevs", "minvals", "maxvals")
        ),
        "stateless_random_binomial": Kernel(parameters=("counts", "probs")),
        "stateless_random_poisson": Kernel(parameters=("lam",)),
    },
}
_signature = functools.cache(inspect.signature)


@functools.cache
def stateless() -> dict[Place, Kernel]:
    return {
        (importlib.import_module(module), name): kernel
        for module, kernels in _KERNELS.items()
        for name, kernel in kernels.items()
    }


@functools.cache
def stateful() -> dict[Place, Callable[..., Tensor]]:
    """For each, a function of a seed and of its own arguments that draws the same distribution."""
    draw = tf.random

    def shuffle(key: Tensor, value: Any, **_: Any) -> Tensor:
        return tf.gather(value, tf.argsort(draw.stateless_uniform(tf.shape(value)[:1], key)))

    def gamma(key: Tensor, shape: Tensor, alpha: Tensor, **_: Any) -> Tensor:
        return draw.stateless_gamma(_followed_by(shape, alpha), key, alpha, dtype=alpha.dtype)

    def poisson(key: Tensor, shape: Tensor, rate: Any, dtype: Any, **_: Any) -> Tensor:
        return draw.stateless_poisson(_followed_by(shape, rate), key, rate, dtype)

    functions: dict[str, Callable[..., Tensor]] = {
        "multinomial": lambda key, logits, count, output_dtype, **_: draw.stateless_categorical(
            logits, count, key, output_dtype
        ),
        "random_gamma": gamma,
        "random_poisson_v2": poisson,
        "random_shuffle": shuffle,
        "random_standard_normal": lambda key, shape, dtype, **_: draw.stateless_normal(
            shape, key, dtype=dtype
        ),
        "random_uniform": lambda key, shape, dtype, **_: draw.stateless_uniform(
            shape, key, dtype=dtype
        ),
        "random_uniform_int": lambda key, shape, minval, maxval, **_: draw.stateless_uniform(
            shape, key, minval, maxval, minval.dtype
        ),
        "truncated_normal": lambda key, shape, dtype, **_: draw.stateless_truncated_normal(
            shape, key, dtype=dtype
        ),
    }
    module = importlib.import_module(_STATEFUL)
    return {(module, name): function for name, function in functions.items()}


def _followed_by(shape: Tensor, parameter: Any) -> Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


def generator_step() -> Place:
    """Gives a `tf.random.Generator`'s key and counter for a shape, and moves it on by that size."""
    return tf.random.Generator, "_prepare_key_counter"


def key_and_counter(seed: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed))


def arguments_of(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def can_skip(kernel: Kernel, arguments: dict[str, Any]) -> bool:
    return bool(kernel.reserve) and tf.get_static_value(arguments["alg"]) != _THREEFRY


def groups_of(kernel: Kernel, dtype: Any) -> tuple[int, int]:
    """Returns how many values are drawn together, and how far they move the counter."""
    values = _COUNTER_BYTES // max(dtype.size, 4)
    return values, max(values * kernel.reserve // 4, 1)


def draws(operation: str) -> bool:
    return bool(re.search("Random|Multinomial|TruncatedNormal", operation))


def has_hidden_state(operation: str) -> bool:
    return draws(operation) and not re.search("Stateless|Grad", operation)
