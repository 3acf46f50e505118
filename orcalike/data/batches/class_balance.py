"""`class_weight="balanced"`: weights under which every class counts alike."""

import collections

import numpy as np
import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.block_tasks import map_blocks, results_of, tensor_reader
from orcalike.data.batches.manifest import Manifest
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.mapping import ColumnMapping
from orcalike.errors import DataError
from orcalike.utils.checks import listing

BALANCED = "balanced"

_NEEDS = '`class_weight="balanced"` needs one class for each row'
_REMEDY = "Compute a weight column and pass it as `sample_weight_col`."


def balanced_weights(table: Manifest, store: BlockStore) -> dict[int, float]:
    """As in scikit-learn: `rows / (classes * rows of the class)`."""
    labels = [n for n, one in enumerate(table.binding.mappings) if one.role == "label"]
    if len(labels) != 1:
        raise DataError(f"{_NEEDS}, but the model has {len(labels)} labels. {_REMEDY}")
    read, mapping = tensor_reader(table, labels[0]), table.binding.mappings[labels[0]]
    if mapping.varies or mapping.dtype == "string" or len(mapping.shape) > 1:
        raise DataError(f"{_NEEDS}. {mapping.subject} holds text or sequences. {_REMEDY}")
    may_be_one_hot = mapping.spec.labels != "class_index"

    def count(block: pa.Table) -> collections.Counter[int]:
        counts = collections.Counter[int]()
        for values in read(block):
            if (classes := _classes(values.reshape(len(values), -1), may_be_one_hot)) is None:
                raise DataError(
                    f"{_NEEDS}. {mapping.subject} holds neither class numbers nor one-hot rows. "
                    f"{_REMEDY}"
                )
            numbers, rows = np.unique(classes, return_counts=True)
            counts.update(dict(zip(numbers.tolist(), rows.tolist(), strict=True)))
        return counts

    with explaining_task_failures("counting the classes"):
        total = sum(results_of(map_blocks(table, store, count)), collections.Counter[int]())
    weights = {number: table.rows / (len(total) * rows) for number, rows in sorted(total.items())}
    _check_all_occur(weights, mapping)
    return weights


def _check_all_occur(weights: dict[int, float], mapping: ColumnMapping) -> None:
    """No weight makes up for a class without rows, which the model would learn never to predict."""
    names = mapping.classes.names if mapping.classes else None
    units = mapping.spec.shape[-1] if mapping.spec.shape else 1
    if names is not None:
        count = len(names)
    elif mapping.spec.labels in ("class_index", "like_output") and units is not None and units > 1:
        count = units
    else:
        count = 2 * (len(weights) < 2)
    if missing := [number for number in range(count) if number not in weights]:
        shown = listing([names[number] if names else number for number in missing], limit=10)
        raise DataError(
            f'`class_weight="balanced"` cannot balance the classes, because the training rows have '
            f"none of {shown}. Add such rows. To train without them, pass the weights as a dict."
        )


def _classes(rows: np.ndarray, may_be_one_hot: bool) -> np.ndarray | None:
    if rows.shape[1] == 1:
        return rows[:, 0].astype(np.int64) if (rows == np.round(rows)).all() else None
    is_one_hot = may_be_one_hot and np.allclose(rows.sum(axis=1), 1, atol=1e-3)
    return rows.argmax(axis=1) if is_one_hot else None
