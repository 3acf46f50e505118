"""The public front of a search."""

import dataclasses
import inspect
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from orcalike.cluster.budget import WorkerRequest
from orcalike.cluster.context import init, quiet_imports
from orcalike.data.batches.holdout import Holdout
from orcalike.datasets.lineage import origins_of
from orcalike.datasets.reference import Origin
from orcalike.driver.models.provenance import JOB_RUN_VARIABLE
from orcalike.errors import ArgumentError, ModelError, UserCodeError
from orcalike.estimator import Estimator
from orcalike.io import locations
from orcalike.reporting.progress import Display
from orcalike.runtime.ray.blocks import RayBlocks
from orcalike.runtime.ray.scaling import Scaling
from orcalike.runtime.ray.warm_groups import warm_groups_of
from orcalike.shipping.serialization import serialize
from orcalike.tuning import shared_data, trial
from orcalike.tuning.search import Search, algorithm_for, scheduler_for
from orcalike.tuning.watching import headline
from orcalike.utils import checks

if TYPE_CHECKING:
    import pandas as pd

_SMALLER_IS_BETTER = re.compile(r"loss|error|entropy|(^|_)(r?ms|ma|msl|map)e$")
_LARGER_IS_BETTER = re.compile(r"acc|auc|precision|recall|f1|fbeta|r2|io_?u")
_OURS_TO_SET = ("model_dir", "resume", "on_epoch", "initial_epoch")
_INHERITED = ("TF_USE_LEGACY_KERAS", "ORCALIKE_", "MLFLOW_")


class AutoEstimator:
    """Searches for the best config, with an `Estimator` for each trial.

    Example:
        >>> auto = AutoEstimator.from_keras(model_creator, {"lr": tune.loguniform(1e-4, 1e-1)})
        >>> auto.fit(train, epochs=9, validation_data=test, num_samples=20, scheduler="asha")
        >>> auto.get_best_estimator().predict(df)
    """

    def __init__(
        self, creator: Any, space: dict[str, Any], folder: str | None, options: dict[str, Any]
    ) -> None:
        self._creator, self._space, self._folder, self._options = creator, space, folder, options
        self._search: Search | None = None
        self._results: list[Any] = []
        self._origins: list[Origin] = []

    @classmethod
    def from_keras(
        cls,
        model_creator: Callable[[Any], Any],
        search_space: Mapping[str, Any],
        *,
        search_dir: locations.Location | None = None,
        **from_keras_options: Any,
    ) -> Self:
        """Describes a search. Nothing starts before `fit`.

        Args:
            model_creator: A function that returns a compiled model, as for an `Estimator`. It gets
                the trial's config, merged over `config`.
            search_space: A dict of Ray Tune's search spaces, grids and constants. If it has a
                `batch_size`, each trial trains with that.
            search_dir: A directory or URI for this search alone, from which it can be resumed. The
                default is a new directory in `ORCALIKE_HOME`.
            **from_keras_options: Arguments for each trial's estimator, such as `classes` or
                `experiment`. Here `num_workers` is 1 by default.

        Returns:
            The search.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
        """
        options = {"num_workers": 1, **from_keras_options}
        _check_arguments(Estimator.from_keras, model_creator, **options)
        folder = None if search_dir is None else locations.absolute(search_dir, "search_dir")
        space = checks.check_mapping("search_space", search_space)
        return cls(model_creator, space, folder, options)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int = 32,
        *,
        validation_data: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        num_samples: int = 1,
        scheduler: Any = None,
        search_alg: Any = None,
        max_concurrent_trials: int | None = None,
        time_budget_s: float | None = None,
        resume: bool = False,
        verbose: int | str = "auto",
        **fit_options: Any,
    ) -> "pd.DataFrame":
        """Reads the data once and runs the trials.

        A trial that fails gives a warning, and the other trials continue.

        Args:
            data: The data, of any kind that `Estimator.fit` takes.
            epochs: The largest number of epochs for one trial.
            batch_size: The batch size, unless the search space has one.
            validation_data: Data to score after each epoch.
            metric: The name in the history that ranks the trials. The default is `val_loss`, or
                `loss` if there is no validation data.
            mode: `"min"` or `"max"`. By default it follows from the metric's name.
            num_samples: The number of configs to draw. A grid is run this many times.
            scheduler: A Tune scheduler or its name, such as `"asha"`. One of its iterations is one
                scored epoch.
            search_alg: A Tune search algorithm or its name, such as `"optuna"`. The default is a
                random search.
            max_concurrent_trials: How many trials run at a time. The default is as many as the
                cluster has cores or GPUs for. It is never more than a fixed cluster can hold.
            time_budget_s: Ends the search after this many seconds.
            resume: Whether to continue the search in `search_dir`, with the settings that it began
                with.
            verbose: 0 prints nothing. Otherwise there is a line for each trial.
            **fit_options: Arguments for each trial's `Estimator.fit`, such as `feature_cols`.

        Returns:
            The table that `trials` also gives.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            StorageError: `search_dir` cannot be written, or holds a search and `resume` is false.
            UserCodeError: No trial gave a score.
        """
        display = Display(verbose)
        _check_arguments(Estimator.fit, None, data, **fit_options)
        if resume and self._folder is None:
            raise ArgumentError("`resume=True` needs a `search_dir`. Pass one to `from_keras`.")
        split, column = fit_options.get("validation_split"), fit_options.get("validation_col")
        holdout = Holdout.checked(split, column, has_other=validation_data is not None)
        validates = validation_data is not None or holdout is not None
        metric = metric or ("val_loss" if validates else "loss")
        if metric.startswith("val_") and not validates:
            raise ArgumentError(f"`metric={metric!r}` needs `validation_data`.")
        mode = _checked_mode(mode, metric)
        epochs = checks.check_int("epochs", epochs)
        context = init()
        options = dict(self._options)
        if split and options.get("seed") is None:  # or each trial would be scored on other rows
            options["seed"] = 0
        if checks.check_optional_int("max_concurrent_trials", max_concurrent_trials) != 1:
            options["cores_per_worker"] = options.get("cores_per_worker") or 1
        request = WorkerRequest.checked(**options)
        # A trial that trains in its own process needs the cores of one worker.
        scaling = Scaling(dataclasses.replace(request, count=1) if request.is_local else request)
        search = Search(
            space=self._space,
            folder=self._folder or str(locations.home() / "searches" / checks.dated_name()),
            metric=metric,
            mode=mode,
            samples=-1 if num_samples == -1 else checks.check_int("num_samples", num_samples),
            scheduler=scheduler_for(scheduler, epochs),
            algorithm=algorithm_for(search_alg),
            at_once=scaling.groups_at_once(max_concurrent_trials),
            time_budget_s=time_budget_s,
            resume=resume,
        )
        quiet_imports()
        search.check_folder()

        given = {"data": data, "validation_data": validation_data}
        columns = shared_data.named_columns(options | fit_options)
        tables = shared_data.stored(given, columns, RayBlocks(context))
        arguments = {"epochs": epochs, "batch_size": batch_size}
        arguments |= fit_options | {key: given[key] for key in given if key not in tables}
        parts = {"model_creator": self._creator, **options, **arguments}
        spec = trial.TrialSpec(
            code=serialize((self._creator, options, arguments), parts),
            tables=tables,
            metric=metric,
            folder=os.getcwd(),
            environment=_inherited_variables(),
            settings={
                "shuffle_memory": context.settings.shuffle_memory,
                "scratch_dir": context.scratch.path,
            },
        )
        at_once = checks.counted(search.at_once, "trial")
        display.say(f"Searching with {at_once} at a time in {search.folder}")
        if (plan := scaling.plan()) is not None:
            # Trials run in other processes, which cannot close this one's idle workers.
            warm_groups_of(context).make_room(plan, search.at_once)
        self._results = list(search.run(spec, display))
        self._search, self._origins = search, origins_of(data, validation_data)
        self._best()
        return self.trials

    @property
    def trials(self) -> "pd.DataFrame":
        """A DataFrame with each trial's config, best score, best epoch and error, best first."""
        import pandas as pd

        search, rows = self._finished(), {}
        for result in sorted(self._results, key=self._rank):
            best, last = self._best_epoch(result)[1], result.metrics or {}
            rows[os.path.basename(result.path)] = {
                **(result.config or {}),
                search.metric: best.get(search.metric, math.nan),
                "best_epoch": best.get("epoch", 0),
                "epochs_run": last.get("epoch", 0),
                "error": result.error and headline(result.error),
            }
        return pd.DataFrame.from_dict(rows, "index").rename_axis("trial")

    def get_best_config(self) -> dict[str, Any]:
        """Finds the trial with the best score in any epoch.

        Returns:
            The values that the search space gave that trial.

        Raises:
            ModelError: `fit` has not been called.
            UserCodeError: No trial gave a score.
        """
        return dict(self._best().config)

    def get_best_estimator(self, **from_keras_options: Any) -> Estimator:
        """Rebuilds the best trial as it was after its best epoch.

        Args:
            **from_keras_options: Arguments that replace those of the search, such as `num_workers`.

        Returns:
            An estimator that can predict, be saved or train further.

        Raises:
            ModelError: `fit` has not been called.
            UserCodeError: No trial gave a score.
        """
        best, options = self._best(), self._options | from_keras_options
        estimator = trial.estimator_for(self._creator, options, best.config)
        with self._best_epoch(best)[0].as_directory() as folder:
            trial.restore(estimator, folder)
        estimator._provenance.origins = self._origins
        return estimator

    def get_best_model(self) -> Any:
        """Rebuilds the best trial's model.

        Returns:
            The Keras model of `get_best_estimator()`.

        Raises:
            ModelError: `fit` has not been called.
            UserCodeError: No trial gave a score.
        """
        with self.get_best_estimator() as estimator:
            return estimator.get_model()

    def _finished(self) -> Search:
        if self._search is None:
            raise ModelError("There are no trials yet. Call `fit` first.")
        return self._search

    def _best(self) -> Any:
        self._finished()
        best = min(self._results, key=self._rank, default=None)
        if best is None or self._best_epoch(best)[0] is None:
            error = next((result.error for result in self._results if result.error), None)
            cause = getattr(error, "cause", None) or error or "none reached a scored epoch."
            raise UserCodeError(f"No trial gave a score. The first failure: {cause}")
        return best

    def _best_epoch(self, result: Any) -> tuple[Any, dict[str, Any]]:
        """Its checkpoint and its logs."""
        kept = result.best_checkpoints or [(None, {})]
        return min(kept, key=lambda pair: self._cost(pair[1]))

    def _rank(self, result: Any) -> float:
        return self._cost(self._best_epoch(result)[1])

    def _cost(self, logs: dict[str, Any]) -> float:
        search = self._finished()
        score = logs.get(search.metric, math.nan)
        return math.inf if math.isnan(score) else score if search.mode == "min" else -score


def _check_arguments(function: Any, *arguments: Any, **options: Any) -> None:
    """Now, and not in each trial."""
    if taken := [name for name in _OURS_TO_SET if name in options]:
        raise ArgumentError(f"A search sets {checks.listing(taken)} itself. See `search_dir`.")
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise ArgumentError(f"`Estimator.{function.__name__}` {error}.") from None


def _inherited_variables() -> dict[str, str]:
    """Not a job's run, which the first trial of each process would take for its own."""
    names = [name for name in os.environ if name.startswith(_INHERITED)]
    return {name: os.environ[name] for name in names if name != JOB_RUN_VARIABLE}


def _checked_mode(mode: str | None, metric: str) -> str:
    if mode is None and _SMALLER_IS_BETTER.search(metric.lower()):
        return "min"
    if mode is None and _LARGER_IS_BETTER.search(metric.lower()):
        return "max"
    if mode not in ("min", "max"):
        raise ArgumentError(f"Say what is better for {metric!r}: `mode='min'` or `mode='max'`.")
    return mode
