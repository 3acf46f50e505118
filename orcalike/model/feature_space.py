"""Lets a creator use a FeatureSpace that has seen no data yet.

Its vocabularies decide the width of all that follows it. So the model is first created with empty
ones, which `fit` adapts like any other layer's, and is then created again with what was learned.
"""

import contextlib
import inspect
import weakref
from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

from orcalike.model import keras_api, preprocessing
from orcalike.model.lazy_tf import Model

# The number of a FeatureSpace in the order of creation, and the name of a feature in it.
Feature = tuple[int, str]
FeatureTerms = Mapping[Feature, preprocessing.Vocabulary]

_FEATURES: weakref.WeakKeyDictionary[Any, Feature] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def adapting_later(api: keras_api.KerasApi, terms: FeatureTerms) -> Iterator[None]:
    """Around a creator. Each new FeatureSpace gets these terms, and counts as adapted."""
    kind, made = api.keras.utils.FeatureSpace, list[Any]()
    initialize = kind.__init__

    def with_terms(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        number = len(made)
        made.append(self)
        for name, shown in self.preprocessors.items():
            _FEATURES[layer := keras_api.inner_layer(shown)] = (number, name)
            if (number, name) in terms:
                preprocessing.set_vocabulary(layer, *terms[number, name])
        keras_api.mark_as_adapted(self)

    vars(with_terms)["__signature__"] = inspect.signature(initialize)  # which Keras reads
    with patch.object(kind, "__init__", with_terms):
        yield
    for space in made:
        space.get_inputs()  # which finishes building it, as it could not inside a trace


def is_empty_feature(layer: Any) -> bool:
    return layer in _FEATURES and preprocessing.has_no_terms(layer)


def missing_terms(model: Model, vocabularies: list[preprocessing.Vocabulary]) -> FeatureTerms:
    """The terms among these that the model must be created again with."""
    pairs = zip(preprocessing.lookup_layers(model), vocabularies, strict=False)
    return {
        _FEATURES[layer]: learned
        for layer, learned in pairs
        if is_empty_feature(layer) and len(learned[0]) > layer.vocabulary_size()
    }
