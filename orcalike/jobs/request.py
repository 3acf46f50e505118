"""A script with what it needs, in the terms of Ray's job submission."""

import dataclasses
import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orcalike.datasets.catalog import INPUTS_VARIABLE, Catalog
from orcalike.driver.models.provenance import EXPERIMENT_VARIABLE, JOB_VARIABLE
from orcalike.errors import ArgumentError
from orcalike.io import locations
from orcalike.tracking.run_records import OUTPUTS
from orcalike.tracking.store import URI_VARIABLE, with_absolute_path
from orcalike.utils.checks import NAME

_NOT_SENT = [f"/{OUTPUTS}/", ".git/", ".venv/", "venv/", "__pycache__/", ".ipynb_checkpoints/"]
_PASSED_ON = (URI_VARIABLE, "TF_USE_LEGACY_KERAS")
_STOP_GRACE_S = 30  # in which a stopped job still keeps its outputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobRequest:
    """The arguments of `orcalike submit`.

    `variables` are `NAME=VALUE` or `NAME`, and `inputs` are `[NAME=]DATASET[:VERSION]`.
    """

    script: str
    arguments: Sequence[str] = ()
    folder: str | None = None
    requirements: str | None = None
    variables: Sequence[str] = ()
    experiment: str | None = None
    inputs: Sequence[str] = ()

    def submission(self, job: str) -> dict[str, Any]:
        """The arguments of `submit_job`. Mistakes surface here, before a cluster starts."""
        script = _existing_file(self.script, "The script")
        folder = Path(os.path.abspath(self.folder or script.parent))
        if not script.is_relative_to(folder):
            raise ArgumentError(f"{script} is not inside the `--folder` that is sent, {folder}.")
        environment: dict[str, Any] = {
            "working_dir": str(folder),
            "excludes": _NOT_SENT,
            "env_vars": {name: _unexpandable(x) for name, x in self._variables(job).items()},
        }
        if self.requirements is not None:
            environment["pip"] = str(_existing_file(self.requirements, "The requirements file"))
        command = ["python", "-P", "-m", "orcalike.jobs.inside", f"./{script.relative_to(folder)}"]
        return {
            "submission_id": job,
            # Ray hands this to a shell, and `exec` lets our process get the signal to stop.
            "entrypoint": "exec " + shlex.join([*command, *self.arguments]),
            "runtime_env": environment,
        }

    def _variables(self, job: str) -> dict[str, str]:
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        if os.environ.get(locations.HOME_VARIABLE):
            variables[locations.HOME_VARIABLE] = str(locations.home())
        for given in self.variables:
            name, equals, value = given.partition("=")
            if not name or not (equals or name in os.environ):
                raise ArgumentError(f"`--env {given}` must be NAME=VALUE, or a NAME that is set.")
            variables[name] = value if equals else os.environ[name]
        if URI_VARIABLE in variables:
            variables[URI_VARIABLE] = with_absolute_path(variables[URI_VARIABLE])
        if self.experiment is not None:
            variables[EXPERIMENT_VARIABLE] = self.experiment
        # The entries themselves, since the cluster may not have this catalog.
        variables[INPUTS_VARIABLE] = json.dumps(dict(map(_named_entry, self.inputs)))
        variables |= {JOB_VARIABLE: job, "RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_GRACE_S)}
        return variables


def _unexpandable(value: str) -> str:
    """Ray expands `$NAME` and `${NAME}`, and then removes each `${NAME}` that is not set."""
    return value.replace("$", "$${ORCALIKE_NEVER_SET}")


def _existing_file(path: str, what: str) -> Path:
    if not os.path.isfile(path):
        raise ArgumentError(f"{what} {path!r} is not a file in {os.getcwd()}.")
    return Path(os.path.abspath(path))


def _named_entry(given: str) -> tuple[str, dict[str, Any]]:
    if not (parts := re.fullmatch(rf"(?:([^=]+)=)?({NAME})(?::(\d+))?", given)):
        raise ArgumentError(f"`--input {given}` must be NAME=DATASET or NAME=DATASET:VERSION.")
    entry = Catalog().entry(parts[2], int(parts[3]) if parts[3] else None)
    return parts[1] or parts[2], dataclasses.asdict(entry)
