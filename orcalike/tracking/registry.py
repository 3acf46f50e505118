"""Models by name and version, in MLflow's registry."""

import re
import tempfile
from dataclasses import dataclass
from typing import Any, NamedTuple

from orcalike.datasets.lineage import origins_from_json
from orcalike.datasets.reference import Origin
from orcalike.datasets.versions import chosen_version
from orcalike.errors import ArgumentError, TrackingError, warn
from orcalike.tracking import store
from orcalike.tracking.mlflow_model import (
    DATASETS_FILE,
    DESCRIPTION_FILE,
    DIRECTORY,
    MODEL_FILE,
    check_description,
)
from orcalike.tracking.run_inputs import origins_of_run
from orcalike.tracking.run_records import iso_time
from orcalike.utils.checks import NAME, check_name
from orcalike.utils.redaction import redacted

_SCHEMES = ("models:/", "runs:/")
# An earlier version of orcalike registered the file alone, and kept its path in this tag.
_FILE_TAG = "orcalike.file"
_OURS = re.compile(rf"((?:registered/\w{{32}}/)?{DIRECTORY}|registered/\w{{32}}/{MODEL_FILE})/?$")


@dataclass(frozen=True, kw_only=True)
class ModelVersion:
    """One registered state of a model.

    Attributes:
        run_id: The run that holds its file. That is its last fit's run, if the fit was recorded.
        datasets: The registered datasets of all the fits that made it.
    """

    name: str
    version: int
    created: str
    description: str
    tags: dict[str, str]
    run_id: str
    datasets: list[Origin]
    file: str

    @property
    def uri(self) -> str:
        """The address of this version, which `Estimator.load` and MLflow take."""
        return f"models:/{self.name}/{self.version}"


def models(name: str | None = None) -> list[ModelVersion]:
    """Lists registered models.

    Args:
        name: The model to list. The default is all models.

    Returns:
        The versions, sorted by name and then oldest first.

    Raises:
        TrackingError: MLflow cannot be reached.
    """
    query = None if name is None else f"name = '{check_name('name', name)}'"
    with store.connected(to_registry=True) as client:
        return [_version(client, one.name, one.version) for one in _listed(client, query)]


def get_model(name: str, version: int | None = None) -> ModelVersion:
    """Looks up one version of a registered model.

    Args:
        name: The name under which it was registered.
        version: The version's number. The default is the latest.

    Returns:
        The version. Pass its `uri` to `Estimator.load`.

    Raises:
        TrackingError: There is no such model or version, or MLflow cannot be reached.
    """
    with store.connected(to_registry=True) as client:
        return _version(client, name, _chosen(client, name, version))


def check_new_name(name: str) -> str:
    """Before anything is uploaded."""
    check_name("name", name)
    is_unity = store.registry_uri(store.tracking_uri()).startswith(("databricks-uc", "uc:"))
    if is_unity and not re.fullmatch(r"[^.]+\.[^.]+\.[^.]+", name):
        raise ArgumentError(
            f"The registry is Unity Catalog, which needs a name of three parts; got {name!r}. "
            "Write it as 'CATALOG.SCHEMA.MODEL'."
        )
    return name


def add_version(
    name: str, run_id: str, directory: str, description: str, tags: dict[str, str]
) -> ModelVersion:
    """It adds no tag of its own, since Unity Catalog allows only few and short ones."""
    with store.connected(to_registry=True) as client:
        with store.unless_it_exists():
            client.create_registered_model(name)
        source = f"{client.get_run(run_id).info.artifact_uri}/{directory}"
        # Without a limit of ours, since Unity Catalog copies the files and has its own.
        create = client.unlimited().create_model_version
        made = create(name, source, run_id, tags, description=description)
        return _version(client, made.name, made.version)


def is_tracked(path: object) -> bool:
    return isinstance(path, str) and path.startswith(_SCHEMES)


def fetch(uri: str) -> tuple[bytes, list[Origin]]:
    """A model's file, and the datasets that trained it."""
    with store.connected(to_registry=True) as client, tempfile.TemporaryDirectory() as folder:
        address, origins = _located(client, uri)
        if not address.endswith((".keras", ".h5")):
            check_description(client.download(f"{address}/{DESCRIPTION_FILE}", folder), uri)
            address += f"/{MODEL_FILE}"
        return client.download(address, folder, is_large=True).read_bytes(), origins


def _located(client: store.LimitedClient, uri: str) -> tuple[str, list[Origin]]:
    if of_run := re.fullmatch(r"runs:/(\w+)/(.+)", uri):
        run, path = client.get_run(of_run[1]), of_run[2]
        if path == MODEL_FILE:  # where an earlier version of orcalike kept it
            path = run.data.tags.get(store.MODEL_TAG, path)
        return f"{run.info.artifact_uri}/{path}", origins_of_run(run)
    if not (named := re.fullmatch(rf"models:/({NAME})(?:/(?:(\d+)|latest)|@([\w-]+))?", uri)):
        raise ArgumentError(
            f"{uri!r} must be 'models:/NAME', 'models:/NAME/VERSION' or 'models:/NAME@ALIAS'."
        )
    name, number, alias = named.groups()
    if alias:
        found = client.get_model_version_by_alias(name, alias)
    else:
        version = _chosen(client, name, int(number) if number else None)
        found = client.get_model_version(name, str(version))
    return _address(client, found), _origins(client, found)


class _Listed(NamedTuple):
    """A version, as far as a search in any registry describes it."""

    name: str
    version: int


def _listed(client: store.LimitedClient, query: str | None) -> list[_Listed]:
    found = store.all_pages(client.search_model_versions, query)
    return sorted(_Listed(x.name, int(x.version)) for x in found if _OURS.search(x.source or ""))


def _chosen(client: store.LimitedClient, name: str, version: int | None) -> int:
    def versions(name: str | None) -> list[_Listed]:
        return _listed(client, name and f"name = '{name}'")

    where, how = f"{client.registry_uri} has no model", "est.register(name)"
    return chosen_version(versions, name, version, (TrackingError, where, how)).version


def _address(client: store.LimitedClient, found: Any) -> str:
    if _FILE_TAG in found.tags:
        return f"{client.get_run(found.run_id).info.artifact_uri}/{found.tags[_FILE_TAG]}"
    if client.registry_uri.startswith(("databricks", "uc:")):  # which keep a copy of their own
        return f"models:/{found.name}/{found.version}"
    return client.get_model_version_download_uri(found.name, found.version)


def _origins(client: store.LimitedClient, found: Any) -> list[Origin]:
    """One damaged version must not hide the others."""
    try:
        if _FILE_TAG in found.tags:
            return origins_from_json(found.tags.get(store.DATASETS_TAG, "[]"))
        with tempfile.TemporaryDirectory() as folder:
            file = client.download(f"{_address(client, found)}/{DATASETS_FILE}", folder)
            return origins_from_json(file.read_text())
    except TrackingError:
        raise
    except Exception as error:
        which = f"version {found.version} of {found.name!r}"
        warn(redacted(f"The list of datasets of {which} cannot be read ({str(error)[:300]})."))
        return []


def _version(client: store.LimitedClient, name: str, version: int | str) -> ModelVersion:
    found = client.get_model_version(name, str(version))  # Unity Catalog's search gives no tags
    tags, ours = dict(found.tags), _OURS.search(found.source)
    tags.pop(store.DATASETS_TAG, None)
    return ModelVersion(
        name=found.name,
        version=int(found.version),
        created=iso_time(found.creation_timestamp),
        description=found.description or "",
        run_id=found.run_id,
        datasets=_origins(client, found),
        file=tags.pop(_FILE_TAG, None) or f"{ours[1] if ours else DIRECTORY}/{MODEL_FILE}",
        tags=tags,
    )
