"""What a route does to a column is undone, or refused. `test_every_route.py` has the engines."""

import datetime
from unittest.mock import patch

import keras
import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row
from support import estimator, table

from orcalike import DataError, Estimator, OrcalikeWarning, UserCodeError, tracking
from orcalike.cluster.spark import sessions
from orcalike.datasets import TabularDataset
from orcalike.driver.inputs import table_columns

pytestmark = pytest.mark.low_priority

LOS_ANGELES = "America/Los_Angeles"
NINE = pd.Timestamp("2026-01-05 09:00", tz=LOS_ANGELES)


def summing(config):
    x = keras.Input(config.get("shape", (1,)), dtype=config.get("dtype", "float64"), name="x")
    total = keras.ops.sum(keras.ops.cast(x, "float64"), axis=1, keepdims=True)
    model = keras.Model(x, keras.layers.Dense(1, kernel_initializer="ones", dtype="float64")(total))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def fitted(rows, config=None, columns="x", **options):
    est = estimator(summing, config=config or {}, **options)
    est.fit(rows if "label" in rows else rows.assign(label=0.0), 0, feature_cols=columns, verbose=0)
    return est


def answers(est, data, **options):
    return pa.array(est.predict(data, **options)["prediction"], from_pandas=True).to_pylist()


@pytest.fixture
def serve():
    mlflow.set_tracking_uri(tracking.tracking_uri())
    yield lambda est: mlflow.pyfunc.load_model(est.register("values").uri)
    mlflow.set_tracking_uri(None)


def ticks(batch):
    return {"x": batch["at"].astype("int64")}


def test_an_instant_means_one_thing_in_every_unit_zone_and_spelling(tmp_path):
    fitted(table(at=[NINE]).astype(f"datetime64[s, {LOS_ANGELES}]"), transform=ticks).save(
        path := tmp_path / "model.keras"
    )
    est = Estimator.load(path, transform=ticks)
    texts = ["2026-01-05T17:00:00Z", "2026-01-05T09:00:00.000-08:00", "2026-01-05 09:00:00"]
    for values in ([NINE], [NINE.tz_convert("Asia/Tokyo")], [NINE.tz_localize(None)], texts):
        assert set(answers(est, table(at=values))) == {NINE.timestamp()}
    with pytest.raises(DataError, match=r"'at' has type double, .* timestamp.* in training"):
        est.predict(table(at=[NINE.timestamp()]), on_invalid="null")
    with pytest.raises(DataError, match="'5 January' is not written like"):
        est.predict(table(at=["5 January"]))

    twice = table(at=pd.to_datetime(["2026-11-01 01:30", "2026-01-05 09:00"]))
    with pytest.raises(DataError, match="show 2026-11-01 01:30:00 twice or never"):
        est.predict(twice)
    with pytest.warns(OrcalikeWarning, match="twice or never"):
        assert answers(est, twice, on_invalid="null") == [None, NINE.timestamp()]


def test_a_clock_time_stays_the_clock_time_of_the_fits_session():
    with (
        patch.object(table_columns, "running_session"),
        patch.object(sessions, "time_zone_of", return_value=LOS_ANGELES),
    ):
        est = fitted(table(x=[NINE.tz_localize(None)]))
    clock = NINE.replace(tzinfo=datetime.UTC).timestamp()
    assert answers(est, table(x=[NINE.tz_convert("UTC")])) == [clock]
    est.fit(table(x=[NINE.tz_convert("UTC")], label=[0.0]), 0, verbose=0)
    assert answers(est, table(x=[NINE.tz_localize(None)])) == [clock]


def test_dates_from_a_csv_file_and_times_as_labels(tmp_path):
    rows = table(x=[datetime.date(1970, 1, 11)], label=[pd.Timestamp(10, unit="s", tz=LOS_ANGELES)])
    est = fitted(rows)
    (tmp_path / "a.csv").write_text("x,label\n1970-01-11,1969-12-31 16:00:10\n")
    from_text = TabularDataset.from_delimited_files(tmp_path).to_arrow()
    assert answers(est, from_text) == [10]
    assert est.evaluate(from_text, verbose=0)["loss"] == 0


def test_a_null_changes_no_other_row():
    def last_digits(batch):
        return {
            "x": [-1 if np.isnan(x) else int(str(x)[-3:]) for x in batch["id"]],
            "on": ~batch["flag"].astype(bool),
        }

    ids = [2**62 + 1, None, 5, None, 2**53 + 1]
    rows = pd.DataFrame({"id": pd.array(ids, "Int64"), "flag": [True, False, None, None, True]})
    est = fitted(rows, transform=last_digits)
    assert answers(est, rows) == [905, -1, 5, -1, 993]
    assert answers(est, rows[1:4].astype({"id": float})) == [-1, 5, -1]
    for trained in (est, fitted(rows, {"dtype": "int64"}, "id", fill_nulls={"id": 0})):
        with pytest.raises(DataError, match="rounded its large integers"):
            trained.predict(rows.astype({"id": float}))
    with pytest.raises(DataError, match="may be a rounded integer"):
        estimator(summing, config={"dtype": "int64"}).predict(table(x=[2.0**60]))


def by_place(config):
    x = keras.Input((3,), name="x")
    user = keras.layers.Hashing(1000)(keras.ops.cast(x[:, 1] - 1, "int64"))
    return keras.Model(x, keras.layers.Embedding(1000, 1)(user) * x[:, :1])


@pytest.mark.parametrize("form", ["dense", "sparse", "array", "columns"])
def test_an_id_among_doubles_is_not_rounded_but_a_quantity_is(form):
    def rows(*values):
        if form == "columns":
            return pd.DataFrame(values, columns=list("abc"), dtype=float)
        make = {"dense": Vectors.dense, "sparse": lambda x: Vectors.sparse(3, dict(enumerate(x)))}
        return pd.DataFrame({"x": [make.get(form, np.float64)(x) for x in values]})

    est, large = estimator(by_place), 2**24 + 1
    options = {"feature_cols": list("abc") if form == "columns" else "x"}
    data = rows([large, 2**24, large], [1, large, 1])
    with pytest.raises(DataError, match=rf"{large}.*takes it for an id"):
        est.predict(data, **options)
    expected = est.get_model()(np.array([[large, 2**24, large]])).numpy()[0, 0]
    assert answers(est, data, on_invalid="null", **options) == [expected, None]


def test_the_fields_of_a_struct():
    users = [Row(age=40.0, home=Row(zip=7)), None, Row(age=None, home=Row(zip=1))]
    rows = pd.DataFrame({"user": pd.Series(users, dtype=object), "user.age": 100.0, "label": 0.0})
    options = {"config": {"shape": (2,)}, "columns": ["user.age", "user.home.zip"]}
    est = fitted(rows, **options, fill_nulls={"user.home.zip": 2})
    assert answers(est, rows) == [107, 102, 101]  # a column's own name comes first
    assert answers(est, table(user=[{"age": 1, "home": {"zip": 2}}])) == [3]
    with pytest.raises(DataError, match=r"Name its fields, as in 'user\.age'"):
        est.predict(rows, feature_cols="user")


def test_serving_takes_what_predict_takes(serve):
    served = serve(fitted(table(x=[[0.5, 1.0]]), {"shape": (None,)}))
    for given in (table(x=[[]]), {"x": [[]]}, [{"x": []}]):
        assert list(served.predict(given)["prediction"]) == [0]
    assert list(served.predict(table(x=[[2, 3], []]))["prediction"]) == [5, 0]
    served = serve(fitted(table(x=[0.5]), {"dtype": "float32"}))
    assert list(served.predict(table(x=[2, 2**24 + 1]))["prediction"]) == [2, 2**24]
    with pytest.raises(DataError, match="'x' in `model_input` does not exist"):
        served.predict(table(y=[1]))


def test_mlflows_server_changes_no_value_of_a_request(serve):
    from mlflow.pyfunc import scoring_server

    rows = table(count=[1], user=[{"age": 0.5}], sizes=[[0.5, 1.0]])
    served = serve(fitted(rows, {"shape": (4,)}, ["count", "user.age", "sizes"]))
    body = '{"dataframe_records": [{"count": 2.5, "user": {"age": 40}, "sizes": [1, 2]}]}'
    schema = served.metadata.get_input_schema()
    answer = scoring_server.invocations(body, "application/json", served, schema)
    assert answer.response == '{"predictions": [{"prediction": 45.5}]}'


CLASSES = {"ham": 0.0, "spam": 1.0}
LABELS = {
    "a logarithm": (lambda x: np.log(x["y"]), [2.0, 3.0]),
    "a rare threshold": (lambda x: x["y"] > 1000, [2, 3]),
    "a rare text": (lambda x: x["y"] == "spam", ["ham", "ham"]),
    "a lookup": (lambda x: [CLASSES[text] for text in x["y"]], ["ham", "ham"]),
}


@pytest.mark.parametrize("name", LABELS)
def test_rows_without_the_source_of_their_label(serve, name):
    label_of, values = LABELS[name]
    est = estimator(summing, transform=lambda x: {"x": 2 * x["a"], "label": label_of(x)})
    est.fit(table(y=values, a=[1.0, 2.0]), 0, verbose=0)
    new = table(a=[4.0, 5.0])
    for rows in (new, new.assign(y=None), new.assign(y=[values[0], None])):
        assert answers(est, rows) == [8, 10]
    assert list(serve(est).predict(new)["prediction"]) == [8, 10]
    with pytest.raises(UserCodeError, match="KeyError"):
        est.evaluate(new, verbose=0)


@pytest.mark.parametrize(
    "feature_of",
    [lambda x: x["y"] == 777, lambda x: x["y"] > 99, lambda x: np.where(x["a"] > 3, x["y"], 0)],
    ids=["a constant", "a threshold", "in other rows"],
)
def test_nothing_stands_in_for_a_column_that_a_feature_needs(feature_of):
    est = estimator(summing, transform=lambda x: {"x": feature_of(x) + x["a"], "label": x["y"] / 2})
    est.fit(table(y=[2, 3], a=[1.0, 2.0]), 0, verbose=0)
    with pytest.raises(DataError, match="'y'"):
        est.predict(table(a=[4.0]))


def test_no_value_of_the_table_is_saved_where_a_made_up_one_will_do():
    est = estimator(summing, transform=lambda x: {"x": x["a"], "label": np.log(x["salary"] + 1)})
    est.fit(table(salary=[81_234.0, 56_789.0], a=[1.0, 2.0]), 0, verbose=0)
    assert est._store.remembered.raw_columns.transform.stand_ins.to_pydict() == {"salary": [1, 0]}


def towers(config):
    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            self.users = keras.layers.Embedding(9, 2)
            self.items = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
            self.head = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])

        def call(self, x):
            return self.head(self.users(x["user"]) * self.items(x["item"]))

    (model := Towers()).compile("sgd", "mse")
    return model


def test_a_part_gets_the_columns_that_feed_it_in_the_whole():
    rows, est = table(who=[1, 2], p=[0.5, 1.5], q=[2.0, 3.0], label=[0.0, 1.0]), estimator(towers)
    est.fit(rows, feature_cols={"user": "who", "item": ["p", "q"]}, verbose=0)
    model, user, item = est.get_model(), rows["who"].to_numpy(), rows[["p", "q"]].to_numpy()
    for using, columns, expected in [
        (lambda m: m.users, ["who"], model.users(user)),
        (lambda m: m.items, ["q", "p"], model.items(item)),
        (lambda m: keras.Sequential(m.items.layers), ["p", "q"], model.items(item)),
        (lambda m: lambda x: m.items(x["item"]), list(rows), model.items(item)),
    ]:
        scored = est.predict(rows[columns], using=using)["prediction"]
        np.testing.assert_allclose(np.stack(scored), expected, atol=1e-6)
    with pytest.raises(DataError, match="Say which columns"):  # no column feeds it
        est.predict(rows, using=lambda m: m.head)


def test_a_model_that_is_loaded_without_its_transform_or_with_a_new_one(tmp_path):
    def lengths(batch):
        return {"x": list(map(len, batch["x"]))}

    fitted(table(x=["abc"]), transform=lengths).save(tmp_path / "with.keras")
    assert answers(Estimator.load(tmp_path / "with.keras", transform=None), table(x=[3])) == [3]
    fitted(table(x=[1.0])).save(tmp_path / "plain.keras")
    assert answers(
        Estimator.load(tmp_path / "plain.keras", transform=lengths), table(x=["ab"])
    ) == [2]
