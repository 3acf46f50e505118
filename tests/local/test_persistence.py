"""State carries on across fits, `save` and `load`."""

import json
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
from support import (
    assert_same_weights,
    classified_rows,
    classifier,
    estimator,
)

import orcalike
from orcalike import Estimator

pytestmark = pytest.mark.low_priority

X, Y = classified_rows(40)


def test_a_sequential_model_without_an_input_remembers_columns_and_padding(tmp_path):
    def creator(config):
        layers = [keras.layers.Embedding(9, 2), keras.layers.GlobalAveragePooling1D()]
        model = keras.Sequential([*layers, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    table = pd.DataFrame({"words": [[1], [2, 3], [4, 5, 6, 7]], "label": [0.0, 1.0, 2.0]})
    est = estimator(creator)
    est.fit(table, feature_cols="words", verbose=0)
    est.save(tmp_path / "model.keras")

    # The model has no mask, so a row alone must be padded as it was in training.
    alone = Estimator.load(tmp_path / "model.keras").predict(table[:1])["prediction"]
    np.testing.assert_allclose(alone, est.get_model()(np.array([[1, 0, 0, 0]]))[0], atol=1e-6)


def test_changing_the_copy_from_get_model_changes_nothing():
    est = estimator(classifier)
    copy = est.get_model()
    copy.set_weights([np.zeros_like(weight) for weight in copy.get_weights()])
    assert np.abs(est.get_model().get_weights()[0]).sum() > 0


def test_files_that_cannot_be_loaded(tmp_path):
    path = tmp_path / "model.keras"
    with pytest.raises(orcalike.StorageError, match=r"Cannot read .*model\.keras"):
        Estimator.load(path)
    with pytest.raises(orcalike.ArgumentError, match=r"must end in '\.keras'"):
        estimator(classifier).save(tmp_path / "model.h5")

    plain = classifier({})
    plain.save(path)
    assert_same_weights(Estimator.load(path), plain, 0)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("orcalike.json", json.dumps({"format_version": 99}))
    with pytest.raises(orcalike.ModelError, match=r"format version 99.*Upgrade"):
        Estimator.load(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(orcalike.ModelError, match="damaged"):
        Estimator.load(path)


def test_weights_in_a_directory_that_is_named_like_a_secret(tmp_path):
    saved, est = estimator(classifier, seed=1), estimator(classifier, seed=2)
    saved.save(path := tmp_path / "secretary=1" / "model.keras")
    est.load_weights(path)
    assert_same_weights(est, saved, 0)
