"""What each call asks of the driver's model, and can still ask once a large one is gone."""

from orcalike.model.building.settings import floatx_of, settings_of
from orcalike.model.building.step_building import has_parts_to_build
from orcalike.model.preprocessing.layers import adaptable_layers
from orcalike.model.preprocessing.preprocessor import has_preprocessor
from orcalike.model.running.stateful import stateful_layers
from orcalike.model.variables import loose_variables
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model


def model_name(model: Model) -> str:
    return model.name


def is_compiled(model: Model) -> bool:
    return keras_api_of(model).is_compiled(model)


def is_stateful(model: Model) -> bool:
    return bool(stateful_layers(model))


def has_empty_layer(model: Model) -> bool:
    return any(layer.is_empty for layer in adaptable_layers(model))


def has_learned_vocabulary(model: Model) -> bool:
    return any(layer.has_learned_terms for layer in adaptable_layers(model))


def loose_variable_count(model: Model) -> int:
    return len(loose_variables(model))


FACTS = (
    floatx_of,
    has_empty_layer,
    has_learned_vocabulary,
    has_parts_to_build,
    has_preprocessor,
    is_compiled,
    is_stateful,
    loose_variable_count,
    model_name,
    settings_of,
)
