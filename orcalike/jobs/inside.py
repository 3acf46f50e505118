"""The entry point of a job, on the cluster: runs the script, and then keeps its outputs."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from orcalike.driver.provenance import EXPERIMENT_VARIABLE, JOB_RUN_VARIABLE, JOB_VARIABLE
from orcalike.errors import OrcalikeError
from orcalike.jobs.records import folder_of
from orcalike.tracking.recording import Recording
from orcalike.tracking.run_records import OUTPUTS
from orcalike.tracking.store import JOB_TAG
from orcalike.utils.redaction import redacted


def main(command: list[str]) -> int:
    job = os.environ[JOB_VARIABLE]
    recording = _start_run(job, command)
    with tempfile.TemporaryDirectory(prefix="orcalike-job-") as scratch:
        # Ray gives jobs with the same files the same directory, where their outputs would mix.
        folder = Path(shutil.copytree(".", Path(scratch, "job")))
        (outputs := folder / OUTPUTS).mkdir(exist_ok=True)
        script = subprocess.Popen([sys.executable, *command], cwd=folder)
        signal.signal(signal.SIGTERM, lambda *_: script.terminate())
        code = script.wait()
        has_outputs = any(path.is_file() for path in outputs.rglob("*"))
        if recording is not None:
            if has_outputs:
                recording.files(outputs, OUTPUTS)
            recording.end({0: "FINISHED", -signal.SIGTERM: "KILLED"}.get(code, "FAILED"))
        if recording is not None and recording.close():
            print(f"Recorded as run {recording.run_id}" + ", with its outputs" * has_outputs)
        elif has_outputs:
            kept = shutil.copytree(outputs, folder_of(job) / OUTPUTS, dirs_exist_ok=True)
            print(f"The job's outputs are in {kept}, on {os.uname().nodename}")
    return code if code >= 0 else 128 - code


def _start_run(job: str, command: list[str]) -> Recording | None:
    if not (experiment := os.environ.get(EXPERIMENT_VARIABLE)):
        return None
    tags = {JOB_TAG: job, "mlflow.source.name": command[0], "mlflow.runName": job}
    recording = Recording(experiment, tags)
    recording.settings({"arguments": redacted(command[1:])})
    if recording.wait() and recording.run_id:
        os.environ[JOB_RUN_VARIABLE] = recording.run_id
    return recording


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except OrcalikeError as error:
        sys.exit(f"orcalike: {error}")
