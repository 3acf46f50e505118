"""Binds a table's columns to the model, and builds a model that declares no inputs for them."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orcalike.data.batches.tensors import batch_spec
from orcalike.data.columns import binding as columns
from orcalike.data.columns.bad_rows import usable_head
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.forms import may_blame_a_row
from orcalike.data.columns.labels import describe_values
from orcalike.data.columns.lists import Lists, packed_rows
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import pack
from orcalike.data.sources.base import TableSource
from orcalike.driver.inputs.padding import with_paddings
from orcalike.driver.models.store import ModelStore
from orcalike.errors import ArgumentError, DataError, ModelError, UserCodeError
from orcalike.model.building.settings import floatx_of
from orcalike.model.building.step_building import has_parts_to_build
from orcalike.model.classes import classes_by_output
from orcalike.model.inspection import declared_inputs, only_trains, specs_of
from orcalike.model.preprocessing import preprocessor
from orcalike.model.signature import Signature, TensorSpec, TensorSpecs
from orcalike.utils.checks import counted

_ROWS_TO_LIST_LABELS = 100_000
_ROWS_TO_LEARN_LABELS = 100


@dataclass
class TableBinder:
    """One table, and the columns that a call has chosen from it."""

    store: ModelStore
    source: TableSource
    conversion: Conversion
    argument: str
    features: Any
    labels: Any
    weight: Any
    labelled: bool
    lists: Lists | None = None  # if several rows make one example

    def __post_init__(self) -> None:
        self._schema = self.conversion.schema_of(self.source.schema)

    def bind(self) -> Binding:
        """Leaves a model that it cannot bind without inputs, as it was."""
        store = self.store
        if store.state.inputs is not None:
            return self._bind_to(self._for_these_images(store.signature()))
        *trials, last = self._possible_inputs()
        for inputs in trials:
            with contextlib.suppress(DataError, ModelError, UserCodeError):
                return self._bind_anew(inputs, on_trial=True)
        return self._bind_anew(last, on_trial=False)

    def _bind_anew(self, inputs: TensorSpecs, *, on_trial: bool) -> Binding:
        store = self.store
        before = store.state
        signature = store.signature(inputs, on_trial=on_trial)
        try:
            return self._bind_to(signature, on_trial=on_trial)
        except BaseException:
            store.replace(store.factory, before)
            raise

    def _possible_inputs(self) -> list[TensorSpecs]:
        """Keras gives scalars the shape `(batch,)`. A Dense layer, for one, needs `(batch, 1)`."""
        model = self.store.model
        schema = self._schema
        tokens = declared_inputs(model) if preprocessor.tokenizes(model) else None
        if tokens is not None:
            if self.features is None and all(spec.name in schema.names for spec in tokens.items):
                return [tokens]
            if self.features is not None and not columns.has_text(schema, self.features):
                return [tokens]
        flat, self.features = self._as_seen(self.features)
        wide = flat.with_scalars_as_columns()
        choices = [flat] if wide == flat else [flat, wide]
        return list(map(self.lists.with_list_axis, reversed(choices))) if self.lists else choices

    def _for_these_images(self, known: Signature) -> Signature:
        """A preprocessor resizes images, so each table may have a size of its own."""
        can_look = self.source.has_rows_now and self.store.fact(preprocessor.has_preprocessor)
        if not can_look or self.lists or list(map(_rank, known.inputs.items)) != [3]:
            return known
        bound = columns.bind_features(self._schema, known.inputs, self.features)
        (seen,) = self._as_seen(bound.columns_by_tensor("input"))[0].items
        if _rank(seen) != 3:
            return known
        inputs = known.inputs.with_each(lambda spec: dataclasses.replace(spec, shape=seen.shape))
        return dataclasses.replace(known, inputs=inputs)

    def _as_seen(self, choice: Any, argument: str = "feature_cols") -> tuple[TensorSpecs, Any]:
        source = self.source
        floatx = self.store.fact(floatx_of)
        options = choice, self.conversion, floatx, argument
        return columns.infer_inputs(source.schema, source.head, *options)

    def _bind_to(self, signature: Signature, *, on_trial: bool = False) -> Binding:
        lists = self.lists
        if lists is None:
            binding = self._bind_rows(signature)
        else:
            binding = lists.of_examples(self._bind_rows(lists.of_rows(signature)), signature)
        # Otherwise the real step reports what is wrong, or needs values that a trace lacks.
        with contextlib.suppress(*() if on_trial else [UserCodeError]):
            if self.labelled:
                self._build_by_step(binding, on_trial=on_trial)
        return binding

    def _bind_rows(self, signature: Signature) -> Binding:
        source = self.source
        rules = self.store.rules
        schema = self._schema
        if not self.labelled:
            binding = columns.bind_features(schema, signature.inputs, self.features)
            return self._converting(binding, signature)
        if source.own_columns is not None and not self.labels and signature.needs_labels:
            raise ArgumentError(f"`{self.argument}` has no labels. Pass a tuple, `(x, y)`.")
        classes = classes_by_output(rules.classes, signature)
        signature = self._with_own_labels(signature)
        choices = (self.features, self.labels, self.weight, classes)
        ignores = rules.missing_labels == "ignore"
        try:
            binding = columns.bind_all(schema, signature, *choices, ignores_missing=ignores)
        except columns.TextLabels as error:
            values = self._head_of(error.column, _ROWS_TO_LIST_LABELS)
            if not len(values) or values.type.num_fields:
                raise DataError(str(error)) from None
            seen = f"Its first {counted(len(values), 'row')} hold {describe_values(values)}."
            raise DataError(f"{error} {seen}") from None
        return self._converting(binding, signature)

    def _converting(self, binding: Binding, signature: Signature) -> Binding:
        """A column of another family than in training is refused now, and not in a lazy job."""
        conversion = self.conversion
        used = {x for one in binding.mappings for x in one.columns}
        for field in conversion.with_fields(self.source.schema) if conversion.forms else ():
            if field.name in used and conversion.may_refuse(field) and self.source.has_rows_now:
                try:
                    self._head_of(field.name, _ROWS_TO_LEARN_LABELS)
                except DataError as error:
                    if not may_blame_a_row(error):
                        raise
        return binding.reading(conversion, signature.id_places)

    def _head_of(self, name: str, rows: int) -> Any:
        return self.conversion.column(self.source.head([self.conversion.root(name)], rows), name)

    def _with_own_labels(self, signature: Signature) -> Signature:
        """A loss that the model computes itself may take labels that are no outputs' at all."""
        names = {spec.name for spec in signature.outputs.items} or {"label"}
        is_dict = isinstance(self.labels, Mapping) and self.labels
        if signature.needs_labels or not is_dict or set(self.labels) == names:
            return signature
        specs = self._as_seen(self.labels, "label_cols")[0]
        outputs = specs.with_each(lambda spec: dataclasses.replace(spec, labels="any"))
        return dataclasses.replace(signature, outputs=outputs)

    def _build_by_step(self, binding: Binding, *, on_trial: bool) -> None:
        store = self.store
        inputs = store.state.inputs
        assert inputs is not None
        is_needed = store.fact(has_parts_to_build) or (on_trial and only_trains(store.model))
        if inputs.rest is not None or not is_needed:
            return
        head = self.source.head(binding.columns, _ROWS_TO_LEARN_LABELS)
        if not head.num_rows:
            return
        if self.lists is None:
            padded = with_paddings(binding, store, None)
            head = usable_head(lambda rows: pack(rows, padded.mappings), head)
            seen = binding.with_mappings(one.aligned() for one in pack(head, padded.mappings)[1])
        else:
            head = usable_head(lambda rows: packed_rows(rows, binding), head)
            seen = self.lists.shaped(binding, packed_rows(head, binding)[1])
        _, *rest = batch_spec(seen)
        inputs = dataclasses.replace(inputs, rest=specs_of(rest, ["label"]))
        model = store.fresh_copy()
        with store.as_rank_0():
            store.factory.build_by_step(model, inputs)
        store.rebuild(store.factory, store.state.changed(inputs=inputs), model)


def _rank(spec: TensorSpec) -> int:
    return len(spec.shape)
