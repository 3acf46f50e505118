"""Writes a model's file, and opens it again to see that it holds the same model."""

import contextlib
from dataclasses import replace
from typing import Any

from orcalike.cluster import stored_code
from orcalike.cluster.digests import digest
from orcalike.driver.model_store import ModelStore
from orcalike.errors import ModelError
from orcalike.model import file
from orcalike.model.answers import Answers
from orcalike.model.custom_objects import definitions_in, with_distinct_names
from orcalike.model.settings import with_settings_of
from orcalike.model.state import assign, loose_variables


class ChangedBySaving(ModelError):
    """A file would not give the model back. Its `content` still holds the weights."""

    content = b""


def plain_file(store: ModelStore) -> bytes:
    """For a reader who passes the model's own classes and functions by their names."""
    content, _ = _written(store, with_code=False)
    return content


def file_with_code(store: ModelStore) -> tuple[bytes, bytes | None]:
    """The file, and the arguments `transform` and `custom_objects` of `load` if it needs any.

    Only a model that needs it has its definitions renamed, since `load` asks for those names.
    """
    try:
        return _written(store, with_code=True)
    except ModelError as error:
        with contextlib.suppress(ModelError):
            return _written(store, with_code=True, renames=True)
        raise error


def _written(
    store: ModelStore, *, with_code: bool, renames: bool = False
) -> tuple[bytes, bytes | None]:
    model, state = store.built_copy(), store.state
    with store.as_rank_0():
        answers = Answers.of(model, state.inputs)
    notes = store.notes(store.remembered)
    notes["random_state"] = [values.tolist() for values in state.random]
    with (
        with_settings_of(model),
        with_distinct_names(model) if renames else contextlib.nullcontext(),
    ):
        content = file.model_to_bytes(model, notes, state.others)
        definitions = definitions_in(model, file.config_of(content))
        objects = {name: found[0] for name, found in definitions.items()}
        needed = {"transform": store.rules.transform, "custom_objects": objects}
        needed = {name: value for name, value in needed.items() if value and with_code}
        code = stored_code.dumps(needed) if needed else None
        if code is not None:
            objects = stored_code.loads(code).get("custom_objects", {})
    del model  # so that two are never in memory together
    creator = file.ArchiveCreator(content, "it", objects, safe_mode=False, compile=with_code)
    if fault := _shared_name(definitions) or _fault_in_opening(store, creator, answers):
        error = ChangedBySaving(f"The saved model would not be this one: {fault}")
        error.content = content
        raise error
    return content, code


def _shared_name(definitions: dict[str, list[Any]]) -> str | None:
    for name, found in definitions.items():
        if len(found) > 1 and len(set(map(digest, found))) > 1:
            return (
                f"it has different functions or classes named {name!r}, which Keras would take for "
                "one. Give each a `__name__` of its own, or write a layer with a `get_config`."
            )
    return None


def _fault_in_opening(
    store: ModelStore, creator: file.ArchiveCreator, answers: Answers | None
) -> str | None:
    advice = (
        "Make each `get_config` return all that its layer was given, and write a lambda that uses "
        "other functions as a function with a name."
    )
    others = store.state.others
    try:
        with store.as_rank_0():
            opened = replace(store.factory, creator=creator, changes=()).create()
            loose = loose_variables(opened)
            if [tuple(x.shape) for x in loose] == [x.shape for x in others[: len(loose)]]:
                assign(loose, others[: len(loose)])  # as `load` does
            difference = answers and answers.difference_to(opened)
    except Exception as error:
        cause = str(error).rpartition("Keras says: ")[2][:1000]
        return f"it fails once it is opened ({type(error).__name__}: {cause}). {advice}"
    return f"it {difference}. {advice}" if difference else None
