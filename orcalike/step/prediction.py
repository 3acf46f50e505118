"""Predicts on one worker's share of each batch, with the random numbers of those rows."""

from collections.abc import Callable, Iterator
from typing import Any

from orcalike.data.batches.steps import BatchReader, StepBlock
from orcalike.model.running.prediction import prediction_function
from orcalike.model.running.rows import slice_rows
from orcalike.model.signature import TensorSpecs
from orcalike.step.function import share_in, with_agreed_lengths
from orcalike.step.global_batch import GlobalBatch
from orcalike.step.share import Share


def prediction_in_shares(
    steps: GlobalBatch, reader: BatchReader, outputs: TensorSpecs
) -> Callable[[StepBlock], Iterator[tuple[tuple[Any, ...], Any]]]:
    """It gives each step's batch with its outputs, which are `None` if this worker has no row."""
    around = (steps.computing, Share.spec()) if steps.group.size > 1 else None
    function = prediction_function(steps.model, reader.spec[0], outputs, around)
    padder = reader.padder

    def predict(block: StepBlock) -> Iterator[tuple[tuple[Any, ...], Any]]:
        block = with_agreed_lengths(block, padder, steps)
        share = share_in(block)
        for step in range(block.first, block.first + block.count):
            data = slice_rows(block.data, step * block.stride, (step + 1) * block.stride)
            batch = padder.padded(data) if padder else data
            result = function(batch[0], block.stride, *[share.after(step)] * bool(around))
            yield batch, result if block.own_rows else None

    return predict
