"""The part of a model that `using` picks, with the columns that feed it in the whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orcalike.cluster.serialization import serialize
from orcalike.driver.adapt import check_adapted
from orcalike.driver.model_store import ModelStore
from orcalike.model.lazy_tf import tf
from orcalike.model.part import PartCreator
from orcalike.model.settings import settings_of
from orcalike.model.signature import TensorSpecs, layout_of, leaves
from orcalike.utils.checks import check_function


def store_of_part(
    store: ModelStore, using: Callable[[Any], Any], workers: int, *, takes_fits_columns: bool
) -> ModelStore:
    check_function(using, "using", "model")
    check_adapted(store)
    if store.state.weights is None:
        store.built_copy()  # which says that there are none yet
    creator = PartCreator(store.factory, store.state_for_inference(), using)
    serialize(using, {"using": using})  # for an error that names this argument
    factory = replace(store.factory, creator=creator, settings=store.fact(settings_of), changes=())
    part = ModelStore(factory, replace(store.rules, classes=None), workers)

    known, lengths = store.remembered.features or {}, store.remembered.padded_lengths
    names = {spec.name: spec.name for spec in part.state.inputs.items} if part.state.inputs else {}
    if known and (part.state.inputs or takes_fits_columns):
        names = _names_in_the_whole(store, part, creator) or names
    features = {own: known[name] for own, name in names.items() if name in known}
    own_lengths = {f"input {own}": lengths.get(f"input {name}") for own, name in names.items()}
    part.remembered = replace(
        store.remembered,
        features=features if names and len(features) == len(names) else None,
        padded_lengths=lengths | {key: length for key, length in own_lengths.items() if length},
    )
    return part


def _names_in_the_whole(
    whole: ModelStore, part: ModelStore, creator: PartCreator
) -> dict[str, str]:
    """By the part's inputs. A part that declares none takes those of the whole."""
    with whole.as_rank_0():
        numbers = creator.inputs_in_the_whole()
    if numbers is None or whole.state.inputs is None:
        return {}
    items = whole.state.inputs.items
    if (declared := part.state.inputs) is None:
        specs = tuple(items[number] for number in leaves(numbers))
        part.signature(TensorSpecs(specs, layout_of(numbers)))
        return {spec.name: spec.name for spec in specs}
    pairs = zip(tf.nest.flatten(declared.layout), tf.nest.flatten(numbers), strict=False)
    names = {declared.items[own].name: items[number].name for own, number in pairs}
    return names if len(names) == len(declared.items) else {}
