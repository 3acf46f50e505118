"""One call of `predict`, on the driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orcalike.data.sources.base import TableSource
from orcalike.distributed.messages import Predict
from orcalike.driver.adapt import check_adapted
from orcalike.driver.call import Call
from orcalike.driver.recovery import RecoveryLoop
from orcalike.inference.predictor import Predictor
from orcalike.model.classes import classes_by_output
from orcalike.model.prediction import join_predictions


@dataclass
class PredictCall(Call):
    """A table is predicted where its rows are. Only a data creator needs the workers."""

    output_cols: str | Sequence[str] | None

    def run(self, data: Any) -> Any:
        is_several_inputs = isinstance(data, tuple) and self._takes_as_inputs(data)
        source = self.inputs.add((data,) if is_several_inputs else data, "data")
        check_adapted(self.store)
        if isinstance(source, TableSource):
            return self._predict_table(source)
        self.workers.connect()
        RecoveryLoop(self).run()
        in_order = [part for step in zip(*self.results, strict=True) for part in step]
        return join_predictions([part for part in in_order if part is not None])

    def task(self) -> Predict:
        return Predict(self.inputs.feeds["data"])

    def _predict_table(self, source: TableSource) -> Any:
        store, binding = self.store, self.inputs.bind()["data"]
        predictor = Predictor(
            state=store.state,
            factory=store.code,
            binding=binding,
            outputs=store.signature().outputs,
            classes=classes_by_output(store.rules.classes, store.signature()),
            transform=source.transform,
            batch_size=self.inputs.batch_size,
            padded_lengths=store.remembered.padded_lengths,
        )
        return source.with_columns(predictor.as_columns(source.names, self.output_cols))

    def _takes_as_inputs(self, parts: tuple[Any, ...]) -> bool:
        """Whether a tuple is several inputs, and not `(x, y)`."""
        inputs = self.store.state.inputs
        flat = all(hasattr(part, "shape") for part in parts)
        return flat and len(parts) > 1 and (inputs is None or len(inputs.items) > 1)
