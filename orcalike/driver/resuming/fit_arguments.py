"""Which arguments decide a fit's result, so that `resume=True` can notice a change in one."""

import datetime
import hashlib
import os
import zlib
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from orcalike.data.batches.block_tasks import digest_in_any_order
from orcalike.data.batches.creators.feed import CreatorFeed
from orcalike.data.batches.steps import Feed
from orcalike.data.batches.table_feed import TableFeed
from orcalike.data.blocks import BlockStore
from orcalike.shipping.digests import digest
from orcalike.utils.nests import map_leaves
from orcalike.utils.redaction import is_secret

# A checkpoint holds a digest of each of these. `checkpointing.py` has rules of its own for
# `batch_size`, `callbacks`, `data`, `epochs`, `seed` and `shuffle`. No other changes the result.
DIGESTED = frozenset(
    {
        "batch_norm",
        "bucket_by_length",
        "check",
        "class_weight",
        "classes",
        "compression",
        "config",
        "data_config",
        "feature_cols",
        "fill_nulls",
        "group_col",
        "initial_epoch",
        "label_cols",
        "lazy_embeddings",
        "missing_labels",
        "model_creator",
        "padding",
        "sample_weight_col",
        "steps_per_epoch",
        "transform",
        "validation_col",
        "validation_data",
        "validation_freq",
        "validation_split",
        "validation_steps",
    }
)
# No earlier checkpoint names these values.
_LATER_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "batch_norm": ("global",),
    "bucket_by_length": (False,),
    "group_col": (None,),
    "lazy_embeddings": (False,),
    "missing_labels": ("raise",),
    "padding": (None, {}),
}


def digests_of(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Each entry of a config has its own, so that a message can name it."""
    digests: dict[str, str] = {}
    for name in sorted(DIGESTED & arguments.keys()):
        value = arguments[name]
        if name in ("config", "data_config"):
            entries = {key: x for key, x in (value or {}).items() if not is_secret(key, x)}
            digests |= {f"{name}[{key!r}]": digest(x) for key, x in entries.items()}
        elif name == "check":  # which mends some steps if it runs at all
            digests[name] = digest(value == "off")
        elif name not in _LATER_DEFAULTS or value not in _LATER_DEFAULTS[name]:
            digests[name] = digest(value)
    return digests


def rows_of(feed: Feed | None, store: BlockStore) -> object:
    """Stands for the rows of a feed, in whichever order a query has returned them."""
    if isinstance(feed, TableFeed):
        return digest_in_any_order(feed.table, store)
    return feed.creator_digest if isinstance(feed, CreatorFeed) else None


def changed_names(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [f"`{name}`" for name in {**then, **now} if then.get(name) != now.get(name)]


def older_config_digests(
    config: Mapping[str, Any], data_config: Mapping[str, Any] | None
) -> dict[str, str]:
    """As a checkpoint of version 3 has them."""

    def content(part: Any) -> Any:
        if isinstance(part, np.ndarray) and part.dtype != object:
            return part.shape, zlib.crc32(part.tobytes())
        is_plain = isinstance(part, str | bytes | Number | os.PathLike | datetime.date)
        return part if is_plain else type(part).__name__

    return {
        f"{name}[{key!r}]": hashlib.sha256(repr(map_leaves(content, x)).encode()).hexdigest()[:16]
        for name, entries in (("config", config), ("data_config", data_config or {}))
        for key, x in entries.items()
    }
