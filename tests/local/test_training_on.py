"""The daily job: take yesterday's model, and fit it to today's rows."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    classifier,
    estimator,
    in_row_order_2,
    regressor,
    small_regressor,
    table,
)

import orcalike
from orcalike import Estimator

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

layers = keras.layers
X, Y = classified_rows(24)
MONDAY = pd.DataFrame({"shop": list("aaab") * 6, "price": X[:, 0], "label": X[:, 1]})
TUESDAY = MONDAY.assign(shop=list("cccbbd") * 4, price=X[:, 0] * 9)


def shops(config):
    shop, price = keras.Input((1,), dtype="string", name="shop"), keras.Input((1,), name="price")
    lookup = layers.StringLookup(name="lookup", **config.get("lookup", {}))
    vector = lookup(shop)
    if lookup.output_mode == "int":
        vector = layers.Flatten()(layers.Embedding(config.get("places", 9), 2)(vector))
    buckets = layers.Flatten()(layers.Embedding(3, 2)(layers.Discretization(num_bins=3)(price)))
    joined = layers.Concatenate()([vector, buckets, layers.Normalization(name="scale")(price)])
    model = keras.Model({"shop": shop, "price": price}, layers.Dense(1)(joined))
    model.compile("sgd", "mse")
    return model


def vocabulary(est):
    return est.get_model().get_layer("lookup").get_vocabulary()[1:]


def trained_on_monday(**config):
    est = estimator(shops, config=config)
    est.fit(MONDAY, 2, verbose=0)
    return est


def assert_same_predictions(one, other):
    np.testing.assert_allclose(one["prediction"], other["prediction"], atol=1e-6)


@pytest.mark.parametrize("mode", ["int", "multi_hot", "tf_idf"])
def test_known_values_keep_their_places_and_new_ones_take_the_free(tmp_path, capsys, mode):
    options = {"output_mode": mode, "max_tokens": 9, "pad_to_max_tokens": mode != "int"}
    trained_on_monday(lookup=options).save(tmp_path / "monday.keras")
    est = Estimator.load(tmp_path / "monday.keras", num_workers=0)
    before = est.predict(MONDAY)
    est.adapt(TUESDAY)
    assert vocabulary(est) == list("abcd")
    assert_same_predictions(est.predict(MONDAY), before)
    assert "Kept the statistics that the weights were trained with" in capsys.readouterr().out
    est.fit(TUESDAY, verbose=0)

    est.adapt(TUESDAY, reset=True)
    assert vocabulary(est) == list("cbd")


def test_a_fit_says_how_many_values_the_model_does_not_know():
    est = trained_on_monday()
    est.fit(MONDAY, verbose=0)
    sorted_by_day = pd.concat([MONDAY] * 1000 + [TUESDAY] * 1000)
    with pytest.warns(orcalike.OrcalikeWarning, match=r"not know [23]\d% .*`est.adapt\(data\)`"):
        est.fit(sorted_by_day, steps_per_epoch=1, verbose=0)


def test_what_has_no_room_or_cannot_be_kept():
    with pytest.warns(orcalike.OrcalikeWarning, match="is full at `max_tokens=4`"):
        (est := trained_on_monday(lookup={"max_tokens": 4})).adapt(TUESDAY)
    assert vocabulary(est) == list("abc")
    with pytest.raises(orcalike.ModelError, match=r"would have 5 terms, but the Embedding.* 4"):
        (est := trained_on_monday(places=4)).adapt(TUESDAY)
    assert vocabulary(est) == list("ab")

    est = estimator(lambda config: small_regressor(layers.Normalization()))
    est.fit((X, Y), verbose=0)
    with pytest.raises(orcalike.ModelError, match=r"change every prediction.*`reset=True`"):
        est.adapt(X * 9)


def test_loaded_weights_never_get_another_vocabulary(tmp_path):
    source = trained_on_monday()
    source.save(tmp_path / "monday.keras")
    source.save_weights(tmp_path / "monday.weights.h5")
    (est := estimator(shops, seed=1)).load_weights(tmp_path / "monday.keras")
    assert_same_predictions(est.predict(MONDAY), source.predict(MONDAY))

    (est := estimator(shops, seed=1)).load_weights(tmp_path / "monday.weights.h5")
    with pytest.raises(orcalike.ModelError, match="`adapt` with the data that trained them"):
        est.fit(TUESDAY)
    est.adapt(MONDAY)
    assert_same_predictions(est.predict(MONDAY), source.predict(MONDAY))


def test_the_weight_column_goes_with_the_remembered_labels(tmp_path):
    rows = table(features=X, label=Y, weight=Y * 3.0)
    est, named = estimator(regressor), estimator(regressor)
    for one in (est, named):
        one.fit(rows, sample_weight_col="weight", verbose=0)
    est.save(tmp_path / "model.keras")
    est = Estimator.load(tmp_path / "model.keras", num_workers=0)
    weighted = {"sample_weight_col": "weight", "verbose": 0}
    assert_same_logs(est.fit(rows, verbose=0), named.fit(rows, **weighted))
    assert_same_logs(est.evaluate(rows, verbose=0), named.evaluate(rows, **weighted))

    plain = est.get_model().evaluate(X, Y, verbose=0, return_dict=True)
    assert_same_logs(est.evaluate(rows, label_cols="label", verbose=0), plain)
    assert_same_logs(est.evaluate(rows.drop(columns="weight"), verbose=0), plain)
    with pytest.raises(orcalike.DataError, match="pass `label_cols` to train without weights"):
        est.fit(rows.drop(columns="weight"))


def with_lora(config):
    first, second = layers.Dense(8, "tanh"), layers.Dense(3, lora_rank=2, lora_alpha=5)
    model = keras.Sequential([keras.Input((4,)), first, second, layers.Dense(1)])
    first.enable_lora(2, lora_alpha=6)
    first.bias.trainable = second.bias.trainable = False
    model.compile(keras.optimizers.Adam(0.05), "mse")
    return model


class Towers(keras.Model):
    """Its config says nothing of what is done to its layers later."""

    def __init__(self, **options):
        super().__init__(**options)
        self.base, self.middle, self.head = layers.Dense(8), layers.Dense(8), layers.Dense(1)

    def call(self, x):
        return self.head(self.middle(self.base(x)))


def partly_frozen(config):
    model = Towers()
    model(X)
    model.base.trainable = False
    model.middle.enable_lora(2)
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 5, 0.5)
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


@pytest.mark.parametrize("creator", [with_lora, partly_frozen])
@pytest.mark.parametrize("saver", ["save", "callback"])
def test_save_load_and_fit_equal_a_fit_that_never_stopped(tmp_path, creator, saver):
    est, path = estimator(creator), tmp_path / "model.keras"
    options = {"batch_size": 8, "shuffle": False, "verbose": 0}
    est.fit((X, Y), 2, callbacks=[keras.callbacks.ModelCheckpoint(path)], **options)
    if saver == "save":
        est.save(path)
    plain = keras.models.load_model(path, {"Towers": Towers}, compile=False)
    np.testing.assert_allclose(plain(X), est.predict(X), atol=1e-5)
    loaded = Estimator.load(path, custom_objects={"Towers": Towers}, num_workers=0)
    np.testing.assert_array_equal(loaded.predict(X), est.predict(X))
    assert loaded.fit((X, Y), 2, **options) == est.fit((X, Y), 2, **options)
    assert_same_weights(loaded, est, 0)


def test_what_format_version_4_stored_still_trains_on(monkeypatch):
    """The file holds `with_lora` after two epochs of this fit."""
    in_row_order_2(monkeypatch, passes=2)
    rows, options = table(features=X, label=Y, weight=Y + 1.0), {"batch_size": 8, "verbose": 0}
    loaded = Estimator.load(
        Path(__file__).parents[1] / "fixtures" / "model-v4.keras", num_workers=0
    )
    loaded.fit(rows, **options)
    (calm := estimator(with_lora)).fit(rows, 3, sample_weight_col="weight", **options)
    assert_same_weights(loaded, calm, 1e-4)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_an_adapter_that_keras_has_set_to_zero_learns_again(tmp_path, name):
    (plain := with_lora({})).fit(X, Y, verbose=0)
    (plain.save if name == "model.keras" else plain.save_weights)(tmp_path / name)
    if name == "model.keras":
        est = Estimator.load(tmp_path / name, num_workers=0)
    else:
        (est := estimator(with_lora)).load_weights(tmp_path / name)
    np.testing.assert_allclose(est.predict(X), plain(X), atol=1e-5)
    est.fit((X, Y), verbose=0)
    assert np.any(est.get_model().layers[0].lora_kernel_b)


class WithoutConfig(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01


OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(0.5),
    "averaging": lambda: keras.optimizers.SGD(0.1, use_ema=True),
    "schedule-free": lambda: keras.optimizers.ScheduleFreeAdamW(WithoutConfig()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_after_load_weights_the_optimizer_is_a_new_one_of_the_creators(tmp_path, name):
    if name == "schedule-free" and not hasattr(keras.optimizers, "ScheduleFreeAdamW"):
        pytest.skip("this Keras does not have it")

    def creator(config):
        return small_regressor(optimizer=OPTIMIZERS[name]())

    source = small_regressor(optimizer=keras.optimizers.Adam(5e-5))
    source.fit(X, Y, verbose=0)
    source.save_weights(path := tmp_path / "source.weights.h5")
    (plain := creator({})).set_weights(weights := source.get_weights())
    options = {"epochs": 2, "batch_size": 8, "shuffle": False, "verbose": 0}
    plain.optimizer.build(plain.trainable_variables)  # inside `fit`, the copies would stay zero
    plain.fit(X, Y, **options)

    est = estimator(creator)
    for _ in range(2):  # the second time, into a trained one
        est.load_weights(path)
        est.fit((X, Y), **options)
        assert_same_weights(est, plain)

    class Setting(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.set_weights(weights)

    (est := estimator(creator)).fit((X, Y), callbacks=[Setting()], **options)
    assert_same_weights(est, plain)


def test_load_refuses_a_config(tmp_path):
    estimator(regressor).save(tmp_path / "model.keras")
    with pytest.raises(orcalike.ArgumentError, match=r"`config` cannot change.*recompile"):
        Estimator.load(tmp_path / "model.keras", config={"rate": 0.5})


def test_a_fit_that_would_have_no_learning_rate(tmp_path):
    def cosine(config):
        rate = keras.optimizers.schedules.CosineDecay(0.1, 4)
        return small_regressor(optimizer=keras.optimizers.SGD(rate))

    est = estimator(cosine)
    for _ in range(2):
        est.fit((X, Y), 1, 8, verbose=0)
    est.save(tmp_path / "model.keras")
    est = Estimator.load(tmp_path / "model.keras", num_workers=0)
    with pytest.raises(
        orcalike.ModelError, match=r"6 steps, and its schedule has ended.*recompile"
    ):
        est.fit((X, Y))
    est.recompile(lambda model, config: model.compile("sgd", "mse"))
    est.fit((X, Y), verbose=0)

    to_zero = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * (1 - epoch))
    for _ in range(2):
        est.fit((X, Y), 2, callbacks=[to_zero], verbose=0)
    with pytest.raises(orcalike.ModelError, match="an earlier fit has left it so"):
        est.fit((X, Y))

    on_purpose = estimator(regressor, config={"rate": 0.0})
    assert on_purpose.fit((X, Y), verbose=0).epoch == on_purpose.fit((X, Y), verbose=0).epoch


def test_balancing_a_day_that_lacks_a_class():
    rows = table(features=X, label=np.array(["x", "y", "z"])[Y % 2])
    with pytest.raises(orcalike.DataError, match="have none of 'z'"):
        estimator(classifier, classes=list("xyz")).fit(rows, class_weight="balanced")
    with pytest.raises(orcalike.DataError, match="have none of 2"):
        estimator(classifier).fit((X, Y % 2), class_weight="balanced")
    with pytest.raises(orcalike.DataError, match="have none of 1"):
        estimator(regressor).fit((X, Y * 0), class_weight="balanced")
