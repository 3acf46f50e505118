"""Gets the data of one call ready for the workers."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from orcalike.data.batches.creators.feed import CreatorFeed, creator_feed
from orcalike.data.batches.holdout import Holdout
from orcalike.data.batches.keeping import Keeping
from orcalike.data.batches.kept_tables import kept_tables
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.materialize import materialize
from orcalike.data.batches.steps import Feed
from orcalike.data.batches.stream_feed import StreamFeed
from orcalike.data.batches.table_feed import TableFeed, expected_feed
from orcalike.data.blocks import BlockStore
from orcalike.data.columns import binding as columns
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import pack
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.columns.types import column_name
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.dispatch import as_source
from orcalike.data.sources.in_memory import InMemorySource
from orcalike.driver.inputs.binding import TableBinder
from orcalike.driver.inputs.table_columns import TableColumns
from orcalike.driver.models.store import ModelStore, RememberedArguments
from orcalike.errors import ArgumentError, DataError
from orcalike.utils.checks import check_mapping
from orcalike.utils.nests import leaves

OnInvalid = Literal["raise", "null"]


@dataclasses.dataclass
class Inputs:
    """The data of one call: first as sources, then bound to the model, and then as feeds.

    Attributes:
        feeds: What the workers read, by the name of the argument. Empty until `read`.
        most_workers: That the call may have. It is set once, before the first `read`.
    """

    store: ModelStore
    batch_size: int
    feature_cols: columns.ColumnChoice | None = None
    label_cols: columns.ColumnChoice | None = None
    weight_col: str | None = None
    data_config: Mapping[str, Any] | None = None
    labelled: bool = True
    holdout: Holdout | None = None
    on_invalid: OnInvalid = "raise"
    trains: bool = False

    def __post_init__(self) -> None:
        last = self.store.remembered
        own_config = check_mapping("data_config", self.data_config)
        self._features = last.features if self.feature_cols is None else self.feature_cols
        self._labels = last.labels if self.label_cols is None else self.label_cols
        # The weights go with the labels.
        self._last_weight = last.weight if self.label_cols is None and self.labelled else None
        self._config = {**self.store.factory.config, **own_config}
        self._shuffle = False
        self._tables = contextlib.ExitStack()
        self._lengths = last.padded_lengths
        self._sources: dict[str, TableSource | CreatorFeed] = {}
        self._bindings: dict[str, Binding] = {}
        self._raw_columns: RawColumns | None = None
        self._columns = TableColumns(self.store.rules, last.raw_columns, self.trains)
        self.feeds: dict[str, Feed] = {}
        self.most_workers = 0

    def add(
        self,
        data: Any,
        argument: str,
        *,
        shuffle: bool = False,
        max_rows: int | None = None,
        may_stream: bool = False,
    ) -> TableSource | CreatorFeed:
        """Makes the checks that need no model."""
        source: Any = as_source(data, argument)
        if isinstance(source, TableSource):
            if not may_stream or self.store.state.inputs is None:
                source.check_has_rows_now(argument)
            source = source if max_rows is None else source.first(max_rows)
            nulls = self.on_invalid == "null"
            source = self._columns.add(source, argument, self.labelled, may_be_invalid=nulls)
        is_table = isinstance(source, TableSource)
        has_names = is_table and source.own_columns is None
        if argument == "data" and self.weight_col is not None and not has_names:
            raise ArgumentError(
                "`sample_weight_col` is for tables. Give `(x, y, sample_weight)` instead."
            )
        holdout = self.holdout
        if holdout and not (has_names if holdout.column else is_table):
            raise ArgumentError(
                f"`{holdout.argument}` needs a table{' or arrays' * (not holdout.column)}. Pass "
                "`validation_data` instead."
            )
        self._shuffle |= shuffle
        if not isinstance(source, TableSource):
            source = creator_feed(source, self._config, self.batch_size, argument)
        self._sources[argument] = source
        return source

    @property
    def comes_from_creator(self) -> bool:
        return isinstance(self._sources["data"], CreatorFeed)

    def bind(self) -> dict[str, Binding]:
        """Checks every table's schema against the model, without reading the rows."""
        for argument, source in self._sources.items():
            if isinstance(source, TableSource):
                self._bindings[argument] = self._bind(source, argument)
        return self._bindings

    def expected_feed(self) -> Feed | None:
        """Returns a guess at the feed of `data`, if reading the real one will take a while."""
        if self.feeds or isinstance(self._sources["data"], InMemorySource | CreatorFeed):
            return None
        return expected_feed(self._bindings["data"], self.batch_size)

    def read(self, blocks: BlockStore) -> dict[str, Feed]:
        """Reads the rows, unless it has done so since `close`."""
        if not self.feeds:
            feeds: dict[str, Feed] = {}
            for argument in self._sources:
                feeds |= self._feeds_of(argument, blocks)
            self.feeds = feeds
        return self.feeds

    def stream(self) -> StreamFeed | None:
        """For `adapt` alone, where the data is files: then nothing needs to be stored."""
        source = self._sources["data"]
        binding = self._bindings.get("data")
        if self.labelled or binding is None or not isinstance(source, TableSource):
            return None
        readers = source.readers(binding.columns)
        head = None if readers is None else source.head(binding.columns, 1)
        if readers is None or not head:
            return None
        self._bindings["data"] = Binding(tuple(pack(head, binding.mappings)[1]), binding.layout)
        return StreamFeed(readers, self._bindings["data"])

    def close(self) -> None:
        self.feeds = {}
        self._tables.close()

    def check_fills_are_used(self) -> None:
        """Only against the training data: a table to predict may lack the label."""
        source = self._sources["data"]
        if isinstance(source, TableSource) and source.own_columns is None:
            names = source.names + list(self._columns.conversions["data"].paths)
            columns.check_all_exist(names, self.store.rules.fills, "fill_nulls")

    def _feeds_of(self, argument: str, blocks: BlockStore) -> dict[str, Feed]:
        source = self._sources[argument]
        if isinstance(source, CreatorFeed):
            count = source.parts and min(self.most_workers, self.batch_size)
            return {argument: dataclasses.replace(source, parts=count)}
        tables = {argument: self._materialized(source, argument, blocks)}
        if self.holdout is not None:
            parts = self.holdout.split(tables[argument], blocks, self.store.factory.seed)
            tables = dict(zip(("data", "validation_data"), parts, strict=True))
        return {name: self._feed(table, name, blocks) for name, table in tables.items()}

    def _feed(self, table: Manifest, argument: str, blocks: BlockStore) -> Feed:
        self._bindings[argument] = table.binding
        binding = table.binding.padded_to(self._lengths)
        if argument == "data":
            self._lengths = {**self._lengths, **binding.padded_lengths()}
        table = dataclasses.replace(table, binding=binding)
        settings = blocks.settings
        return TableFeed(
            table,
            self.batch_size,
            argument,
            shuffle=self._shuffle and argument == "data",
            trains=self.trains and argument == "data",
            keeping=Keeping(settings.shuffle_memory, settings.scratch_dir) if self.trains else None,
        )

    def _materialized(self, source: TableSource, argument: str, blocks: BlockStore) -> Manifest:
        binding = self._bindings[argument]
        kept = kept_tables(blocks)
        if self.holdout is not None:
            conversion = self._columns.conversions[argument]
            binding = self.holdout.with_flags(binding, source.schema, conversion)
        before = source.cache_entry()
        table = kept.find(before, binding, source.transform) if before else None
        if table is not None:
            return table
        table = self._tables.enter_context(materialize(source, binding, blocks, argument))
        # This reading may have filled the cache. It must not have overlapped with a refresh.
        entry = source.cache_entry()
        if entry and before in (None, entry):
            kept.keep(entry, binding, table.lasting())
        return table

    def remembered(self) -> RememberedArguments:
        remembered = dataclasses.replace(self.store.remembered, padded_lengths=self._lengths)
        if self.labelled:
            remembered.batch_size = self.batch_size
        for argument, source in self._sources.items():
            binding = self._bindings.get(argument)
            if binding and isinstance(source, TableSource) and source.own_columns is None:
                remembered.features = binding.columns_by_tensor("input")
                self._raw_columns = self._raw_columns or self._raw_columns_of(
                    argument, source, binding
                )
                remembered.raw_columns = self._raw_columns
                remembered.column_shapes = binding.input_column_shapes()
                if self.labelled:
                    remembered.labels = binding.columns_by_tensor("label")
                    remembered.weight = self._weight
                break
        return remembered

    def _raw_columns_of(self, argument: str, source: TableSource, binding: Binding) -> RawColumns:
        features = leaves(binding.columns_by_tensor("input"))
        last = self.store.remembered
        named = [] if self.feature_cols is None else columns.names_in(self.feature_cols)
        named = named or (last.raw_columns.schema.names if last.raw_columns else [])
        chosen = set(features)
        features = [name for name in dict.fromkeys([*named, *features]) if name in chosen]
        labels = leaves(binding.columns_by_tensor("label")) if self.labelled else None
        return self._columns.to_remember(source, argument, features, labels)

    @property
    def _weight(self) -> str | None:
        return self._last_weight if self.weight_col is None else column_name(self.weight_col)

    def _weight_in(self, source: TableSource, argument: str) -> str | None:
        """Rows to score need not have the weights that training has."""
        is_named = argument == "data" and self.weight_col is not None
        names = [*source.schema.names, *self._columns.conversions[argument].paths]
        if is_named or self._weight is None or self._weight in names:
            return self._weight
        if argument == "data" and self.trains:
            raise DataError(
                f"The last fit weighted its rows by the column {self._weight!r}, which `data` does "
                "not have. Add it, or pass `label_cols` to train without weights."
            )
        return None

    def _bind(self, source: TableSource, argument: str) -> Binding:
        own = source.own_columns
        if own is not None:
            choices = own.features, own.labels or [], own.weight
        else:
            choices = self._features, self._labels, self._weight_in(source, argument)
        conversion = self._columns.conversions[argument]
        binder = TableBinder(self.store, source, conversion, argument, *choices, self.labelled)
        binding = binder.bind()
        # Validation data uses the columns that the training data got.
        if own is None and self.labelled:
            self._features = binding.columns_by_tensor("input")
            self._labels = binding.columns_by_tensor("label")
        return binding
