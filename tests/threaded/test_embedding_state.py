"""Tables through failures, restarts and callbacks, and what commits and checkpoints hold."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from recommenders import (
    VOCABULARIES,
    Recommender,
    assert_same_tables,
    assert_same_vectors,
    clicks,
    raw,
    vectors_of,
)
from support import assert_same_logs, estimator

import orcalike
from orcalike.embeddings import plain as plain_tables
from orcalike.embeddings.dynamic import dynamic_tables
from orcalike.state import changes, parcels, transport
from orcalike.worker import scans
from threaded.faults import fault, snapshot_each_step

DATA = clicks(30)
OPTIONS = {"batch_size": 5, "shuffle": False, "verbose": 0}
both_kinds = pytest.mark.parametrize("is_dynamic", [False, True], ids=["plain", "dynamic"])


@pytest.fixture(autouse=True)
def all_tables_go_by_rows(monkeypatch):
    monkeypatch.setattr(plain_tables, "SMALL_TABLE", 0)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(transport, "LARGE_BYTES", 0)
    monkeypatch.setattr(parcels, "CHUNK_BYTES", 200)


def tables(est):
    return {name: vectors_of(est, name) for name in VOCABULARIES}


@both_kinds
def test_a_killed_worker_changes_no_bit(is_dynamic, monkeypatch, tmp_path, capsys):
    """With two steps to an epoch, the driver has segments, and the snapshot has more rows."""

    class Start(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.set_weights(first)  # which the survivor and the new worker must not repeat

    creator, data = Recommender(is_dynamic, min_count=3), raw(DATA) if is_dynamic else DATA
    estimator(creator).save(path := tmp_path / "start.keras")
    calm, est = (orcalike.Estimator.load(path, num_workers=2) for _ in range(2))
    first = calm.get_model().get_weights()
    options = {"epochs": 5, "steps_per_epoch": 2, **OPTIONS}
    idle = fault("on_train_batch_end", -1, None)  # a batch hook decides where sums are rounded
    expected = calm.fit(data, callbacks=[Start(), idle], **options)
    snapshot_each_step(monkeypatch)
    killer = fault("on_train_batch_end", 6, tmp_path / "mark")
    assert est.fit(data, callbacks=[Start(), killer], **options) == expected
    assert "resuming from step 1 of epoch 3" in "".join(capsys.readouterr())
    assert tables(est) == tables(calm)


@pytest.mark.low_priority
@both_kinds
def test_a_fit_resumes_on_other_workers_from_checkpoints_of_changed_rows(
    is_dynamic, as_if_large, tmp_path
):
    creator, data = Recommender(is_dynamic), raw(DATA) if is_dynamic else DATA
    options = {"steps_per_epoch": 1, "resume": True, **OPTIONS}
    for workers, epochs in ((3, 4), (2, 9), (0, 12)):
        est = estimator(creator, workers, model_dir=tmp_path)
        est.fit(data, epochs, **options)
    plain = Recommender(is_dynamic=False)()
    plain.fit(*DATA, epochs=2, **OPTIONS)
    assert_same_tables(est, plain, DATA, is_dynamic=is_dynamic)


@pytest.mark.low_priority
def test_each_worker_holds_its_own_ids_alone_and_the_driver_none(as_if_large, tmp_path):
    class Note(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            (rows,) = dynamic_tables(self.model)[0].rows.all_rows()
            np.save(tmp_path / str(orcalike.worker_context().rank), rows.ids.to_numpy())

    est = estimator(Recommender(), 3)
    est.fit(raw(DATA), callbacks=[Note()], **OPTIONS)
    shards = [np.load(tmp_path / f"{rank}.npy") for rank in range(3)]
    assert min(map(len, shards)) > 0
    name = dynamic_tables(est._store.model)[0].name
    assert len(np.concatenate(shards)) == len(set(np.concatenate(shards)))
    assert len(np.concatenate(shards)) == len(vectors_of(est, name))
    assert [len(table.rows) for table in dynamic_tables(est._store.model)] == [0, 0]


@pytest.mark.low_priority
@both_kinds
def test_callbacks_save_restore_and_predict_with_the_whole_table(is_dynamic, tmp_path):
    def callbacks(name):
        class Peek(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                logs["peek"] = float(self.model.predict_on_batch(own[name][0]).sum())

        stop = keras.callbacks.EarlyStopping("loss", 0, 1, mode="max", restore_best_weights=True)
        return [Peek(), stop, keras.callbacks.ModelCheckpoint(tmp_path / f"{name}.keras")]

    own = {"ours": raw(DATA) if is_dynamic else DATA, "plain": DATA}
    est, plain = estimator(Recommender(is_dynamic)), Recommender(is_dynamic=False)()
    for _ in range(2):  # the second fit goes on from the best rows, with the last slots
        history = est.fit(own["ours"], 4, callbacks=callbacks("ours"), **OPTIONS)
        expected = plain.fit(*DATA, epochs=4, callbacks=callbacks("plain"), **OPTIONS).history
        assert len(expected["loss"]) == 2
        assert_same_logs(history, expected)
        assert_same_tables(est, plain, DATA, is_dynamic=is_dynamic)
    saved = orcalike.Estimator.load(tmp_path / "ours.keras")
    plain = keras.models.load_model(tmp_path / "plain.keras")
    assert_same_tables(saved, plain, DATA, is_dynamic=is_dynamic)


@pytest.mark.low_priority
def test_a_hook_never_gets_one_shard_for_the_whole_table(tmp_path):
    x, _ = data = raw(DATA)
    est = estimator(Recommender())

    def with_model(action):
        class Hook(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                action(self.model)

        with pytest.raises(orcalike.OrcalikeError, match="divided among the workers"):
            est.fit(data, callbacks=[Hook()], **OPTIONS)

    with_model(lambda model: model.get_weights())
    with_model(lambda model: model.predict_on_batch(x))
    with_model(lambda model: model.save_weights(tmp_path / "a.weights.h5"))

    class OnOneWorker(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if orcalike.worker_context().rank == 0:
                self.model.set_weights(self.model.get_weights())

    with pytest.raises(orcalike.ModelError, match="Only some workers have set the weights"):
        est.fit(data, callbacks=[OnOneWorker()], **OPTIONS)


def one_table(is_dynamic, rows):
    def creator(config):
        ids = keras.Input((), dtype="int64")
        if is_dynamic:
            table = orcalike.layers.DynamicEmbedding(32, name="table")
        else:
            table = keras.layers.Embedding(rows, 32, name="table")
        model = keras.Model(ids, keras.layers.Dense(1)(table(ids)))
        model.compile("adagrad", "mse")
        return model

    return creator


def labelled(ids):
    return np.asarray(ids), np.ones((len(ids), 1), "float32")


@pytest.mark.low_priority
@both_kinds
def test_checkpoints_hold_the_changed_rows_and_keep_the_files_that_they_need(
    is_dynamic, monkeypatch, tmp_path
):
    def files():
        return sorted(tmp_path.glob("checkpoint-*"))

    def resumed(folder=tmp_path):
        again = estimator(one_table(is_dynamic, 5000), 0, model_dir=folder)
        again.fit(labelled(range(50)), 0, resume="force", verbose=0)
        return vectors_of(again, "table")

    monkeypatch.setattr(changes, "MOST_SEGMENTS", 4)
    est = estimator(one_table(is_dynamic, 5000), model_dir=tmp_path)
    est.fit(labelled(range(5000)), 1, 5000, verbose=0)
    for number in range(4):
        est.fit(labelled(range(number * 25, number * 25 + 50)), 1, 50, verbose=0)
    whole, *later = (file.stat().st_size for file in files())
    assert whole > 5000 * 32 * 4 * 2
    assert max(later) < 0.05 * whole
    (tmp_path / "copy").mkdir()
    for name in est._checkpointing.newest_files():  # as a trial of a search keeps them
        shutil.copy(tmp_path / name, tmp_path / "copy")
    assert resumed(tmp_path / "copy") == vectors_of(est, "table")

    first = files()[0]
    first.rename(tmp_path / "aside")
    with (
        pytest.warns(
            orcalike.OrcalikeWarning, match=f"weights are in {first.name}, which is missing"
        ),
        pytest.raises(orcalike.StorageError, match="Every checkpoint"),
    ):
        resumed()
    (tmp_path / "aside").rename(first)

    for _ in range(3):
        est.fit(labelled(range(50)), 1, 50, verbose=0)
    assert first not in files()
    assert sum(file.stat().st_size > 0.9 * whole for file in files()) == 1
    assert resumed() == vectors_of(est, "table")


@pytest.mark.low_priority
def test_no_check_snapshot_or_commit_reads_a_large_plain_table(monkeypatch):
    def noting(variable, view=scans.view):
        shapes.add(tuple(variable.shape))
        return view(variable)

    est = estimator(one_table(False, 5000))
    est.fit(labelled(range(8)), 1, 4, verbose=0)
    shapes = set()
    for module in (scans, changes):
        monkeypatch.setattr(module, "view", noting)
    snapshot_each_step(monkeypatch)
    est.fit(labelled(range(8)), 2, 4, validation_data=labelled(range(4)), verbose=0)
    assert (32, 1) in shapes
    assert (5000, 32) not in shapes


@pytest.mark.low_priority
@pytest.mark.parametrize("write", ["assign", "scatter", "slice"])
def test_a_row_that_other_code_writes_is_committed(write):
    class Poke(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            table = self.model.get_layer("table").embeddings
            row = tf.fill([32], 1.0 + epoch)
            if write == "assign":
                table.assign(tf.tensor_scatter_nd_update(table, [[99]], [row]))
            elif write == "scatter":
                table.value.scatter_update(tf.IndexedSlices(row[None], [99]))
            else:
                table.value[99].assign(row)

    est = estimator(one_table(False, 100), 0)
    est.fit(labelled(range(8)), 3, callbacks=[Poke()], verbose=0)
    assert vectors_of(est, "table")[99] == [3] * 32


@pytest.mark.low_priority
@both_kinds
def test_a_row_that_becomes_infinite_is_never_committed(is_dynamic):
    def creator(config):
        ids = keras.Input((), dtype="int64")
        model = keras.Model(ids, one_table(is_dynamic, 100)({}).get_layer("table")(ids))
        model.compile(keras.optimizers.SGD(1e30), lambda y, p: keras.ops.sum(y * p, axis=1))
        return model

    est = estimator(creator)
    est.fit((np.arange(4), np.zeros((4, 1), "f4")), verbose=0)
    before = vectors_of(est, "table")
    with pytest.raises(orcalike.NonFiniteLossError, match=r"table.*NaN or infinite"):
        est.fit((np.arange(4), np.float32([[0], [0], [0], [1e30]])), verbose=0)
    assert vectors_of(est, "table") == before


@pytest.mark.low_priority
@pytest.mark.parametrize("is_large", [False, True])
def test_a_commit_may_have_the_rows_of_one_worker_alone(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(transport, "LARGE_BYTES", 0)
    est, alone = (estimator(one_table(True, None), workers) for workers in (2, 0))
    for one in (est, alone):
        for ids in (range(20), [3, 3], [20, 20]):
            one.fit(labelled(ids), verbose=0)
    assert_same_vectors(vectors_of(est, "table"), vectors_of(alone, "table"))
