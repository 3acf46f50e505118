"""The entry point of a job, on the cluster: runs the script, and then keeps its outputs."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from orcalike.driver.models.provenance import EXPERIMENT_VARIABLE, JOB_RUN_VARIABLE, JOB_VARIABLE
from orcalike.errors import OrcalikeError, TrackingError
from orcalike.jobs.records import folder_of
from orcalike.tracking.recording import Recording
from orcalike.tracking.run_records import OUTPUTS
from orcalike.tracking.store import JOB_TAG, connected
from orcalike.utils.redaction import redacted_arguments

_POLL_S = 0.1


def main(command: list[str]) -> int:
    job = os.environ[JOB_VARIABLE]
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    recording = _start_run(job, command)
    with tempfile.TemporaryDirectory(prefix="orcalike-job-") as scratch:
        # Ray gives jobs with the same files the same directory, where their outputs would mix.
        folder = Path(shutil.copytree(".", Path(scratch, "job")))
        (outputs := folder / OUTPUTS).mkdir(exist_ok=True)
        script = subprocess.Popen([sys.executable, *command], cwd=folder)
        code = _wait(script, stopped)
        has_outputs = any(path.is_file() for path in outputs.rglob("*"))
        if recording is not None:
            if has_outputs:
                recording.upload_folder(outputs, OUTPUTS)
            # A script that is stopped may end with any code: a fit, for one, commits and exits.
            was_stopped = stopped.is_set() or code == -signal.SIGTERM
            recording.end("KILLED" if was_stopped else "FAILED" if code else "FINISHED")
        is_safe = False
        if recording is not None and recording.close():
            is_safe = has_outputs and _keeps_files(recording)
            print(f"Recorded as run {recording.run_id}" + ", with its outputs" * is_safe)
        if has_outputs and not is_safe:
            kept = shutil.copytree(outputs, folder_of(job) / OUTPUTS, dirs_exist_ok=True)
            print(f"The job's outputs are in {kept}, on {os.uname().nodename}")
    return code if code >= 0 else 128 - code


def _wait(script: "subprocess.Popen[bytes]", stopped: threading.Event) -> int:
    while script.poll() is None and not stopped.is_set():
        time.sleep(_POLL_S)
    script.terminate()  # which does nothing once it has ended
    return script.wait()


def _keeps_files(recording: Recording) -> bool:
    """An experiment that MLflow itself made inside some job has its files in Ray's cache."""
    with contextlib.suppress(TrackingError), connected() as client:
        return "/runtime_resources/" not in client.get_run(recording.run_id).info.artifact_uri
    return False


def _start_run(job: str, command: list[str]) -> Recording | None:
    if not (experiment := os.environ.get(EXPERIMENT_VARIABLE)):
        return None
    tags = {JOB_TAG: job, "mlflow.source.name": command[0], "mlflow.runName": job}
    recording = Recording(experiment, tags)
    recording.settings({"arguments": redacted_arguments(command[1:])})
    if recording.wait() and recording.run_id:
        os.environ[JOB_RUN_VARIABLE] = recording.run_id
    return recording


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except OrcalikeError as error:
        sys.exit(f"orcalike: {error}")
