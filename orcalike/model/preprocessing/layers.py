"""Keras's layers that learn from the data before training, and their state, in either Keras."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from orcalike.errors import DataError, ModelError, UserCodeError
from orcalike.patches.keras.api import KerasApi, keras_api_of
from orcalike.patches.keras.layers import (
    after_each_creation,
    forget_given_vocabulary,
    inner_layer,
    mask_token_count,
    normalized_axes,
    was_given_vocabulary,
)
from orcalike.patches.tools import overriding
from orcalike.utils.lazy_tf import Model, tf

# A layer's terms, and their TF-IDF weights if it has any.
Vocabulary = tuple[list[Any], list[float] | None]
LARGEST_VOCABULARY = 5_000_000


@dataclass(frozen=True)
class Adaptable:
    """`layer` holds the state. `shown` is the layer that the user made, which may wrap it."""

    kind: Literal["moments", "terms", "quantiles"]
    layer: Any
    shown: Any

    @property
    def title(self) -> str:
        return f"{type(self.shown).__name__} layer {self.shown.name!r}"

    @property
    def is_empty(self) -> bool:
        layer = self.layer
        if self.kind == "terms":
            return has_no_terms(layer)
        if self.kind == "quantiles":
            return not layer.bin_boundaries
        if not hasattr(layer, "adapt_mean"):
            return True
        return not (layer.adapt_mean.numpy().any() or (layer.adapt_variance.numpy() != 1).any())

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return normalized_axes(self.layer)

    @property
    def special_terms(self) -> list[Any]:
        """Those at the start of the vocabulary."""
        return _special_terms(self.layer)

    @property
    def max_learned_terms(self) -> int | None:
        return self.layer.max_tokens and self.layer.max_tokens - len(self.special_terms)

    @property
    def has_learned_terms(self) -> bool:
        return self.kind == "terms" and not self.is_empty

    @property
    def vocabulary(self) -> Vocabulary:
        return _vocabulary(self.layer)

    @property
    def room_for_terms(self) -> int | None:
        """How many more `max_tokens` allows."""
        return self.layer.max_tokens and self.layer.max_tokens - self.layer.vocabulary_size()

    def set_moments(self, mean: np.ndarray, variance: np.ndarray) -> None:
        dtype = self.layer.adapt_mean.numpy().dtype
        with np.errstate(over="ignore"):
            mean = mean.astype(dtype)
            variance = variance.astype(dtype)
        self.check_finite([mean, variance])
        self.layer.adapt_mean.assign(mean)
        self.layer.adapt_variance.assign(variance)
        self.layer.finalize_state()

    def check_finite(self, statistics: Any) -> None:
        if not np.isfinite(statistics).all():
            raise DataError(
                f"The {self.title} got values that are NaN, infinite, or too large for their "
                "statistics to fit its dtype. Scale or drop them, and look for a logarithm or a "
                "division before that layer."
            )


def adaptable_layers(model: Model) -> list[Adaptable]:
    """Not those that were given their state as an argument, nor frozen ones that have some."""
    api = keras_api_of(model)
    layers = api.keras.layers
    found = {}
    for shown in api.layers(model):
        layer = inner_layer(shown)
        if isinstance(layer, layers.Normalization):
            if layer.input_mean is None and layer.trainable and not layer.invert:
                found[id(layer)] = Adaptable("moments", layer, shown)
        elif isinstance(layer, layers.Discretization) and layer.num_bins is not None:
            found[id(layer)] = Adaptable("quantiles", layer, shown)
        elif is_lookup(layer, api) and not (layer.invert or was_given_vocabulary(layer)):
            found.setdefault(id(layer), Adaptable("terms", layer, shown))
    return [one for one in found.values() if one.shown.trainable or one.is_empty]


def capture_vocabularies(model: Model) -> list[Vocabulary]:
    return [_vocabulary(layer) for layer in lookup_layers(model)]


def restore_vocabularies(model: Model, vocabularies: list[Vocabulary]) -> None:
    """Also where the creator sets them: terms from a `set` have another order in each process."""
    for layer, (terms, weights) in zip(lookup_layers(model), vocabularies, strict=True):
        weights = weights and weights[: len(terms)]
        if (terms, weights) != _vocabulary(layer):
            set_vocabulary(layer, terms, weights)


def set_vocabulary(layer: Any, terms: list[Any], weights: list[float] | None) -> None:
    # Keras would make fixed-width strings of a list, which it handles several times as slowly.
    given = np.array(terms, object) if holds_text(layer) else terms
    layer.set_vocabulary(given, idf_weights=weights)


def capture_boundaries(model: Model) -> list[list[float]]:
    return [list(map(float, layer.bin_boundaries or ())) for layer in _bucket_layers(model)]


def restore_boundaries(model: Model, boundaries: list[list[float]]) -> None:
    for layer, own in zip(_bucket_layers(model), boundaries, strict=False):
        if own:
            set_boundaries(layer, own)


def set_boundaries(layer: Any, boundaries: list[float]) -> None:
    layer.bin_boundaries = boundaries
    if isinstance(getattr(layer, "summary", None), tf.Variable):  # all that Keras 2 saves of them
        layer.summary.assign([[*boundaries, boundaries[-1]], [1.0] * (len(boundaries) + 1)])


def lookup_layers(model: Model) -> list[Any]:
    api = keras_api_of(model)
    inner = map(inner_layer, api.layers(model))
    return list({id(layer): layer for layer in inner if is_lookup(layer, api)}.values())


@contextlib.contextmanager
def with_dummy_state(model: Model) -> Iterator[None]:
    """Lets a model be traced, for its shapes, before its layers have been adapted."""
    with contextlib.ExitStack() as stack:
        for one in adaptable_layers(model):
            layer = one.layer
            if one.kind == "quantiles" and one.is_empty:
                made_up = list(map(float, range(layer.num_bins - 1)))
                stack.enter_context(overriding(layer, "bin_boundaries", made_up))
            elif one.kind == "terms" and one.is_empty and layer.output_mode == "tf_idf":
                with tf.init_scope():
                    ones = tf.ones(layer.max_tokens or 1)
                stack.enter_context(overriding(layer, "idf_weights_const", ones))
            elif one.kind == "moments" and not layer.built:
                # Normalization keeps tensors from its `build`, which no later graph could use.
                stack.enter_context(overriding(layer, "build", _eager(layer.build)))
        yield


def _eager(build: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(build)
    def eagerly(input_shape: Any) -> None:
        with tf.init_scope():
            build(input_shape)

    return eagerly


def check_sized(layers: list[Any], cause: Exception | None = None) -> None:
    """Raises for a lookup layer whose output is as wide as a vocabulary that it lacks."""
    for layer in layers:
        if layer.output_mode != "int" and not layer.pad_to_max_tokens and has_no_terms(layer):
            raise ModelError(
                f"A layer with output_mode={layer.output_mode!r} has no vocabulary yet, so the "
                "next layer cannot know how wide its input is. Fix the width in advance: "
                f"`max_tokens={layer.max_tokens or 1000}, pad_to_max_tokens=True`."
            ) from cause


@contextlib.contextmanager
def explaining_unsized_lookups(api: KerasApi) -> Iterator[None]:
    """Around a creator, where Keras's own error speaks only of the next layer's shape."""
    made: list[Any] = []
    try:
        with after_each_creation(api.keras.layers.StringLookup.__base__, made.append):
            yield
    except UserCodeError as error:
        if "None" in str(error) or "vocabulary" in str(error):
            check_sized(made, error)
        raise


def move_fragile_vocabularies_to_config(model: Model) -> list[int]:
    """Before saving. Returns their numbers, for `finish_loading`.

    Keras saves a learned vocabulary as lines of text. That splits a term with a line break, drops
    an empty last one, and cannot be loaded beside padded TF-IDF weights. JSON has no such trouble.
    """
    moved = []
    for number, layer in enumerate(lookup_layers(model)):
        if layer.input_vocabulary is None and not has_no_terms(layer):
            terms, weights = _vocabulary(layer)
            text = "\n".join(map(str, terms))
            if weights or not text.isascii() or text.splitlines() != list(map(str, terms)):
                vars(layer).update(input_vocabulary=terms, input_idf_weights=weights)
                moved.append(number)
    return moved


def finish_loading(model: Model, moved_vocabularies: list[int]) -> None:
    for layer in _bucket_layers(model):  # Keras 2 loads a summary, and leaves it at that
        if isinstance(getattr(layer, "summary", None), tf.Variable):
            values, weights = layer.summary.numpy()
            if weights.tolist() == [1] * layer.num_bins:
                layer.bin_boundaries = values[:-1].tolist()
            elif len(values):
                layer.finalize_state()
    for number in moved_vocabularies:
        forget_given_vocabulary(lookup_layers(model)[number])


def is_lookup(layer: Any, api: KerasApi) -> bool:
    return isinstance(layer, api.keras.layers.StringLookup | api.keras.layers.IntegerLookup)


def has_no_terms(layer: Any) -> bool:
    with tf.init_scope():
        return int(layer.lookup_table.size()) == 0


def _bucket_layers(model: Model) -> list[Any]:
    api = keras_api_of(model)
    kind = api.keras.layers.Discretization
    return [x for x in api.layers(model) if isinstance(x, kind) and x.num_bins is not None]


def holds_text(layer: Any) -> bool:
    return tf.as_dtype(layer.vocabulary_dtype) == tf.string


def _special_terms(layer: Any) -> list[Any]:
    masks = [layer.mask_token] * mask_token_count(layer)
    return masks + [layer.oov_token] * layer.num_oov_indices


def _terms(layer: Any) -> list[Any]:
    if layer.invert or not holds_text(layer) or has_no_terms(layer):
        return [x.item() if isinstance(x, np.generic) else x for x in layer.get_vocabulary()]
    keys, indices = (part.numpy() for part in layer.lookup_table.export())  # the same, but quick
    return _special_terms(layer) + [key.decode(layer.encoding) for key in keys[indices.argsort()]]


def _vocabulary(layer: Any) -> Vocabulary:
    terms = _terms(layer)
    if layer.output_mode != "tf_idf" or has_no_terms(layer):
        return terms, None
    return terms, layer.idf_weights.numpy().tolist()[: len(terms)]


def check_vocabulary_size(terms: int, target: Adaptable) -> None:
    if terms > LARGEST_VOCABULARY:
        raise ModelError(
            f"The {target.title} would have over {LARGEST_VOCABULARY:,} terms, which is the "
            "limit. Keep the most frequent with `max_tokens=...`, or use a Hashing layer."
        )
