"""`mlflow.autolog()` watches Keras's own `fit`, which orcalike does not call, so we stand in."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from orcalike.errors import warn
from orcalike.tracking.active_run import users_active_run
from orcalike.tracking.store import load_mlflow
from orcalike.utils.redaction import redacted

_FLAVORS = ("keras", "tensorflow")


@dataclass(frozen=True)
class Autologged:
    """What the user has asked of autologging."""

    experiment: str
    logs_model: bool


@contextlib.contextmanager
def autologged() -> Iterator[Autologged | None]:
    """If autologging is on, the block is in the user's active run, or else in a new one."""
    if "mlflow" not in sys.modules:
        yield None
        return
    import mlflow
    from mlflow.utils.autologging_utils import autologging_is_disabled, get_autologging_config

    flavor = next((name for name in _FLAVORS if not autologging_is_disabled(name)), None)
    run = users_active_run()
    if flavor is None or (run and get_autologging_config(flavor, "exclusive", False)):
        yield None
        return
    tags = {"mlflow.autologging": flavor, **(get_autologging_config(flavor, "extra_tags") or {})}
    with contextlib.ExitStack() as stack:
        try:
            load_mlflow()
            is_nested = mlflow.active_run() is not None  # in one that a callback has started
            run = run or stack.enter_context(mlflow.start_run(tags=tags, nested=is_nested))
            experiment = mlflow.get_experiment(run.info.experiment_id).name
            asked = Autologged(experiment, get_autologging_config(flavor, "log_models", True))
        except Exception as error:  # which never stops a fit in MLflow's own autologging either
            warn(redacted(f"Autologging cannot record this fit ({str(error)[:300]})."))
            asked = None
        yield asked
