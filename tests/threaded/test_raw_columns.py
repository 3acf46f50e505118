"""Class names and missing values that do not fit the data."""

import keras
import numpy as np
import pandas as pd
import pytest
from support import (
    classified_rows,
    estimator,
    smooth_classifier,
)

import orcalike

layers = keras.layers
X, Y = classified_rows(40)
NAMES = ["spam", "ham", "eggs"]
FIT = {"epochs": 2, "batch_size": 16, "verbose": 0}


def test_mistakes_with_classes_and_fills_name_the_values():
    table = pd.DataFrame({"features": list(X), "label": np.array(NAMES)[Y]})
    data, argument = orcalike.DataError, orcalike.ArgumentError
    for options, fit_options, kind, message in [
        ({}, {}, data, r"`classes=\[...\]`.* 40 rows hold the values 'eggs', 'ham', 'spam'"),
        ({"classes": ["spam", "Ham", "x"]}, {}, data, "the values 'eggs', 'ham', but `classes`"),
        ({"classes": NAMES[:2]}, {}, orcalike.ModelError, "2 names.*End the model with 2 units"),
        ({"classes": set(NAMES)}, {}, argument, "must be a list of two or more"),
        ({"classes": NAMES}, {"class_weight": {"Ham": 2}}, argument, "has the key 'Ham'"),
        ({"fill_nulls": {"feature": 0}}, {}, data, "`fill_nulls` does not exist. Did you mean"),
        ({"fill_nulls": {"features": ""}}, {}, argument, "Give it a number"),
    ]:
        with pytest.raises(kind, match=message):
            estimator(smooth_classifier, **options).fit(table, **fit_options)
