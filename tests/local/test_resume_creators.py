"""A finished fit stands for a new call only if its data creators still give the same rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_same_weights, classified_rows, estimator, small_regressor

import orcalike
from orcalike.data.batches.creators.readings import fingerprints_of

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

X, _ = classified_rows(30)
Y = X[:, :1]
OTHER_ROWS = "is finished, but the creator passed as `{}` now gives other rows"


def creator(config):
    return small_regressor(keras.layers.Dense(2))


def shuffled(config, batch_size):
    rows = np.load(config["train"])
    dataset = tf.data.Dataset.from_tensor_slices((rows["x"], rows["y"]))
    return dataset.shuffle(100).batch(batch_size)


def generated(config, batch_size):
    rows = np.load(config["train"])
    for start in range(0, len(rows["x"]), batch_size):
        yield rows["x"][start : start + batch_size], rows["y"][start : start + batch_size]


def endless(config, batch_size):
    return shuffled(config, batch_size).repeat()


def augmented(config, batch_size):
    for x, y in generated(config, batch_size):
        yield x + np.random.default_rng().normal(size=x.shape).astype("float32"), y


def held_out(config, batch_size):
    return generated({"train": config["validation"]}, batch_size)


class Job:
    """A program that is run again and again, while its files change."""

    def __init__(self, folder):
        self.folder = folder
        self.write("train", X[:20], Y[:20])
        self.write("validation", X[20:], Y[20:])

    def write(self, name, x, y):
        np.savez(self.folder / name, x=x, y=y)

    def start(self, workers=None):
        self.est = estimator(creator, workers, model_dir=self.folder / "model")
        return self

    def fit(self, data, epochs=2, **options):
        files = {name: str(self.folder / f"{name}.npz") for name in ("train", "validation")}
        options = {"resume": True, "verbose": 0, "data_config": files, **options}
        return self.est.fit(data, epochs, 5, **options)

    @property
    def steps(self):
        return int(self.est.get_model().optimizer.iterations)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def interrupt(epoch, logs):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("data", "options"), [(shuffled, {}), (generated, {}), (endless, {"steps_per_epoch": 6})]
)
def test_the_same_rows_return_the_history_and_any_change_is_refused(job, data, options):
    history = job.start().fit(data, **options)
    trained = job.est
    assert job.start().fit(data, **options) == history
    assert_same_weights(job.est, trained, 0)

    one_label = Y[:20].copy()
    one_label[-1] += 1
    changes = [(X[:20], one_label), (X[:20] * 2, Y[:20]), (X[:25], Y[:25]), (X[:15], Y[:15])]
    for x, y in changes:
        job.write("train", x, y)
        with pytest.raises(orcalike.ModelError, match=OTHER_ROWS.format("data")):
            job.start().fit(data, **options)
        assert job.steps == 0
    assert job.fit(data, resume="force", **options) == history


def test_new_validation_files_are_refused(job):
    history = job.start().fit(shuffled, validation_data=held_out)
    assert job.start().fit(shuffled, validation_data=held_out) == history
    job.write("validation", X[20:], -Y[20:])
    with pytest.raises(orcalike.ModelError, match=OTHER_ROWS.format("validation_data")):
        job.start().fit(shuffled, validation_data=held_out)


def test_numpys_own_stream_is_seeded_alike_for_the_second_reading(job):
    def noisy(config, batch_size):
        for x, y in generated(config, batch_size // 2):
            yield x + np.random.normal(size=x.shape).astype("float32"), y

    history = job.start().fit(noisy, validation_data=held_out)
    assert job.start().fit(noisy, validation_data=held_out) == history


def test_random_features_leave_the_labels_to_compare(job):
    history = job.start().fit(augmented)
    with pytest.warns(orcalike.OrcalikeWarning, match="labels are the same, but its features are"):
        assert job.start().fit(augmented) == history
    job.write("train", X[:20], -Y[:20])
    with pytest.raises(orcalike.ModelError, match=OTHER_ROWS.format("data")):
        job.start().fit(augmented)


def test_a_fit_that_was_resumed_is_compared_with_the_rows_that_it_ended_on(job):
    with pytest.raises(KeyboardInterrupt):
        job.start().fit(shuffled, 3, on_epoch=interrupt)
    job.write("train", X[:25], Y[:25])
    history = job.start().fit(shuffled, 3)
    assert job.steps == 4 + 5 + 5
    for _ in range(2):
        assert job.start().fit(shuffled, 3) == history


def test_the_first_of_two_fits_is_compared_too(job):
    history = job.start().fit(shuffled)
    with pytest.raises(KeyboardInterrupt):
        job.fit(generated, on_epoch=interrupt)
    with pytest.warns(orcalike.OrcalikeWarning, match="finished before the restart"):
        assert job.start().fit(shuffled) == history
    job.write("train", X[:20], -Y[:20])
    with pytest.raises(orcalike.ModelError, match=OTHER_ROWS.format("data")):
        job.start().fit(shuffled)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda: tf.ragged.constant([[1], [2, 3]]), lambda: tf.ragged.constant([[1, 2], [3]])),
        (lambda: tf.sparse.from_dense([[0, 1]]), lambda: tf.sparse.from_dense([[1, 0]])),
        (lambda: tf.constant(["ab", "c"]), lambda: tf.constant(["a", "bc"])),
        (lambda: tf.constant([True]), lambda: tf.constant([False])),
        (lambda: tf.ragged.constant([[], []]), lambda: tf.ragged.constant([[]])),
        (lambda: tf.zeros([0], tf.string), lambda: tf.constant(["a"])),
    ],
)
def test_every_kind_of_tensor_has_a_fingerprint(one, other):
    def of(make):
        return fingerprints_of(({"x": make()}, None)).numpy().tobytes()

    for _ in range(20):
        assert of(one) == of(one) != of(other)
