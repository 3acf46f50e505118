"""One call of `predict`, on the driver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orcalike.feed.binding import ColumnChoice, bind_features
from orcalike.feed.source import TableSource
from orcalike.feed.sources.creator import CreatorSource
from orcalike.feeding import creator_config
from orcalike.held_model import HeldModel
from orcalike.inference.predictor import Predictor
from orcalike.model.classes import classes_by_output
from orcalike.model.prediction import join_predictions
from orcalike.runner import Runner
from orcalike.training.messages import Predict
from orcalike.training.progress import Display


@dataclass(kw_only=True)
class PredictCall:
    held: HeldModel
    runner: Runner
    batch_size: int
    feature_cols: ColumnChoice | None
    output_cols: str | Sequence[str] | None
    data_config: Mapping[str, Any] | None
    display: Display

    def run(self, data: Any) -> Any:
        if isinstance(data, tuple) and self._takes_as_inputs(data):
            data = (data,)
        source = self.held.rules.source_of(data, "data")
        self.held.check_adapted()
        return self._table(source) if isinstance(source, TableSource) else self._creator(source)

    def _creator(self, source: CreatorSource) -> Any:
        feed = source.feed(creator_config(self.held, self.data_config), self.batch_size)
        by_worker = self.runner.run(lambda _: Predict(data=feed), self.held, self.display)
        in_order = [part for step in zip(*by_worker, strict=True) for part in step]
        return join_predictions([part for part in in_order if part is not None])

    def _table(self, source: TableSource) -> Any:
        held, own = self.held, source.own_columns
        signature, features = held.signature_for(source, own.features if own else self.feature_cols)
        predictor = Predictor(
            snapshot=held.snapshot(),
            binding=bind_features(
                source.schema, signature.inputs, features, held.rules.fills_for(source)
            ),
            outputs=signature.outputs,
            classes=classes_by_output(held.rules.classes, signature),
            transform=source.transform,
            batch_size=self.batch_size,
            padded_lengths=held.habits.padded_lengths,
        )
        return source.with_columns(predictor.as_columns(source.names, self.output_cols))

    def _takes_as_inputs(self, parts: tuple[Any, ...]) -> bool:
        """Whether a tuple is several inputs, and not `(x, y)`."""
        inputs = self.held.snapshot().learned.inputs
        flat = all(hasattr(part, "shape") for part in parts)
        return flat and len(parts) > 1 and (inputs is None or len(inputs.items) > 1)
