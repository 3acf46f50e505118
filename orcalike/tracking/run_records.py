"""Recorded runs."""

import datetime
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import chunked

from orcalike.datasets.reference import Origin
from orcalike.errors import TrackingError
from orcalike.io import locations
from orcalike.tracking import store
from orcalike.tracking.mlflow_model import MODEL_FILE
from orcalike.tracking.recording import key_of
from orcalike.tracking.run_inputs import origins_of_run
from orcalike.utils.checks import check_int, check_name, listing, suggestion

OUTPUTS = "outputs"

_EXPERIMENTS_AT_ONCE = 100  # the most that Databricks takes in one search


@dataclass(frozen=True, kw_only=True)
class Run:
    """One fit, or one job together with its first fit.

    Attributes:
        status: RUNNING, FINISHED, FAILED or KILLED.
        params: The config and the arguments of `fit`, as text.
        metrics: The values of the last epoch.
        datasets: The registered datasets that it trained and validated on.
        job: The id of the job that it ran in, if any.
        model_path: Where its model is among the run's files.
    """

    id: str
    experiment: str
    status: str
    started: str
    params: dict[str, str]
    metrics: dict[str, float]
    datasets: list[Origin]
    job: str | None
    model_path: str = MODEL_FILE

    @property
    def model_uri(self) -> str:
        """The address of the run's model, which `Estimator.load` and MLflow take."""
        return f"runs:/{self.id}/{self.model_path}"

    def history(self, metric: str) -> list[float]:
        """Reads the course of one metric.

        Args:
            metric: Its name, such as `val_loss`.

        Returns:
            Its value in each epoch that has one.

        Raises:
            TrackingError: MLflow cannot be reached.
        """
        with store.connected() as client:
            points = client.get_metric_history(self.id, key_of(metric))
        by_step = {p.step: p.value for p in sorted(points, key=lambda p: (p.step, p.timestamp))}
        return list(by_step.values())

    def download_outputs(self, target: locations.Location) -> Path:
        """Copies the job's `outputs` directory to a local disk.

        Args:
            target: The local directory in which the copy is made.

        Returns:
            The path of the copy.

        Raises:
            TrackingError: The run has no outputs, or MLflow cannot be reached.
        """
        folder = Path(locations.local_path(target, "target"))
        with store.connected() as client:
            if not client.list_artifacts(self.id, OUTPUTS):
                raise TrackingError(f"Run {self.id} has no `{OUTPUTS}` directory.")
            folder.mkdir(parents=True, exist_ok=True)
            address = f"{client.get_run(self.id).info.artifact_uri}/{OUTPUTS}"
            return client.download(address, folder, is_large=True)


def runs(experiment: str | None = None, *, job: str | None = None, limit: int = 100) -> list[Run]:
    """Lists recorded runs.

    Args:
        experiment: Lists only this experiment.
        job: Lists only the runs of the job with this id.
        limit: The largest number of runs to return.

    Returns:
        The runs, newest first.

    Raises:
        TrackingError: There is no such experiment, or MLflow cannot be reached.
    """
    limit = check_int("limit", limit)
    query = "" if job is None else f"tags.`{store.JOB_TAG}` = '{check_name('job', job)}'"
    with store.connected() as client:
        names = _experiment_names(client, experiment)
        found: list[Any] = []
        for some in chunked(names, _EXPERIMENTS_AT_ONCE):
            found += itertools.islice(store.all_pages(client.search_runs, some, query), limit)
        found.sort(key=lambda one: one.info.start_time, reverse=True)
        return [_run(one, names[one.info.experiment_id]) for one in found[:limit]]


def _experiment_names(client: store.LimitedClient, experiment: str | None) -> dict[str, str]:
    """By their ids."""
    named = None if experiment is None else client.get_experiment_by_name(experiment)
    if named is not None and named.lifecycle_stage == "active":
        return {named.experiment_id: named.name}
    names = {x.experiment_id: x.name for x in store.all_pages(client.search_experiments)}
    if experiment is not None:
        raise TrackingError(
            f"There is no experiment {experiment!r}.{suggestion(experiment, names.values())} "
            f"The experiments are {listing(names.values())}."
        )
    return names


def get_run(run_id: str) -> Run:
    """Looks up one run.

    Args:
        run_id: Its id, such as the `run_id` of a `History` or a `ModelVersion`.

    Returns:
        The run.

    Raises:
        TrackingError: There is no such run, or MLflow cannot be reached.
    """
    with store.connected() as client:
        found = client.get_run(run_id)
        return _run(found, client.get_experiment(found.info.experiment_id).name)


def iso_time(milliseconds: int) -> str:
    return datetime.datetime.fromtimestamp(milliseconds // 1000, datetime.UTC).isoformat()


def _run(found: Any, experiment: str) -> Run:
    return Run(
        id=found.info.run_id,
        experiment=experiment,
        status=found.info.status,
        started=iso_time(found.info.start_time),
        params=dict(found.data.params),
        metrics=dict(found.data.metrics),
        datasets=origins_of_run(found),
        job=found.data.tags.get(store.JOB_TAG),
        model_path=found.data.tags.get(store.MODEL_TAG, MODEL_FILE),
    )
