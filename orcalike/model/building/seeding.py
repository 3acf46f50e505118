"""Seeds every source of randomness that user code may draw from."""

import contextlib
import random
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from orcalike.patches.keras.api import keras_apis_in_use
from orcalike.utils.context_variables import holding
from orcalike.utils.lazy_tf import tf

# Seeds and Keras's settings are global, so only one thread at a time may draw under them.
global_state_lock = threading.RLock()
_later_undoing = ContextVar[contextlib.ExitStack | None]("later_undoing", default=None)
_UNSEEDED = 87654321  # what TensorFlow reports when nobody has set a seed


def new_seed() -> int:
    with global_state_lock:
        return random.randrange(2**31)


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0] >> 1)


@contextlib.contextmanager
def seeded(seed: int, *, lasting: bool = False) -> Iterator[None]:
    """Seeds the block. Unless `lasting`, it then puts the process's own streams back."""
    with global_state_lock, contextlib.ExitStack() as at_the_end:
        undo = _later_undoing.get() if lasting else at_the_end
        if undo is not None:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            tf_seed, _ = tf.compat.v1.get_seed(0)
            undo.callback(tf.random.set_seed, None if tf_seed == _UNSEEDED else tf_seed)
        for api in keras_apis_in_use():
            api.keras.utils.set_random_seed(seed)
        yield


@contextlib.contextmanager
def ending_lasting_seeds() -> Iterator[None]:
    """For a worker in the user's process, whose streams must come back in the end."""
    undo = contextlib.ExitStack()
    try:
        with holding(_later_undoing, undo):
            yield
    finally:
        with global_state_lock:
            undo.close()
