"""Chooses between Keras 3 and Keras 2."""

import os
import sys

from orcalike.errors import ModelError
from orcalike.patches.keras.keras2 import Keras2
from orcalike.patches.keras.keras3 import Keras3
from orcalike.utils.checks import type_name


def legacy_keras_chosen() -> bool:
    return os.environ.get("TF_USE_LEGACY_KERAS", "") in ("1", "true", "True")


KERAS_3 = Keras3()
KERAS_2 = Keras2()


KerasApi = Keras3


def keras_apis_in_use() -> list[KerasApi]:
    """The Keras that `tf.keras` means, and the other one too where it is imported."""
    chosen, other = (KERAS_2, KERAS_3) if legacy_keras_chosen() else (KERAS_3, KERAS_2)
    return [chosen, other] if other.package in sys.modules else [chosen]


def keras_api_of(model: object) -> KerasApi:
    for api in keras_apis_in_use():
        if isinstance(model, api.keras.Model):
            return api
    raise ModelError(
        f"`model_creator` must return a Keras model, but it returned a {type_name(model)}. "
        "End it with `return model`."
    )
