"""Predicts on one worker's share of each batch, with the random numbers of those rows."""

from collections.abc import Callable
from typing import Any

from orcalike.data.batches.steps import StepBlock
from orcalike.model.running.prediction import prediction_function
from orcalike.model.running.rows import slice_rows
from orcalike.model.signature import TensorSpecs
from orcalike.step.function import share_in
from orcalike.step.global_batch import GlobalBatch
from orcalike.step.share import Share


def prediction_in_shares(
    steps: GlobalBatch, input_spec: Any, outputs: TensorSpecs
) -> Callable[[StepBlock], list[Any]]:
    """It gives the outputs of each step, or `None` for a step in which this worker has no row."""
    around = (steps.computing, Share.spec()) if steps.group.size > 1 else None
    function = prediction_function(steps.model, input_spec, outputs, around)

    def predict(block: StepBlock) -> list[Any]:
        share = share_in(block)
        results = []
        for step in range(block.count):
            rows = slice_rows(block.data[0], step * block.stride, (step + 1) * block.stride)
            result = function(rows, block.stride, *[share.after(step)] * bool(around))
            results.append(result if block.own_rows else None)
        return results

    return predict
