"""Compiles a model's own `train_step` or `test_step` into one graph that runs many steps."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from orcalike.collectives.communicator import Communicator
from orcalike.data.batches.steps import StepBlock
from orcalike.errors import DataError
from orcalike.model.inspection import has_own
from orcalike.model.preprocessing.preprocessor import preprocessed
from orcalike.model.running.rows import slice_rows, take_rows
from orcalike.model.running.stateful import check_stateful_rows, stateful_rows, with_known_rows
from orcalike.patches.keras.api import keras_api_of
from orcalike.state.position import Logs
from orcalike.step import executor, xla
from orcalike.step.global_batch import as_share_of_batch, plain_means
from orcalike.step.metrics import LoggedMetrics
from orcalike.step.whole_batch import Gathering
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import leaves

_MOST_TRACES = 3


@dataclass(eq=False)
class StepFunction:
    """Calling it runs the steps of a `StepBlock`.

    It returns what the last step returned, or nothing where that is just the model's metrics:
    those are computed once from the merged state, not at every step. XLA may compile the steps
    in which this worker has `xla_rows` rows.
    """

    _model: Model
    _communicator: Communicator
    _spec: tuple[Any, ...]
    training: bool
    _class_weight: Mapping[int, float] | None = None
    xla_rows: int | None = None
    gathering: Gathering = field(default_factory=Gathering)

    def __post_init__(self) -> None:
        self._traced_for = self._metric_counts()
        xla_rows = self.xla_rows
        self._stateful_rows = stateful_rows(self._model)
        self._loops: dict[int | None, Callable[..., Logs]] = {}
        if self._model.run_eagerly:
            return
        step = self._trace_step()
        self._inline = self._communicator.prefers_one_thread and executor.can_run_inline(step)
        self._loops[None] = self._as_function(functools.partial(_run_steps, step))
        if xla_rows and not step.structured_outputs and not xla.unsafe_operations(step):
            in_blocks = xla.in_blocks(functools.partial(_run_steps, step), xla_rows)
            self._loops[xla_rows] = self._as_function(in_blocks)

    def __call__(self, block: StepBlock) -> Logs:
        check_stateful_rows(self._stateful_rows, block.batch_rows)
        share = block.own_rows / block.batch_rows
        rows = float(block.own_rows)
        first = block.first
        stop = first + block.count
        if self._loops:
            loop = self._loops.get(block.own_rows, self._loops[None])
            return loop(block.data, first, stop, block.stride, share, rows)
        logs = {}
        for step in range(first, stop):
            batch = slice_rows(block.data, step * block.stride, (step + 1) * block.stride)
            logs = self._one_step(self.prepared(batch), tf.constant(share), tf.constant(rows))
        return logs

    @property
    def communicates(self) -> bool:
        """An eager step shows only as it runs whether it gathers."""
        return self.training or self.gathering.is_used or bool(self._model.run_eagerly)

    def prepared(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns what the model's step gets for these rows."""
        inputs = with_known_rows(self._stateful_rows, batch[0])
        batch = preprocessed(self._model, (inputs, *batch[1:]))
        return _with_class_weights(batch, self._class_weight) if self._class_weight else batch

    def _trace_step(self) -> Any:
        scalar = tf.TensorSpec((), tf.float32)
        # XLA cannot compile collectives on a CPU.
        jit = bool(self._model.jit_compile) and self._communicator.size == 1

        def trace() -> Any:
            step: Callable[..., Logs] = self._one_step
            if jit:  # without a preprocessor, which may hold text
                step = tf.function(step, autograph=False, jit_compile=True)
            function = tf.function(
                lambda batch, *numbers: step(self.prepared(batch), *numbers), autograph=False
            )
            return function.get_concrete_function(self._spec, scalar, scalar)

        # A trace may make metrics, or show that it logs one, too late to treat them rightly.
        for _ in range(_MOST_TRACES):
            step = trace()
            if self._traced_for == self._metric_counts():
                break
        return step

    def _metric_counts(self) -> tuple[int, int]:
        return len(plain_means(self._model)), len(self.gathering.logged_metrics)

    def _as_function(self, loop: Callable[..., Logs]) -> Callable[..., Logs]:
        count = tf.TensorSpec((), tf.int32)
        real = tf.TensorSpec((), tf.float32)
        function = tf.function(lambda *arguments: loop(*arguments), autograph=False)
        with executor.running(inline=self._inline):
            traced = function.get_concrete_function(self._spec, count, count, count, real, real)

        def run(data: Any, *numbers: float) -> Logs:
            with executor.running(inline=self._inline):
                return traced(data, *map(tf.constant, numbers))

        return run

    def _one_step(self, batch: tuple[Any, ...], share: Any, rows: Any) -> Logs:
        model = self._model
        training = self.training
        self._traced_for = self._metric_counts()
        group = self._communicator
        gathering = self.gathering
        with as_share_of_batch(model, group, share, rows, gathering, training=training):
            return own_step(model, batch, group, share, gathering, training=training)


def own_step(
    model: Model,
    batch: tuple[Any, ...],
    group: Communicator,
    share: Any,
    gathering: Gathering,
    *,
    training: bool,
) -> Logs:
    """Returns what the step returns, or nothing where that is just the model's metrics."""
    api = keras_api_of(model)
    name = "train_step" if training else "test_step"
    step = getattr(model, name)
    if group.size > 1 or tf.executing_eagerly():
        step = api.undecorated(step)

    def run() -> Any:
        with api.reading_tables_in_place(model):
            return api.traceable(step)(batch if len(batch) > 1 else batch[0])

    if group.size == 1 or not has_own(model, name):
        return _beyond_metrics(model, run())
    logged = LoggedMetrics(model, group, share, gathering)
    with logged.installed():
        returned = run()
    logs = _beyond_metrics(model, returned)
    logged.finish({name: returned[name] for name in logs})
    return logs


def _beyond_metrics(model: Model, logs: Any) -> Logs:
    if not isinstance(logs, Mapping) or set(logs) == set(model.get_metrics_result()):
        return {}
    return {name: tf.convert_to_tensor(value) for name, value in logs.items()}


def _run_steps(step: Any, data: Any, first: Any, stop: Any, stride: Any, *numbers: Any) -> Logs:
    logs = step.structured_outputs

    def body(number: Any, _: Logs) -> tuple[Any, Logs]:
        batch = take_rows(data, number * stride, stride)
        return number + 1, step(batch, *numbers)

    return tf.while_loop(
        lambda number, _: number < stop,
        body,
        (first, {name: tf.zeros((), value.dtype) for name, value in logs.items()}),
        shape_invariants=(tf.TensorShape(()), dict.fromkeys(logs, tf.TensorShape(None))),
        parallel_iterations=1,
    )[1]


def _with_class_weights(batch: tuple[Any, ...], weights: Mapping[int, float]) -> tuple[Any, ...]:
    labels = leaves(batch[1:2])
    if len(labels) != 1:
        raise DataError(
            f"`class_weight` needs one label for each row, but there are {len(labels)}. Compute "
            "a weight column and pass it as `sample_weight_col`."
        )
    classes = labels[0]
    if classes.shape.rank > 1:
        one_hot = classes.shape[-1] != 1
        classes = tf.argmax(classes, axis=-1) if one_hot else tf.squeeze(classes, axis=-1)
    classes = tf.round(tf.cast(classes, tf.float64))
    keys = tf.constant([float(key) for key in weights], tf.float64)
    # The extra last entry is the weight of a class that is not listed.
    values = tf.constant([*map(float, weights.values()), 1.0])
    matches = tf.concat([classes[..., None] == keys, tf.ones_like(classes, tf.bool)[..., None]], -1)
    weight = tf.gather(values, tf.argmax(matches, axis=-1))
    if len(batch) == 3:
        weight *= tf.reshape(tf.cast(batch[2], tf.float32), tf.shape(weight))
    return batch[0], batch[1], weight
