"""The connection to MLflow."""

import contextlib
import contextvars
import fcntl
import functools
import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from orcalike.errors import TrackingError, needing_extra, reported_as
from orcalike.io import locations
from orcalike.utils.timeouts import TRACKING_TIMEOUT, timeout

T = TypeVar("T")

URI_VARIABLE = "MLFLOW_TRACKING_URI"
DATASETS_TAG = "orcalike.datasets"  # of an earlier version's runs and models
JOB_TAG = "orcalike.job"
MODEL_TAG = "orcalike.model"  # the directory of a run's model
TRANSFER_TIMEOUT_S = 3600

_SQLITE = "sqlite:///"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def load_mlflow() -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    with needing_extra("Tracking", "MLflow", "tracking"):
        import alembic  # noqa: F401
        import mlflow
    return mlflow


def tracking_uri() -> str:
    """Says where runs and models are kept, for MLflow's own functions and commands.

    Returns:
        MLflow's tracking URI if you have set one, and otherwise that of the file in
        `ORCALIKE_HOME`.
    """
    mlflow = load_mlflow()
    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else _embedded_uri()


def registry_uri(uri: str) -> str:
    """The registry that the user has chosen, or else the one that goes with this store."""
    mlflow = load_mlflow()
    chosen = mlflow.get_registry_uri()
    return uri if chosen == mlflow.get_tracking_uri() else chosen


def with_absolute_path(uri: str) -> str:
    """For a process that has another working directory."""
    if uri.startswith(_SQLITE):
        return _SQLITE + os.path.join(os.getcwd(), uri.removeprefix(_SQLITE))
    return uri if ":" in uri or uri in ("", "databricks") else os.path.abspath(uri)


@functools.cache
def client_for(uri: str, registry: str | None = None) -> Any:
    """Without `registry` it is for runs alone, since MLflow would ask Spark for that setting."""
    mlflow = load_mlflow()
    for name in ("mlflow.store", "mlflow.tracking", "alembic"):  # they narrate every migration
        logging.getLogger(name).setLevel(logging.WARNING)
    if uri != _embedded_uri():
        return mlflow.MlflowClient(uri, registry or uri)
    locations.home().mkdir(parents=True, exist_ok=True)
    with open(locations.home() / ".mlflow.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two first users would both create the tables
        mlflow.MlflowClient(uri, uri).search_registered_models(max_results=1)
    return mlflow.MlflowClient(uri, registry or uri)


def silence() -> str:
    limit = timeout(TRACKING_TIMEOUT)
    return f"did not answer in {limit:.0f} s, or only with errors (see {TRACKING_TIMEOUT})."


class LimitedClient:
    """MLflow's client, with a time limit on each call. By itself it keeps trying for minutes."""

    def __init__(self, uri: str, registry: str) -> None:
        self.tracking_uri, self.registry_uri = uri, registry
        if uri.startswith(_SQLITE):  # whose tables may have to be made first
            self.unlimited()

    def unlimited(self) -> Any:
        return client_for(self.tracking_uri, self.registry_uri)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            return getattr(self.unlimited(), method)(*arguments, **options)

        return lambda *a, **o: self._limited(functools.partial(call, *a, **o))

    def download(self, address: str, folder: str | Path, *, is_large: bool = False) -> Path:
        """Copies a file or a directory of artifacts."""
        options = {"tracking_uri": self.tracking_uri, "registry_uri": self.registry_uri}
        download = functools.partial(
            load_mlflow().artifacts.download_artifacts, address, dst_path=str(folder), **options
        )
        return Path(self._limited(download, TRANSFER_TIMEOUT_S * is_large))

    def _limited(self, work: Callable[[], T], patience: float = 0) -> T:
        result = Future[T]()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        # A daemon, since one that is given up must not keep the program from ending.
        thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
        thread.start()
        thread.join(timeout(TRACKING_TIMEOUT) + patience)
        if not result.done():
            raise TrackingError(f"MLflow at {self.tracking_uri} {silence()}")
        return result.result()


@contextlib.contextmanager
def connected(*, to_registry: bool = False) -> Iterator[LimitedClient]:
    """Gives MLflow's client, and reports its failures as ours."""
    uri = tracking_uri()
    with reported_as(TrackingError, f"MLflow at {uri} failed", Exception):
        yield LimitedClient(uri, registry_uri(uri) if to_registry else uri)


def experiment_id(client: Any, name: str) -> str:
    if client.get_experiment_by_name(name) is None:
        with unless_it_exists():
            client.create_experiment(name, _new_artifact_folder(client.tracking_uri))
    return client.get_experiment_by_name(name).experiment_id


def _new_artifact_folder(uri: str) -> str | None:
    """Without a server, MLflow's default is below the working directory. A job's does not last."""
    if not uri.startswith(_DATABASES):
        return None
    is_file = uri.startswith(_SQLITE)
    parent = (
        Path(uri.removeprefix(_SQLITE).partition("?")[0]).parent if is_file else locations.home()
    )
    return (parent.absolute() / "artifacts" / uuid.uuid4().hex).as_uri()


@contextlib.contextmanager
def unless_it_exists() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if getattr(error, "error_code", None) not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise


def all_pages(search: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    page = search(*arguments, **options)
    yield from page
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        yield from page


def _embedded_uri() -> str:
    return f"{_SQLITE}{locations.home() / 'mlflow.db'}"
