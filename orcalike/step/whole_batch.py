"""Computes on all workers' rows those losses and metrics that do not add up over shares."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from orcalike.cluster.worker_context import gathering_with
from orcalike.collectives.communicator import Communicator
from orcalike.errors import ArgumentError
from orcalike.model.inspection import has_own
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.layers import MASK, annotate, mask_of
from orcalike.patches.tools import CallingInstead, overriding
from orcalike.step.gathering import gather_rows, has_rows
from orcalike.step.row_axes import RowAxes
from orcalike.step.row_mixing import LossNeeds, metrics_mix_rows, what_losses_need
from orcalike.step.share import Share
from orcalike.utils.lazy_tf import Model, Tensor, tf
from orcalike.utils.nests import leaves, map_leaves


@dataclass(frozen=True, kw_only=True)
class Mends:
    """What the self-check has found a step to need, beyond what its graph shows.

    Attributes:
        everything: Whether all losses and metrics get the outputs, also a `compute_loss` or a
            `compute_metrics` of the user's.
        input_gradients_of_means: Whether the numbers that it differentiates by its inputs are means
            over rows, and not sums.
        layers: The layers that run on the whole batch, by their numbers in the model.
    """

    everything: bool = False
    input_gradients_of_means: bool = False
    layers: frozenset[int] = frozenset()


@dataclass
class Gathering:
    """What a step gathers from all workers.

    Attributes:
        losses: What the compiled losses get. Their first call decides it, if it is `None`.
        metrics: Whether the compiled metrics get the outputs, decided in the same way.
        whole_metrics: The ids of the metrics that have seen whole batches, and need no merging.
        logged_metrics: The ids of the metrics that a traced step merges, since its logs need them.
        may_log_any: Whether an eager step merges all metrics, since it does not show which its
            logs need. Its first run decides it, if it is `None`.
        is_used: Whether the step gathers anything.
        draws: Whether it draws random numbers.
        has_input_gradients: Whether it differentiates one number by its inputs alone.
    """

    losses: LossNeeds | None = None
    metrics: bool | None = None
    mends: Mends = Mends()
    whole_metrics: set[int] = field(default_factory=set)
    logged_metrics: set[int] = field(default_factory=set)
    may_log_any: bool | None = None
    is_used: bool = False
    draws: bool = False
    has_input_gradients: bool = False

    @classmethod
    def mended(cls, mends: Mends) -> "Gathering":
        return cls("outputs", True, mends) if mends.everything else cls(mends=mends)

    def merged_in_step(self, model: Model) -> set[int]:
        return set(map(id, model.metrics)) if self.may_log_any else self.logged_metrics


class WholeBatch:
    """Gives the whole batch to the parts of one step that `gathering` names.

    Attributes:
        is_inside: Whether such a part is running.
    """

    def __init__(
        self, model: Model, group: Communicator, share: Share, gathering: Gathering, axes: RowAxes
    ) -> None:
        self._model = model
        self.group = group
        self.share = share
        self.gathering = gathering
        self.axes = axes
        self._api = keras_api_of(model)
        self.is_inside = False
        self._gathered: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        was_inside = self.is_inside
        self.is_inside = True
        try:
            yield
        finally:
            self.is_inside = was_inside

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        model = self._model
        api = self._api
        gathering = self.gathering
        losses, metrics = (getattr(model, name, None) for name in api.containers)
        update = getattr(metrics, "update_state", None)

        def for_losses(arguments: Any) -> bool:
            if gathering.losses is None:
                gathering.losses = what_losses_need(api, losses, arguments)
            return gathering.losses == "outputs"

        def call_losses(*args: Any, **kwargs: Any) -> Any:
            assert losses is not None
            if self.is_inside or gathering.losses != "values":
                return losses(*args, **kwargs)
            reducing = [CallingInstead(x, self._reducing(x)) for x in api.loss_objects(losses)]
            with api.with_loss_objects(losses, reducing):
                return losses(*args, **kwargs)

        def for_metrics(arguments: Any) -> bool:
            if gathering.metrics is None:
                gathering.metrics = metrics_mix_rows(api, metrics, update, arguments)
            return gathering.metrics

        with contextlib.ExitStack() as stack:
            stack.enter_context(
                gathering_with(tf.autograph.experimental.do_not_convert(self._for_the_user))
            )
            if losses is not None:
                container = CallingInstead(losses, self._on_whole_batch(call_losses, for_losses))
                stack.enter_context(overriding(model, api.containers[0], container))
            if metrics is not None and update is not None:
                updating = self._on_whole_batch(update, for_metrics, lambda: metrics.metrics)
                stack.enter_context(overriding(metrics, "update_state", updating))
            for name in ("compute_loss", "compute_metrics") * gathering.mends.everything:
                if has_own(model, name):
                    method = self._on_whole_batch(api.traceable(getattr(model, name)), bool)
                    stack.enter_context(overriding(model, name, method))
            if gathering.mends.everything:
                for metric in model.metrics:
                    if metric is not metrics:
                        stack.enter_context(self._noted_inside(metric))
            yield

    def _on_whole_batch(
        self,
        function: Callable[..., Any],
        is_needed: Callable[[Any], bool],
        updated: Callable[[], list[Any]] = list,
    ) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        def call(*args: Any, **kwargs: Any) -> Any:
            was_inside = self.is_inside
            if not was_inside and is_needed((args, kwargs)):
                args, kwargs = self._gather_once((args, kwargs))
                self.is_inside = True
            try:
                with self._api.converting():
                    return function(*args, **kwargs)
            finally:
                self._note(updated() * self.is_inside)
                self.is_inside = was_inside

        return call

    def _reducing(self, loss: Any) -> Callable[..., Any]:
        """The loss computes the values of this worker's rows, and then reduces those of all."""

        def call(y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            own = []
            compute = loss.call

            @tf.autograph.experimental.do_not_convert
            def noting(*args: Any) -> Any:
                with self._api.converting():
                    own.append(compute(*args))
                return own[0]

            with self.inside():
                with overriding(loss, "call", noting):
                    loss(y_true, y_pred)
                values, mask, weights = self._gather_once([own[0], mask_of(y_pred), sample_weight])
                # Keras reads an output's mask from `y_pred`.
                masked = tf.identity(values)
                annotate(masked, {} if mask is None else {MASK: mask})
                given = tf.autograph.experimental.do_not_convert(lambda *_: values)
                with overriding(loss, "call", given):
                    return loss(masked, masked, weights)

        return call

    def _noted_inside(self, metric: Any) -> contextlib.AbstractContextManager[None]:
        update = metric.update_state

        @tf.autograph.experimental.do_not_convert
        def update_state(*args: Any, **kwargs: Any) -> Any:
            self._note([metric] * self.is_inside)
            return update(*args, **kwargs)

        return overriding(metric, "update_state", update_state)

    def _note(self, metrics: list[Any]) -> None:
        """A plain `Mean` may also hold a term of this worker's own rows, so it is merged anyway."""
        mean = self._api.keras.metrics.Mean
        self.gathering.whole_metrics.update(id(one) for one in metrics if type(one) is not mean)

    def _gather_once(self, arguments: Any) -> Any:
        """The metrics get the same tensors as the loss."""
        self.gathering.is_used = True
        graph = id(tf.compat.v1.get_default_graph())
        new = [x for x in leaves(arguments) if has_rows(x) and (graph, id(x)) not in self._gathered]
        whole = gather_rows(new, self.group, self.share.fraction, used_alike=True)
        self.axes.note_whole_batch(whole)
        self._gathered |= {(graph, id(x)): (x, all_) for x, all_ in zip(new, whole, strict=True)}
        return map_leaves(lambda x: self._gathered.get((graph, id(x)), (x, x))[1], arguments)

    def _for_the_user(self, tensors: Any) -> Any:
        if self.is_inside:  # its arguments have been gathered already
            return tensors
        if not all(map(has_rows, leaves(tensors))):
            raise ArgumentError(
                "`all_gather` takes tensors whose first axis counts rows. For one number from each "
                "worker, pass `tf.reshape(number, [1])`."
            )
        self.gathering.is_used = True
        whole = gather_rows(tensors, self.group, self.share.fraction)
        self.axes.note_whole_batch(whole)
        return whole
