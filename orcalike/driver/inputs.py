"""Gets the data of one `fit` or `evaluate` ready for the workers."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from orcalike.cluster.context import Context
from orcalike.data.batches.creator_feed import CreatorFeed
from orcalike.data.batches.materialize import materialize
from orcalike.data.batches.steps import Feed
from orcalike.data.batches.stream_feed import StreamFeed
from orcalike.data.batches.table_feed import TableFeed, expected_feed
from orcalike.data.columns.binding import (
    ColumnChoice,
    TextLabels,
    bind_all,
    bind_features,
    check_exists,
)
from orcalike.data.columns.labels import describe_values
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import pack
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.in_memory import InMemorySource
from orcalike.driver.model_store import ModelStore, RememberedArguments
from orcalike.errors import ArgumentError, DataError
from orcalike.model.classes import classes_by_output
from orcalike.utils.checks import check_mapping, counted

_ROWS_TO_LIST_LABELS = 100_000


def creator_config(store: ModelStore, data_config: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**store.factory.config, **check_mapping("data_config", data_config)}


class Inputs:
    def __init__(
        self,
        store: ModelStore,
        batch_size: int,
        feature_cols: ColumnChoice | None = None,
        label_cols: ColumnChoice | None = None,
        weight_col: str | None = None,
        data_config: Mapping[str, Any] | None = None,
        *,
        labelled: bool = True,
    ) -> None:
        self._store, self.batch_size, self._labelled = store, batch_size, labelled
        self._feeds: list[Feed] = []
        self._features, self._weight_col = feature_cols, weight_col
        self._labels = store.remembered.labels if label_cols is None else label_cols
        self._config = creator_config(store, data_config)
        self._inputs: dict[str, tuple[TableSource | CreatorFeed, bool]] = {}
        self._bindings: dict[str, Binding] = {}
        self._tables = contextlib.ExitStack()
        self._lengths = store.remembered.padded_lengths

    def add(
        self, data: Any, argument: str, *, shuffle: bool = False, max_rows: int | None = None
    ) -> None:
        """Checks what needs no model."""
        source = self._store.rules.source_of(data, argument, max_rows)
        has_names = isinstance(source, TableSource) and source.own_columns is None
        if argument == "data" and self._weight_col is not None and not has_names:
            raise ArgumentError(
                "`sample_weight_col` is for tables. Give `(x, y, sample_weight)` instead."
            )
        if isinstance(source, TableSource):
            self._inputs[argument] = source, shuffle
        else:
            self._inputs[argument] = source.feed(self._config, self.batch_size), shuffle

    @property
    def comes_from_creator(self) -> bool:
        return isinstance(self._inputs["data"][0], CreatorFeed)

    def bind(self) -> None:
        """Checks every schema against the model, without reading the rows."""
        for argument, (source, _) in self._inputs.items():
            if isinstance(source, TableSource) and argument not in self._bindings:
                self._bindings[argument] = self._bind(source, argument)

    def read(
        self, context: Context, meanwhile: Callable[[Feed], None] | None = None, *, again: bool
    ) -> list[Feed]:
        """Reads the rows once, unless told to do it `again`.

        Where that takes a while, `meanwhile` first gets a guess at the feed of `data`.
        """
        if self._feeds and not again:
            return self._feeds
        self.close()
        self.bind()
        binding = self._bindings.get("data")
        is_slow = not isinstance(self._inputs["data"][0], InMemorySource)
        if meanwhile and binding and is_slow and (guess := expected_feed(binding, self.batch_size)):
            meanwhile(guess)
        self._feeds = [self._feed(argument, context) for argument in self._inputs]
        return self._feeds

    def stream(self) -> StreamFeed | None:
        """For `adapt` alone, where the data is files: then nothing needs to be stored."""
        source, binding = self._inputs["data"][0], self._bindings.get("data")
        if self._labelled or binding is None or not isinstance(source, TableSource):
            return None
        readers = source.readers(binding.columns)
        if readers is None or not (head := source.head(binding.columns, 1)).num_rows:
            return None
        self._bindings["data"] = Binding(tuple(pack(head, binding.mappings)[1]), binding.layout)
        return StreamFeed(readers=readers, binding=self._bindings["data"], argument="data")

    def close(self) -> None:
        self._feeds = []
        self._tables.close()

    def check_fills_are_used(self) -> None:
        """Only against the training data: a table to predict may lack the label."""
        source = self._inputs["data"][0]
        if isinstance(source, TableSource) and source.own_columns is None:
            for name in self._store.rules.fills:
                check_exists(source.names, name, "fill_nulls")

    def _feed(self, argument: str, context: Context) -> Feed:
        source, shuffle = self._inputs[argument]
        if isinstance(source, CreatorFeed):
            return source
        materializing = materialize(source, self._bindings[argument], context, argument)
        table = self._tables.enter_context(materializing)
        self._bindings[argument] = table.binding
        binding = table.binding.padded_to(self._lengths)
        if argument == "data":
            self._lengths = {**self._lengths, **binding.padded_lengths()}
        return TableFeed(
            table=dataclasses.replace(table, binding=binding),
            batch_size=self.batch_size,
            shuffle=shuffle,
            memory=context.settings.shuffle_memory,
            argument=argument,
        )

    def remembered(self) -> RememberedArguments:
        remembered = dataclasses.replace(self._store.remembered, padded_lengths=self._lengths)
        if self._labelled:
            remembered.batch_size = self.batch_size
        for argument, binding in self._bindings.items():
            source = self._inputs[argument][0]
            if isinstance(source, TableSource) and source.own_columns is None:
                remembered.features = binding.columns_by_tensor("input")
                remembered.column_shapes = binding.input_column_shapes()
                if self._labelled:
                    remembered.labels = binding.columns_by_tensor("label")
                break
        return remembered

    def _bind(self, source: TableSource, argument: str) -> Binding:
        own, rules = source.own_columns, self._store.rules
        signature, features = self._store.signature_for(
            source, own.features if own else self._features
        )
        fills = rules.fills_for(source)
        if not self._labelled:
            return bind_features(source.schema, signature.inputs, features, fills)
        labels, weight_col = self._labels, self._weight_col
        if own is not None:
            if own.labels is None and signature.needs_labels:
                raise ArgumentError(f"`{argument}` has no labels. Pass a tuple, `(x, y)`.")
            labels, weight_col = own.labels or [], own.weight
        elif argument != "data" and weight_col not in source.schema.names:
            weight_col = None
        classes = classes_by_output(rules.classes, signature)
        try:
            binding = bind_all(
                source.schema, signature, features, labels, weight_col, fills, classes
            )
        except TextLabels as error:
            values = source.head([error.column], _ROWS_TO_LIST_LABELS)[error.column]
            if not len(values) or values.type.num_fields:
                raise DataError(str(error)) from None
            raise DataError(
                f"{error} Its first {counted(len(values), 'row')} hold {describe_values(values)}."
            ) from None
        if own is None:  # validation data uses the columns that the training data got
            self._features = binding.columns_by_tensor("input")
            self._labels = binding.columns_by_tensor("label")
        return binding
