"""The connection to MLflow."""

import contextlib
import fcntl
import functools
import logging
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from orcalike.errors import TrackingError, needing_extra, reported_as
from orcalike.io import locations

URI_VARIABLE = "MLFLOW_TRACKING_URI"
DATASETS_TAG = "orcalike.datasets"
JOB_TAG = "orcalike.job"


def load_mlflow() -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    with needing_extra("Tracking", "MLflow", "tracking"):
        import alembic  # noqa: F401
        import mlflow
    return mlflow


def tracking_uri() -> str:
    mlflow = load_mlflow()
    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else _embedded_uri()


@functools.cache
def client_for(uri: str) -> Any:
    mlflow = load_mlflow()
    for name in ("mlflow.store", "mlflow.tracking", "alembic"):  # they narrate every migration
        logging.getLogger(name).setLevel(logging.WARNING)
    if uri != _embedded_uri():
        return mlflow.MlflowClient(uri)
    locations.home().mkdir(parents=True, exist_ok=True)
    with open(locations.home() / ".mlflow.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two first users would both create the tables
        client = mlflow.MlflowClient(uri)
        client.search_registered_models(max_results=1)
    return client


@contextlib.contextmanager
def connected(uri: str | None = None) -> Iterator[Any]:
    """Gives MLflow's client, and reports its failures as ours."""
    uri = uri or tracking_uri()
    with reported_as(TrackingError, f"MLflow at {uri} failed", Exception):
        yield client_for(uri)


def experiment_id(client: Any, name: str) -> str:
    if client.get_experiment_by_name(name) is None:
        # MLflow's own default is below the working directory, which for a job does not last.
        is_embedded = client.tracking_uri == _embedded_uri()
        folder = (
            (locations.home() / "artifacts" / uuid.uuid4().hex).as_uri() if is_embedded else None
        )
        with unless_it_exists():
            client.create_experiment(name, folder)
    return client.get_experiment_by_name(name).experiment_id


@contextlib.contextmanager
def unless_it_exists() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
            raise


def all_pages(search: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    page = search(*arguments, **options)
    yield from page
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        yield from page


def _embedded_uri() -> str:
    return f"sqlite:///{locations.home() / 'mlflow.db'}"
