"""Saves and loads an estimator's model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from orcalike.data.columns.padding import paddings_from_json
from orcalike.datasets.reference import Origin
from orcalike.driver.models.facts import has_empty_layer
from orcalike.driver.models.portable import ChangedBySaving, plain_file
from orcalike.driver.models.store import ModelStore, RememberedArguments
from orcalike.errors import ArgumentError, ModelError
from orcalike.io import locations, storage
from orcalike.model.building.factory import ModelFactory
from orcalike.model.building.seeding import seeded
from orcalike.model.files import adapters, archive
from orcalike.model.files.custom_objects import custom_objects_of
from orcalike.model.files.fine_tuning import revive_adapters
from orcalike.model.optimizers import restart_optimizers
from orcalike.model.preprocessing.layers import adaptable_layers
from orcalike.model.signature import TensorSpec, TensorSpecs
from orcalike.model.variables import name_of, non_finite
from orcalike.patches.keras.api import keras_api_of
from orcalike.state.model_state import ModelState
from orcalike.tracking import registry
from orcalike.utils.redaction import redacted


def save_model(store: ModelStore, path: locations.Location) -> None:
    _check_suffix(path, ".keras")
    try:
        content = plain_file(store)
    except ChangedBySaving as error:  # a program may end here, with hours of training
        base, query = locations.without_query(locations.as_text(path))
        spare = f"{base.removesuffix('.keras')}.rejected.keras"
        storage.write_bytes(spare + query, error.content)
        raise ModelError(
            f"{error} {base} was not written. The weights are in {spare}, for `load_weights`."
        ) from None
    storage.write_bytes(path, content)


def open_model(
    path: locations.Location,
    custom_objects: Mapping[str, Any] | None,
    safe_mode: bool,
    compile: bool,
) -> tuple[archive.ArchiveCreator, dict[str, Any], list[Origin]]:
    name = redacted(path)
    is_tracked = registry.is_tracked(path)
    content, origins = registry.fetch(str(path)) if is_tracked else (storage.read_bytes(path), [])
    notes = archive.read_notes(content, name)
    creator = archive.ArchiveCreator(content, name, dict(custom_objects or {}), safe_mode, compile)
    return creator.with_registered_objects(), notes, origins


def options_from(notes: Mapping[str, Any], given: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The arguments of `from_keras`: those given, else those that the model was saved with."""
    if given.get("config"):
        raise ArgumentError(
            f"`config` cannot change the model in {name}, which has no creator. For another "
            "learning rate or loss, call `est.recompile(fn)`. For a data creator, pass "
            "`data_config` to each call."
        )
    if notes.get("transform") and "transform" not in given:
        raise ArgumentError(
            f"{name} was trained with the transform `{notes['transform']}`, and a file holds no "
            f"Python code. Pass it: `load(path, transform={notes['transform']})`. If your data is "
            "already transformed, pass `transform=None`."
        )
    saved = {key: notes.get(key) for key in ("seed", "classes", "fill_nulls")}
    saved["missing_labels"] = notes.get("missing_labels", "raise")
    saved["lazy_embeddings"] = notes.get("lazy_embeddings", False)
    return {**saved, "padding": paddings_from_json(notes.get("padding")), **given}


def apply_notes(store: ModelStore, notes: Mapping[str, Any], content: bytes) -> None:
    store.factory = dataclasses.replace(store.factory, settings=notes.get("keras_settings"))
    store.remembered = RememberedArguments.from_notes(notes)
    store.rules = store.rules.with_statistics_of(notes)
    if notes.get("inputs"):  # the columns go by these names, whatever Keras calls the inputs now
        columns = store.remembered.features or {}
        inputs = TensorSpecs.from_json(notes["inputs"])

        def as_learned(spec: TensorSpec) -> TensorSpec:
            has_several = len(columns.get(spec.name, ())) > 1
            return spec if has_several else dataclasses.replace(spec, stacks_channels=True)

        inputs = inputs.with_each(as_learned)
        store.state = store.state.changed(inputs=inputs)
        if not store.state.is_built or inputs.rest is not None:
            store.signature()
            store.adopt(store.model)
        others = archive.read_other_variables(content)
        # A variable that a creator had attached to a stock model is no part of the loaded one.
        if [x.shape for x in others] == [x.shape for x in store.state.values("others")]:
            store.state = store.state.with_values("others", others)
    fresh = store.state.values("random")
    saved = notes.get("random_state") or []
    # Keras does not save dropout's random state, so a loaded model would repeat old masks.
    if saved and len(saved) == len(fresh):
        streams = [np.array(new, old.dtype) for new, old in zip(saved, fresh, strict=True)]
        store.state = store.state.with_values("random", streams)
    creator = store.factory.creator
    if store.state.is_built and store.state.dynamic_tables():  # or every worker would load them all
        assert isinstance(creator, archive.ArchiveCreator)
        store.use_creator(creator.without_rows())
    # A file of ours tells its passes. Another holds a trained model, unless a layer is still empty.
    store.note_loaded_weights(are_trained=not notes and not store.fact(has_empty_layer))


def save_weights(store: ModelStore, path: locations.Location) -> None:
    if _without_query(path).endswith(adapters.SUFFIX):
        storage.write_bytes(path, adapters.to_bytes(store.built_copy()))
        return
    _check_suffix(path, archive.WEIGHTS_SUFFIX)
    storage.write_bytes(path, archive.weights_to_bytes(store.built_copy()))


def load_weights(store: ModelStore, path: locations.Location) -> None:
    """The optimizer starts afresh, since its state belongs to the weights that are replaced."""
    content = storage.read_bytes(path)
    name = _without_query(path)
    store.built_copy()  # which says if it cannot take weights yet
    state = store.state_for_inference()
    if name.endswith(".keras"):
        state = _with_preprocessing_in(content, name, store, state)
    with store.as_rank_0():
        model = state.model_from(store.factory)
        weights = keras_api_of(model).weights(model)
        by_design = set(map(id, non_finite(weights)))
        load = adapters.from_bytes if name.endswith(adapters.SUFFIX) else archive.weights_from_bytes
        load(model, content, name)
        for weight in (one for one in non_finite(weights) if id(one) not in by_design):
            raise ModelError(
                f"The weight {name_of(weight)!r} in {name} is NaN or infinite. Load a file from "
                "before its training diverged."
            )
        with seeded(store.factory.seed), keras_api_of(model).creating():
            revive_adapters(model)
            restart_optimizers(model)
    store.adopt(model)
    store.note_loaded_weights()


def _with_preprocessing_in(
    content: bytes, name: str, store: ModelStore, state: ModelState
) -> ModelState:
    """Keras loads an embedding without the vocabulary that says what its rows mean."""
    if not any(one.kind != "moments" for one in adaptable_layers(store.model)):
        return state
    archive.read_notes(content, name)  # which says if it is no model
    if content.startswith(archive.HDF5):  # Keras 2 may give such a file this suffix
        return state
    objects = custom_objects_of(store.model, archive.config_of(content))
    creator = archive.ArchiveCreator(content, name, objects, safe_mode=True, compile=False)
    try:
        with store.as_rank_0():
            saved = state.with_preprocessing_of(ModelFactory(creator, {}, 0).create())
    except ModelError:  # it holds code, and then `fit` asks for an empty layer's data
        return state
    counts = [(len(one.vocabularies), len(one.boundaries)) for one in (saved, state)]
    return saved if counts[0] == counts[1] else state


def _without_query(path: locations.Location) -> str:
    return locations.without_query(locations.as_text(path))[0]


def _check_suffix(path: locations.Location, suffix: str) -> None:
    if not _without_query(path).endswith(suffix):
        raise ArgumentError(
            f"`path` must end in {suffix!r}, by which Keras knows the format; got "
            f"{redacted(path)!r}."
        )
