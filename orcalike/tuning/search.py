"""Sets Ray Tune up for our trials, and runs it."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from orcalike.cluster.ray.nodes import this_node
from orcalike.errors import ArgumentError, StorageError
from orcalike.io import filesystems, storage
from orcalike.patches.ray import set_callbacks_of_restored
from orcalike.reporting.progress import Display
from orcalike.tuning.trial import OrcalikeTrialSpecHolder, TrialSpec, trainable
from orcalike.tuning.watching import watching
from orcalike.utils.environment import environment

_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # whose table of trials is printed whatever `verbose` says
    "TUNE_GLOBAL_CHECKPOINT_S": "5",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}
_SCHEDULER_NAMES = {"asha": "async_hyperband"}


@dataclass(frozen=True, kw_only=True)
class Search:
    """The settings of one search, which it turns into a Tuner."""

    space: dict[str, Any]
    folder: str
    metric: str
    mode: str
    samples: int
    scheduler: Any
    algorithm: Any
    at_once: int
    time_budget_s: float | None
    resume: bool

    def check_folder(self) -> None:
        storage.check_writable(self.folder, "search_dir")
        if storage.names_in(self.folder) and not self.resume:
            raise StorageError(
                f"{self.folder} is not empty. To continue the search in it, pass `resume=True`; "
                "for a new one, choose another `search_dir`."
            )

    def run(self, spec: TrialSpec, display: Display) -> Any:
        """Returns Tune's ResultGrid."""
        from ray import tune

        name, here = f"orcalike-search-{uuid.uuid4().hex}", {this_node(): 0.001}
        holder = ray.remote(num_cpus=0, resources=here)(OrcalikeTrialSpecHolder)
        holder = holder.options(name=name).remote(spec)
        try:
            # A trial only directs its workers. Beside the driver, it needs no shared storage.
            trial = tune.with_resources(trainable(name), here)
            with environment(**_TUNE_ENVIRONMENT), watching(self.metric, display) as watcher:
                grid = self._tuner(trial, watcher).fit()
            if watcher.interrupted:
                advice = f"To continue, pass resume=True and search_dir={self.folder!r}"
                raise KeyboardInterrupt(advice)
            return grid
        finally:
            ray.kill(holder)

    def _tuner(self, trial: type, watcher: Any) -> Any:
        from ray import tune

        filesystem, path = filesystems.resolve(self.folder)
        if self.resume and tune.Tuner.can_restore(path, filesystem):
            tuner = tune.Tuner.restore(
                path, trial, param_space=self.space, storage_filesystem=filesystem
            )
            set_callbacks_of_restored(tuner, [watcher])
            return tuner
        parent, _, name = path.rstrip("/").rpartition("/")
        return tune.Tuner(
            trial,
            param_space=self.space,
            tune_config=tune.TuneConfig(
                metric=self.metric,
                mode=self.mode,
                num_samples=self.samples,
                scheduler=self.scheduler,
                search_alg=self.algorithm,
                max_concurrent_trials=self.at_once,
                time_budget_s=self.time_budget_s,
                reuse_actors=True,
                trial_dirname_creator=lambda one: one.trial_id,
            ),
            run_config=tune.RunConfig(
                name=name,
                storage_path=parent,
                storage_filesystem=filesystem,
                checkpoint_config=tune.CheckpointConfig(
                    num_to_keep=1,  # the best, beside the latest
                    checkpoint_score_attribute=self.metric,
                    checkpoint_score_order=self.mode,
                ),
                callbacks=[watcher],
                verbose=0,
            ),
        )


def scheduler_for(choice: Any, epochs: int) -> Any:
    from ray import tune

    def create(name: str) -> Any:
        # By default they end every trial after 81 or 100 iterations, however good.
        return tune.create_scheduler(_SCHEDULER_NAMES.get(name.lower(), name), max_t=epochs + 1)

    return _named(create, choice, "scheduler")


def algorithm_for(choice: Any) -> Any:
    from ray import tune

    return _named(tune.create_searcher, choice, "search_alg")


def _named(create: Callable[[str], Any], choice: Any, argument: str) -> Any:
    try:
        return create(choice) if isinstance(choice, str) else choice
    except (AssertionError, ImportError, TypeError, ValueError) as error:
        raise ArgumentError(f"Tune cannot make `{argument}={choice!r}`: {error}") from None
