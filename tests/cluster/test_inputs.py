"""Every kind of input, and every Spark type."""

import datetime
from decimal import Decimal

import keras
import numpy as np
import pyarrow as pa
import pytest
import ray
import tensorflow as tf
from contracts.sources import FEATURES, FLAT, IN_FILES, IN_MEMORY, Reference, SourceContract, X, Y
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql import types as T
from support import (
    assert_same_weights,
    batches_of,
    classifier,
    estimator,
)

import orcalike
from orcalike.datasets import TabularDataset
from orcalike.runtime.local import blocks as local_blocks
from orcalike.runtime.local.blocks import LocalBlocks

COLUMNS = {"feature_cols": FEATURES}
ON_ENGINES = {
    "spark": lambda spark: spark.createDataFrame(FLAT),
    "ray": lambda _: ray.data.from_pandas([FLAT[:9], FLAT[9:]]),
    "converter": lambda spark: orcalike.make_spark_converter(spark.createDataFrame(FLAT)),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(2, tmp_path_factory.mktemp("start"))


class TestSources(SourceContract):
    """The formats of files differ only in their readers, so two stand for all."""

    @pytest.fixture(params=[*ON_ENGINES, *IN_MEMORY, "csv", "sql", "files"])
    def data(self, request, spark, tmp_path):
        if request.param in ON_ENGINES:
            return ON_ENGINES[request.param](spark)
        return (IN_MEMORY | IN_FILES)[request.param](tmp_path)

    def result_type(self, data):
        is_ours = type(data).__module__.startswith("orcalike")
        return ray.data.Dataset if is_ours or hasattr(data, "take_all") else type(data)


class TestEnginesSourcesInTheUsersProcess(SourceContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def reference(tmp_path_factory):
        return Reference(0, tmp_path_factory.mktemp("start"))

    @pytest.fixture
    def store(self):
        return LocalBlocks()

    @pytest.fixture(params=ON_ENGINES)
    def data(self, request, spark):
        return ON_ENGINES[request.param](spark)

    def result_type(self, data):
        if isinstance(data, orcalike.SparkConverter):
            return pa.Table
        return ray.data.Dataset if hasattr(data, "take_all") else DataFrame


def test_a_session_elsewhere_is_collected_into_the_users_process(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(local_blocks, "is_on_this_machine", lambda session: False)
    monkeypatch.setattr(local_blocks, "staged", None)
    Reference(0, tmp_path).check(spark.createDataFrame(FLAT), **COLUMNS)


def test_rays_tensors_and_a_data_creator(reference):
    rows = [{"features": x.reshape(2, 2), "label": y} for x, y in zip(X, Y, strict=True)]
    reference.check(ray.data.from_items(rows, override_num_blocks=2), feature_cols="features")
    reference.check(batches_of(X, Y))


def test_a_seed_shuffles_every_table_alike(spark):
    first, second = estimator(classifier), estimator(classifier)
    first.fit(spark.createDataFrame(FLAT), batch_size=5, verbose=0, **COLUMNS)
    second.fit((X, Y), batch_size=5, verbose=0)
    assert_same_weights(first, second, 0)


def test_arrays_for_several_inputs_and_outputs():
    def creator(config):
        grid = keras.Input((2, 2), name="grid")
        word = keras.Input((), dtype="string", name="word")
        number = keras.layers.StringLookup(vocabulary=["a", "b"])(word)
        model = keras.Model([grid, word], {"total": keras.ops.sum(grid, (1, 2)), "number": number})
        model.compile(loss={"total": "mae"})
        return model

    est, grids, words = estimator(creator), X.reshape(-1, 2, 2), np.array(["b"] * 23)
    for inputs in [(grids, words), [grids, words], {"word": words, "grid": grids}]:
        result = est.predict(inputs)
        np.testing.assert_allclose(result["total"], X.sum(1), atol=1e-6)
        assert result["number"].tolist() == [2] * 23
    assert est.evaluate(((grids, words), X.sum(1) + 1))["loss"] == pytest.approx(1)
    with pytest.raises(orcalike.DataError, match=r"differ in their number of rows.*'y': 5"):
        est.evaluate(((grids, words), Y[:5]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (3.5, "is a float. It must be a Spark DataFrame, a Ray Dataset.*a FileDataset"),
        ("rows.csv", "is a str.*For files, see"),
        (iter([]), "list_iterator.*Return it from a data creator"),
        (X, r"has no labels\. Pass a tuple"),
    ],
)
def test_anything_else_is_named(reference, data, message):
    with pytest.raises(orcalike.ArgumentError, match=message):
        reference.estimator.fit(data)


def test_an_exception_in_a_generator_keeps_its_traceback(reference):
    def failing(config, batch_size):
        yield from [(X[:4], Y[:4])] * 6
        raise KeyError("row 24")

    with pytest.raises(orcalike.UserCodeError, match=r"(?s)raised KeyError: 'row 24'.*in failing"):
        reference.estimator.evaluate(failing)


PNG = tf.io.encode_png(np.full((2, 2, 1), 7, "uint8")).numpy()
BIG = 2**62 + 1
# A Spark type, two values, the model's input, and the two rows that the model must get.
TYPES = {
    "boolean": (T.BooleanType(), [True, False], {}, [1, 0]),
    "byte": (T.ByteType(), [-128, 127], {}, [-128, 127]),
    "short": (T.ShortType(), [-3, 300], {"dtype": "int32"}, [-3, 300]),
    "int": (T.IntegerType(), [2**31 - 1, 0], {"dtype": "int32"}, [2**31 - 1, 0]),
    "long": (T.LongType(), [BIG, -BIG], {"dtype": "int64"}, [BIG, -BIG]),
    "float": (T.FloatType(), [0.5, -2.25], {}, [0.5, -2.25]),
    "double": (T.DoubleType(), [0.1, 1e300], {"dtype": "float64"}, [0.1, 1e300]),
    "decimal": (T.DecimalType(9, 2), [Decimal("1.25"), Decimal("-3")], {}, [1.25, -3]),
    "whole decimal": (T.DecimalType(20), [Decimal(BIG), Decimal(1)], {"dtype": "int64"}, [BIG, 1]),
    "a.b string": (
        T.StringType(),
        ["日本語 😀" * 5000, ""],
        {"dtype": "string"},
        [("日本語 😀" * 5000).encode(), b""],
    ),
    "binary": (T.BinaryType(), [PNG, b"\0\xff"], {"dtype": "string"}, [PNG, b"\0\xff"]),
    "nested": (
        T.ArrayType(T.ArrayType(T.IntegerType())),
        [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        {"shape": (2, 2)},
        [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
    ),
    "vector": (
        VectorUDT(),
        [Vectors.dense([1, 2, 3]), Vectors.sparse(3, {1: 5.0})],
        {"shape": (3,)},
        [[1, 2, 3], [0, 5, 0]],
    ),
    "sparse input": (
        VectorUDT(),
        [Vectors.sparse(10**9, {10**9 - 1: 2.0}), Vectors.sparse(10**9, {})],
        {"shape": (10**9,), "sparse": True},
        [{10**9 - 1: 2}, {}],
    ),
    "ragged": (
        T.ArrayType(T.LongType()),
        [[BIG, 2, 3], []],
        {"shape": (None,), "dtype": "int64", "ragged": True},
        [[BIG, 2, 3], []],
    ),
    "padded": (
        T.ArrayType(T.StringType()),
        [["a"], ["b", "c"]],
        {"shape": (None,), "dtype": "string"},
        [[b"a", b""], [b"b", b"c"]],
    ),
}
PASSENGERS = {
    "date": (T.DateType(), datetime.date(1500, 3, 1)),
    "timestamp": (T.TimestampType(), datetime.datetime(2026, 1, 2, 3, 4, 5, 678901)),
    "map": (T.MapType(T.StringType(), T.LongType()), {"k": BIG, "n": None}),
    "struct": (T.StructType().add("inner", T.LongType()), (BIG,)),
}


def as_lists(tensor):
    if isinstance(tensor, tf.SparseTensor):
        rows = [{} for _ in range(int(tensor.dense_shape[0]))]
        for (row, column), value in zip(tensor.indices.numpy(), tensor.values.numpy(), strict=True):
            rows[row][column] = value
        return rows
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()


class Matches(keras.Layer):
    """1 for each row whose value is the expected one, and 0 for any other."""

    def __init__(self, expected):
        super().__init__(autocast=False)
        self.expected = lambda: expected

    def compute_output_spec(self, inputs):
        return keras.KerasTensor((None,))

    def call(self, inputs):
        def compare(number, value):
            pairs = zip(number.numpy(), as_lists(value), strict=True)
            return np.float32([row == self.expected()[n] for n, row in pairs])

        return tf.ensure_shape(tf.py_function(compare, inputs, tf.float32), [None])


@pytest.fixture(scope="module")
def typed(spark):
    """A row a partition, with one column of each type, and a model that checks all of them."""

    def creator(config):
        number = keras.Input((), dtype="int64", name="number")
        inputs, outputs = [number], {}
        for index, (_, _, options, expected) in enumerate(TYPES.values()):
            inputs.append(keras.Input(**{"shape": (), **options}))
            outputs[f"ok{index}"] = Matches(expected)([number, inputs[-1]])
        model = keras.Model(inputs, outputs)
        model.compile(loss="mae")
        return model

    fields = {"number": (T.LongType(), [0, 1]), "one": (T.FloatType(), [1.0, 1.0]), **TYPES}
    fields.update({name: (kind, [value, None]) for name, (kind, value) in PASSENGERS.items()})
    schema = T.StructType([T.StructField(name, field[0]) for name, field in fields.items()])
    df = spark.createDataFrame(list(zip(*(f[1] for f in fields.values()), strict=True)), schema)
    est = estimator(creator, padding={"padded": orcalike.Padding(max_length=2)})
    features = ["number", *TYPES]
    scores = est.evaluate(df, feature_cols=features, label_cols=["one"] * len(TYPES), verbose=0)
    return df, est, scores, est.predict(df.coalesce(1), feature_cols=features)


@pytest.fixture(scope="module")
def typed_predictions(typed):
    return typed[3].collect()


@pytest.mark.parametrize("name", TYPES)
def test_every_spark_type_reaches_the_model_exactly(typed, typed_predictions, name):
    output = f"ok{list(TYPES).index(name)}"
    assert typed[2][f"{output}_loss"] == 0
    assert [row[output] for row in typed_predictions] == [1, 1]


def test_every_column_passes_through_predict_untouched(typed, typed_predictions):
    df, _, _, result = typed
    assert result.schema.fields[: len(df.columns)] == df.schema.fields
    assert [row[: len(df.columns)] for row in typed_predictions] == [row[:] for row in df.collect()]


@pytest.mark.parametrize(("name", "advice"), [("map", "some_key"), ("struct", "'struct.inner'")])
def test_a_type_that_no_tensor_holds_shows_its_conversion(typed, reference, name, advice):
    message = rf"'{name}' in `feature_cols` has type {name}.*{advice}"
    with pytest.raises(orcalike.DataError, match=message):
        reference.estimator.fit(typed[0], feature_cols=name, label_cols="one")


def test_a_dataset_becomes_a_spark_dataframe(spark, tmp_path):
    (tmp_path / "a.csv").write_text("zip code;a.b\n007;1,5\n008;\n")
    df = TabularDataset.from_delimited_files(tmp_path).to_spark()
    assert [row.asDict() for row in df.collect()] == [
        {"zip code": "007", "a.b": 1.5},
        {"zip code": "008", "a.b": None},
    ]
