"""Any run of a batch's rows gets the random numbers that those rows get in the whole batch."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support import on_every_rank
from thread_communicator import ThreadCommunicator

from orcalike.step.global_batch import GlobalBatch
from orcalike.step.share import Share

pytestmark = pytest.mark.low_priority

X = np.random.default_rng(0).uniform(0.5, 3, (12, 3)).astype("f4")
KEY = [3, 4]
draw = tf.random


def rows(x):
    return tf.shape(x)[0]


def noise(shape):
    return draw.stateless_normal(shape, KEY)


def after_a_loop(x):
    steps = tf.TensorArray(tf.float32, 2, element_shape=x.shape)
    _, steps = tf.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, y.write(n, x)), (0, steps))
    return tf.transpose(noise(tf.shape(steps.stack())), [1, 0, 2])


def in_a_loop(x):
    def add(n, total):
        return n + 1, total + draw.stateless_normal(tf.shape(total), [n, 0])

    return tf.while_loop(lambda n, _: n < 2, add, (0, x))[1]


def two_batches_in_one(x):
    return tf.stack(tf.split(noise(tf.shape(tf.concat([x, -x], 0))), 2), 1)


FLOATS = ["float16", "bfloat16", "float32", "float64"]
OF_ANY_TYPE = {
    **{
        f"{function.__name__} {dtype}": functools.partial(function, dtype=dtype)
        for function in (
            draw.stateless_uniform,
            draw.stateless_normal,
            draw.stateless_truncated_normal,
        )
        for dtype in FLOATS
    },
    **{
        f"{dtype} below {most}": functools.partial(
            draw.stateless_uniform, minval=most and 0, maxval=most, dtype=dtype
        )
        for dtype in ("int32", "int64")
        for most in (1000, None)
    },
}
DRAWS = {
    **{name: lambda x, f=f: f(tf.shape(x), KEY) for name, f in OF_ANY_TYPE.items()},
    **{f"{name}, aligned": lambda x, f=f: f([rows(x), 8], KEY) for name, f in OF_ANY_TYPE.items()},
    "gamma": lambda x: draw.stateless_gamma(tf.shape(x), KEY, x),
    "poisson": lambda x: draw.stateless_poisson(tf.shape(x), KEY, x),
    "binomial": lambda x: keras.random.binomial(tf.shape(x), 9.0, x / 4, seed=1),
    "beta": lambda x: keras.random.beta(tf.shape(x), 2.0, x, seed=1),
    "categorical": lambda x: keras.random.categorical(x, 4, seed=1),
    "one for each row": lambda x: noise([rows(x)]),
    "no batch axis": lambda x: x * noise([1, 3]),
    "a kernel with as many rows": lambda x: x @ noise([3, 3]),
    "time first": lambda x: tf.transpose(noise([5, rows(x)])),
    "transposed": lambda x: tf.transpose(noise(tf.shape(tf.transpose(x)))),
    "rows times tokens": lambda x: tf.reshape(noise(tf.shape(tf.reshape(x, [-1]))), [-1, 3]),
    "two batches in one": two_batches_in_one,
    "after a loop": after_a_loop,
    "in a loop": in_a_loop,
    "in a nested function": tf.function(lambda x: noise(tf.shape(x))),
    "in a branch": lambda x: tf.cond(rows(x) > 0, lambda: noise(tf.shape(x)), lambda: x),
}


def in_a_share(function, group, spec):
    steps = GlobalBatch(model=keras.Sequential(), group=group, training=True)

    def run(x, share):
        with steps.computing(x, share):
            return function(x)

    return tf.function(run, autograph=False).get_concrete_function(spec, Share.spec())


@functools.cache
def traced(name):
    return in_a_share(DRAWS[name], ThreadCommunicator.group(2)[0], tf.TensorSpec([None, 3]))


@pytest.mark.parametrize("name", DRAWS)
@given(bounds=st.lists(st.integers(0, len(X)), min_size=2, max_size=2, unique=True).map(sorted))
def test_rows_get_their_own_numbers(name, bounds):
    first, stop = bounds
    own = traced(name)(X[first:stop], Share.of(stop - first, first, len(X)))
    whole = DRAWS[name](tf.constant(X))
    np.testing.assert_allclose(np.float64(own), np.float64(whole[first:stop]), rtol=1e-5)


STATEFUL = {
    "gamma": lambda x: draw.gamma([], x),
    "poisson": lambda x: draw.poisson([], x),
    "categorical": lambda x: draw.categorical(x, 4),
    "truncated normal": lambda x: draw.truncated_normal(tf.shape(x)),
    "integers": lambda x: draw.uniform(tf.shape(x), 0, 1000, tf.int32),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_so_they_do_from_a_draw_without_a_seed(name):
    alone, shared = (
        in_a_share(STATEFUL[name], ThreadCommunicator.group(size)[0], tf.TensorSpec([None, 3]))
        for size in (1, 2)
    )
    whole = alone(X, Share.of(12, 0, 12))
    np.testing.assert_array_equal(shared(X[5:9], Share.of(4, 5, 12)), whole[5:9])
    assert not np.array_equal(alone(X, Share.of(12, 0, 12, step=1)), whole)


def test_they_cost_only_those_rows():
    """All of this batch's numbers would take 24 GB."""
    total = 2 * 10**9
    function = traced("stateless_random_normal float32")
    last_two = function(X[:2], Share.of(2, total - 2, total))
    np.testing.assert_array_equal(function(X[:1], Share.of(1, total - 1, total)), last_two[1:])


def test_ragged_rows_get_their_own_numbers():
    ragged = tf.ragged.constant([[1.0], [2, 3, 4], [], [5, 6], [7]])
    bounds = [(0, 2), (2, 5)]

    def noisy(x):
        return noise(tf.shape(x.flat_values))

    spec = tf.RaggedTensorSpec([None, None], tf.float32)
    group = ThreadCommunicator.group(2)
    functions = [in_a_share(noisy, member, spec) for member in group]

    def own(member):
        first, stop = bounds[member.rank]
        return functions[member.rank](ragged[first:stop], Share.of(stop - first, first, 5))

    np.testing.assert_array_equal(np.concatenate(on_every_rank(2, own)), noisy(ragged))


def test_a_size_that_belongs_to_no_row_is_refused():
    function = in_a_share(
        lambda x: noise([rows(x) + 1]), ThreadCommunicator.group(2)[0], tf.TensorSpec([None, 3])
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="no multiple of the number of rows"):
        function(X[:4], Share.of(4, 0, 12))
