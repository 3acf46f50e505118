"""The public front: checks arguments, holds the model's state, and delegates."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from orcalike.cluster.budget import WorkerRequest
from orcalike.cluster.captures import refuse_unserializable
from orcalike.data.columns.binding import ColumnChoice
from orcalike.data.columns.labels import weights_by_number
from orcalike.data.columns.missing_values import Fill
from orcalike.data.sources.rules import Rules
from orcalike.datasets.lineage import origins_of
from orcalike.distributed.messages import Evaluate, FitOptions
from orcalike.driver import saving
from orcalike.driver.adapt import AdaptCall
from orcalike.driver.callbacks import as_callback_list, destinations_of, serialize_callbacks
from orcalike.driver.checkpointing import Checkpointing
from orcalike.driver.export import export_model
from orcalike.driver.fit import FitCall
from orcalike.driver.inputs import Inputs
from orcalike.driver.model_store import ModelStore
from orcalike.driver.predict import PredictCall
from orcalike.driver.provenance import Provenance, check_experiment
from orcalike.driver.recovery import RecoveryLoop
from orcalike.errors import ArgumentError, ModelError
from orcalike.io.storage import Location, absolute
from orcalike.model.callbacks import restore_attributes
from orcalike.model.classes import ClassNames
from orcalike.model.factory import ModelFactory
from orcalike.model.file import ArchiveCreator
from orcalike.model.inspection import check_compiled
from orcalike.reporting.history import History
from orcalike.reporting.progress import Display
from orcalike.tracking import ModelVersion
from orcalike.utils import markup
from orcalike.utils.checks import (
    check_int,
    check_mapping,
    check_optional_int,
    check_parameters,
    type_name,
)


class Estimator:
    """Trains, evaluates and runs a Keras model across Ray workers.

    Create one with `Estimator.from_keras` or `Estimator.load`. Weights, optimizer state and
    step count carry on from call to call.

    Example:
        >>> est = Estimator.from_keras(model_creator, num_workers=2)
        >>> est.fit(df, epochs=5, batch_size=256, feature_cols=["a", "b"], label_cols="y")
        >>> est.predict(df).show()
    """

    def __init__(
        self,
        store: ModelStore,
        runner: RecoveryLoop,
        model_dir: str | None,
        commit_seconds: float,
        experiment: str | None = None,
    ) -> None:
        self._store, self._runner, self._commit_seconds = store, runner, commit_seconds
        self._model_dir = model_dir
        self._checkpointing = self._new_checkpointing()
        self._provenance = Provenance(experiment, functools.partial(saving.model_file, store))

    @classmethod
    def from_keras(
        cls,
        model_creator: Callable[[Any], Any],
        *,
        config: Mapping[str, Any] | None = None,
        num_workers: int | tuple[int, int] | None = None,
        cores_per_worker: int | None = None,
        memory_per_worker: int | str | None = None,
        use_gpu: bool = False,
        model_dir: Location | None = None,
        checkpoint_seconds: float = 60,
        max_failures: int = 3,
        seed: int | None = None,
        classes: ClassNames | None = None,
        fill_nulls: Mapping[str, Fill] | None = None,
        transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        experiment: str | None = None,
    ) -> Self:
        """Creates an estimator, calls `orcalike.init()` if nobody has, and starts its workers.

        Args:
            model_creator: `model_creator(config)` returns a compiled Keras model. It is called
                on the driver and on every worker, and must build the same model each time.
            config: Passed to `model_creator` and to data creators.
            num_workers: By default one a node, or one a GPU. With `(min, max)`, as many as the
                nodes hold: training goes on when one is lost, and takes new ones as they come.
            cores_per_worker: By default a node's cores, divided among its workers.
            memory_per_worker: Memory to reserve for each, such as `"4g"`.
            use_gpu: Gives each worker one GPU.
            model_dir: A folder or URI for checkpoints, from which a later program can resume.
            checkpoint_seconds: How often the state is kept inside an epoch, besides at its end.
            max_failures: How many lost workers, nodes or executors one call survives.
            seed: Makes the first weights, the order of rows and dropout repeatable.
            classes: The names that the label column holds, in the order of the model's output
                units. For several outputs, a dict of such lists by output name.
            fill_nulls: The value that replaces a null or NaN, by column name.
            transform: Takes a dict of NumPy arrays, one a column, and returns a dict of new or
                changed columns. It runs wherever a table's rows are read, after `fill_nulls`.
            experiment: Records each fit in this MLflow experiment. See `orcalike.tracking`.
        """
        refuse_unserializable(model_creator, "model_creator")
        if not callable(model_creator):
            raise ArgumentError(
                "`model_creator` must be a function that takes `config` and returns a compiled "
                f"model, got a {type_name(model_creator)}."
            )
        check_parameters(model_creator, "model_creator", "config")
        check_mapping("config", config)
        experiment = check_experiment(experiment)
        if not isinstance(checkpoint_seconds, int | float) or not checkpoint_seconds > 0:
            raise ArgumentError(
                f"`checkpoint_seconds` must be positive, got {checkpoint_seconds!r}."
            )
        seed = random.randrange(2**31) if seed is None else check_int("seed", seed, minimum=0)
        request = WorkerRequest.checked(num_workers, cores_per_worker, memory_per_worker, use_gpu)
        rules = Rules.checked(classes, fill_nulls, transform)
        runner = RecoveryLoop(request, check_int("max_failures", max_failures, minimum=0))
        factory = ModelFactory(model_creator, copy.copy(config) or {}, seed % 2**32)
        folder = None if model_dir is None else absolute(model_dir, "model_dir")
        store = ModelStore(factory, rules, runner.workers)
        if not isinstance(model_creator, ArchiveCreator):  # a loaded model may only ever predict
            runner.start_early()
        return cls(store, runner, folder, checkpoint_seconds, experiment)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int = 32,
        *,
        feature_cols: ColumnChoice | None = None,
        label_cols: ColumnChoice | None = None,
        sample_weight_col: str | None = None,
        class_weight: dict[Any, float] | None = None,
        validation_data: Any = None,
        validation_freq: int | list[int] = 1,
        validation_steps: int | None = None,
        steps_per_epoch: int | None = None,
        initial_epoch: int = 0,
        shuffle: bool = True,
        callbacks: Sequence[Any] | None = None,
        data_config: Mapping[str, Any] | None = None,
        resume: bool = False,
        verbose: int | str = "auto",
        experiment: str | None = None,
        on_epoch: Callable[[int, dict[str, Any]], None] | None = None,
    ) -> History:
        """Trains the model. An epoch is every row once, in `ceil(rows / batch_size)` steps.

        A preprocessing layer that has no state yet is first adapted to `data`.

        Args:
            data: A Spark, Ray, pandas or Arrow table; a dataset or converter of ours; arrays as
                `(x, y)`; or a function `data_creator(config, batch_size)` that returns the
                whole dataset in batches.
            epochs: The epoch to end at, as in Keras.
            batch_size: The rows of one update, over all workers together.
            feature_cols: A column, a list, or a dict from input names to columns. By default
                those of the last fit, else those named like the inputs, else `features`.
            label_cols: The same for the outputs; the last default is `label`.
            sample_weight_col: A column with each row's weight. Validation uses it if it has it.
            class_weight: The weight of each class, by number or name, in the training loss.
            validation_data: Of any kind that `data` can be.
            validation_freq: Validates every so many epochs, or after those listed (from 1).
            validation_steps: Scores only the first so many batches.
            steps_per_epoch: Ends an epoch after so many steps. The next goes on from there.
            initial_epoch: The epoch to start at, from 0.
            shuffle: Reorders a table's rows for each pass. A creator does its own shuffling.
            callbacks: Keras callbacks. Afterwards they hold the state that they had on rank 0.
            data_config: Entries that data creators get on top of `config`.
            resume: Goes on from the newest checkpoint in `model_dir`, if there is one.
            verbose: 0 is silent, 2 gives plain lines, and `"auto"` a bar where it can.
            experiment: Records this fit in that MLflow experiment, in place of the estimator's.
            on_epoch: `on_epoch(epoch, logs)` runs on the driver, while the estimator holds that
                epoch's state: it may call `save` or `get_model`. The workers go on meanwhile.

        Raises:
            NonFiniteLossError: The loss became NaN. The last good weights are kept.
        """
        options = FitOptions(
            epochs=epochs,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_freq=validation_freq,
            class_weight=weights_by_number(class_weight, self._store.rules.classes),
        )
        batch_size, experiment = check_int("batch_size", batch_size), check_experiment(experiment)
        if resume and self._checkpointing is None:
            raise ArgumentError(
                "`resume=True` needs checkpoints. Pass `model_dir` to `from_keras`."
            )
        inputs = Inputs(
            self._store, batch_size, feature_cols, label_cols, sample_weight_col, data_config
        )
        inputs.add(data, "data", shuffle=shuffle)
        inputs.check_fills_are_used()
        if validation_data is not None:
            inputs.add(validation_data, "validation_data")
        self._warm_up()
        call = FitCall(
            store=self._store,
            runner=self._runner,
            inputs=inputs,
            options=options,
            callbacks=as_callback_list(callbacks),
            display=Display(verbose, epochs),
            checkpointing=self._checkpointing,
            commit_seconds=self._commit_seconds,
            on_epoch=on_epoch,
        )
        if self._checkpointing is not None:
            self._checkpointing.begin(resume=resume)
        settings = {
            "epochs": epochs,
            "batch_size": batch_size,
            "seed": self._store.factory.seed,
            "num_workers": self._runner.workers,
            **{f"config.{name}": value for name, value in self._store.factory.config.items()},
        }
        origins = origins_of(data, validation_data)
        with self._provenance.of_fit(experiment, settings, origins) as record:
            history = call.run(record)
        history.run_id = self._provenance.run_id
        return history

    def evaluate(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        feature_cols: ColumnChoice | None = None,
        label_cols: ColumnChoice | None = None,
        sample_weight_col: str | None = None,
        steps: int | None = None,
        callbacks: Sequence[Any] | None = None,
        data_config: Mapping[str, Any] | None = None,
        verbose: int | str = "auto",
    ) -> dict[str, Any]:
        """Scores each row once, and returns the loss and the metrics under Keras's names.

        The arguments are those of `fit`. The columns and `batch_size` default to the last
        fit's; `steps` scores only the first so many batches.
        """
        steps = check_optional_int("steps", steps)
        display = Display(verbose)
        callbacks = as_callback_list(callbacks)
        code = serialize_callbacks(callbacks)
        batch_size = self._batch_size(batch_size)
        inputs = Inputs(
            self._store, batch_size, feature_cols, label_cols, sample_weight_col, data_config
        )
        inputs.add(data, "data")
        self._warm_up()
        self._store.check_adapted()
        destinations = destinations_of(callbacks)

        def make_task(again: bool) -> Evaluate:
            trace_ahead = functools.partial(self._runner.trace_ahead, self._store, training=False)
            (feed,) = inputs.read(self._runner.context, trace_ahead, again=again)
            return Evaluate(data=feed, steps=steps, callbacks=code, destinations=destinations)

        with contextlib.closing(inputs):
            logs, states = self._runner.run(make_task, self._store, display)[0]
        restore_attributes(callbacks, states)
        return logs

    def predict(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        feature_cols: ColumnChoice | None = None,
        output_cols: str | Sequence[str] | None = None,
        data_config: Mapping[str, Any] | None = None,
        verbose: int | str = "auto",
    ) -> Any:
        """Returns a table with its predictions beside its rows, or else NumPy arrays.

        The new column is `prediction`: a number for one value a row, an array otherwise.
        Several outputs give a column each, named after the output; `output_cols` sets other
        names. With `classes` there is also `predicted_label`.

        A Spark DataFrame or Ray Dataset stays lazy, and always uses the weights of this
        moment. Our own datasets give a Ray Dataset.
        """
        call = PredictCall(
            store=self._store,
            runner=self._runner,
            batch_size=self._batch_size(batch_size),
            feature_cols=feature_cols,
            output_cols=output_cols,
            data_config=data_config,
            display=Display(verbose),
        )
        return call.run(data)

    def adapt(
        self,
        data: Any,
        *,
        feature_cols: ColumnChoice | None = None,
        max_rows: int | None = None,
        data_config: Mapping[str, Any] | None = None,
    ) -> None:
        """Fits the model's preprocessing layers to the data, replacing what they had learned.

        These are Normalization, TextVectorization, StringLookup, IntegerLookup and
        Discretization, unless they got their state as an argument or are frozen. `max_rows`
        uses only the first so many rows.
        """
        max_rows = check_optional_int("max_rows", max_rows)
        batch_size = self._batch_size(None)
        inputs = Inputs(
            self._store, batch_size, feature_cols, None, None, data_config, labelled=False
        )
        inputs.add(data, "data", max_rows=max_rows)
        call = AdaptCall(store=self._store, runner=self._runner, inputs=inputs, max_rows=max_rows)
        with contextlib.closing(inputs):
            if not call.run(only_empty=False):
                raise ModelError(
                    "The model calls no layer that can be adapted. Add a Normalization, "
                    "TextVectorization, StringLookup, IntegerLookup or Discretization layer, "
                    "without its `mean`, `vocabulary` or `bin_boundaries`."
                )
        self._store.remembered = inputs.remembered()

    def recompile(self, fn: Callable[[Any, Any], Any]) -> None:
        """Calls `fn(model, config)` wherever the model lives, now and after every restart.

        It may freeze or unfreeze layers and call `model.compile`. The weights are kept.
        """
        if not callable(fn):
            raise ArgumentError(
                f"`fn` must be a function `fn(model, config)`, got a {type_name(fn)}."
            )
        check_parameters(fn, "fn", "model", "config")
        self._store.recompile(fn)
        self._checkpointing = self._new_checkpointing()

    def export(self, path: Location) -> None:
        """Writes a SavedModel for TensorFlow Serving into this folder.

        Its `serving_default` signature takes the feature columns by name, a batch of each, and
        gives what `predict` adds, under the same names. A `transform` cannot be part of it.
        """
        export_model(self._store, path)

    def get_model(self) -> Any:
        """A copy of the trained Keras model on the driver, with its optimizer's state."""
        return self._store.fresh_copy()

    def save(self, path: Location) -> None:
        """Writes a standard `.keras` file, which also remembers columns, classes and fills."""
        saving.save_model(self._store, path)

    def register(
        self, name: str, *, description: str = "", tags: Mapping[str, Any] | None = None
    ) -> ModelVersion:
        """Adds the model as it is now to MLflow's registry, as the next version of `name`.

        The version notes the registered datasets that trained it. `load` takes its `uri`.
        """
        return self._provenance.register(name, description, tags)

    @classmethod
    def load(
        cls,
        path: Location,
        *,
        custom_objects: Mapping[str, Any] | None = None,
        safe_mode: bool = True,
        **from_keras_options: Any,
    ) -> Self:
        """Opens a `.keras` file, saved by `save` or by plain Keras.

        Args:
            path: A local path or a URI; for a registered model `"models:/NAME"`, which is its
                latest version, or `"models:/NAME/VERSION"`.
            custom_objects: The model's own classes and functions, by name.
            safe_mode: Keras's guard against code stored in the file, such as a Lambda layer's.
                Turn it off only for a file that you trust.
            **from_keras_options: Such as `num_workers`, and the `transform` if it had one.
        """
        creator, notes, origins = saving.open_model(path, custom_objects, safe_mode)
        estimator = cls.from_keras(
            creator, **saving.options_from(notes, from_keras_options, creator.name)
        )
        saving.apply_notes(estimator._store, notes)
        estimator._provenance.origins = origins
        return estimator

    def save_weights(self, path: Location) -> None:
        """Writes a Keras `.weights.h5` file."""
        saving.save_weights(self._store, path)

    def load_weights(self, path: Location) -> None:
        """Takes the weights from a `.weights.h5` or `.keras` file."""
        saving.load_weights(self._store, path)

    def shutdown(self) -> None:
        """Frees the workers, unless another estimator uses them. The model stays usable."""
        self._runner.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _repr_html_(self) -> str:
        return markup.card(
            "orcalike.Estimator", {"Workers": self._runner.workers, **self._store.facts()}
        )

    def _new_checkpointing(self) -> Checkpointing | None:
        return None if self._model_dir is None else Checkpointing(self._model_dir, self._store)

    def _batch_size(self, given: int | None) -> int:
        return check_optional_int("batch_size", given) or self._store.remembered.batch_size

    def _warm_up(self) -> None:
        self._runner.warm_up()  # the workers start while the model is built and the data read
        check_compiled(self._store.model)
