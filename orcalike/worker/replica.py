"""One worker's copy of a model, and how it is kept equal to the others."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from orcalike.data.batches.steps import BatchReader, Scanner
from orcalike.distributed.collectives import Collectives
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.global_batch import synchronized_layers
from orcalike.distributed.gradients import accumulators_of
from orcalike.distributed.messages import Commit, TrainingPosition, plain_value
from orcalike.errors import DataError, NonFiniteLossError, UserCodeError
from orcalike.model import state
from orcalike.model.factory import Snapshot
from orcalike.model.inspection import check_compiled, specs_of
from orcalike.model.keras_api import keras_api_of
from orcalike.model.lazy_tf import tf
from orcalike.model.seeding import derive_seed, seeded
from orcalike.model.signature import Signature
from orcalike.worker import xla
from orcalike.worker.step_function import StepFunction


class Replica:
    def __init__(self, snapshot: Snapshot, rank: int) -> None:
        self._rank = rank
        self.factory = snapshot.factory.load()
        self.model = self.factory.recreate(snapshot.learned, rank)
        self.api = keras_api_of(self.model)
        self.version: str | None = snapshot.version  # `None` after a command that failed
        self.has_state = snapshot.learned.state is not None
        self.inputs = snapshot.learned.inputs
        self.rows_since_synchronized = 0
        self._signatures: dict[str, Signature] = {}
        self._functions: dict[str, StepFunction] = {}
        self._metric_results: Any = None

    def catch_up(self, snapshot: Snapshot) -> bool:
        """Takes the snapshot's state, or returns False if the model must be made anew."""
        if not self.has_state or snapshot.learned.state is None:
            return False
        if state.restore_state(self.model, snapshot.learned.state, self._rank):
            self._functions.clear()
        self.version, self.inputs = snapshot.version, snapshot.learned.inputs
        self.rows_since_synchronized = 0
        return True

    def signature_for(self, reader: Scanner) -> Signature:
        """Builds the model for the reader's batches, and checks the two against each other."""
        seen = specs_of(reader.spec[0], ["input"])
        key = repr(seen)
        if key not in self._signatures:
            try:
                self._signatures[key] = self.factory.build(self.model, seen)
            except UserCodeError as error:
                if self.inputs is None or self.inputs.describe() == seen.describe():
                    raise
                raise DataError(
                    f"The data gives {seen.describe()}, but the model takes "
                    f"{self.inputs.describe()}. {error}"
                ) from None
        self.inputs = self.inputs or seen
        return self._signatures[key]

    def build(self, reader: Scanner, peers: CoordinatorClient) -> Signature:
        """On all workers together, which then have the same first weights."""
        signature = self.signature_for(reader)
        if not self.has_state:
            first = state.capture_state(self.model) if peers.rank == 0 else None
            state.restore_state(self.model, peers.exchange(first)[0], peers.rank)
            self.has_state = True
            self.commit(peers, None)
        return signature

    def prepare(self, reader: BatchReader, peers: CoordinatorClient) -> None:
        """Makes the model and the reader's labels ready for each other."""
        signature = self.build(reader, peers)
        check_compiled(self.model)
        reader.fit_labels(signature)

    def step_function(
        self,
        reader: BatchReader,
        collectives: Collectives,
        *,
        training: bool,
        class_weight: Mapping[int, float] | None = None,
    ) -> StepFunction:
        trainable = [id(variable) for variable in self.model.trainable_variables]
        rows = reader.even_rows if training and collectives.size == 1 else None
        if rows and not xla.is_worth_trying(self.model, reader.spec, rows, reader.steps or 0):
            rows = None
        key = repr((reader.spec, training, class_weight, trainable, rows))
        if key not in self._functions:
            # A seed for each rank, for the random operations that have no state of their own.
            with seeded(derive_seed(self.factory.seed, self._rank)), self.api.creating():
                self._functions[key] = StepFunction(
                    self.model,
                    collectives,
                    reader.spec,
                    training=training,
                    class_weight=class_weight,
                    xla_rows=rows,
                )
            self._metric_results = tf.function(self.model.get_metrics_result, autograph=False)
        return self._functions[key]

    def metric_results(self) -> dict[str, Any]:
        compute = self.model.get_metrics_result if self.model.run_eagerly else self._metric_results
        return {name: plain_value(value) for name, value in compute().items()}

    def row_statistics(self) -> list[Any]:
        """Variables that a step fills from this worker's rows alone, such as moving means."""
        shared = {id(v) for layer in synchronized_layers(self.model) for v in layer.weights}
        shared.update(id(v) for v in self.model.trainable_variables)
        for layer in self.api.layers(self.model):
            if not layer.trainable:
                shared.update(map(id, self.api.weights(layer)))
        return [v for v in self.api.weights(self.model) if id(v) not in shared]

    def synchronize(self, peers: CoordinatorClient) -> None:
        """Averages row statistics and accumulators, and makes all else follow rank 0.

        Nothing else should differ, but a callback may have acted on one worker only.
        """
        variables = self.api.weights(self.model) + state.optimizer_variables(self.model)
        rows, self.rows_since_synchronized = self.rows_since_synchronized, 0
        if peers.size == 1:
            return
        checksums = peers.exchange([_checksum(variable) for variable in variables])
        differing = [
            v for v, *sums in zip(variables, *checksums, strict=True) if len(set(sums)) > 1
        ]
        if not differing:
            return
        statistics = {id(v) for v in self.row_statistics() if tf.as_dtype(v.dtype).is_floating}
        accumulators = set(map(id, accumulators_of(self.model)))
        averaged = statistics | accumulators
        own = [v.numpy() if peers.rank == 0 or id(v) in averaged else None for v in differing]
        all_rows, all_values = zip(*peers.exchange((rows, own)), strict=True)
        for variable, *values in zip(differing, *all_values, strict=True):
            if id(variable) in statistics and sum(all_rows):
                values[0] = np.average(values, axis=0, weights=all_rows).astype(values[0].dtype)
            elif id(variable) in accumulators:
                values[0] = np.mean(values, axis=0)
            variable.assign(values[0])

    def check_finite(self, where: str) -> None:
        for variable in self.model.trainable_variables:
            if not np.isfinite(variable.numpy()).all():
                name = getattr(variable, "path", variable.name)
                raise NonFiniteLossError(f"The weight {name!r} became NaN or infinite {where}.")

    def commit(self, peers: CoordinatorClient, position: TrainingPosition | None) -> None:
        if peers.rank == 0:
            assert self.inputs is not None
            captured = state.capture_state(self.model)
            peers.report(Commit(state=captured, inputs=self.inputs, position=position))


def _checksum(variable: Any) -> int:
    value = np.ascontiguousarray(variable.numpy())
    is_text = value.dtype == object
    return zlib.crc32(repr(value.tolist()).encode() if is_text else value.view("u1").data)
