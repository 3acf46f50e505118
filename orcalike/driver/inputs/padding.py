"""How far the tables of one call are padded, and what a fit remembers of that."""

import math
from collections.abc import Mapping

from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.row_lengths import has_sizes
from orcalike.data.columns import lengths
from orcalike.data.columns.lists import paddings_of_groups
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.padding import Padding
from orcalike.driver.models.store import ModelStore
from orcalike.errors import ArgumentError, ModelError, warn
from orcalike.model.running.masking import ignores_padding, reads_padding_of_texts
from orcalike.utils.checks import listing, suggestion
from orcalike.utils.nests import leaves

_MUCH_PADDING = 20  # times a row's own values, at 4 bytes each
_HOW_TO_MASK = "Use `Embedding(mask_zero=True)` or `Masking`, before layers that support masks."


def with_paddings(binding: Binding, store: ModelStore, group_col: str | None) -> Binding:
    paddings = paddings_of(store)
    if group_col is not None:
        paddings = paddings_of_groups(binding, paddings, group_col)
    return lengths.with_paddings(binding, paddings)


def paddings_of(store: ModelStore) -> dict[str, Padding]:
    """A tensor keeps the padding that it was trained with, whichever column fills it later."""
    given = store.rules.paddings
    remembered = store.remembered
    by_tensor = {}
    for name, columns in {**(remembered.features or {}), **(remembered.labels or {})}.items():
        padding = lengths.padding_of(name, tuple(columns), given)
        if padding is not None:
            by_tensor[name] = padding
    return by_tensor | given


def check_paddings_are_used(
    binding: Binding, store: ModelStore, group_col: str | None, *, is_of_arrays: bool
) -> None:
    """Arrays are padded like the columns of the last table."""
    names = [name for one in binding.mappings for name in (*one.columns, one.spec.name)]
    names += leaves([store.remembered.features, store.remembered.labels]) * is_of_arrays
    for name in store.rules.paddings.keys() - {*names, group_col}:
        columns = [name for one in binding.mappings for name in one.columns]
        raise ArgumentError(
            f"`padding` names {name!r}, which this fit does not read.{suggestion(name, columns)} "
            f"It reads {listing(columns)}."
        )


def is_ignored(binding: Binding, store: ModelStore) -> bool:
    """Whether the model gives a row the same answer however far it is padded."""
    fills = lengths.fills_of(binding)
    return bool(fills) and store.probed(ignores_padding, fills)


def padded(
    binding: Binding, store: ModelStore, remembered: Mapping[str, int], *, trains: bool
) -> tuple[Binding, Mapping[str, int]]:
    """For a binding that has seen its rows. Also returns the lengths to remember."""
    inputs = [one for one in binding.mappings if one.role == "input"]
    may_matter = bool(remembered) or any(one.padded or one.padding for one in inputs)
    ignores = may_matter and is_ignored(binding, store)
    if trains and not ignores:
        longest = lengths.longest_rows(binding)
        remembered = {**remembered, **{k: max(n, remembered.get(k, 0)) for k, n in longest.items()}}
    return lengths.padded_to(binding, remembered, ignores_padding=ignores), remembered


def warn_of_much_padding(table: Manifest) -> None:
    """One long row then decides the speed of every step, and what the model learns."""
    inputs = [x for x in table.binding.mappings if x.role == "input" and x.is_uneven]
    if not inputs or table.binding.ignores_padding or table.transform is not None:
        return
    longest = max(inputs, key=lambda mapping: math.prod(mapping.shape))
    is_stated = longest.padding is not None and longest.padding.max_length is not None
    if not is_stated and math.prod(longest.shape) > _MUCH_PADDING * table.bytes_of(1) / 4:
        warn(
            f"{longest.subject} has a row of length {longest.shape[0]:,}, far longer than most. "
            "The model reads its padding, so every row is padded that far. Cut the long rows with "
            f"`padding`, or mask the padding. {_HOW_TO_MASK}"
        )


def check_can_bucket(binding: Binding) -> None:
    if not has_sizes(binding):
        raise ArgumentError(
            "`bucket_by_length` needs an input that is text or has an open length, such as "
            "`keras.Input((None,))`. Leave it out."
        )
    inputs = (one for one in binding.mappings if one.role == "input")
    if any(one.is_uneven for one in inputs) and not binding.ignores_padding:
        raise ModelError(
            "`bucket_by_length` needs a model that takes any length and ignores its padding. This "
            f"one does not, so all of its rows are padded to one length. {_HOW_TO_MASK}"
        )


def warn_of_padded_texts(binding: Binding, store: ModelStore) -> None:
    """The model pads by itself there, and training must stay that of Keras."""
    has_text = any(one.dtype == "string" and one.role == "input" for one in binding.mappings)
    if has_text and store.probed(reads_padding_of_texts):
        warn(
            "The model's TextVectorization pads to the longest text of each batch, and the layers "
            "after it read that padding. A row's answer therefore depends on the rows beside it. "
            f"Give it an `output_sequence_length`, or mask the padding. {_HOW_TO_MASK}"
        )
