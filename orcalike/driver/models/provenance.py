"""Where an estimator's model came from: its recorded runs, and the datasets that trained it."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from orcalike.datasets.reference import Origin
from orcalike.driver.models.portable import ChangedBySaving
from orcalike.errors import ArgumentError, StorageError, TrackingError, warn
from orcalike.io import locations, storage
from orcalike.tracking import registry, store
from orcalike.tracking.active_run import users_active_run
from orcalike.tracking.autolog import autologged
from orcalike.tracking.mlflow_model import DIRECTORY, MODEL_FILE, MlflowModel
from orcalike.tracking.recording import Recording
from orcalike.utils.checks import check_tags, dated_name

# Set by `orcalike submit`.
EXPERIMENT_VARIABLE = "ORCALIKE_EXPERIMENT"
JOB_VARIABLE = "ORCALIKE_JOB"
JOB_RUN_VARIABLE = "ORCALIKE_JOB_RUN"

_UNTRACKED = "registered-models"  # the experiment that holds models of no recorded fit
_runs_with_a_fit: set[str] = set()


def check_experiment(experiment: str | None) -> None:
    if experiment is not None:
        if not isinstance(experiment, str) or not experiment.strip():
            raise ArgumentError(f"`experiment` must be a name, got {experiment!r}.")
        store.load_mlflow()


class Provenance:
    """Records an estimator's fits in MLflow, and remembers which datasets they used."""

    def __init__(self, experiment: str | None, model: Callable[[], MlflowModel]) -> None:
        self._experiment = experiment
        self._model = model
        self.origins: list[Origin] = []
        self._last: Recording | None = None

    @property
    def run_id(self) -> str | None:
        return self._last.run_id if self._last else None

    @contextlib.contextmanager
    def of_fit(
        self, experiment: str | None, settings: Mapping[str, Any], origins: list[Origin]
    ) -> Iterator[Callable[[int, Mapping[str, Any]], None]]:
        """Gives a function to call with each epoch's number and logs."""
        experiment = experiment or self._experiment
        is_asked_for = experiment or os.environ.get(EXPERIMENT_VARIABLE)
        with contextlib.ExitStack() as stack:
            automatic = None if is_asked_for else stack.enter_context(autologged())
            recording, is_own = _start(automatic.experiment if automatic else experiment)

            def on_epoch(epoch: int, logs: Mapping[str, Any]) -> None:
                self.origins = list(dict.fromkeys([*self.origins, *origins]))
                self._last = recording
                if recording is not None and logs:
                    recording.metrics(logs, epoch + 1)

            if recording is not None:
                logs_model = automatic is None or automatic.logs_model
                stack.enter_context(self._recorded(recording, is_own, logs_model))
                recording.tag(store.MODEL_TAG, DIRECTORY)
                recording.settings(settings)
                recording.datasets(origins)
            yield on_epoch
            on_epoch(0, {})  # a resumed fit may have had no epoch left

    def register(self, name: str, description: str, tags: Any) -> registry.ModelVersion:
        name = registry.check_new_name(name)
        tags = check_tags(tags)
        run_id = self.run_id if self._last and self._last.uri == store.tracking_uri() else None
        model = self._model()
        if model.why_not_served:
            warn(f"The model can be loaded, but MLflow cannot serve it. {model.why_not_served}")
        files = model.files(self.origins)
        directory = f"registered/{uuid.uuid4().hex}/{DIRECTORY}"
        recording = Recording(self._experiment or _untracked_experiment(), {}, joining=run_id)
        recording.upload(files, directory)
        if run_id is None:
            recording.datasets(self.origins)
            recording.end("FINISHED")
        if not recording.close(quietly=True):
            raise TrackingError(
                f"The model was not registered. {recording.trouble} Keep it with `est.save(path)`."
            )
        assert recording.run_id is not None
        return registry.add_version(name, recording.run_id, directory, description, tags)

    @contextlib.contextmanager
    def _recorded(self, recording: Recording, is_own: bool, logs_model: bool) -> Iterator[None]:
        status = "FINISHED"
        files = None
        try:
            yield
            files = self._upload_model(recording) if logs_model else None
        except BaseException as error:
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            raise
        finally:
            if is_own:
                recording.end(status)
            if not recording.close(quietly=True):
                kept = "" if files is None else _keep_locally(files[MODEL_FILE])
                warn(f"This run is not fully recorded. {recording.trouble} {kept}")

    def _upload_model(self, recording: Recording) -> dict[str, bytes] | None:
        try:
            files = self._model().files(self.origins)
            recording.upload(files, DIRECTORY)
        except ChangedBySaving as error:
            warn(
                f"The run has no model. {error} {_keep_locally(error.content)} Use `load_weights`."
            )
        except Exception as error:  # the fit has succeeded, and must return its history
            warn(f"The run has no model. {error}")
        else:
            return files
        return None


def _keep_locally(model: bytes) -> str:
    """The run may have been meant as the only copy. Returns what to tell the user."""
    path = locations.home() / "unrecorded" / f"{dated_name()}.keras"
    try:
        storage.write_bytes(path, model)
    except StorageError as error:
        return f"Keep its model with `est.save(path)`. {error}"
    return f"Its model is in {path}."


def _untracked_experiment() -> str:
    """Databricks takes only a path in its workspace."""
    return f"/Shared/{_UNTRACKED}" if store.tracking_uri().startswith("databricks") else _UNTRACKED


def _start(experiment: str | None) -> tuple[Recording | None, bool]:
    """Also whether the run is the fit's own.

    The first fit in a job, or in a run that the user has started, shares that run. Later ones
    would overwrite its parameters, so they become its children.
    """
    job = os.environ.get(JOB_VARIABLE)
    tags = {store.JOB_TAG: job} if job else {}
    of_job = os.environ.get(EXPERIMENT_VARIABLE)
    uri = None
    outer = None
    active = None if experiment is None else users_active_run()
    experiment = experiment or of_job
    if not experiment:
        return None, False
    if active is not None:
        outer = active.info.run_id
        uri = store.load_mlflow().get_tracking_uri()
        if store.MODEL_TAG in active.data.tags:  # from an earlier program
            _runs_with_a_fit.add(outer)
    elif experiment == of_job:
        outer = os.environ.get(JOB_RUN_VARIABLE)
    if outer and outer not in _runs_with_a_fit:
        _runs_with_a_fit.add(outer)
        return Recording(experiment, tags, joining=outer, uri=uri), False
    tags |= {"mlflow.parentRunId": outer} if outer else {}
    return Recording(experiment, tags, uri=uri), True
