"""`mlflow.autolog()` watches Keras's own `fit`, which orcalike does not call, so we stand in."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from orcalike.tracking.active_run import users_active_run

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
    with contextlib.ExitStack() as stack:
        tags = {
            "mlflow.autologging": flavor,
            **(get_autologging_config(flavor, "extra_tags") or {}),
        }
        run = run or stack.enter_context(
            mlflow.start_run(tags=tags, nested=bool(mlflow.active_run()))
        )
        experiment = mlflow.get_experiment(run.info.experiment_id).name
        yield Autologged(experiment, get_autologging_config(flavor, "log_models", True))
