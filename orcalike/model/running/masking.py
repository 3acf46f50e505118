"""Finds out whether a model's answers stay the same when its rows are padded.

The layers cannot tell: a convolution drops a mask, and a Dense layer on each token needs none. So
the model runs on made-up rows, alone and padded. It runs with random weights, since zeros and
trained weights can hide what a later step would show.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from orcalike.model.building.devices import CPU
from orcalike.model.building.settings import with_settings_of
from orcalike.model.preprocessing.layers import with_dummy_state
from orcalike.model.preprocessing.preprocessor import forward
from orcalike.model.running.prediction import as_input, as_plain_tensor
from orcalike.model.running.stateful import stateful_layers
from orcalike.model.signature import Signature, TensorSpec
from orcalike.model.variables import restoring
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.layers import pads_to_the_longest
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import leaves

_ROWS = 4
_LENGTHS = (2, 5)
_ADDED = 7
_WORDS = np.array(["a", "1", "the"])
_OF_THE_SPREAD = 1e-3  # between different rows, which padding may change an answer by
_ROUNDING = 1e-6

_Pair = tuple[list[np.ndarray], list[np.ndarray]]  # the outputs for rows alone, and padded


def ignores_padding(model: Model, signature: Signature, fills: Mapping[str, float | str]) -> bool:
    """`fills` has the value that each input is padded with. In doubt, it does not."""
    specs = signature.inputs.items
    if not fills or any(None in spec.shape[1:] for spec in specs):
        return False

    def answers(length: int, kinds: int) -> _Pair:
        rows = [_made_up(spec, length, kinds, differs=spec.name in fills) for spec in specs]
        padded = [_padded(x, fills.get(spec.name)) for spec, x in zip(specs, rows, strict=True)]
        cut = [
            output[:, :length] if spec.length_of else output
            for spec, output in zip(signature.outputs.items, run(padded), strict=True)
        ]
        return run(rows), cut

    with _at_random(model, signature) as run:
        for kinds in (3, 2):  # of values, since an Embedding may have only two rows
            with contextlib.suppress(Exception):
                return all(_are_same(answers(length, kinds)) for length in _LENGTHS)
    return False


def reads_padding_of_texts(model: Model, signature: Signature) -> bool:
    """Whether a TextVectorization pads to a batch's longest text, and the model reads that."""
    api = keras_api_of(model)
    layers = (x for x in api.layers(model) if isinstance(x, api.keras.layers.TextVectorization))
    if not any(map(pads_to_the_longest, layers)):
        return False
    alone = [_made_up(spec, _LENGTHS[0], 2, differs=True) for spec in signature.inputs.items]
    beside = [rows.astype(object) if rows.dtype.kind == "U" else rows for rows in alone]
    for rows in beside:
        if rows.dtype == object:
            rows[-1] = " ".join(_WORDS.repeat(_ADDED))
    with _at_random(model, signature) as run, contextlib.suppress(Exception):
        own = [output[:-1] for output in run(alone)]
        cut = [y[tuple(map(slice, x.shape))] for x, y in zip(own, run(beside), strict=True)]
        return not _are_same((own, cut))
    return False


@contextlib.contextmanager
def _at_random(
    model: Model, signature: Signature
) -> Iterator[Callable[[list[np.ndarray]], list[np.ndarray]]]:
    """Gives a function from the inputs to the outputs. It leaves the model as it was."""
    api = keras_api_of(model)
    weights = [one for one in api.weights(model) if tf.as_dtype(one.dtype).is_floating]
    layers = api.layers(model)
    tables = {id(w) for x in layers if isinstance(x, api.keras.layers.Embedding) for w in x.weights}

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        if stateful_layers(model):
            raise ValueError("padding would change the state that the next batch starts from")
        tensors = list(map(as_input, signature.inputs.items, inputs))
        outputs = leaves(forward(model, signature.inputs.arrange(tensors)))
        return [np.asarray(as_plain_tensor(output)) for output in outputs]

    with contextlib.ExitStack() as stack:
        stack.enter_context(with_settings_of(model))
        stack.enter_context(tf.device(CPU))
        stack.enter_context(with_dummy_state(model))
        stack.enter_context(restoring(weights + api.random_states(model)))
        for number, weight in enumerate(weights):
            values = tf.random.stateless_normal(weight.shape, (number, 0))
            if len(weight.shape) > 1 and id(weight) not in tables:
                values /= math.sqrt(max(math.prod(weight.shape[:-1]), 1))
            elif len(weight.shape) < 2:  # a variance must stay positive
                values = 0.5 + abs(values) / 2 if np.all(weight.numpy() > 0) else values / 4
            weight.assign(tf.cast(values, weight.dtype))
        yield run


def _made_up(spec: TensorSpec, length: int, kinds: int, *, differs: bool) -> np.ndarray:
    """Each row begins with 1, so that no mask hides all of it."""
    shape = [length if size is None else size for size in spec.shape]
    numbers = np.random.RandomState(0).randint(kinds, size=(_ROWS, *shape)) if differs else 1
    numbers = np.broadcast_to(numbers, (_ROWS, *shape)).copy()
    numbers.reshape(_ROWS, -1)[:, :1] = 1
    return _WORDS[numbers] if spec.dtype == "string" else numbers


def _padded(rows: np.ndarray, fill: float | str | None) -> np.ndarray:
    if fill is None:
        return rows
    return np.concatenate([rows, np.full((_ROWS, _ADDED, *rows.shape[2:]), fill)], axis=1)


def _are_same(pair: _Pair) -> bool:
    for alone, padded in zip(*pair, strict=True):
        if alone.shape != padded.shape:
            return False
        if alone.dtype.kind == "f":
            tolerance = _OF_THE_SPREAD * np.ptp(alone, axis=0).max() + _ROUNDING * abs(alone).max()
            if not (abs(alone - padded) <= tolerance).all():
                return False
        elif (alone != padded).any():
            return False
    return bool(pair[0])
