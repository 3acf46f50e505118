"""Makes a model's own step, run on one worker's rows, count for its share of the whole batch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orcalike.collectives.communicator import Communicator
from orcalike.embeddings.access import Access, FirstVectors
from orcalike.embeddings.plain import PlainTables
from orcalike.errors import ModelError
from orcalike.model.inspection import compiled_losses
from orcalike.model.statistics import BatchNorm
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tools import overriding
from orcalike.step.embeddings import DividedAccess, EarlyLookups
from orcalike.step.places import Places
from orcalike.step.randomness import drawing, new_count
from orcalike.step.row_axes import RowAxes, Sightings
from orcalike.step.row_mixing import is_probe
from orcalike.step.share import Share
from orcalike.step.statistics import normalizing_globally
from orcalike.step.tapes import WholeGradients
from orcalike.step.whole_batch import Gathering, WholeBatch
from orcalike.step.whole_layers import with_whole_layers
from orcalike.utils.lazy_tf import Model, Variable, tf
from orcalike.utils.nests import leaves


@dataclass(frozen=True, kw_only=True)
class GlobalBatch:
    """How the steps of one kind are divided among the workers.

    Attributes:
        seed: For the draws that have no generator in the model.
        is_trial: Whether they update nothing. No gradient may then be left to be summed later.
    """

    model: Model
    group: Communicator
    training: bool
    seed: int = 0
    batch_norm: BatchNorm = "global"
    is_trial: bool = False
    tables: PlainTables = field(default_factory=PlainTables)
    early_lookups: EarlyLookups = field(default_factory=EarlyLookups)
    gathering: Gathering = field(default_factory=Gathering)
    places: Places = field(default_factory=Places)
    sightings: Sightings = field(default_factory=Sightings)
    draw_count: Variable = field(default_factory=new_count)

    @contextlib.contextmanager
    def computing(self, batch: Any, share: Share) -> Iterator[WholeBatch]:
        """Lasts while code that computes on these rows is traced, or runs eagerly."""
        model = self.model
        axes = RowAxes(batch, self.group, share, self.sightings)
        whole = WholeBatch(model, self.group, share, self.gathering, axes)
        with contextlib.ExitStack() as stack:
            stack.enter_context(drawing(model, whole, self.seed, self.draw_count))
            if self.group.size > 1:
                stack.enter_context(with_whole_layers(model, whole, training=self.training))
                stack.enter_context(normalizing_globally(model, whole, self.batch_norm))
            stack.enter_context(self._reaching_tables(batch, whole))
            yield whole

    @contextlib.contextmanager
    def _reaching_tables(self, batch: Any, whole: WholeBatch) -> Iterator[None]:
        if self.is_trial or self.group.size == 1:
            kind = FirstVectors if self.is_trial else Access
            with kind(self.tables, may_learn=self.training).in_use():
                yield
            return
        access = DividedAccess(self.tables, whole, may_learn=self.training)
        with access.in_use(), access.fetching_early(self.early_lookups, batch):
            yield

    @contextlib.contextmanager
    def stepping(self, batch: Any, share: Share) -> Iterator[None]:
        """The same for a whole step, with its losses, metrics and gradients."""
        model = self.model
        fraction = share.fraction
        per_output = set(map(id, keras_api_of(model).per_output_loss_metrics(model)))
        with contextlib.ExitStack() as stack:
            whole = stack.enter_context(self.computing(batch, share))
            for metric in plain_means(model):
                weight = tf.cast(share.rows, tf.float32) if id(metric) in per_output else fraction
                stack.enter_context(_weighted(metric, weight, fraction, whole))
            if self.group.size == 1:
                yield
                return
            stack.enter_context(whole.installed())
            losses = {id(loss): loss for loss in leaves(compiled_losses(model))}
            for loss in losses.values():
                if getattr(loss, "reduction", None) == "sum":
                    stack.enter_context(_scaled_to_whole_batch(loss, fraction, whole))
            gradients = WholeGradients(model, whole, accumulating=not self.is_trial)
            stack.enter_context(gradients.installed())
            yield
        if self.training and model.trainable_variables and not gradients.has_applied:
            raise ModelError(
                "The model's `train_step` applies no gradients through an optimizer of the model, "
                "so its updates can be neither checked nor saved. Keep the optimizer in an "
                "attribute of the model and call its `apply_gradients`, or use `num_workers=1`."
            )


def plain_means(model: Model) -> list[Any]:
    mean = keras_api_of(model).keras.metrics.Mean
    return [metric for metric in model.metrics if type(metric) is mean]


def _weighted(
    metric: Any, weight: Any, share: Any, whole: WholeBatch
) -> contextlib.AbstractContextManager[Any]:
    """A `Mean` of one number a step would otherwise count every worker alike."""
    update = metric.update_state

    @tf.autograph.experimental.do_not_convert
    def update_state(values: Any, sample_weight: Any = None) -> Any:
        if is_probe():
            return None
        if sample_weight is None and getattr(values, "shape", ()) == ():
            sample_weight = weight
        elif whole.is_inside:  # every worker counts the same rows
            given = tf.ones(tf.shape(values)[:1]) if sample_weight is None else sample_weight
            sample_weight = tf.cast(given, share.dtype) * share
        return update(values, sample_weight=sample_weight)

    return overriding(metric, "update_state", update_state)


def _scaled_to_whole_batch(
    loss: Any, share: Any, whole: WholeBatch
) -> contextlib.AbstractContextManager[Any]:
    """Gradients are averaged by share, so a loss that sums its rows is first divided by it."""
    call = loss.call

    def scaled(y_true: Any, y_pred: Any) -> Any:
        values = call(y_true, y_pred)
        if whole.is_inside or is_probe():
            return values
        return values * tf.cast(tf.math.reciprocal_no_nan(share), values.dtype)

    return overriding(loss, "call", scaled)
