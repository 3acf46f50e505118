"""Needs the fixtures `store`, `reference` and `data`, which is `FLAT` as some kind of table."""

import io
import json
import sqlite3

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    classifier,
    estimator,
    plain_twin,
    predictions,
)

from orcalike.data.columns.pack_task import as_arrow
from orcalike.data.sources.dispatch import as_source
from orcalike.datasets import FileDataset, TabularDataset

X, Y = classified_rows(23)
FLAT = pd.DataFrame({**dict(zip("abcd", X.astype(float).T, strict=True)), "label": Y})
FEATURES = list("abcd")
PLAIN = {"batch_size": 5, "epochs": 2, "shuffle": False, "verbose": 0}


def saved(folder, write):
    for number, start in enumerate(range(0, len(X), 9)):
        write(FLAT[start : start + 9], folder / f"{number}")
    return folder


def write_json(part, path):
    path.write_text(json.dumps(part.to_dict("records")))


def sql_dataset(folder):
    FLAT.to_sql("t", sqlite3.connect(folder / "db"))
    return TabularDataset.from_sql_query("select * from t", lambda: sqlite3.connect(folder / "db"))


def file_dataset(folder):
    for number, row in enumerate(FLAT.to_numpy()):
        np.save(folder / f"{number}.npy", row)

    def decode(path, content):
        *features, label = np.load(io.BytesIO(content))
        return {**dict(zip("abcd", features, strict=True)), "label": int(label)}

    return FileDataset.from_files(folder, decode)


IN_MEMORY = {
    "pandas": lambda _: FLAT.set_index(FLAT.index[::-1]),
    "arrow": lambda _: pa.Table.from_pandas(FLAT),
}
IN_FILES = {
    "csv": lambda folder: TabularDataset.from_delimited_files(saved(folder, pd.DataFrame.to_csv)),
    "json": lambda folder: TabularDataset.from_json_files(saved(folder, write_json)),
    "parquet": lambda at: TabularDataset.from_parquet_files(saved(at, pd.DataFrame.to_parquet)),
    "sql": sql_dataset,
    "files": file_dataset,
}


def predicted_values(result):
    if hasattr(result, "sparkSession"):
        return predictions(result)
    if hasattr(result, "take_all"):
        return np.stack([row["prediction"] for row in result.take_all()])
    if isinstance(result, pa.Table):
        return np.array(result["prediction"].to_pylist())
    return np.stack(result["prediction"]) if isinstance(result, pd.DataFrame) else result


class Reference:
    """One estimator for all kinds, so that its graphs are traced once."""

    def __init__(self, workers, folder):
        self.estimator = estimator(classifier, workers)
        self._plain = plain_twin(self.estimator, classifier)
        self._start = folder / "start.weights.h5"
        self.estimator.save_weights(self._start)
        self._history = self._plain.fit(X, Y, validation_data=(X, Y), **PLAIN).history

    def check(self, data, **columns):
        """Returns what `predict` has given."""
        est, expected = self.estimator, self._history
        est.load_weights(self._start)
        assert_same_logs(est.fit(data, validation_data=data, **columns, **PLAIN), expected)
        assert_same_weights(est, self._plain)
        loss = est.evaluate(data, verbose=0)["loss"]
        assert loss == pytest.approx(expected["val_loss"][-1], 1e-5)
        result = est.predict(data)
        np.testing.assert_allclose(predicted_values(result), self._plain(X), atol=1e-5)
        return result


class SourceContract:
    """`result_type` says what `predict` gives for a table."""

    def test_its_head_and_its_blocks_hold_the_chosen_columns_in_order(self, data, store):
        source, expected = as_source(data, "data"), FLAT[["label", "b"]].to_dict("list")
        assert set(FLAT) <= set(source.names)
        head = source.first(4).head(["label", "b"], 4)
        assert head.to_pydict() == {name: values[:4] for name, values in expected.items()}
        with source.blocks(["label", "b"], store) as blocks:
            counted = [(one.rows, as_arrow(one.ref.get())) for one in blocks if one.rows]
        assert [rows for rows, _ in counted] == [len(table) for _, table in counted]
        assert pa.concat_tables(table for _, table in counted).to_pydict() == expected

    def test_it_trains_scores_and_predicts_as_in_keras(self, data, reference):
        result = reference.check(data, feature_cols=FEATURES)
        assert isinstance(result, self.result_type(data))
