"""One call of `predict`, on the driver."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from orcalike.data.columns.lengths import fixed_lengths, outputs_along
from orcalike.data.columns.lists import Lists
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.sources.base import ProvidesSource, TableSource
from orcalike.data.sources.in_memory import InMemorySource
from orcalike.data.sources.rules import unknown_transform_columns
from orcalike.data.sources.spark.arguments import ArgumentsSource
from orcalike.datasets.examples import Derived
from orcalike.driver.calls.adapt import check_adapted
from orcalike.driver.calls.call import Call
from orcalike.driver.inputs.examples import listed_inputs
from orcalike.driver.inputs.padding import is_ignored
from orcalike.driver.models.facts import is_stateful
from orcalike.driver.models.store import ModelStore
from orcalike.driver.recovery import RecoveryLoop
from orcalike.errors import ArgumentError, ModelError
from orcalike.inference.lists import GroupPredictor, WindowPredictor
from orcalike.inference.losses import LossPredictor, with_loss
from orcalike.inference.predictor import Predictor
from orcalike.inference.table_limit import check_tables_fit
from orcalike.model.building.factory import ModelFactory
from orcalike.model.files.archive import ArchiveCreator
from orcalike.model.inspection import is_random
from orcalike.model.running.prediction import join_predictions
from orcalike.model.running.stateful import refuse_stateful
from orcalike.protocol.commands import Predict
from orcalike.shipping.serialization import SerializedCode, serialize
from orcalike.utils.mapped_files import release_pages
from orcalike.utils.nests import leaves

_UNNAMED = r"(input|input_layer|keras_tensor)(_\d+)?"  # what Keras calls a lone input


def columns_to_serve(store: ModelStore) -> tuple[dict[str, list[str]], RawColumns]:
    """Returns the feature columns of each input, and the columns that a caller has to give."""
    inputs = store.signature().inputs
    remembered = store.remembered
    features = remembered.features or {spec.name: [spec.name] for spec in inputs.items}
    if remembered.features is None and re.fullmatch(_UNNAMED, ",".join(features)):
        features = {inputs.items[0].name: ["features"]}
    raw = remembered.raw_columns
    has_transform = store.rules.transform is not None
    is_known = has_transform or remembered.features is not None
    if raw is not None and is_known and (raw.transform is not None) == has_transform:
        raw = raw.for_features(leaves([features, remembered.group]))
        if remembered.window is None:
            return features, raw
        if has_transform:
            raise ModelError(
                "The model takes windows, whose rows its `transform` must get one by one. Call "
                "`predict` with `orcalike.datasets.windows`."
            )
        return features, raw.with_arrays_for(leaves([features[x] for x in listed_inputs(store)]))
    if has_transform:
        raise unknown_transform_columns()
    return features, RawColumns.like_inputs(inputs, features, remembered.column_shapes)


def arguments_of_udf(store: ModelStore, raw: RawColumns) -> TableSource:
    if store.remembered.group is not None:
        raise ModelError(
            f"The model scores all rows of one {store.remembered.group!r} together, and a Spark "
            "function gets each row by itself. Use `predict`."
        )
    with store.as_rank_0():
        return ArgumentsSource(raw, is_random=is_random(store.model, store.signature().inputs))


def _in_memory(data: Any) -> Any:
    """The result for files would need Ray."""
    if isinstance(data, Derived):
        return data.with_inputs(_in_memory)
    if not isinstance(data, ProvidesSource):
        return data
    files = data.as_source()
    return files.head(files.names, sys.maxsize)


def _code_to_send(store: ModelStore) -> SerializedCode[ModelFactory]:
    """A loaded model's creator holds its whole file."""
    creator = store.factory.creator
    if not isinstance(creator, ArchiveCreator):
        return store.code
    return serialize(replace(store.factory, creator=creator.for_inference), {"path": creator})


@dataclass
class PredictCall(Call):
    """A table is predicted where its rows are. Only a data creator needs the workers.

    Inputs with labels also get their losses.
    """

    output_cols: str | Sequence[str] | None

    def run(self, data: Any) -> Any:
        if self.workers.request.is_local:
            data = _in_memory(data)
        is_several_inputs = isinstance(data, tuple) and self._takes_as_inputs(data)
        source = self.inputs.add((data,) if is_several_inputs else data, "data", may_stream=True)
        is_table = isinstance(source, TableSource) and source.own_columns is None
        if self.inputs.on_invalid == "null" and not is_table:
            raise ArgumentError(
                '`on_invalid="null"` needs a table, since arrays have no nulls. Pass a DataFrame.'
            )
        check_adapted(self.store)
        if isinstance(source, TableSource):
            return self._predict_table(source)
        if self.inputs.labelled:
            raise ArgumentError(
                "`losses` needs a table or arrays, whose rows it can return, and `data` is a data "
                "creator. Pass those, or call `evaluate`."
            )
        RecoveryLoop(self).run()
        in_order = [part for step in zip(*self.results, strict=True) for part in step]
        return join_predictions([part for part in in_order if part is not None])

    def task(self) -> Predict:
        return Predict(self.inputs.feeds["data"])

    def _predict_table(self, source: TableSource) -> Any:
        store = self.store
        check_tables_fit(store.state)
        binding = self.inputs.bind()["data"]
        has_state = store.fact(is_stateful)
        has_losses = self.inputs.labelled
        if has_state and has_losses:
            refuse_stateful(store.model, "on single rows", "Call `evaluate`.")
        if has_state and not isinstance(source, InMemorySource):
            remedy = "Predict a pandas DataFrame or arrays, with their rows in order."
            refuse_stateful(store.model, "across the partitions of a table", remedy)
        if has_state and self.inputs.on_invalid == "null":
            refuse_stateful(store.model, "with rows left out", "Fill or drop the invalid rows.")
        keys = self.inputs.keys("data")
        if keys and self.inputs.on_invalid == "null":
            raise ArgumentError(
                "A row's score depends on the others in its group or window, so "
                '`on_invalid="null"` cannot leave one out. Fill or drop the invalid rows.'
            )
        signature = store.signature()
        of_rows = signature
        outputs = outputs_along(signature.outputs, fixed_lengths(binding))
        if keys and source.windowing is None:
            outputs = Lists().marked(signature).outputs
            of_rows = Lists().of_rows(signature)
        row_outputs = of_rows.outputs
        if has_losses:
            outputs = with_loss(outputs)
            row_outputs = with_loss(row_outputs)
        code = store.code if isinstance(source, InMemorySource) else _code_to_send(store)
        predictor = (LossPredictor if has_losses else Predictor)(
            version=store.state.version,
            fetch_model=source.handle_of((code, store.state_for_inference())),
            answers=store.answers(store.state),
            binding=replace(binding, ignores_padding=is_ignored(binding, store)),
            outputs=outputs,
            classes=store.classes_in(of_rows),
            is_stateful=has_state,
            transform=source.transform,
            batch_size=self.inputs.batch_size,
            padded_lengths=store.remembered.padded_lengths,
            use_gpu=store.factory.use_gpu,
            nulls_invalid_rows=self.inputs.on_invalid == "null",
        )
        store.release_model()
        release_pages()
        maker: Predictor | GroupPredictor | WindowPredictor = predictor
        if source.windowing is not None:
            maker = WindowPredictor(predictor, keys, source.windowing)
        elif keys:
            maker = GroupPredictor(predictor, keys[0], row_outputs)
        result = source.with_columns(maker.as_columns(source.names, self.output_cols))
        if has_state:  # as in Keras, the next call goes on from here
            store.state = predictor.carried_on(store.state)
        return result

    def _takes_as_inputs(self, parts: tuple[Any, ...]) -> bool:
        """Whether a tuple is several inputs, and not `(x, y)`."""
        inputs = self.store.state.inputs
        flat = all(hasattr(part, "shape") for part in parts)
        is_unlabelled = flat and not self.inputs.labelled
        return is_unlabelled and len(parts) > 1 and (inputs is None or len(inputs.items) > 1)
