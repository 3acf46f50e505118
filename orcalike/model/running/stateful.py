"""Stateful recurrent layers, in which row i of a batch goes on from row i of the one before."""

from typing import Any

from orcalike.errors import DataError, ModelError
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import leaves, map_leaves


def stateful_layers(model: Model) -> list[Any]:
    api = keras_api_of(model)
    return [x for x in api.layers(model) if isinstance(x, api.keras.layers.RNN) and x.stateful]


def stateful_rows(model: Model) -> int | None:
    """The number of rows that every batch must have, if the model is stateful."""
    for layer in stateful_layers(model):
        if not layer.built:
            raise ModelError(
                f"The stateful layer {layer.name!r} does not know its batch size. Start the model "
                "with `keras.Input(batch_shape=...)`, or call it on a batch in `model_creator`."
            )
        return int(leaves(layer.states)[0].shape[0])
    return None


def check_stateful_rows(wanted: int | None, rows: int) -> None:
    if wanted not in (None, rows):
        raise DataError(
            f"The model is stateful, and keeps a state for {wanted} rows, but a batch has {rows}. "
            f"Pass `batch_size={wanted}`, and cut the data to a multiple of {wanted} rows."
        )


def with_known_rows(rows: int | None, inputs: Any) -> Any:
    """A stateful layer of Keras 3.13 fails in a graph that does not know the batch size."""

    def known(tensor: Any) -> Any:
        if not isinstance(tensor, tf.Tensor):
            return tensor
        return tf.ensure_shape(tensor, [rows, *tensor.shape[1:]])

    return inputs if rows is None else map_leaves(known, inputs)


def refuse_stateful(model: Model, where: str, remedy: str) -> None:
    for layer in stateful_layers(model):
        raise ModelError(
            f"The layer {layer.name!r} is stateful, so each batch must follow the one before in a "
            f"single process, which it cannot {where}. {remedy}"
        )
