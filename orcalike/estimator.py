"""The public front: checks arguments, holds the model's state, and delegates."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from orcalike.cluster.budget import Communication, Compression, WorkerRequest
from orcalike.data.batches.holdout import Holdout
from orcalike.data.columns.binding import ColumnChoice, WeightChoice
from orcalike.data.columns.missing_values import Fill
from orcalike.data.columns.padding import Padding
from orcalike.data.sources.arrays import refuse_labels_as
from orcalike.data.sources.dispatch import is_named_table
from orcalike.data.sources.rules import MissingLabels, Rules
from orcalike.datasets.lineage import origins_of
from orcalike.datasets.tabular import TabularDataset
from orcalike.driver.calls import saving, thresholds
from orcalike.driver.calls.adapt import adapt, check_adapted
from orcalike.driver.calls.embeddings import embeddings_of
from orcalike.driver.calls.evaluate import EvaluateCall
from orcalike.driver.calls.export import export_model
from orcalike.driver.calls.fills import learn_fills
from orcalike.driver.calls.fit import FitCall
from orcalike.driver.calls.predict import PredictCall, arguments_of_udf, columns_to_serve
from orcalike.driver.calls.recompile import recompile
from orcalike.driver.calls.summary import summarize
from orcalike.driver.faults.naming import naming_rows
from orcalike.driver.inputs.callbacks import SerializedCallbacks
from orcalike.driver.inputs.tables import Inputs, OnInvalid, OnUnreadable
from orcalike.driver.models.facts import is_compiled, model_name
from orcalike.driver.models.part import store_of_part
from orcalike.driver.models.portable import mlflow_model_of
from orcalike.driver.models.provenance import Provenance, check_experiment
from orcalike.driver.models.store import ModelStore
from orcalike.driver.resuming.checkpointing import Checkpointing, Resume, Run
from orcalike.driver.resuming.fit_arguments import digests_of
from orcalike.driver.workers import Workers
from orcalike.errors import ArgumentError
from orcalike.io.locations import Location, absolute
from orcalike.model.building.devices import use_only_gpus
from orcalike.model.building.factory import ModelFactory
from orcalike.model.building.seeding import new_seed
from orcalike.model.class_weight import ClassWeight, checked_class_weight, needs_counting
from orcalike.model.classes import ClassNames
from orcalike.model.decisions import Threshold
from orcalike.model.files.archive import ArchiveCreator
from orcalike.model.inspection import check_compiled
from orcalike.model.statistics import BatchNorm
from orcalike.protocol.commands import CheckMode, FitOptions
from orcalike.reporting.history import History
from orcalike.reporting.profile import Profile
from orcalike.reporting.progress import Display
from orcalike.shipping.captures import refuse_unserializable
from orcalike.tracking import ModelVersion
from orcalike.utils import checks, markup
from orcalike.utils.nests import leaves
from orcalike.utils.redaction import redacted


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
        workers: Workers,
        run: Run | None,
        experiment: str | None,
        config: Any = None,
    ) -> None:
        self._given_config = config
        self._store = store
        self._workers = workers
        self._run = run
        self._checkpointing = self._new_checkpointing()
        self._provenance = Provenance(experiment, functools.partial(mlflow_model_of, store))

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
        missing_labels: MissingLabels = "raise",
        padding: Mapping[str, Padding] | None = None,
        transform: Callable[..., Mapping[str, Any]] | None = None,
        experiment: str | None = None,
        batch_norm: BatchNorm = "global",
        lazy_embeddings: bool = False,
        check: CheckMode = "raise",
        communication: Communication = "auto",
        compression: Compression = None,
        spare_workers: int = 0,
    ) -> Self:
        """Creates an estimator and starts its workers, calling `orcalike.init()` if necessary.

        Args:
            model_creator: A function `model_creator(config)` that returns a compiled Keras model.
                It is called on the driver and on every worker, and must build the same model each
                time.
            config: A dict that is passed to `model_creator` and to data creators.
            num_workers: The number of workers. The default is one for each node, or one for each
                GPU. With `(min, max)`, the estimator uses as many as the nodes can hold, and
                follows the cluster as nodes leave and join. With 0, it trains in your own process
                and starts no cluster.
            cores_per_worker: The number of cores for each worker. By default a node's cores are
                divided among its workers.
            memory_per_worker: The memory to reserve for each worker, such as `"4g"`.
            use_gpu: Whether each worker gets one GPU.
            model_dir: A directory or URI for checkpoints, from which a later program can resume.
            checkpoint_seconds: How often the state is saved inside an epoch. It is also saved at
                the end of each epoch.
            max_failures: How many lost workers, nodes or executors one call survives.
            seed: Makes the first weights, the order of the rows and dropout repeatable.
            classes: The values of the label column, in the order of the model's output units. For
                several outputs, pass a dict from each output's name to its list. If the label
                column holds lists, and each unit has a sigmoid, a row may have several classes.
            fill_nulls: A dict from a column's name to the value that replaces its missing values,
                which are nulls and NaN. For a column of numbers it may be `"mean"` or `"median"`,
                which the first fit computes from its training rows.
            missing_labels: With `"ignore"`, a null or a NaN in a label column leaves that row out
                of that output's loss and metrics. With `"raise"`, it is an error.
            padding: A dict from an array column's name to its `Padding`, which says how long its
                rows may be, and what short ones are filled with.
            transform: A function that takes a dict with a NumPy array for each column, and returns
                a dict of new or changed columns. It runs wherever a table's rows are read, after
                `fill_nulls`. To augment rows, give it the parameters `training` and `seeds` too.
            experiment: The MLflow experiment in which each fit is recorded. See
                `orcalike.tracking`.
            batch_norm: With `"global"`, BatchNormalization uses the whole batch, as in one process.
                With `"local"`, each worker normalizes with its own rows. That is faster between
                nodes, and the result then depends on the number of workers.
            lazy_embeddings: Whether momentum and weight decay touch only the rows of an embedding
                that a batch uses. A step of Adam then costs what its batch costs, and its result
                is no longer that of plain Keras.
            check: What to do if a few rows give another result on several workers than in one
                process: `"raise"` a `ModelError`, or `"warn"` once. `"off"` skips this self-check.
            communication: With `"auto"`, the workers of a node exchange gradients through shared
                memory, and nodes through MultiWorkerMirroredStrategy. `"strategy"` uses that
                inside a node too, as workers with GPUs always do.
            compression: `"bfloat16"` rounds the dense gradients that go through the strategy,
                which halves their traffic. The result is then no longer that of one process.
            spare_workers: How many more workers to keep started, so that one can take a lost
                worker's place at once. Each needs the room of a worker.

        Returns:
            The estimator. Its workers start in the background.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            ShippingError: The creator or `config` holds something that cannot be serialized.
            ClusterError: The cluster can never hold these workers.
        """
        arguments = dict(locals())
        refuse_unserializable(model_creator, "model_creator")
        checks.check_function(model_creator, "model_creator", "config")
        checks.check_mapping("config", config)
        check_experiment(experiment)
        if not isinstance(checkpoint_seconds, int | float) or not checkpoint_seconds > 0:
            raise ArgumentError(
                f"`checkpoint_seconds` must be positive, got {checkpoint_seconds!r}."
            )
        checks.check_choice("check", check, ("raise", "warn", "off"))
        checks.check_choice("batch_norm", batch_norm, ("global", "local"))
        seed = checks.check_optional_int("seed", seed, minimum=0)
        own_seed = new_seed() if seed is None else seed % 2**32
        request = WorkerRequest.checked(
            num_workers=num_workers,
            cores_per_worker=cores_per_worker,
            memory_per_worker=memory_per_worker,
            use_gpu=use_gpu,
            communication=communication,
            compression=compression,
            spare_workers=spare_workers,
        )
        rules = Rules.checked(classes, fill_nulls, padding, transform, missing_labels)
        max_failures = checks.check_int("max_failures", max_failures, minimum=0)
        workers = Workers(request, max_failures, checkpoint_seconds, check, batch_norm)
        if not isinstance(lazy_embeddings, bool):
            raise ArgumentError(
                f"`lazy_embeddings` must be True or False, got {lazy_embeddings!r}."
            )
        choices: Any = {"use_gpu": use_gpu, "lazy_embeddings": lazy_embeddings}
        factory = ModelFactory(model_creator, copy.copy(config) or {}, own_seed, **choices)
        run = None
        if model_dir is not None:
            run = Run(absolute(model_dir, "model_dir"), seed and own_seed, digests_of(arguments))
        runtime = None if isinstance(model_creator, ArchiveCreator) else workers.runtime
        store = ModelStore(factory, rules, workers.count)
        if runtime is not None:  # a loaded model may only ever predict
            runtime.start_early()
        if use_gpu and not request.is_local:
            use_only_gpus([])  # they are for the workers
        return cls(store, workers, run, experiment, config)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int = 32,
        *,
        feature_cols: ColumnChoice | None = None,
        label_cols: ColumnChoice | None = None,
        sample_weight_col: WeightChoice | None = None,
        group_col: str | None = None,
        class_weight: ClassWeight | None = None,
        validation_data: Any = None,
        validation_split: float | None = None,
        validation_col: str | None = None,
        validation_freq: int | list[int] = 1,
        validation_steps: int | None = None,
        steps_per_epoch: int | None = None,
        initial_epoch: int = 0,
        shuffle: bool = True,
        bucket_by_length: bool = False,
        on_invalid: OnUnreadable = "raise",
        callbacks: Sequence[Any] | None = None,
        data_config: Mapping[str, Any] | None = None,
        resume: Resume = False,
        verbose: int | str = "auto",
        experiment: str | None = None,
        on_epoch: Callable[[int, dict[str, Any]], None] | None = None,
        profile: Location | None = None,
    ) -> History:
        """Trains the model. An epoch is every row once, in `ceil(rows / batch_size)` steps.

        A preprocessing layer that has no state yet is first adapted to `data`.

        Args:
            data: A Spark DataFrame, Ray Dataset, pandas DataFrame or Arrow table; one of orcalike's
                datasets or converters; NumPy arrays as `(x, y)`; or a function
                `data_creator(config, batch_size)` that returns the whole dataset in batches. With a
                third parameter, `input_context`, it returns only one worker's part.
            epochs: The number of the epoch to end with, as in Keras.
            batch_size: The number of rows in one update, over all workers together.
            feature_cols: A column, a list of columns, or a dict from input names to columns. By
                default the estimator uses the columns of the last fit. Before any fit, it uses the
                columns that are named like the model's inputs, or else the column `features`.
            label_cols: The columns for the model's outputs, given like `feature_cols`. If there was
                no earlier fit and no columns are named like the outputs, the column `label` is
                used.
            sample_weight_col: A column with each row's weight, or with an array of one for each
                token. A dict gives each output its own column. Validation uses it too, if the
                validation data has it. Without `label_cols`, the default is that of the last fit.
            group_col: A column, such as a query's id. The rows that agree in it reach the model as
                one list, and `batch_size` counts those. The default is that of the last fit.
            class_weight: A dict from each class's number or name to its weight in the training
                loss. With `"balanced"`, each class of the training rows has the same total weight.
                For several outputs, pass a dict from an output's name to either.
            validation_data: Data to score after each epoch, of any kind that `data` can be.
            validation_split: The fraction of `data` to score instead of training on it. The rows
                are drawn by their values and the estimator's seed, whatever their order. A group
                stays whole, and of windows it takes the last of each series.
            validation_col: A boolean column that is true in the rows to score instead of training
                on them.
            validation_freq: Validates only every so many epochs, or after the listed epochs, which
                count from 1.
            validation_steps: Scores only this many batches of the validation data.
            steps_per_epoch: Ends an epoch after this many steps. The next epoch continues in the
                data from there.
            initial_epoch: The epoch to start with, counting from 0.
            shuffle: Whether a table's rows are shuffled for each pass. A data creator does its own
                shuffling.
            bucket_by_length: Whether rows of like length share a batch, so that less padding is
                computed. The model must mask its padding.
            on_invalid: With `"skip"`, the rows that cannot be read are left out, and the history's
                `skipped_rows` counts them. It is still an error if they are more than half.
            callbacks: Keras callbacks. Afterwards they hold the state that they had on rank 0.
            data_config: Entries that a data creator gets in addition to `config`.
            resume: Whether to continue from the newest checkpoint of the latest run in `model_dir`,
                if there is one. If that fit is finished and this one differs, a new fit starts from
                it. `"force"` continues an unfinished fit although its arguments have changed.
            verbose: 0 prints nothing, 2 prints plain lines, and 1 or `"auto"` shows a progress bar
                where that is possible.
            experiment: The MLflow experiment for this fit, instead of the estimator's. Inside
                `mlflow.start_run()`, the fit is recorded in that run.
            on_epoch: A function `on_epoch(epoch, logs)` that runs on the driver after each epoch,
                while the workers continue. It may call `save` or `get_model`, or `predict` on a
                table. It may not change the model or use the workers.
            profile: A local path or a URI for a timeline of all workers, as a JSON file that
                Perfetto opens.

        Returns:
            The loss and the metrics of each epoch.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            DataError: A column is missing, or its type, shape or values do not fit the model.
            ModelError: The model is not compiled, does not give one process's result on these
                workers, or is not the checkpoint's.
            NonFiniteLossError: The loss became NaN or infinite. The last good weights are kept,
                and the message shows the row at fault if there is one.
            UserCodeError: Your own code raised an exception.
            ClusterError: The workers or Spark did not start, or were lost too often.
            StorageError: The checkpoints cannot be written. The trained weights are kept.
        """
        arguments = dict(locals())
        refuse_labels_as("epochs", epochs, "fit")
        holdout = Holdout.checked(validation_split, validation_col, validation_data is not None)
        weights = checked_class_weight(class_weight, self._store.rules.classes)
        checks.check_choice("on_invalid", on_invalid, ("raise", "skip"))
        options = FitOptions(
            epochs=epochs,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_freq=validation_freq,
            class_weight=weights,
            commit_seconds=self._workers.commit_seconds,
        )
        batch_size = checks.check_int("batch_size", batch_size)
        check_experiment(experiment)
        if isinstance(resume, str) and resume != "force":
            raise ArgumentError(f'`resume` must be True, False or "force", got {resume!r}.')
        checkpointing = self._checkpointing
        if resume and checkpointing is None:
            raise ArgumentError("`resume=True` needs a `model_dir`. Pass one to `from_keras`.")
        if bucket_by_length and not shuffle:
            raise ArgumentError("`bucket_by_length` changes the rows' order. Pass `shuffle=True`.")
        columns = feature_cols, label_cols, sample_weight_col
        inputs = Inputs(
            self._store,
            batch_size,
            *columns,
            data_config,
            holdout=holdout,
            on_invalid=on_invalid,
            trains=True,
            group_col=group_col,
            bucket_by_length=bool(bucket_by_length),
        )
        with self._store.changed_by("fit"):
            resumed = checkpointing.stored_fills if checkpointing and resume else dict
            learn_fills(self._workers, inputs, data, resumed=resumed)
        with naming_rows(self._workers, inputs):
            inputs.add(data, "data", shuffle=shuffle)
            if needs_counting(weights) and inputs.comes_from_creator:
                raise ArgumentError(
                    '`class_weight="balanced"` needs a table or arrays, whose classes can be '
                    "counted. With a data creator, pass a dict of weights."
                )
            inputs.check_fills_are_used()
            if validation_data is not None:
                inputs.add(validation_data, "validation_data")
        self._warm_up()
        display = Display(verbose, epochs)
        hooks = self._serialized(callbacks)
        profiling = None if profile is None else Profile(absolute(profile, "profile"))
        parts = options, hooks, checkpointing, on_epoch, profiling
        call = FitCall(self._workers, inputs, display, *parts)
        with self._store.changed_by("fit"), contextlib.ExitStack() as stack:
            if checkpointing is not None:
                stack.callback(checkpointing.close)
                checkpointing.begin(resume, arguments, hooks.originals)
            factory = self._store.factory
            origins = origins_of(data, validation_data)
            settings = {"epochs": epochs, "batch_size": batch_size, "seed": factory.seed}
            settings["num_workers"] = self._workers.count
            settings |= {f"config.{name}": value for name, value in factory.config.items()}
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
        sample_weight_col: WeightChoice | None = None,
        group_col: str | None = None,
        by: str | None = None,
        steps: int | None = None,
        on_invalid: OnUnreadable = "raise",
        callbacks: Sequence[Any] | None = None,
        data_config: Mapping[str, Any] | None = None,
        verbose: int | str = "auto",
    ) -> Any:
        """Scores each row once.

        Args:
            data: The data, of any kind that `fit` takes.
            batch_size: The number of rows in one batch. The default is that of the last fit, or 32.
            feature_cols: The columns for the model's inputs, as in `fit`. The default is those of
                the last fit.
            label_cols: The columns for the model's outputs. The default is those of the last fit.
            sample_weight_col: The weights, as in `fit`. Without `label_cols`, the default is that
                of the last fit, if the data has it.
            group_col: The column whose rows form one list, as in `fit`.
            by: A column, such as a country. The rows of each of its values are scored apart.
            steps: Scores only this many batches.
            on_invalid: With `"skip"`, the rows that cannot be read are left out as in `fit`, and a
                printed note counts them.
            callbacks: Keras callbacks.
            data_config: Entries that a data creator gets in addition to `config`.
            verbose: 0 prints nothing, 2 prints plain lines, and 1 or `"auto"` shows a progress bar
                where that is possible.

        Returns:
            A dict with the loss and the metrics, under Keras's names. With `by`, a pandas DataFrame
            with a row for each value, which has that column, `rows`, the loss and the metrics.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            DataError: A column is missing, or its type, shape or values do not fit the model.
            ModelError: The model is not compiled, or a preprocessing layer is still empty.
            UserCodeError: Your own code raised an exception.
            ClusterError: The workers or Spark did not start, or were lost too often.
        """
        refuse_labels_as("batch_size", batch_size, "evaluate")
        steps = checks.check_optional_int("steps", steps)
        batch_size = self._batch_size(batch_size)
        columns = feature_cols, label_cols, sample_weight_col
        if by is not None and (steps or callbacks):
            raise ArgumentError(
                "`by` scores all rows in slices, so it takes no `steps` or callbacks."
            )
        checks.check_choice("on_invalid", on_invalid, ("raise", "skip"))
        options: Any = {"group_col": group_col, "by": by, "on_invalid": on_invalid}
        inputs = Inputs(self._store, batch_size, *columns, data_config, **options)
        with naming_rows(self._workers, inputs):
            inputs.add(data, "data")
            self._warm_up()
            check_adapted(self._store)
            hooks = self._serialized(callbacks)
            return EvaluateCall(self._workers, inputs, Display(verbose), steps, hooks).run()

    def predict(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        feature_cols: ColumnChoice | None = None,
        group_col: str | None = None,
        output_cols: str | Sequence[str] | None = None,
        using: Callable[[Any], Any] | None = None,
        on_invalid: OnInvalid = "raise",
        data_config: Mapping[str, Any] | None = None,
        verbose: int | str = "auto",
    ) -> Any:
        """Computes the model's outputs for each row.

        Args:
            data: The data, of any kind that `fit` takes, or a streaming DataFrame.
            batch_size: The number of rows in one batch. The default is that of the last fit, or 32.
            feature_cols: The columns for the model's inputs, as in `fit`. The default is those of
                the last fit.
            group_col: The column whose rows form one list, as in `fit`. Each row gets its own
                score. Spark and Ray then return the rows in another order.
            output_cols: Names for the new columns. By default a single output is called
                `prediction`, and several outputs keep their own names. With `classes` there is also
                `predicted_label`.
            using: A function `using(model)` that returns the part of the model to run, such as one
                tower. It is a model, a layer or a function, and `feature_cols` are its inputs.
                By default it gets the columns that feed it in the whole model.
            on_invalid: With `"null"`, a row of a table that cannot be scored gets nulls, for
                example one with a missing value. With `"raise"`, it fails the whole call.
            data_config: Entries that a data creator gets in addition to `config`.
            verbose: 0 prints nothing, 2 prints plain lines, and 1 or `"auto"` shows a progress bar
                where that is possible.

        Returns:
            For a table, the same kind of table with the new columns added. For arrays or a data
            creator, NumPy arrays. A Spark DataFrame or a Ray Dataset stays lazy, and always uses
            the weights of this moment. orcalike's own datasets give a Ray Dataset, or with
            `num_workers=0` an Arrow table.

        Raises:
            ArgumentError: The data already has a column of that name, or an argument cannot be
                used.
            DataError: A column is missing, or its type, shape or values do not fit the model.
            ModelError: The model has no output for each row, or a preprocessing layer is still
                empty.
        """
        store = self._store_of(
            using, takes_fits_columns=feature_cols is None and is_named_table(data)
        )
        inputs = self._features(store, batch_size, feature_cols, data_config, on_invalid, group_col)
        with naming_rows(self._workers, inputs):
            return PredictCall(self._workers, inputs, Display(verbose), output_cols).run(data)

    def losses(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        feature_cols: ColumnChoice | None = None,
        label_cols: ColumnChoice | None = None,
        sample_weight_col: WeightChoice | None = None,
        group_col: str | None = None,
        output_cols: str | Sequence[str] | None = None,
        on_invalid: OnInvalid = "raise",
    ) -> Any:
        """Predicts labelled rows, and adds the loss that `evaluate` would give for each alone.

        The rows with the largest losses are the hardest, or have the wrong label.

        Args:
            data: A table or arrays, of any kind that `predict` takes.
            batch_size: The number of rows in one batch. The default is that of the last fit, or 32.
            feature_cols: The columns for the model's inputs, as in `evaluate`.
            label_cols: The columns for the model's outputs, as in `evaluate`.
            sample_weight_col: The weights, as in `evaluate`.
            group_col: The column whose rows form one list. Each of them gets the list's loss.
            output_cols: Names for the columns that `predict` adds.
            on_invalid: What happens to a row that cannot be scored, as in `predict`.

        Returns:
            What `predict` returns for a table, with one more column, `loss`. For arrays, a NumPy
            array of the losses.

        Raises:
            ArgumentError: The data already has such a column, or is a data creator.
            DataError: A column is missing, or its type, shape or values do not fit the model.
            ModelError: The model is not compiled.

        Example:
            >>> est.losses(df).orderBy("loss", ascending=False).show(10)
        """
        refuse_labels_as("batch_size", batch_size, "losses")
        checks.check_choice("on_invalid", on_invalid, ("raise", "null"))
        self._check_compiled()
        columns = feature_cols, label_cols, sample_weight_col
        options: Any = {"group_col": group_col, "on_invalid": on_invalid}
        inputs = Inputs(self._store, self._batch_size(batch_size), *columns, **options)
        with naming_rows(self._workers, inputs):
            return PredictCall(self._workers, inputs, Display(0), output_cols).run(data)

    @property
    def threshold(self) -> Threshold:
        """The probability from which `predicted_label` is the second of two classes.

        For a multi-label output it is a dict with one for each class, and with several outputs in
        `classes` it is a dict by their names. You may assign one number for all, some entries of
        such a dict, or `None` for the default of 0.5. It is saved with the model.
        """
        return thresholds.threshold_of(self._store)

    @threshold.setter
    def threshold(self, value: Threshold | None) -> None:
        thresholds.set_threshold(self._store, value)

    def tune_threshold(
        self,
        data: Any,
        *,
        min_precision: Threshold | None = None,
        min_recall: Threshold | None = None,
        feature_cols: ColumnChoice | None = None,
        label_cols: ColumnChoice | None = None,
        sample_weight_col: WeightChoice | None = None,
        on_invalid: OnUnreadable = "raise",
    ) -> Threshold:
        """Sets `threshold` from one pass over labelled rows, which the model has not trained on.

        It maximizes F1. With one of the two bounds, it maximizes the other measure instead.

        Args:
            data: The data, of any kind that `evaluate` takes.
            min_precision: The least fraction of the flagged rows that must be of the class. Like
                `threshold`, it may be a dict.
            min_recall: The least fraction of the class's rows that must be flagged.
            feature_cols: The columns for the model's inputs. The default is those of the last fit.
            label_cols: The columns for the model's outputs. The default is those of the last fit.
            sample_weight_col: How many rows each stands for, as in a sample that keeps only some
                of the negatives. By default each counts once.
            on_invalid: What happens to a row that cannot be read, as in `evaluate`.

        Returns:
            The new `threshold`.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            DataError: No threshold keeps the bounds, or the rows are all of one class.
            ModelError: The model has no output that a threshold decides.

        Example:
            >>> est.tune_threshold(validation, min_precision=0.9)
        """
        checks.check_choice("on_invalid", on_invalid, ("raise", "skip"))
        store = self._store
        labels = store.remembered.labels if label_cols is None else label_cols
        columns = feature_cols, labels, sample_weight_col
        with store.changed_by("tune_threshold"), thresholds.numbering_two_classes(store):
            inputs = Inputs(store, self._batch_size(None), *columns, on_invalid=on_invalid)
            with naming_rows(self._workers, inputs):
                inputs.add(data, "data")
                check_adapted(store)
                bounds = min_precision, min_recall
                return thresholds.TuneCall(self._workers, inputs, Display(0), *bounds).run()

    def as_udf(
        self, *, using: Callable[[Any], Any] | None = None, on_invalid: OnInvalid = "raise"
    ) -> Any:
        """Makes a Spark function of the model, with the weights of this moment.

        Args:
            using: A function that returns the part of the model to run, as in `predict`.
            on_invalid: What happens to a row that cannot be scored, as in `predict`.

        Returns:
            A function for `select` and `spark.udf.register`. Its arguments are the feature columns
            in the order of the last fit, or with a `transform` the columns that they are made from.
            Its `__doc__` lists them. It gives `prediction`, or a struct of the new columns where
            `predict` adds several.

        Raises:
            ModelError: The model's inputs are not known yet, or a preprocessing layer is empty.

        Example:
            >>> spark.udf.register("score", est.as_udf())
            >>> spark.sql("SELECT id, score(a, b) FROM readings")
        """
        store = self._store_of(using, takes_fits_columns=True)
        features, raw = columns_to_serve(store)
        inputs = self._features(store, None, features, None, on_invalid)
        return PredictCall(self._workers, inputs, Display(0), None).run(
            arguments_of_udf(store, raw)
        )

    def adapt(
        self,
        data: Any,
        *,
        feature_cols: ColumnChoice | None = None,
        group_col: str | None = None,
        max_rows: int | None = None,
        reset: bool = False,
        data_config: Mapping[str, Any] | None = None,
    ) -> None:
        """Fits the model's preprocessing layers to the data.

        These layers are Normalization, TextVectorization, StringLookup, IntegerLookup and
        Discretization. A layer that is frozen, or that got its state as an argument, is left as it
        is. Once the model has been trained, a vocabulary keeps its terms and gains the new ones,
        and means and bucket boundaries stay.

        Args:
            data: The data, of any kind that `fit` takes.
            feature_cols: The columns for the model's inputs, as in `fit`. The default is those of
                the last fit.
            group_col: The column whose rows form one list, as in `fit`.
            max_rows: Uses only this many rows from the start of the data.
            reset: Whether to replace all that the layers have learned, even in a trained model.
                Its weights then no longer fit them, and must be trained anew.
            data_config: Entries that a data creator gets in addition to `config`.

        Raises:
            DataError: A column is missing, or its type, shape or values do not fit the model.
            ModelError: The model has no layer that can change, or a vocabulary does not fit the
                layer after it.
            ClusterError: The workers or Spark did not start, or were lost too often.
        """
        max_rows = checks.check_optional_int("max_rows", max_rows)
        store = self._store
        with store.changed_by("adapt"):
            inputs = self._features(store, None, feature_cols, data_config, group_col=group_col)
            learn_fills(self._workers, inputs, data, reset=reset)
            with naming_rows(self._workers, inputs), contextlib.closing(inputs):
                inputs.add(data, "data", max_rows=max_rows)
                inputs.bind()
                adapt(self._workers, inputs, max_rows, reset=reset)
        store.remembered = inputs.remembered()

    def recompile(self, fn: Callable[[Any, Any], Any]) -> None:
        """Changes how the model is trained, and keeps its weights.

        Args:
            fn: A function `fn(model, config)` that may freeze or unfreeze layers and call
                `model.compile`. It is called on every copy of the model, now and after every
                restart.

        Raises:
            ModelError: The model is not built yet, or `fn` returned another model.
            UserCodeError: Your own code raised an exception.
        """
        checks.check_function(fn, "fn", "model", "config")
        with self._store.changed_by("recompile"):
            recompile(self._store, fn)
        self._checkpointing = self._new_checkpointing()

    def embeddings(self, layer_name: str) -> TabularDataset:
        """Gives the rows that an embedding has now, for a vector index or a join in Spark.

        Args:
            layer_name: The name of a DynamicEmbedding or an Embedding, anywhere in the model.

        Returns:
            A table with the columns `id` and `vector`, in no particular order. The ids of a plain
            Embedding are its row numbers.

        Raises:
            ArgumentError: The model has no embedding of that name, or several.
            ModelError: The layer has no rows yet.

        Example:
            >>> est.embeddings("items").to_spark().write.parquet("item_vectors")
        """
        return embeddings_of(self._store, layer_name)

    def export(self, path: Location) -> None:
        """Writes a SavedModel for TensorFlow Serving.

        Its `serving_default` signature takes a batch of each feature column by name, and returns
        the columns that `predict` adds. A `transform` cannot be part of it.

        Args:
            path: A directory or URI for this export alone.

        Raises:
            ModelError: The model is not built yet, or a preprocessing layer is still empty.
            StorageError: The directory holds other files, or cannot be written.
        """
        export_model(self._store, path)

    def get_model(self) -> Any:
        """Builds a copy of the trained model on the driver.

        Returns:
            A Keras model with the latest weights and optimizer state. Changing it does not change
            the estimator.

        Raises:
            UserCodeError: Your own code raised an exception.
        """
        return self._store.fresh_copy(device=None)

    def summary(self, **options: Any) -> None:
        """Prints Keras's summary of the model, and the columns of each input and output.

        Args:
            **options: Arguments of Keras's `summary`, such as `show_trainable` or `print_fn`.

        Raises:
            ModelError: The model is not built yet.
        """
        summarize(self._store, options)

    def save(self, path: Location) -> None:
        """Writes a standard `.keras` file, which also records the columns and their settings.

        Args:
            path: A local path or a URI that ends in `.keras`.

        Raises:
            ArgumentError: The path has another suffix.
            ModelError: The model is not built yet, or Keras cannot save it.
            StorageError: The file cannot be written.
        """
        saving.save_model(self._store, path)

    def register(
        self, name: str, *, description: str = "", tags: Mapping[str, Any] | None = None
    ) -> ModelVersion:
        """Adds the model as it is now to MLflow's registry, as the next version of `name`.

        The version has a signature and a `python_function` flavour, so MLflow can serve it.

        Args:
            name: The model's name in the registry.
            description: Any text.
            tags: A dict, whose values are stored as text.

        Returns:
            The new version, which lists the registered datasets that trained it. Pass its `uri` to
            `load`.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            TrackingError: MLflow cannot be reached.
        """
        return self._provenance.register(name, description, tags)

    @classmethod
    def load(
        cls,
        path: Location,
        *,
        custom_objects: Mapping[str, Any] | None = None,
        safe_mode: bool = True,
        compile: bool = True,
        **from_keras_options: Any,
    ) -> Self:
        """Opens a `.keras` or `.h5` file that `save` or plain Keras wrote. It starts no cluster.

        Args:
            path: A local path or a URI. For a registered model, `"models:/NAME/VERSION"`,
                `"models:/NAME@ALIAS"`, or `"models:/NAME"` for its latest version.
            custom_objects: A dict of the model's own classes and functions, by name.
            safe_mode: Whether Keras refuses code that is stored in the file, such as a Lambda
                layer's. Turn it off only for a file that you trust.
            compile: Whether to restore the optimizer, the loss and the metrics. Without them the
                model can predict, and can train after `recompile`.
            **from_keras_options: Arguments of `from_keras`, such as `num_workers`, but not
                `config`. If the model was trained with a `transform`, pass that too.

        Returns:
            An estimator with the model's weights, optimizer state and columns. Its workers start
            when a call first needs them.

        Raises:
            ArgumentError: The model needs a `transform`, and none was given.
            ModelError: The file is damaged, is from a later version, or needs `custom_objects`.
            StorageError: The file cannot be read.
            TrackingError: There is no such registered model.
        """
        creator, notes, origins = saving.open_model(path, custom_objects, safe_mode, compile)
        options = saving.options_from(notes, from_keras_options, creator.name)
        estimator = cls.from_keras(creator, **options)
        saving.apply_notes(estimator._store, notes, creator.content)
        estimator._provenance.origins = origins
        return estimator

    def save_weights(self, path: Location) -> None:
        """Writes the weights in Keras's own format, or only those that a LoRA fit trains.

        Args:
            path: A local path or a URI that ends in `.weights.h5`. With `.lora.h5`, the file has
                the adapters in KerasHub's format, and the other weights that are not frozen.

        Raises:
            ArgumentError: The path has another suffix.
            ModelError: The model is not built yet.
            StorageError: The file cannot be written.
        """
        saving.save_weights(self._store, path)

    def load_weights(self, path: Location) -> None:
        """Replaces the model's weights with those in a file.

        The optimizer starts afresh, with the learning rate that `model_creator` gives it. A
        `.keras` file also brings its vocabularies.

        Args:
            path: A local path or a URI of a `.weights.h5`, `.lora.h5` or `.keras` file.

        Raises:
            ModelError: The weights do not fit the model, or are not finite.
            StorageError: The file cannot be read.
        """
        with self._store.changed_by("load_weights"):
            saving.load_weights(self._store, path)

    def shutdown(self) -> None:
        """Frees the workers, unless another estimator uses them. The model stays usable."""
        self._workers.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _repr_html_(self) -> str:
        store = self._store
        state = store.state
        remembered = store.remembered
        weights = sum(values.size for values in state.values("weights"))
        size = f"{weights:,} weights" if state.is_built else "not built yet"
        facts = {
            "Workers": self._workers.count,
            "Model": f"{store.fact(model_name)}, {size}",
            "Inputs": state.inputs and state.inputs.describe(),
            "Features": checks.listing(leaves(remembered.features)),
            "Labels": checks.listing(leaves(remembered.labels)),
            "Classes": store.rules.classes,
            "Config": store.factory.config and redacted(store.factory.config),
            "Passes trained": str(remembered.passes),
        }
        return markup.card("orcalike.Estimator", {name: v for name, v in facts.items() if v})

    def _store_of(self, using: Callable[[Any], Any] | None, **options: bool) -> ModelStore:
        if using is None:
            return self._store
        return store_of_part(self._store, using, self._workers.count, **options)

    def _features(
        self,
        store: ModelStore,
        batch_size: int | None,
        columns: ColumnChoice | None,
        config: Mapping[str, Any] | None,
        on_invalid: OnInvalid = "raise",
        group_col: str | None = None,
    ) -> Inputs:
        checks.check_choice("on_invalid", on_invalid, ("raise", "null"))
        chosen = store, self._batch_size(batch_size), columns
        options: Any = {"data_config": config, "on_invalid": on_invalid, "group_col": group_col}
        return Inputs(*chosen, labelled=False, **options)

    def _new_checkpointing(self) -> Checkpointing | None:
        return None if self._run is None else Checkpointing(self._run, self._store)

    def _serialized(self, callbacks: Sequence[Any] | None) -> SerializedCallbacks:
        return SerializedCallbacks(callbacks, self._store.any_copy, self._given_config)

    def _batch_size(self, given: int | None) -> int:
        return checks.check_optional_int("batch_size", given) or self._store.remembered.batch_size

    def _warm_up(self) -> None:
        self._workers.lease()  # the workers start while the model is built and the data read
        self._check_compiled()

    def _check_compiled(self) -> None:
        if not self._store.fact(is_compiled):
            check_compiled(self._store.model)
