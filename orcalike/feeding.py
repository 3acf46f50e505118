"""Gets the data of one `fit` or `evaluate` ready for the workers."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from orcalike.checks import type_name
from orcalike.cluster.context import Context
from orcalike.errors import ArgumentError
from orcalike.feed.binding import ColumnChoice, bind_all
from orcalike.feed.creator_feed import CreatorFeed
from orcalike.feed.dispatch import as_source
from orcalike.feed.sealing import sealed
from orcalike.feed.slots import Binding
from orcalike.feed.source import TableSource
from orcalike.feed.sources.in_memory import InMemorySource
from orcalike.feed.steps import Feed
from orcalike.feed.table_feed import TableFeed, expected_feed
from orcalike.held_model import Habits, HeldModel


def creator_config(held: HeldModel, data_config: Mapping[str, Any] | None) -> dict[str, Any]:
    if data_config is not None and not isinstance(data_config, Mapping):
        raise ArgumentError(f"`data_config` must be a dict, got a {type_name(data_config)}.")
    return {**held.recipe.config, **(data_config or {})}


class Feeding:
    def __init__(
        self,
        held: HeldModel,
        batch_size: int,
        feature_cols: ColumnChoice | None = None,
        label_cols: ColumnChoice | None = None,
        weight_col: str | None = None,
        data_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._held, self.batch_size = held, batch_size
        self._features, self._weight_col = feature_cols, weight_col
        self._labels = held.habits.labels if label_cols is None else label_cols
        self._config = creator_config(held, data_config)
        self._inputs: dict[str, tuple[TableSource | CreatorFeed, bool]] = {}
        self._bindings: dict[str, Binding] = {}
        self._tables = contextlib.ExitStack()
        self._lengths = held.habits.padded_lengths

    def add(self, data: Any, argument: str, *, shuffle: bool = False) -> None:
        """Checks what needs neither the model nor the data."""
        source = as_source(data, argument)
        has_names = isinstance(source, TableSource) and source.own_columns is None
        if argument == "data" and self._weight_col is not None and not has_names:
            raise ArgumentError(
                "`sample_weight_col` is for tables. Give `(x, y, sample_weight)` instead."
            )
        if isinstance(source, TableSource):
            self._inputs[argument] = source, shuffle
        else:
            self._inputs[argument] = source.feed(self._config, self.batch_size), shuffle

    def read(self, context: Context, meanwhile: Callable[[Feed], None]) -> list[Feed]:
        """Checks every schema before it reads any row. Frees what an earlier call has read.

        Where reading takes a while, `meanwhile` first gets a guess at the feed of `data`.
        """
        self.close()
        for argument, (source, _) in self._inputs.items():
            if isinstance(source, TableSource):
                self._bindings[argument] = self._bind(source, argument)
        binding, is_at_hand = (
            self._bindings.get("data"),
            isinstance(self._inputs["data"][0], InMemorySource),
        )
        if binding and not is_at_hand and (guess := expected_feed(binding, self.batch_size)):
            meanwhile(guess)
        return [self._feed(argument, context) for argument in self._inputs]

    def close(self) -> None:
        self._tables.close()

    def _feed(self, argument: str, context: Context) -> Feed:
        source, shuffle = self._inputs[argument]
        if isinstance(source, CreatorFeed):
            return source
        sealing = sealed(source, self._bindings[argument], context, argument)
        table = self._tables.enter_context(sealing)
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

    def habits(self) -> Habits:
        habits = dataclasses.replace(
            self._held.habits, batch_size=self.batch_size, padded_lengths=self._lengths
        )
        for argument, binding in self._bindings.items():
            source = self._inputs[argument][0]
            if isinstance(source, TableSource) and source.own_columns is None:
                habits.features = binding.columns_by_port("input")
                habits.labels = binding.columns_by_port("label")
                break
        return habits

    def _bind(self, source: TableSource, argument: str) -> Binding:
        if (own := source.own_columns) is not None:
            signature, features = self._held.signature_for(source, own.features)
            if own.labels is None and signature.needs_labels:
                raise ArgumentError(f"`{argument}` has no labels. Pass a tuple, `(x, y)`.")
            return bind_all(source.schema, signature, features, own.labels or [], own.weight)
        signature, features = self._held.signature_for(source, self._features)
        weight_col = self._weight_col
        if argument != "data" and weight_col not in source.schema.names:
            weight_col = None
        binding = bind_all(source.schema, signature, features, self._labels, weight_col)
        # Validation data uses the columns that the training data got.
        self._features = binding.columns_by_port("input")
        self._labels = binding.columns_by_port("label")
        return binding
