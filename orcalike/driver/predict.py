"""One call of `predict`, on the driver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orcalike.data.columns.binding import ColumnChoice, bind_features
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.creator import CreatorSource
from orcalike.distributed.messages import Predict
from orcalike.driver.inputs import creator_config
from orcalike.driver.model_store import ModelStore
from orcalike.driver.recovery import RecoveryLoop
from orcalike.inference.predictor import Predictor
from orcalike.model.classes import classes_by_output
from orcalike.model.prediction import join_predictions
from orcalike.reporting.progress import Display


@dataclass(kw_only=True)
class PredictCall:
    store: ModelStore
    runner: RecoveryLoop
    batch_size: int
    feature_cols: ColumnChoice | None
    output_cols: str | Sequence[str] | None
    data_config: Mapping[str, Any] | None
    display: Display

    def run(self, data: Any) -> Any:
        if isinstance(data, tuple) and self._takes_as_inputs(data):
            data = (data,)
        source = self.store.rules.source_of(data, "data")
        self.store.check_adapted()
        return self._table(source) if isinstance(source, TableSource) else self._creator(source)

    def _creator(self, source: CreatorSource) -> Any:
        feed = source.feed(creator_config(self.store, self.data_config), self.batch_size)
        by_worker = self.runner.run(lambda _: Predict(data=feed), self.store, self.display)
        in_order = [part for step in zip(*by_worker, strict=True) for part in step]
        return join_predictions([part for part in in_order if part is not None])

    def _table(self, source: TableSource) -> Any:
        store, own = self.store, source.own_columns
        signature, features = store.signature_for(
            source, own.features if own else self.feature_cols
        )
        predictor = Predictor(
            snapshot=store.snapshot(),
            binding=bind_features(
                source.schema, signature.inputs, features, store.rules.fills_for(source)
            ),
            outputs=signature.outputs,
            classes=classes_by_output(store.rules.classes, signature),
            transform=source.transform,
            batch_size=self.batch_size,
            padded_lengths=store.remembered.padded_lengths,
        )
        return source.with_columns(predictor.as_columns(source.names, self.output_cols))

    def _takes_as_inputs(self, parts: tuple[Any, ...]) -> bool:
        """Whether a tuple is several inputs, and not `(x, y)`."""
        inputs = self.store.snapshot().learned.inputs
        flat = all(hasattr(part, "shape") for part in parts)
        return flat and len(parts) > 1 and (inputs is None or len(inputs.items) > 1)
