"""The private names of tensors, layers and callbacks that are the same in both Kerases."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from orcalike.patches.tools import replacing
from orcalike.utils.lazy_tf import tf

MASK = "_keras_mask"
HAS_LABEL = "_orcalike_has_label"  # ours, which goes with labels as Keras's go with an output
_ANNOTATIONS = (MASK, "_keras_logits", HAS_LABEL)
MODEL_OF_CALLBACK = ("_model", "model")  # in Keras 3 and in Keras 2
FOLDERS_OF_TENSORBOARD = ("_log_write_dir", "_train_dir", "_val_dir")


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, MASK, None)


def annotations_of(tensor: Any) -> dict[str, Any]:
    """The mask and the logits that Keras attaches to an output for its loss."""
    found = {name: getattr(tensor, name, None) for name in _ANNOTATIONS}
    return {name: value for name, value in found.items() if value is not None}


def annotate(tensor: Any, annotations: dict[str, Any]) -> None:
    for name, value in annotations.items():
        setattr(tensor, name, value)


def inner_layer(layer: Any) -> Any:
    """Returns the lookup layer inside a TextVectorization, and any other layer as it is."""
    return getattr(layer, "_lookup_layer", layer)


def normalized_axes(layer: Any) -> tuple[int, ...]:
    return tuple(layer._reduce_axis)


def was_given_vocabulary(layer: Any) -> bool:
    return layer._has_input_vocabulary


def pads_to_the_longest(vectorization: Any) -> bool:
    is_open = vectorization._output_sequence_length is None and not vectorization._ragged
    return is_open and vectorization._output_mode == "int"


def profiles(tensorboard: Any) -> bool:
    return tensorboard._should_trace


def steps_logged(tensorboard: Any) -> int:
    return tensorboard._global_train_batch


def mark_as_adapted(feature_space: Any) -> None:
    feature_space._is_adapted = True


def mask_token_count(layer: Any) -> int:
    return layer._oov_start_index()


def gathering(layer: Any) -> Callable[[Any], Any]:
    call = layer.call

    def gather(inputs: Any) -> Any:
        is_plain = not layer.lora_enabled and layer.quantization_mode is None
        if not is_plain or not isinstance(inputs, tf.Tensor):
            return call(inputs)
        ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
        ids = tf.where(ids < 0, ids + layer.input_dim, ids)
        if tf.config.get_visible_devices("GPU"):  # which gives zeros where a CPU raises
            is_known = tf.reduce_all((ids >= 0) & (ids < layer.input_dim))
            message = f"An index for the Embedding {layer.name!r} is not in [0, {layer.input_dim})."
            with tf.control_dependencies([tf.debugging.Assert(is_known, [message])]):
                ids = tf.identity(ids)
        return tf.cast(tf.gather(layer.embeddings.value, ids), layer.compute_dtype)

    return gather


def embedding_weight(layer: Any, keras: Any) -> Any:
    """The table of a stock Embedding, or `None`. One of a subclass may be read in any way."""
    is_plain = type(layer) is keras.layers.Embedding and layer.built
    return layer._embeddings if is_plain and layer.quantization_mode is None else None


def forget_given_vocabulary(layer: Any) -> None:
    """Makes a lookup layer that was given its terms count as one that has learned them."""
    vars(layer).update(input_vocabulary=None, input_idf_weights=None, _has_input_vocabulary=False)


def tf_variable_of(variable: Any) -> Any:
    """Keras 3's `value` may give a tensor instead."""
    return getattr(variable, "_value", variable)


def after_each_creation(kind: type, then: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Keras has no hook that shows the layers which a creator makes."""
    initialize = vars(kind)["__init__"]

    def noting(layer: Any, *args: Any, **kwargs: Any) -> None:
        initialize(layer, *args, **kwargs)
        then(layer)

    vars(noting)["__signature__"] = inspect.signature(initialize)  # which Keras reads
    return replacing(kind, "__init__", noting)
