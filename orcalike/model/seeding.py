"""Seeds every source of randomness that user code may draw from."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np

from orcalike.model.keras_api import keras_apis_in_use
from orcalike.model.lazy_tf import tf


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0] >> 1)


def seed_everything(seed: int) -> None:
    for api in keras_apis_in_use():
        api.keras.utils.set_random_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the block, and then puts the process's own streams back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    tf_seed, _ = tf.compat.v1.get_seed(0)
    seed_everything(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        unseeded = tf_seed == 87654321  # what TensorFlow reports when nobody has set one
        tf.random.set_seed(None if unseeded else tf_seed)
