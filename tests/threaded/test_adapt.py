"""`adapt` gives what Keras's own gives on all rows in one process."""

import keras
import numpy as np
import pandas as pd
import pytest
from adaptable import TABLE
from support import assert_same_weights, batches_of, estimator

import orcalike

pytestmark = pytest.mark.low_priority

layers = keras.layers


def scaled(config):
    model = keras.Sequential([keras.Input((2,)), layers.Normalization(), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_fit_adapts_an_empty_layer_once_and_says_so(capsys):
    x, y = np.stack(TABLE["pair"])[:90], TABLE["label"].to_numpy()[:90]
    est, by_hand = estimator(scaled), estimator(scaled)
    by_hand.adapt(x)
    for one in (est, by_hand):
        one.fit((x, y))
        one.fit((x * 1.0001, y))
    assert capsys.readouterr().out.count("Adapted 1 empty layer to `data`: 'normalization'\n") == 1
    assert_same_weights(est, by_hand, 0)


def test_a_subclassed_model_and_a_creator_cut_short():
    class Scorer(keras.Model):
        def __init__(self):
            super().__init__()
            self.ids, self.scale = layers.IntegerLookup(), layers.Normalization(axis=None)
            self.ids.trainable = False  # so it is adapted only while it is empty
            self.last = layers.Dense(1)

        def call(self, x):
            return self.last(self.scale(keras.ops.cast(self.ids(x * 2), "float32")))

    def creator(config):
        model = Scorer()
        model.compile("sgd", "mse")
        return model

    codes = TABLE[["code"]].to_numpy()
    est, plain = estimator(creator, 3), layers.IntegerLookup()
    est.adapt(lambda config, size: batches_of(codes)(config, size).repeat(), max_rows=77)
    plain.adapt(codes[:77] * 2)
    assert est.get_model().ids.get_vocabulary() == plain.get_vocabulary()
    np.testing.assert_allclose(est.get_model().scale.mean, np.mean(plain(codes[:77] * 2)), 1e-6)


def with_lookup(after, **options):
    def creator(config):
        lookup, site = layers.StringLookup(**options), keras.Input((), dtype="string", name="site")
        model = keras.Model(site, layers.Dense(1)(after(lookup, lookup(site))))
        model.compile("sgd", "mse")
        return model

    return creator


def test_terms_that_a_text_file_cannot_hold_are_saved(tmp_path):
    table = pd.DataFrame({"site": ["two\nlines", "two\nlines", "a", "a", "a", "x\r", ""]})
    est = estimator(with_lookup(lambda _, x: layers.Embedding(9, 2)(x)))
    est.adapt(table)
    est.save(tmp_path / "model.keras")
    (lookup,) = keras.models.load_model(tmp_path / "model.keras").layers[1:2]
    assert lookup.get_vocabulary() == ["[UNK]", "a", "two\nlines", "x\r", ""]


def test_a_size_that_the_next_layer_needs_shows_max_tokens():
    table = TABLE.assign(site=TABLE["site"].str[:2])
    est = estimator(with_lookup(lambda own, x: layers.Embedding(own.vocabulary_size(), 2)(x)))
    with pytest.raises(
        orcalike.ModelError, match=r"room for 1.*`max_tokens=11` and `input_dim=11`"
    ):
        est.fit(table)
    with pytest.raises(orcalike.ModelError, match=r"is still empty. Call `adapt` or `fit`"):
        est.predict(table)
    with pytest.raises(orcalike.ModelError, match="`max_tokens=50, pad_to_max_tokens=True`"):
        estimator(with_lookup(lambda _, x: x, output_mode="one_hot", max_tokens=50)).fit(table)
    fixed = with_lookup(lambda _, x: layers.Embedding(2, 2)(x), vocabulary=["s1"])
    with pytest.raises(orcalike.ModelError, match="no layer that can be adapted"):
        estimator(fixed).adapt(table)
