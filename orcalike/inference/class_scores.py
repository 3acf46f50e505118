"""A classifier's output as Spark ML's raw predictions and probabilities."""

import numpy as np

from orcalike.errors import ModelError

_SMALLEST = np.finfo(np.float32).smallest_subnormal
_TOLERANCE = 0.02  # which bfloat16 needs


def class_scores(outputs: np.ndarray, *, are_logits: bool) -> tuple[np.ndarray, np.ndarray]:
    """Both have a column for each class.

    Spark ranks rows by one class's raw value, so it must rise with that class's probability, as
    one logit of several does not. It is the log-odds for two classes, and else the logarithm.
    """
    if outputs.shape[1] == 1:
        outputs = np.hstack([np.zeros_like(outputs) if are_logits else 1 - outputs, outputs])
    if not are_logits:
        _check_are_probabilities(outputs)
        outputs = np.log(np.maximum(outputs, _SMALLEST, dtype=np.float64))
    if not np.isfinite(outputs).all():
        raise ModelError("The model's output is NaN or infinite for some row. Scale its features.")
    logs = outputs - np.logaddexp.reduce(outputs, axis=1, keepdims=True)
    return outputs - outputs[:, ::-1] if outputs.shape[1] == 2 else logs, np.exp(logs)


def _check_are_probabilities(outputs: np.ndarray) -> None:
    is_wrong = (outputs.min(axis=1) < -1e-6) | (abs(outputs.sum(axis=1) - 1) > _TOLERANCE)
    for row in outputs[is_wrong][:1]:
        raise ModelError(
            f"The model's scores for the classes, {row[:10].round(3).tolist()}, are no "
            "probabilities. End it with a softmax, or with a sigmoid for one unit, or give its "
            "loss `from_logits=True`."
        )
