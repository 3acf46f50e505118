"""Orca's TF2 estimator: its arguments and its results, around `orcalike.Estimator`."""

import functools
from collections.abc import Callable
from typing import Any

import orcalike
from orcalike.cluster.spark.sessions import is_dataframe
from orcalike.compat.context import OrcaRayContext
from orcalike.compat.learn.tf2 import checkpoints, inputs, model_files, predictions
from orcalike.errors import ArgumentError, ModelError
from orcalike.io import storage
from orcalike.model.inspection import specs_of
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.checks import check_int, check_mapping, check_optional_int
from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import map_leaves

_DEFAULT_BATCH = 32


class Estimator:
    """Orca's factory of estimators."""

    @staticmethod
    def from_keras(
        *,
        model_creator: Callable[[Any], Any] | None = None,
        config: dict[str, Any] | None = None,
        verbose: bool = False,
        workers_per_node: int = 1,
        compile_args_creator: Callable[[Any], Any] | None = None,
        backend: str = "ray",
        cpu_binding: bool = False,
        log_to_driver: bool = True,
        model_dir: str | None = None,
        **kwargs: Any,
    ) -> "TensorFlow2Estimator":
        """Every backend trains in the same way; they differ in signatures and result keys."""
        if backend not in ("ray", "horovod", "spark"):
            raise ArgumentError(f"`backend` must be 'ray', 'horovod' or 'spark', got {backend!r}.")
        config = check_mapping("config", config)
        if "batch_size" in config:
            raise ArgumentError("`config` must not have a `batch_size`. Pass that to `fit`.")
        cluster, each = OrcaRayContext.get(), check_int("workers_per_node", workers_per_node)
        threads = max(cluster.ray_node_cpu_cores // each, 1)
        config = {"inter_op_parallelism": 1, "intra_op_parallelism": threads, **config}
        kind = SparkTFEstimator if backend == "spark" else TensorFlow2Estimator
        workers = cluster.num_ray_nodes * each
        return kind(model_creator, compile_args_creator, config, workers, model_dir)

    @staticmethod
    def latest_checkpoint(checkpoint_dir: str) -> str | None:
        """The prefix of the newest checkpoint in TensorFlow's format, or `None`."""
        return model_files.latest_checkpoint(checkpoint_dir)


class TensorFlow2Estimator:
    """Orca's estimator for the `ray` and `horovod` back ends."""

    def __init__(
        self, creator: Any, compile_args: Any, config: Any, workers: int, model_dir: str | None
    ) -> None:
        self.config, self.num_workers, self.model_dir = config, workers, model_dir
        self._compile_args = compile_args
        self._estimator: orcalike.Estimator | None = None
        self._waiting: list[Callable[[Any], Any]] = []  # weights, for a model that is not built
        if creator is not None:
            self._adopt(creator)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int | None = _DEFAULT_BATCH,
        verbose: int = 1,
        callbacks: Any = None,
        validation_data: Any = None,
        class_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_freq: Any = 1,
        data_config: Any = None,
        feature_cols: inputs.Names = None,
        label_cols: inputs.Names = None,
    ) -> Any:
        """Returns `verbose`, `epochs` and `steps`, and a list for the loss and for each metric."""
        if validation_data is not None:
            validation_steps = None if inputs.is_sharded(validation_data) else validation_steps
            validation_data = inputs.with_map_expanded(validation_data, feature_cols)[0]
            validation_data = inputs.converted(validation_data, "validation_data", batch_size)
        history = self._core.fit(
            **self._prepared(data, batch_size, data_config, feature_cols, label_cols),
            epochs=epochs,
            verbose=verbose,
            callbacks=callbacks,
            validation_data=validation_data,
            class_weight=class_weight,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_freq=validation_freq,
        )
        steps = steps_per_epoch or (history.steps[0] if history.steps else None)
        return {"verbose": verbose, "epochs": epochs, "steps": steps, **history}

    def evaluate(
        self,
        data: Any,
        batch_size: int | None = _DEFAULT_BATCH,
        num_steps: int | None = None,
        verbose: int = 1,
        sample_weight: str | None = None,
        callbacks: Any = None,
        data_config: Any = None,
        feature_cols: inputs.Names = None,
        label_cols: inputs.Names = None,
    ) -> dict[str, Any]:
        """A DataFrame or XShards has each row scored once, whatever `num_steps` says."""
        if sample_weight is not None and not isinstance(sample_weight, str):
            raise ArgumentError("`sample_weight` must be the name of a column that holds them.")
        given = self._prepared(data, batch_size, data_config, feature_cols, label_cols)
        given.update(sample_weight_col=sample_weight, verbose=verbose, callbacks=callbacks)
        logs = self._core.evaluate(**given, steps=None if inputs.is_sharded(data) else num_steps)
        return self._scores(logs)

    def predict(
        self,
        data: Any,
        batch_size: int | None = _DEFAULT_BATCH,
        verbose: int = 1,
        steps: int | None = None,
        callbacks: Any = None,
        data_config: Any = None,
        feature_cols: inputs.Names = None,
        min_partition_num: int | None = None,
        output_cols: inputs.Names = None,
    ) -> Any:
        """The same kind of data, with `prediction` or `output_cols` beside every row."""
        names = inputs.as_list(output_cols)
        attach = functools.partial(predictions.beside_shard, names or [predictions.PREDICTION])
        batch_size = _DEFAULT_BATCH if batch_size is None else batch_size
        arguments = self._prepared(data, batch_size, data_config, feature_cols, None, attach)
        arguments.pop("label_cols", None)
        if not inputs.is_sharded(data):
            return self._core.predict(**arguments, output_cols=output_cols, verbose=verbose)
        outputs = self._core._store.signature().outputs
        names = predictions.checked_names(outputs, names)
        result = self._core.predict(**arguments, output_cols=predictions.temporary_names(outputs))
        if is_dataframe(data):
            return predictions.in_orcas_types(result, outputs, names, data.columns)
        return result

    def get_model(self, sample_input: Any = None) -> Any:
        """A copy on the driver, with its optimizer's state. `sample_input` can build it."""
        self._build_from(sample_input)
        return self._core.get_model()

    def save(
        self,
        filepath: str,
        overwrite: bool = True,
        include_optimizer: bool = True,
        save_format: str | None = None,
        signatures: Any = None,
        options: Any = None,
    ) -> None:
        """One file for `.h5`, `.keras` or `save_format="h5"`; otherwise a SavedModel directory."""
        given = _set(save_format=save_format, signatures=signatures, options=options)
        given |= {} if include_optimizer else {"include_optimizer": False}
        model = self._core._store.built_copy()
        model_files.write(filepath, overwrite, lambda path: model.save(path, **given))

    def load(
        self,
        filepath: str,
        custom_objects: Any = None,
        compile: bool = True,
        options: Any = None,
        safe_mode: bool = True,
    ) -> None:
        """Replaces the model by the one in the file, with its optimizer's state.

        A Lambda layer's code is run only with `safe_mode=False`, which Orca does not have.
        """
        given = {"compile": compile, **_set(custom_objects=custom_objects, options=options)}
        fetched = model_files.Fetched.of(filepath)
        self._adopt(functools.partial(model_files.load_model, fetched, given, safe_mode))

    def save_weights(
        self,
        filepath: str,
        overwrite: bool = True,
        save_format: str | None = None,
        options: Any = None,
    ) -> None:
        """HDF5 by the rule of `save`; otherwise a checkpoint prefix, with its index."""
        given = _set(save_format=save_format, options=options)
        model = self._core._store.built_copy()
        model_files.write(filepath, overwrite, lambda path: model.save_weights(path, **given))

    def load_weights(
        self, filepath: str, by_name: bool = False, skip_mismatch: bool = False, options: Any = None
    ) -> None:
        given = _set(by_name=by_name, skip_mismatch=skip_mismatch, options=options)
        fetched = model_files.Fetched.of(filepath)

        def load(model: Any) -> None:
            with fetched.on_disk() as path:
                status = model.load_weights(path, **given)
            if status is not None:
                status.expect_partial()

        self._waiting.append(load)
        self._apply_waiting()

    def save_checkpoint(self, checkpoint: str) -> str:
        """Writes one file in orcalike's checkpoint format, and returns its path."""
        storage.write_bytes(checkpoint, checkpoints.to_bytes(self._core._store))
        return checkpoint

    def load_checkpoint(self, checkpoint: str, **kwargs: Any) -> None:
        """Restores the weights and the optimizer. It also reads the pickles that Orca wrote."""
        content = storage.read_bytes(checkpoint)
        if checkpoints.is_ours(content):
            checkpoints.restore(self._core._store, content, str(checkpoint))
            self._waiting.clear()
        else:
            self._waiting.append(functools.partial(checkpoints.restore_orcas, content, checkpoint))
            self._build_from(kwargs.get("sample_input"))

    def shutdown(self) -> None:
        if self._estimator is not None:
            self._estimator.shutdown()

    @property
    def _core(self) -> orcalike.Estimator:
        if self._estimator is None:
            raise ModelError("There is no model. Pass `model_creator`, or call `load` first.")
        return self._estimator

    def _adopt(self, creator: Any) -> None:
        if self._compile_args is not None:
            creator = functools.partial(_compiled, creator, self._compile_args)
        options = {"config": self.config, "num_workers": self.num_workers}
        new = orcalike.Estimator.from_keras(creator, **options)
        new._store.model  # noqa: B018  # a file that Keras cannot open fails here, and changes nothing
        self.shutdown()
        self._estimator, self._waiting = new, []

    def _prepared(
        self,
        data: Any,
        batch_size: int | None,
        data_config: Any,
        feature_cols: inputs.Names,
        label_cols: inputs.Names,
        attach: Callable[..., Any] | None = None,
    ) -> dict[str, Any]:
        """The arguments that the three calls of the core share."""
        if check_optional_int("batch_size", batch_size) is None and not callable(data):
            raise ArgumentError("`batch_size` may be None only where `data` is a function.")
        data, features = inputs.with_map_expanded(data, feature_cols)
        data = inputs.converted(data, "data", batch_size, attach)
        shared = inputs.columns_for(self._core._store, data, features, label_cols)
        shared.update(data=data, batch_size=batch_size or _DEFAULT_BATCH, data_config=data_config)
        if self._waiting and callable(data):  # only its batches can build the model
            self._core.evaluate(**shared, steps=1, verbose=0)
        self._apply_waiting()
        return shared

    def _build_from(self, sample_input: Any) -> None:
        store = self._core._store
        if sample_input is not None and store.state.inputs is None:
            store.signature(specs_of(map_leaves(tf.convert_to_tensor, sample_input), ["input"]))
        self._apply_waiting()

    def _apply_waiting(self) -> None:
        store = self._core._store
        while self._waiting and (store.state.is_built or store.model.built):
            model = store.built_copy()
            self._waiting.pop(0)(model)
            store.adopt(model)
            store.note_loaded_weights()

    def _scores(self, logs: dict[str, Any]) -> dict[str, Any]:
        return {"results": logs["loss"]} if list(logs) == ["loss"] else _prefixed(logs)


class SparkTFEstimator(TensorFlow2Estimator):
    """Where `backend="spark"` has other signatures and results."""

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().fit(*args, **kwargs)
        return stats if self.model_dir is None else [stats]

    def predict(  # type: ignore[override]
        self,
        data: Any,
        batch_size: int | None = _DEFAULT_BATCH,
        verbose: int = 1,
        steps: int | None = None,
        callbacks: Any = None,
        data_config: Any = None,
        feature_cols: inputs.Names = None,
        output_cols: inputs.Names = None,
    ) -> Any:
        shared = data, batch_size, verbose, steps, callbacks, data_config, feature_cols
        return super().predict(*shared, output_cols=output_cols)

    def get_model(self, set_weights: bool = True) -> Any:
        return super().get_model() if set_weights else self._core._store.factory.create()

    def _scores(self, logs: dict[str, Any]) -> dict[str, Any]:
        return _prefixed(logs)


def _set(**options: Any) -> dict[str, Any]:
    """Keras refuses an option that a format lacks, even at its default."""
    return {name: value for name, value in options.items() if value not in (None, False)}


def _prefixed(logs: dict[str, Any]) -> dict[str, Any]:
    return {f"validation_{name}": value for name, value in logs.items()}


def _compiled(creator: Any, compile_args_creator: Any, config: Any) -> Any:
    model = creator(config)
    if not keras_api_of(model).is_compiled(model):
        model.compile(**compile_args_creator(config))
    return model
