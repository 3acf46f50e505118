"""What the installed Keras must do, and what happens on one that does not."""

import re
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from support import estimator, regressor

import orcalike
from orcalike.model.files.archive import ArchiveCreator
from orcalike.model.files.later_keras import without_later_defaults
from orcalike.patches.keras import keras3
from orcalike.patches.keras import names as keras_names

pytestmark = pytest.mark.low_priority

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = np.random.default_rng(0).integers(1, 9, size=(12, 5))
PADDED = np.where(np.arange(5) < np.arange(12)[:, None] % 5 + 1, TOKENS, 0)
LOSS_UNDER_3_16 = 1.0888592


def tagger(config):
    layers = [
        keras.layers.Embedding(9, 4, mask_zero=True),
        keras.layers.LSTM(4, return_sequences=True),
        keras.layers.Dense(3, "softmax"),
    ]
    model = keras.Sequential([keras.Input((5,), dtype="int64"), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def with_arguments_of_later_keras(config):
    tokens = keras.Input((5,), dtype="int64")
    x = keras.layers.Embedding(9, 4)(keras.layers.IntegerLookup(vocabulary=[*range(1, 9)])(tokens))
    x = keras.layers.MultiHeadAttention(2, 2)(x, x)
    x = keras.layers.GroupQueryAttention(2, 2, 1)(x, x)
    x = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization()(keras.layers.GRU(4)(x)))
    model = keras.Model(tokens, keras.layers.Dense(3, "softmax")(x))
    loss = keras.losses.SparseCategoricalCrossentropy()
    model.compile("adam", loss, metrics=[keras.metrics.SparseCategoricalCrossentropy()])
    return model


def test_a_masked_lstms_loss_leaves_out_its_padding():
    est, tags = estimator(tagger), PADDED % 3
    chances = np.take_along_axis(est.predict(PADDED), tags[..., None], axis=-1)[..., 0]
    expected = -np.log(chances[PADDED != 0]).mean()
    other_padding = np.where(PADDED != 0, tags, 2)
    assert est.evaluate((PADDED, tags), 12)["loss"] == pytest.approx(expected, rel=1e-5)
    history = est.fit((PADDED, other_padding), 1, 12, verbose=0)
    assert history["loss"] == pytest.approx([expected], rel=1e-5)


def test_the_keras_that_drops_masks_is_refused(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.16.0")
    with pytest.raises(orcalike.ModelError, match="may learn from its padding"):
        estimator(tagger).get_model()


def test_what_a_release_stored_under_keras_3_16_still_opens(tmp_path):
    """Both files hold the model above after `fit((TOKENS, TOKENS[:, 0] % 3), 2, 4)`."""
    loaded = orcalike.Estimator.load(FIXTURES / "model-keras-3.16.keras", num_workers=0)
    shutil.copy(FIXTURES / "checkpoint-keras-3.16.npz", tmp_path / "checkpoint-000001.npz")
    resumed = estimator(with_arguments_of_later_keras, model_dir=tmp_path, seed=None)
    data = TOKENS, TOKENS[:, 0] % 3
    assert resumed.fit(data, 2, 4, resume=True, verbose=0).epoch == [0, 1]
    for est in (loaded, resumed):
        assert est.evaluate(data, 4)["loss"] == pytest.approx(LOSS_UNDER_3_16, rel=1e-5)
        assert int(est.get_model().optimizer.iterations) == 6
    slots = (est.get_model().optimizer.variables for est in (loaded, resumed))
    for one, other in zip(*slots, strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


def test_a_later_argument_that_was_used_is_never_dropped():
    def loss(smoothing):
        config = {"label_smoothing": smoothing}
        return {"module": "keras.losses", "class_name": "MeanSquaredError", "config": config}

    assert without_later_defaults([loss(0.0), loss(0.1)]) == [loss(0) | {"config": {}}, loss(0.1)]
    own = loss(0.0) | {"module": "my_losses"}
    assert without_later_defaults(own) == own


def test_a_model_that_needs_a_later_keras_says_so(monkeypatch):
    monkeypatch.setattr("orcalike.model.files.later_keras._DEFAULTS", {})
    content = (FIXTURES / "model-keras-3.16.keras").read_bytes()
    with pytest.raises(orcalike.ModelError, match=r"may need Keras 3\.16\.0, which saved it"):
        ArchiveCreator(content, "model.keras", {}, True)(None)


def test_a_private_name_that_has_gone_is_named_before_training(monkeypatch):
    keras_names.check_keras_names.cache_clear()
    monkeypatch.setitem(keras_names.PRIVATE_NAMES["keras"], ":layers.Dense", "_kernel _gone")
    with pytest.raises(orcalike.ModelError, match=r"`keras\.layers\.Dense\._gone`, which keras 3"):
        estimator(regressor).fit((np.ones((2, 4)), np.ones(2)))


def test_every_private_name_of_keras_that_is_used_is_checked():
    source = "".join(map(Path.read_text, Path(keras3.__file__).parent.glob("[kl]*.py")))
    used = set(re.findall(r"""(?:\w\.|, ")(_[a-zA-Z]\w+)""", source))
    tables = keras_names.PRIVATE_NAMES.values()
    assert "_flatten_layers" in used
    assert used <= {name for table in tables for names in table.values() for name in names.split()}
