"""The preprocessor of a KerasHub task, which its own `fit` and `predict` apply outside the step."""

from typing import Any

from orcalike.embeddings.access import without_learning
from orcalike.model.running.stateful import stateful_rows, with_known_rows
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import leaves


def has_preprocessor(model: Model) -> bool:
    method = getattr(type(model), "preprocess_samples", None)
    is_users = method is not None and not method.__module__.startswith("keras_hub.")
    return is_users or (method is not None and getattr(model, "preprocessor", None) is not None)


def tokenizes(model: Model) -> bool:
    preprocessor = getattr(model, "preprocessor", None)
    return has_preprocessor(model) and getattr(preprocessor, "tokenizer", None) is not None


def is_preprocessed(model: Model, x: Any) -> bool:
    """Tokens go past a tokenizer as they are. `x` holds tensors or their specs."""
    has_text = any(tensor.dtype == tf.string for tensor in leaves(x))
    return has_preprocessor(model) and (has_text or not tokenizes(model))


def preprocessed(model: Model, batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """Takes and returns `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
    x, *others = batch
    if not is_preprocessed(model, x):
        return batch
    # KerasHub takes several segments of text as a tuple, and would stack those of a list.
    result = model.preprocess_samples(tuple(x) if isinstance(x, list) else x, *others)
    return result if isinstance(result, tuple) else (result,)


def makes_labels(model: Model, x: Any) -> bool:
    """As a language model's does, from the text. `x` holds specs."""
    traced = tf.function(lambda x: preprocessed(model, (x,)), autograph=False)
    return len(traced.get_concrete_function(x).structured_outputs) > 1


def forward(model: Model, x: Any) -> Any:
    """Computes what the model's own `predict` would."""
    x = with_known_rows(stateful_rows(model), x)
    with without_learning():
        return model.predict_step(preprocessed(model, (x,))[:1])
