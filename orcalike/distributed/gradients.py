"""Turns one worker's gradients into those of the whole batch, with the least communication."""

import math
from dataclasses import dataclass
from typing import Any

from orcalike.distributed.collectives import Collectives
from orcalike.model.keras_api import KerasApi, keras_api_of
from orcalike.model.lazy_tf import tf

# A table of at most so many values travels whole, which saves the collective for its slices.
_SMALL_TABLE = 2**18


def accumulators_of(model: Any) -> list[Any]:
    """Each worker fills these from its own rows. Their mean is what one process would hold."""
    api = keras_api_of(model)
    return [v for one in api.optimizers(model) for v in api.accumulators(one).values()]


def steps_until_update(model: Any) -> int:
    """0 where no gradient is waiting in an accumulator."""
    api = keras_api_of(model)
    for optimizer in filter(api.accumulators, api.optimizers(model)):
        return -int(api.steps_taken(optimizer).numpy()) % optimizer.gradient_accumulation_steps
    return 0


@dataclass(frozen=True)
class Reduction:
    """`share` is this worker's part of the batch's rows; `site` numbers a step's reductions."""

    api: KerasApi
    optimizer: Any
    collectives: Collectives
    share: Any
    site: int

    def of(self, gradients: list[Any], weights: list[Any]) -> list[Any]:
        if accumulators := self.api.accumulators(self.optimizer):
            present = [n for n, gradient in enumerate(gradients) if gradient is not None]
            results = self._once_an_update(
                [_dense(gradients[n], weights[n]) for n in present],
                [accumulators[id(weights[n])] for n in present],
            )
            by_position = dict(zip(present, results, strict=True))
            return [by_position.get(n) for n in range(len(gradients))]
        linear = self.api.updates_linearly(self.optimizer)
        gradients = [
            gradient
            if gradient is None
            or (isinstance(gradient, tf.IndexedSlices) and not (linear and _is_small(weight)))
            else _dense(gradient, weight)
            for gradient, weight in zip(gradients, weights, strict=True)
        ]
        return self.collectives.combine_gradients(gradients, self.share, self.site)

    def _once_an_update(self, gradients: list[Any], accumulators: list[Any]) -> list[Any]:
        workers = self.collectives.size
        own = [
            tf.math.multiply_no_nan(g, tf.cast(self.share * workers, g.dtype)) for g in gradients
        ]

        def all_so_far() -> list[Any]:
            sums = [gradient + held for gradient, held in zip(own, accumulators, strict=True)]
            for held in accumulators:
                held.assign(tf.zeros(held.shape, held.dtype))
            return self.collectives.combine_gradients(sums, 1 / workers, self.site)

        step = self.api.steps_taken(self.optimizer) + 1
        updates = tf.equal(step % self.optimizer.gradient_accumulation_steps, 0)
        return tf.nest.flatten(tf.cond(updates, all_so_far, lambda: own))


def _is_small(weight: Any) -> bool:
    return math.prod(weight.shape) <= _SMALL_TABLE


def _dense(gradient: Any, weight: Any) -> Any:
    return tf.ensure_shape(tf.convert_to_tensor(gradient), weight.shape)
