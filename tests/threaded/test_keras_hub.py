"""A KerasHub task gets its preprocessor, as in its own `fit`, `evaluate` and `predict`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_like_keras, assert_same_logs, estimator, plain_twin, table

import orcalike

pytestmark = [
    pytest.mark.slow,
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

WORDS = ["good", "bad", "film", "very"]
RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(WORDS, 1 + n % 4)) for n in range(18)]
LABELS = np.array(["good" in text for text in TEXTS], "i8")
PLAIN = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


def text_model(config):
    from keras_hub import models

    tokenizer = models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    backbone = models.BertBackbone(9, 1, 2, 4, 8, dropout=0.0, max_sequence_length=8)
    if config.get("masked"):
        model = models.BertMaskedLM(
            backbone,
            models.BertMaskedLMPreprocessor(
                tokenizer, 8, mask_selection_rate=0.5, mask_selection_length=3
            ),
        )
    else:
        preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
        model = models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)
    model.compile(keras.optimizers.SGD(0.1))
    return model


def served(est, folder, **columns):
    est.export(folder)
    return tf.saved_model.load(folder).signatures["serving_default"](**columns)["prediction"]


def test_raw_text_in_fit_evaluate_predict_save_and_export(tmp_path):
    est, rows = estimator(text_model, 3), table(text=TEXTS, label=LABELS)
    plain = plain_twin(est, text_model)
    history = est.fit(rows, feature_cols="text", **PLAIN)

    assert_same_logs(history, plain.fit(TEXTS, LABELS, **PLAIN).history)
    assert_same_logs(est.evaluate(rows), plain.evaluate(TEXTS, LABELS, 8, return_dict=True))
    est.save(tmp_path / "m.keras")
    for found in (
        np.stack(est.predict(rows)["prediction"]),
        np.stack(orcalike.Estimator.load(tmp_path / "m.keras").predict(rows)["prediction"]),
        served(est, tmp_path / "served", text=tf.constant(TEXTS)),
    ):
        np.testing.assert_allclose(found, plain.predict(TEXTS, verbose=0), atol=1e-5)


def test_tokens_go_past_the_tokenizer_and_a_language_model_needs_no_labels():
    est = estimator(text_model)
    plain = plain_twin(est, text_model)
    tokens = table(**{name: np.array(x) for name, x in plain.preprocessor(TEXTS).items()})
    found = np.stack(est.predict(tokens)["prediction"])
    np.testing.assert_allclose(found, plain.predict(TEXTS, verbose=0), atol=1e-5)

    masked = (estimator(text_model, workers, config={"masked": True}) for workers in (1, 2))
    one, two = (est.fit(table(features=TEXTS), 8, 9, verbose=0) for est in masked)
    assert_same_logs(two, one)
    assert two["loss"][-1] < two["loss"][0]


def test_images_of_any_size_are_resized_and_scaled(tmp_path):
    def creator(config):
        from keras_hub import layers, models

        converter = layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255, offset=-0.5)
        pixels = keras.Input((None, None, 3))
        backbone = models.Backbone(inputs=pixels, outputs=keras.layers.Conv2D(2, 3)(pixels))
        preprocessor = models.ResNetImageClassifierPreprocessor(converter)
        model = models.ImageClassifier(backbone, 2, preprocessor)
        model.compile(keras.optimizers.SGD(0.5))
        return model

    images = RANDOM.integers(256, size=(18, 12, 10, 3)).astype("f4")
    est, plain = assert_like_keras(creator, (images, LABELS), 2)
    for given in (images, images[:, :9]):
        np.testing.assert_allclose(est.predict(given), plain.predict(given, verbose=0), atol=1e-5)
    found = served(est, tmp_path, input=images)
    np.testing.assert_allclose(found, plain.predict(images, verbose=0), atol=1e-5)
