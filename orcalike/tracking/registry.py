"""Models by name and version, in MLflow's registry."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orcalike.datasets.lineage import origins_from_json, origins_to_json
from orcalike.datasets.reference import Origin
from orcalike.datasets.versions import chosen_version
from orcalike.errors import ArgumentError, TrackingError
from orcalike.tracking import store
from orcalike.tracking.run_records import get_run, iso_time
from orcalike.utils.checks import NAME, check_name

_SCHEMES = ("models:/", "runs:/")
_FILE_TAG = "orcalike.file"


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
        """The address of this version, which `Estimator.load` takes."""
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
    with store.connected() as client:
        found = list(store.all_pages(client.search_model_versions, query))
    ours = [_version(one) for one in found if _FILE_TAG in one.tags]
    return sorted(ours, key=lambda one: (one.name, one.version))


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
    where, how = f"{store.tracking_uri()} has no model", "est.register(name)"
    return chosen_version(models, name, version, (TrackingError, where, how))


def add_version(
    name: str, run_id: str, file: str, origins: list[Origin], description: str, tags: dict[str, str]
) -> ModelVersion:
    tags = {**tags, store.DATASETS_TAG: origins_to_json(origins), _FILE_TAG: file}
    with store.connected() as client:
        with store.unless_it_exists():
            client.create_registered_model(name)
        source = f"{client.get_run(run_id).info.artifact_uri}/{file}"
        made = client.create_model_version(name, source, run_id, tags, description=description)
    return _version(made)


def is_tracked(path: object) -> bool:
    return isinstance(path, str) and path.startswith(_SCHEMES)


def fetch(uri: str) -> tuple[bytes, list[Origin]]:
    """A model's file, and the datasets that trained it."""
    if named := re.fullmatch(rf"models:/({NAME})(?:/(?:(\d+)|latest))?", uri):
        found = get_model(named[1], int(named[2]) if named[2] else None)
        run_id, file, origins = found.run_id, found.file, found.datasets
    elif of_run := re.fullmatch(r"runs:/(\w+)/(.+)", uri):
        run_id, file, origins = of_run[1], of_run[2], get_run(of_run[1]).datasets
    else:
        raise ArgumentError(f"{uri!r} must be 'models:/NAME' or 'models:/NAME/VERSION'.")
    with store.connected() as client, tempfile.TemporaryDirectory() as folder:
        return Path(client.download_artifacts(run_id, file, folder)).read_bytes(), origins


def _version(found: Any) -> ModelVersion:
    tags = dict(found.tags)
    return ModelVersion(
        name=found.name,
        version=int(found.version),
        created=iso_time(found.creation_timestamp),
        description=found.description or "",
        run_id=found.run_id,
        datasets=origins_from_json(tags.pop(store.DATASETS_TAG, "[]")),
        file=tags.pop(_FILE_TAG),
        tags=tags,
    )
