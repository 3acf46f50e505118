"""Every layer that is random or keeps statistics gives plain Keras's weights on any shares."""

import random

import keras
import numpy as np
import pytest
import tf_keras
from layer_survey import model_with, surveyed
from support import SEED, assert_same_weights, estimator, plain_twin

from orcalike.model.building.seeding import derive_seed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

RANKS = (1, 2, 3, 5)
ON_ALL_GROUPS = ("Dropout", "BatchNormalization")
LAYERS = [(package, name) for package in (keras, tf_keras) for name in surveyed(package)]


@pytest.fixture
def package(request, monkeypatch):
    if request.param is tf_keras:
        monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
        monkeypatch.setattr(tf_keras.src.backend, "_USE_GENERATOR_FOR_RNG", True)
    return request.param


def test_the_survey_finds_layers_of_every_sort():
    expected = {"SpatialDropout2D", "GRUCell", "MultiHeadAttention", "RandomFlip", "GaussianNoise"}
    assert expected | {"BatchNormalization"} <= set(surveyed(tf_keras))
    assert expected | {"BatchNormalization", "EinsumDense", "MixUp"} <= set(surveyed(keras))
    assert "Conv2D" not in surveyed(keras)


def cases():
    """Tracing takes a second for each rank, so three of a layer's four groups are soak tests."""
    for package, name in LAYERS:
        usual = random.Random(f"{SEED} {name}").choice(RANKS[1:]) if package is keras else 2
        for ranks in RANKS:
            marks = [] if ranks == usual or name in ON_ALL_GROUPS else [pytest.mark.soak]
            label = f"{package.__name__}.{name}-{ranks}"
            yield pytest.param(package, name, ranks, marks=marks, id=label)


@pytest.mark.parametrize(("package", "name", "ranks"), list(cases()), indirect=["package"])
def test_it_gives_the_weights_of_plain_keras(package, name, ranks):
    generator = np.random.default_rng([SEED, ranks, *name.encode()])
    batch_size = int(generator.choice([7, 11]))  # which no group divides evenly
    x = generator.normal(size=(batch_size + generator.integers(2, 5), 4)).astype("f4")
    options = {"batch_size": batch_size, "epochs": 2, "shuffle": False, "verbose": 0}

    def creator(config):
        return model_with(package, name)

    with estimator(creator, ranks) as est:
        plain = plain_twin(est, creator)
        random.seed(derive_seed(SEED, True))  # from which AugMix chooses while it is traced
        plain.fit(x, x[:, :1], **options)
        est.fit((x, x[:, :1]), **options)
        assert_same_weights(est, plain)
