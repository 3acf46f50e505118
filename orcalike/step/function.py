"""Compiles a model's own `train_step` or `test_step` into one graph that runs many steps."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from orcalike.collectives.communicator import COLLECTIVE
from orcalike.data.batches.padder import Padder
from orcalike.data.batches.steps import StepBlock
from orcalike.embeddings.updates import is_by_rows
from orcalike.model.building.seeding import derive_seed, seeded
from orcalike.model.inspection import has_own, nodes_of
from orcalike.model.preprocessing.preprocessor import has_preprocessor, preprocessed
from orcalike.model.running.rows import slice_rows, take_rows
from orcalike.model.running.stateful import check_stateful_rows, stateful_rows, with_known_rows
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tensorflow_random import draws, has_hidden_state
from orcalike.state.position import Logs
from orcalike.step import executor, missing_labels, xla
from orcalike.step.class_weights import ClassWeights
from orcalike.step.embeddings import EarlyLookups
from orcalike.step.global_batch import GlobalBatch, plain_means
from orcalike.step.metrics import LoggedMetrics
from orcalike.step.places import Places, with_masked_labels
from orcalike.step.row_axes import Sightings
from orcalike.step.share import Share
from orcalike.step.whole_layers import on_whole_batch
from orcalike.utils.lazy_tf import Model, tf

_MOST_TRACES = 3


@dataclass(eq=False)
class StepFunction:
    """Calling it runs the steps of a `StepBlock`.

    It returns what the last step returned, or nothing where that is just the model's metrics:
    those are computed once from the merged state, not at every step. XLA may compile the steps
    in which this worker has `xla_rows` rows.

    Attributes:
        calls_python: Whether code of the user's runs in each step, and not only in its trace.
        hides_random_state: Whether it draws numbers that could not be given to their rows.
    """

    steps: GlobalBatch
    _spec: tuple[Any, ...]
    _class_weights: ClassWeights | None = None
    xla_rows: int | None = None
    _padder: Padder | None = None

    def __post_init__(self) -> None:
        self._model = model = self.steps.model
        self._data_spec = self._padder.spec if self._padder else self._spec
        self.training = self.steps.training
        self.gathering = self.steps.gathering
        self._traced_for = self._metric_counts()
        self._stateful_rows = stateful_rows(model)
        self._prepares_at_random = has_preprocessor(model) and self._is_preprocessor_random()
        self._loops: dict[int | None, Callable[..., Logs]] = {}
        self.calls_python = True
        self.hides_random_state = False
        if model.run_eagerly:
            return
        step = self._trace_step()
        nodes = nodes_of(step)
        self.calls_python = any("PyFunc" in x.op and COLLECTIVE not in x.name for x in nodes)
        self.hides_random_state = any(has_hidden_state(node.op) for node in nodes)
        self._inline = self.steps.group.prefers_one_thread and executor.can_run_inline(nodes)
        self._loops[None] = self._as_function(functools.partial(_run_steps, step))
        if self.xla_rows and not step.structured_outputs and not xla.unsafe_operations(nodes):
            in_blocks = xla.in_blocks(functools.partial(_run_steps, step), self.xla_rows)
            self._loops[self.xla_rows] = self._as_function(in_blocks)

    def __call__(self, block: StepBlock) -> Logs:
        check_stateful_rows(self._stateful_rows, block.batch_rows)
        share = share_in(block)
        first = block.first
        stop = first + block.count
        if self._loops:
            loop = self._loops.get(block.own_rows, self._loops[None])
            return loop(block.data, first, stop, block.stride, share)
        logs = {}
        for step in range(first, stop):
            batch = slice_rows(block.data, step * block.stride, (step + 1) * block.stride)
            logs = self._prepare_and_step(self._one_step, batch, share.after(step))
        return logs

    @property
    def communicates(self) -> bool:
        """An eager step shows only as it runs whether it gathers."""
        return self.training or self.gathering.is_used or bool(self._model.run_eagerly)

    @property
    def depends_on_batches(self) -> bool:
        """Whether it matters which rows share a batch, and at which places."""
        return self.communicates or self.gathering.draws

    def with_agreed_lengths(self, block: StepBlock) -> StepBlock:
        return with_agreed_lengths(block, self._padder, self.steps)

    def padded(self, data: Any) -> tuple[Any, ...]:
        """Returns the batch for some rows of a block's data."""
        return self._padder.padded(data) if self._padder else data

    def prepared(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns what `own_step` gets for a batch."""
        inputs = with_known_rows(self._stateful_rows, batch[0])
        batch = (*preprocessed(self._model, (inputs, *batch[1:3])), *batch[3:])
        if self._class_weights:
            return self._class_weights.applied_to(batch, are_listed=self.steps.places.are_listed)
        return batch

    def _is_preprocessor_random(self) -> bool:
        """As one that masks tokens is. It draws row by row, so it must see all of them."""
        traced = tf.function(lambda x: self.prepared(x), autograph=False)
        return any(draws(node.op) for node in nodes_of(traced.get_concrete_function(self._spec)))

    def _prepare_and_step(self, step: Callable[..., Logs], data: Any, share: Share) -> Logs:
        batch = self.padded(data)
        if not self._prepares_at_random:
            return step(self.prepared(batch), share)
        steps = replace(self.steps, seed=derive_seed(self.steps.seed), sightings=Sightings())
        steps = replace(steps, early_lookups=EarlyLookups())
        prepare = self.prepared
        with steps.computing(batch, share) as whole:
            if steps.group.size > 1:
                prepare = on_whole_batch(prepare, whole)
            batch = prepare(batch)
        return step(batch, share)

    def _trace_step(self) -> Any:
        def trace(*, jit: bool) -> Any:
            step: Callable[..., Logs] = self._one_step
            if jit:  # without a preprocessor, which may hold text
                step = tf.function(step, autograph=False, jit_compile=True)
            function = tf.function(lambda *x: self._prepare_and_step(step, *x), autograph=False)
            with seeded(self.steps.seed):  # for code that chooses its operations at random
                return function.get_concrete_function(self._data_spec, Share.spec())

        def state() -> tuple[Any, ...]:
            # XLA cannot compile collectives on a CPU, and it would draw other random numbers.
            may_compile = self.steps.group.size == 1 and not self.gathering.draws
            may_compile &= not (self.training and self._has_rows_to_update())
            return self._metric_counts(), bool(self._model.jit_compile) and may_compile

        early = self.steps.early_lookups
        # A trace may make metrics, or show that it logs one, too late to treat them rightly.
        for _ in range(_MOST_TRACES):
            _, jit = state()
            step = trace(jit=jit)
            if (self._traced_for, jit) == state() and early.is_settled:
                break
        if not early.is_settled:  # it may have fetched ids that it does not use
            early.planned = []
            step = trace(jit=jit)
        return step

    def _has_rows_to_update(self) -> bool:
        """Their number differs from step to step, and XLA needs fixed shapes."""
        api = keras_api_of(self._model)
        tables = self.steps.tables
        pairs = itertools.product(api.optimizers(self._model), tables.all())
        return any(is_by_rows(tables, api.unwrapped(x), table.weight) for x, table in pairs)

    def _metric_counts(self) -> tuple[int, int]:
        return len(plain_means(self._model)), len(self.gathering.logged_metrics)

    def _as_function(self, loop: Callable[..., Logs]) -> Callable[..., Logs]:
        count = tf.TensorSpec((), tf.int32)
        function = tf.function(lambda *arguments: loop(*arguments), autograph=False)
        with executor.running(inline=self._inline):
            specs = self._data_spec, count, count, count, Share.spec()
            traced = function.get_concrete_function(*specs)

        def run(data: Any, first: int, stop: int, stride: int, share: Share) -> Logs:
            with executor.running(inline=self._inline):
                return traced(data, *map(tf.constant, (first, stop, stride)), share)

        return run

    def _one_step(self, batch: tuple[Any, ...], share: Share) -> Logs:
        self._traced_for = self._metric_counts()
        return own_step(self.steps, batch, share)


def with_agreed_lengths(block: StepBlock, padder: Padder | None, steps: GlobalBatch) -> StepBlock:
    """A collective for a block of uneven rows, which the workers must pad alike."""
    if padder is None or block.lengths is None:
        return block
    lengths = block.lengths.astype("int32")
    own = lengths[block.first : block.first + block.count]
    _, longest = steps.group.min_max(own.ravel().tolist(), "pad alike")
    own[:] = longest.reshape(own.shape)
    if steps.model.jit_compile:
        own[:] = padder.in_few_sizes(own)
    return replace(block, data=(block.data, tf.constant(lengths.repeat(block.stride, axis=0))))


def share_in(block: StepBlock) -> Share:
    """For the first step of the block's data."""
    return Share.of(block.own_rows, block.first_place, block.batch_rows, block.number)


def own_step(
    steps: GlobalBatch, batch: tuple[Any, ...], share: Share, *, all_logs: bool = False
) -> Logs:
    """Returns what the step returns. Where that is the model's metrics, it needs `all_logs`."""
    model = steps.model
    api = keras_api_of(model)
    name = "train_step" if steps.training else "test_step"

    data = as_given_to_the_step(batch, steps.places)

    def run() -> Any:
        with api.reading_tables_in_place(model):
            logs = api.traceable(getattr(model, name))(data if len(data) > 1 else data[0])
        if steps.places.has_missing_labels:
            missing_labels.check_are_used(data[2])
        return logs

    with contextlib.ExitStack() as stack:
        # A loss is prepared before the workers gather anything for it, and a metric afterwards.
        if len(batch) > 2:
            stack.enter_context(steps.places.in_metrics(model))
        if steps.places.has_missing_labels:
            stack.enter_context(missing_labels.in_metrics(model))
        stack.enter_context(steps.stepping(batch, share))
        if len(batch) > 2:
            stack.enter_context(steps.places.in_losses(model, is_padded=len(batch) > 3))
        if steps.group.size == 1 or not has_own(model, name):
            return run() if all_logs else _beyond_metrics(model, run())
        logged = LoggedMetrics(model, steps.group, share.fraction, steps.gathering)
        with logged.installed():
            returned = run()
        logs = _beyond_metrics(model, returned)
        logged.finish({name: returned[name] for name in logs})
        return logs


def as_given_to_the_step(batch: tuple[Any, ...], places: Places) -> tuple[Any, ...]:
    data = with_masked_labels(batch)
    return missing_labels.with_marks_read(data) if places.has_missing_labels else data


def _beyond_metrics(model: Model, logs: Any) -> Logs:
    if not isinstance(logs, Mapping) or set(logs) == set(model.get_metrics_result()):
        return {}
    return {name: tf.convert_to_tensor(value) for name, value in logs.items()}


def _run_steps(step: Any, data: Any, first: Any, stop: Any, stride: Any, share: Share) -> Logs:
    logs = step.structured_outputs

    def body(number: Any, _: Logs) -> tuple[Any, Logs]:
        batch = take_rows(data, number * stride, stride)
        return number + 1, step(batch, share.after(number))

    return tf.while_loop(
        lambda number, _: number < stop,
        body,
        (first, {name: tf.zeros((), value.dtype) for name, value in logs.items()}),
        shape_invariants=(tf.TensorShape(()), dict.fromkeys(logs, tf.TensorShape(None))),
        parallel_iterations=1,
    )[1]
