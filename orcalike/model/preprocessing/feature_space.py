"""Lets a creator use a FeatureSpace that has seen no data yet.

Its vocabularies decide the width of all that follows it. So the model is first created with empty
ones, which `fit` adapts like any other layer's, and is then created again with what was learned.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from orcalike.model.preprocessing import layers
from orcalike.patches.keras.api import KerasApi
from orcalike.patches.keras.layers import after_each_creation, inner_layer, mark_as_adapted
from orcalike.utils.lazy_tf import Model

# The number of a FeatureSpace in the order of creation, and the name of a feature in it.
Feature = tuple[int, str]
FeatureTerms = Mapping[Feature, layers.Vocabulary]

_FEATURES: weakref.WeakKeyDictionary[Any, Feature] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def adapting_later(api: KerasApi, terms: FeatureTerms) -> Iterator[None]:
    """Around a creator. Each new FeatureSpace gets these terms, and counts as adapted."""
    made: list[Any] = []

    def give_terms(space: Any) -> None:
        number = len(made)
        made.append(space)
        for name, shown in space.preprocessors.items():
            layer = inner_layer(shown)
            _FEATURES[layer] = (number, name)
            if (number, name) in terms:
                layers.set_vocabulary(layer, *terms[number, name])
        mark_as_adapted(space)

    with after_each_creation(api.keras.utils.FeatureSpace, give_terms):
        yield
    for space in made:
        space.get_inputs()  # which finishes building it, as it could not inside a trace


def is_empty_feature(layer: Any) -> bool:
    return layer in _FEATURES and layers.has_no_terms(layer)


def missing_terms(model: Model, vocabularies: list[layers.Vocabulary]) -> FeatureTerms:
    """The terms among these that the model must be created again with."""
    pairs = zip(layers.lookup_layers(model), vocabularies, strict=False)
    return {
        _FEATURES[layer]: learned
        for layer, learned in pairs
        if is_empty_feature(layer) and len(learned[0]) > layer.vocabulary_size()
    }
