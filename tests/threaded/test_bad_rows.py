"""An error names the row at fault, and `on_invalid="skip"` goes on without such rows."""

import io
import re

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from support import assert_same_logs, assert_same_weights, batches_of, estimator

import orcalike
from orcalike.data.batches import materialize
from orcalike.datasets import FileDataset, TabularDataset, mix, windows
from orcalike.layers import DynamicEmbedding
from threaded.faults import fault

FILE_ROWS = 16
COLUMNS = {"feature_cols": "x", "label_cols": "y", "verbose": 0}


def clean_rows(rows=60):
    x = np.random.default_rng(0).uniform(1, 2, rows).round(6)
    names = [f"order {number}" for number in range(rows)]
    return pd.DataFrame({"name": names, "x": x, "text": x.astype(str), "y": 2 * x})


def with_logarithm(config):
    layers = keras.layers
    if config.get("parses"):
        x = keras.Input((1,), dtype="string")
        hidden = layers.Lambda(tf.strings.to_number, output_shape=(1,))(x)
    else:
        x = keras.Input((1,))
        hidden = layers.Dense(2, config.get("activation", "relu"), kernel_initializer="ones")(
            keras.ops.log(x) + x
        )
    model = keras.Model(x, layers.Dense(1)(hidden))
    model.compile(keras.optimizers.SGD(config.get("rate", 0.01)), "mse")
    return model


def parsed(batch):
    return {"parsed": np.array([float(text) for text in batch["text"]])}


def in_files(write, read):
    def make(rows, folder):
        for start in range(0, len(rows), FILE_ROWS):
            write(rows[start : start + FILE_ROWS], folder / f"part{start // FILE_ROWS}")
        return read(folder)

    return make


def decoded(path, content):
    return pd.read_parquet(io.BytesIO(content))


KINDS = {
    "pandas": lambda rows, _: rows,
    "arrow": lambda rows, _: pa.Table.from_pandas(rows),
    "mix": lambda rows, _: mix([rows, clean_rows(9)], [0.9, 0.1]),
    "parquet": in_files(pd.DataFrame.to_parquet, TabularDataset.from_parquet_files),
    "csv": in_files(
        pd.DataFrame.to_csv,
        lambda at: TabularDataset.from_delimited_files(at, column_types={"text": "string"}),
    ),
    "files": in_files(pd.DataFrame.to_parquet, lambda at: FileDataset.from_files(at, decoded)),
}
# The column and its value, the estimator's options, the features, and what the error begins with.
FAULTS = {
    "a null": ("x", None, {}, "x", "Column 'x' has a"),
    "a value that gives NaN": ("x", -3.0, {}, "x", "(The loss|The variable .*) became NaN"),
    "a huge value": ("x", 1e30, {}, "x", "(The loss|The variable .*) became"),
    "a transform that raises": ("text", "oops", {"transform": parsed}, "parsed", "ValueError"),
    "NaN after a transform": ("text", "-3", {"transform": parsed}, "parsed", "became NaN"),
    "bytes that the model cannot decode": (
        "text",
        "oops",
        {"config": {"parses": 1}},
        "text",
        "oops",
    ),
}
CASES = [(kind, name) for kind in KINDS for name in FAULTS]


@pytest.mark.parametrize(
    "seed",
    [n if n % 5 == 0 else pytest.param(n, marks=pytest.mark.soak) for n in range(len(CASES))],
)
def test_one_planted_row_is_shown(tmp_path, seed):
    kind, name = CASES[seed]
    column, value, options, features, start = FAULTS[name]
    generator = np.random.default_rng(seed)
    rows, number = clean_rows(), int(generator.integers(60))
    rows.loc[number, column] = value
    est = estimator(with_logarithm, int(generator.integers(1, 4)), **options)
    with pytest.raises(orcalike.OrcalikeError, match=start) as caught:
        arguments = COLUMNS | {"feature_cols": features, "shuffle": seed % 3 > 0}
        est.fit(KINDS[kind](rows, tmp_path), 2, int(generator.integers(2, 20)), **arguments)

    shown = str(caught.value).splitlines()[-1]
    assert re.match(f"The row at fault is row {number} of (input 0 of )?`data`", shown)
    assert f"name='order {number}'" in shown
    has_file = f"from the file {tmp_path}/part{number // FILE_ROWS}." in shown
    assert has_file == (kind in ("parquet", "csv", "files"))


@pytest.mark.parametrize("shuffle", [False, True])
def test_of_two_rows_it_is_the_first_in_training_on_any_number_of_workers(shuffle):
    rows = clean_rows()
    rows.loc[[21, 44], "x"] = -1.0, -2.0
    shown = set()
    for workers in (0, 3):
        with pytest.raises(orcalike.NonFiniteLossError) as caught:
            estimator(with_logarithm, workers).fit(rows, 1, 7, shuffle=shuffle, **COLUMNS)
        shown.add(re.search(r"is row (\d+) of", str(caught.value))[1])
    assert len(shown) == 1 and shown <= ({"21", "44"} if shuffle else {"21"})


def test_weights_that_diverge_blame_no_row():
    with pytest.raises(orcalike.NonFiniteLossError, match="No single row is at fault: the weights"):
        estimator(lambda config: linear(3.0), 2).fit(clean_rows(400), 1, 4, **COLUMNS)


def linear(rate, *layers):
    model = keras.Sequential([keras.Input((1,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


@pytest.mark.parametrize(
    ("value", "layer", "advice"),
    [
        (1e12, "Identity", "One row has a loss of"),
        (1e25, "BatchNormalization", "One row is enough"),
    ],
)
def test_a_row_whose_harm_shows_only_later(value, layer, advice):
    rows = clean_rows(400)
    rows.loc[33, "x"] = value
    est = estimator(lambda config: linear(0.05, getattr(keras.layers, layer)()), 0)
    with pytest.raises(orcalike.NonFiniteLossError, match=rf"(?s){advice}.*row 33 of `data`"):
        est.fit(rows, 3, 4, shuffle=False, **COLUMNS)


def test_a_row_for_validation_or_prediction_with_the_index_of_its_frame():
    rows = clean_rows().set_index("name")
    rows.loc["order 9", "x"] = -1.0
    est = estimator(with_logarithm, 0, config={"activation": None})
    with pytest.raises(orcalike.NonFiniteLossError, match=r"row 9 of `validation_data`.*'order 9'"):
        est.fit(clean_rows(), validation_data=rows, **COLUMNS)
    with pytest.raises(orcalike.NonFiniteLossError, match="row 9 of `data`"):
        est.fit(rows.assign(is_held=rows["x"] < 1.2), validation_col="is_held", **COLUMNS)
    rows.loc["order 9", "x"] = None
    with pytest.raises(orcalike.DataError, match=r"row 9 of `data`.*'order 9'"):
        est.predict(rows, feature_cols="x")


@pytest.mark.parametrize("hiding", ["raw ids", "dropout"])
def test_a_trial_is_misled_neither_by_earlier_ones_nor_by_its_draws(hiding):
    def creator(config):
        x, ids = keras.Input((1,), name="x"), keras.Input((), dtype="int64", name="id")
        root = keras.layers.Dropout(0.5 * (hiding == "dropout"))(keras.ops.sqrt(x))
        both = keras.layers.Concatenate()([root, DynamicEmbedding(2)(ids)])
        model = keras.Model([x, ids], keras.layers.Dense(1)(both))
        model.compile("adagrad", "mse")
        return model

    rows = clean_rows(200).assign(id=np.arange(200) % 7)
    rows.loc[77, "x"] = -1.0
    with pytest.raises(orcalike.NonFiniteLossError, match="row 77 of"):
        estimator(creator, 0).fit(rows, 9, 8, label_cols="y", verbose=0)


def test_a_group_is_shown_with_its_values():
    def creator(config):
        x = keras.Input((None, 1))
        model = keras.Model(x, keras.layers.Dense(1)(keras.ops.sqrt(x)))
        model.compile("sgd", "mse")
        return model

    rows = clean_rows().assign(query=np.arange(60) // 3)
    rows.loc[31, "x"] = -7.0
    with pytest.raises(
        orcalike.NonFiniteLossError, match=r"at fault has x=\[1\.\d+, -7\.0, 1\.\d+\]"
    ):
        estimator(creator, 0).fit(rows, 1, 4, group_col="query", **COLUMNS)


BAD = [0, 1, 17, 59]


def spoiled():
    rows = clean_rows()
    rows.loc[BAD[::2], "text"] = "oops"
    rows.loc[BAD[1::2], "y"] = None
    return rows


SKIPPING = COLUMNS | {"feature_cols": "parsed", "on_invalid": "skip"}


def test_skipping_is_dropping_also_through_a_failure_and_a_restart(tmp_path, capsys):
    calm = estimator(with_logarithm, 1, transform=parsed)
    expected = calm.fit(clean_rows().drop(BAD), 3, 8, validation_split=0.2, **SKIPPING)
    assert expected.skipped_rows == 0

    def run(workers, epochs, **arguments):
        est = estimator(with_logarithm, workers, transform=parsed, model_dir=tmp_path / "run")
        arguments |= {"validation_split": 0.2, "resume": True}
        return est, est.fit(spoiled(), epochs, 8, **SKIPPING, **arguments)

    run(2, 2, callbacks=[fault("on_train_batch_end", 8, tmp_path / "struck")])
    assert (tmp_path / "struck").exists()
    est, history = run(3, 3, callbacks=[fault("on_train_batch_end", 8, tmp_path / "struck")])
    assert_same_logs(history, expected)
    assert_same_weights(est, calm)
    assert history.skipped_rows == 4
    told = "4 of the 60 rows of `data` cannot be read. The first is row 0, counting from 0. It has"
    assert f"{told} text='oops'" in capsys.readouterr().out
    scores = est.evaluate(spoiled(), verbose=0, on_invalid="skip")
    assert_same_logs(scores, calm.evaluate(clean_rows().drop(BAD), verbose=0))


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_files_that_do_not_decode(tmp_path, monkeypatch, fits_in_memory):
    if not fits_in_memory:
        monkeypatch.setattr(materialize, "_STORE_FRACTION", 0)
    for number, text in enumerate(clean_rows(20)["text"]):
        (tmp_path / f"{number:02}").write_text({0: "oops", 7: "nan"}.get(number, text))
    files = FileDataset.from_files(tmp_path, lambda _, content: {"x": float(content), "y": 1.0})
    est, calm = estimator(with_logarithm), estimator(with_logarithm)
    with pytest.raises(orcalike.UserCodeError, match=f"{tmp_path}/00"):
        est.fit(files, **COLUMNS)
    assert est.fit(files, 2, 4, on_invalid="skip", **COLUMNS).skipped_rows == 2
    calm.fit(clean_rows(20).drop([0, 7]).assign(y=1.0), 2, 4, **COLUMNS)
    assert_same_weights(est, calm)


def test_images_that_the_model_itself_cannot_decode():
    def decoding(config):
        def pixels(contents):
            images = tf.map_fn(tf.io.decode_png, contents, fn_output_signature=tf.uint8)
            return tf.reshape(tf.cast(images, tf.float32), (-1, 4))

        layers = [keras.layers.Lambda(pixels, output_shape=(4,)), keras.layers.Normalization()]
        model = keras.Sequential([keras.Input((), dtype="string"), *layers, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    images = np.random.default_rng(0).integers(256, size=(20, 2, 2, 1), dtype="u1")
    rows = clean_rows(20).assign(x=[tf.io.encode_png(image).numpy() for image in images])
    rows.loc[6, "x"] = b"\x89PNG, cut short"
    est, calm = estimator(decoding), estimator(decoding)
    with pytest.raises(orcalike.UserCodeError, match=r"row 6 of `data`.*'order 6'"):
        est.fit(rows, 1, 8, **COLUMNS)
    assert est.fit(rows, 1, 8, on_invalid="skip", **COLUMNS).skipped_rows == 1
    calm.fit(rows.drop(6), 1, 8, **COLUMNS)
    assert_same_weights(est, calm, 0)


def test_a_model_without_inputs_and_a_group_lose_only_their_bad_rows():
    def creator(config):
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    rows = clean_rows().assign(query=np.arange(60) // 4)
    rows.loc[BAD[:2], "x"] = None
    rows.loc[BAD[2:], "query"] = None
    est, calm = estimator(creator, 0), estimator(creator, 0)
    assert est.fit(rows, group_col="query", on_invalid="skip", **COLUMNS).skipped_rows == 4
    calm.fit(rows.dropna(), group_col="query", **COLUMNS)
    assert_same_weights(est, calm, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (clean_rows().assign(y=[None] * 31 + [1.0] * 29), "at most half.* 31 of the 60 rows"),
        (batches_of(np.ones((4, 1)), np.ones(4)), "is a data creator"),
        (windows(clean_rows(), 2, time_col="x"), "would leave gaps"),
    ],
)
def test_what_cannot_be_skipped(data, message):
    with pytest.raises(orcalike.OrcalikeError, match=message):
        estimator(with_logarithm, 0).fit(data, on_invalid="skip", **COLUMNS)
