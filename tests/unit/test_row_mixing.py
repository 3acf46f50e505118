"""Which losses and metrics are computed on the whole batch."""

import keras
import pytest
import tensorflow as tf

from orcalike.patches.keras.api import KERAS_3
from orcalike.step.row_mixing import metrics_mix_rows, what_losses_need

PREDICTED, CLASSES, WEIGHTS = tf.ones((2, 5, 3)), tf.ones((2, 5), tf.int64), tf.ones((2, 5))


def compiled(loss="mse", metrics=None):
    model = keras.Sequential([keras.layers.Identity()])
    model.compile("sgd", loss, metrics=metrics)
    return model


def needs(loss, weights=None):
    labels = CLASSES if "sparse" in str(loss).lower() else PREDICTED
    arguments = (labels, PREDICTED, weights), {}
    return what_losses_need(KERAS_3, compiled(loss)._compile_loss, arguments)


class OwnCall(keras.losses.Loss):
    def __call__(self, y_true, y_pred, sample_weight=None):
        return tf.reduce_sum(y_true - y_pred)


def mean_error(t, p):
    return tf.reduce_mean(tf.abs(t - p))


@pytest.mark.parametrize(
    "loss",
    [
        *"mse mae mape msle huber log_cosh categorical_hinge poisson kld".split(),  # noqa: SIM905
        *(f"{kind}_crossentropy" for kind in ("binary", "categorical", "sparse_categorical")),
        "binary_focal_crossentropy",
        "cosine_similarity",
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum"),
        keras.losses.Dice(axis=(1, 2)),
        lambda t, p: tf.maximum(0.9 * (t - p), -0.1 * (t - p)),
        lambda t, p: -mean_error(t, p) / 2 + 0.1 * mean_error(t, t * p),
    ],
)
def test_plain_means_and_sums_stay_on_their_worker(loss):
    assert needs(loss) == "nothing"


@pytest.mark.parametrize(
    "loss",
    [
        "dice",
        "hinge",  # which asks whether all labels are 0 or 1
        OwnCall(),
        lambda t, p: tf.sqrt(mean_error(t, p)),
        lambda t, p: mean_error(t, p) * mean_error(t, p),
        lambda t, p: tf.reduce_mean(tf.boolean_mask(p, t >= 0)),  # until a label is missing
        lambda t, p: tf.abs(t - p) / tf.reduce_mean(t),
        lambda t, p: tf.cumsum(p) * t,
        lambda t, p: tf.nn.softmax(p[:, 0, 0]),
        lambda t, p: tf.reduce_sum(p[:, 0] @ tf.transpose(t[:, 0]), axis=1),
        lambda t, p: tf.constant(float(p.numpy().mean())),
    ],
)
def test_those_that_mix_rows_get_all_outputs(loss):
    assert needs(loss) == "outputs"


def test_weights_masks_and_other_reductions_need_only_the_value_of_each_row():
    assert needs("mse", WEIGHTS) == "nothing"
    assert needs(mean_error, WEIGHTS) == "outputs"
    assert needs(keras.losses.Huber(reduction="mean_with_sample_weight"), WEIGHTS) == "values"
    assert needs(keras.losses.Huber(reduction=None)) == "values"
    assert needs(keras.losses.SparseCategoricalCrossentropy(ignore_class=0)) == "values"


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        (["accuracy", "mae", "top_k_categorical_accuracy", "precision", "auc"], False),
        ([lambda t, p: tf.abs(t - p)], False),
        (["mae", mean_error], True),
        ([keras.losses.Huber()], True),
    ],
)
def test_metrics(metrics, expected):
    container = compiled(metrics=metrics)._compile_metrics
    arguments = (PREDICTED, PREDICTED), {}
    assert metrics_mix_rows(KERAS_3, container, container.update_state, arguments) == expected
