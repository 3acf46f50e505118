"""Random tables with every type of column, and a model that shows its tensors bit by bit."""

import datetime
import random
import zlib
from decimal import Decimal
from zoneinfo import ZoneInfo

import keras
import numpy as np
import tensorflow as tf
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql.types import StructType

EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
SECOND = datetime.timedelta(seconds=1)
TYPES = (
    "row long, flag boolean, tiny byte, count int, id long, visits long, single float, "
    "real double, price decimal(12, 3), text string, blob binary, day date, at timestamp, "
    "clock timestamp_ntz, wait interval day to second, tokens array<long>, "
    "grid array<array<float>>, user struct<age: double, home: struct<zip: long>>, "
    "scores map<string, long>, referrer long, seen_at timestamp"
)
# Each input's column, with the dtype and shape of a row.
INPUTS = {
    "flag": ("float32", ()),
    "tiny": ("int32", ()),
    "count": ("int64", ()),
    "id": ("int64", ()),
    "visits": ("int64", ()),
    "single": ("float32", ()),
    "real": ("float64", ()),
    "price": ("float64", ()),
    "text": ("string", ()),
    "blob": ("string", ()),
    "day": ("int32", ()),
    "at": ("int64", ()),
    "clock": ("float64", ()),
    "wait": ("float64", ()),
    "tokens": ("int64", (None,)),
    "grid": ("float32", (2, 2)),
    "user.age": ("float32", ()),
    "user.home.zip": ("int64", ()),
    "vector": ("float32", (3,)),
}
MADE = {"described": ("string", ()), "referred": ("int64", ()), "hour": ("int64", ())}
FILLS = {"flag": False, "visits": -1, "real": 0.5, "price": 0, "text": "", "at": 0, "user.age": 30}
LONGEST = 4


def schema(spark):
    return StructType(spark.createDataFrame([], TYPES).schema.fields).add("vector", VectorUDT())


def drawn_rows(seed, zone, count=40):
    generator = random.Random(seed)
    pick = generator.choice

    def whole(bits):
        return pick([0, -(2**bits), 2**bits - 1, generator.randrange(-(2**bits), 2**bits)])

    def real(largest=3e38):
        return pick([0.0, largest, -largest, 1e-30, generator.gauss(0, 1), float(whole(30))])

    def single():
        return float(np.float32(real()))

    def instant():
        years = generator.uniform(-250, 250)
        at_random = EPOCH + datetime.timedelta(365 * years, microseconds=whole(10))
        return pick([at_random, at_random, EPOCH - SECOND / 2, *around_a_change_of_clocks(zone)])

    def maybe(value):
        return pick([value, value, None])

    return [
        {
            "row": number,
            "flag": maybe(pick([True, False])),
            "tiny": whole(7),
            "count": whole(31),
            "id": whole(63),
            "visits": maybe(whole(52)),
            "single": single(),
            "real": maybe(pick([real(1e308), float("nan")])),
            "price": maybe(Decimal(whole(39)) / 1000),
            "text": maybe(pick(["", "NA", "a\0b", " Zoë 東京\n", "007"])),
            "blob": generator.randbytes(pick([0, 1, 9])),
            "day": pick([datetime.date.min, datetime.date.max, instant().date()]),
            "at": maybe(instant()),
            "clock": instant().replace(tzinfo=None),
            "wait": datetime.timedelta(microseconds=whole(45)),
            "tokens": [whole(63) for _ in range(LONGEST if number == 0 else pick([0, 0, 1, 3]))],
            "grid": [[single(), single()], [single(), single()]],
            "user": {"age": maybe(real()), "home": {"zip": whole(40)}},
            "scores": pick([{}, {"a": whole(31)}, {"a": 1, "b": 2}]),
            "referrer": pick([None, whole(20), whole(20), 2**62 + number]),
            "seen_at": maybe(instant()),
            "vector": pick([Vectors.dense(real(), real(), 1), Vectors.sparse(3, {1: real()})]),
        }
        for number in range(count)
    ]


def around_a_change_of_clocks(zone):
    """Half an hour before and after the clocks go back, which they then show twice."""
    hours = [
        datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC) + n * 3600 * SECOND for n in range(8760)
    ]
    offsets = [hour.astimezone(ZoneInfo(zone)).utcoffset() for hour in hours[::24]]
    days = [day for day in range(364) if offsets[day + 1] < offsets[day]]
    return [hour + 1800 * SECOND for day in days for hour in hours[24 * day + 7 : 24 * day + 11]][
        1:3
    ]


def survives_pandas(row, zone):
    """It rounds large integers beside a null, and drops the zone that tells two hours apart."""
    times = [row[name].astimezone(ZoneInfo(zone)) for name in ("at", "seen_at") if row[name]]
    is_twice = any(x.replace(fold=0).utcoffset() != x.replace(fold=1).utcoffset() for x in times)
    return not is_twice and (row["referrer"] or 0) < 2**53


def transform(batch):
    """`described` has the dtype and the exact value of all that it gets."""

    def described(value):
        if isinstance(value, np.ndarray):
            return f"{value.dtype} {value.tolist()}"
        return f"{type(value).__name__} {value!r}"

    names = {name.partition(".")[0] for name in INPUTS} | {"scores", "referrer", "seen_at"}
    rows = zip(*(batch[name] for name in sorted(names)), strict=True)
    hours = batch["seen_at"].astype("datetime64[h]")
    return {
        "described": [str(zlib.crc32(str(list(map(described, row))).encode())) for row in rows],
        "referred": np.nan_to_num(batch["referrer"]),
        "hour": np.where(np.isnat(hours), -1, hours.astype("int64") % 24),
        "label": np.stack(batch["expected"]),
    }


def tensors_of(row):
    """By the manual's rules, and with no code of orcalike's."""
    plain = row | {"user.age": row["user"]["age"], "user.home.zip": row["user"]["home"]["zip"]}
    plain["at"] = row["at"] and (row["at"] - EPOCH) // SECOND
    for name, fill in FILLS.items():
        plain[name] = fill if plain[name] is None or plain[name] != plain[name] else plain[name]
    return plain | {
        "price": float(plain["price"]),
        "day": (row["day"] - EPOCH.date()).days,
        "clock": seconds(row["clock"].replace(tzinfo=datetime.UTC) - EPOCH),
        "wait": seconds(row["wait"]),
        "tokens": row["tokens"] + [0] * (LONGEST - len(row["tokens"])),
        "vector": row["vector"].toArray(),
        "described": "",
        "referred": row["referrer"] or 0,
        "hour": row["seen_at"].hour if row["seen_at"] else -1,
    }


def seconds(span):
    return span // SECOND + span.microseconds / 10**6


def batch_of(rows, inputs):
    plain = list(map(tensors_of, rows))
    return {
        name: tf.constant(
            [x[name] for x in plain]
            if dtype == "string"
            else np.array([x[name] for x in plain], dtype)
        )
        for name, (dtype, _) in inputs.items()
    }


def creator(config):
    """Its output is a weighted sum, and with `shows` then 16 bits of a tensor in each place."""

    class Bits(keras.layers.Layer):
        def call(self, inputs):
            parts = []
            for name in config["inputs"]:
                x = inputs[name]
                x = tf.strings.to_hash_bucket_fast(x, 2**62) if x.dtype == tf.string else x
                x = tf.pad(x, [[0, 0], [0, LONGEST - tf.shape(x)[1]]]) if name == "tokens" else x
                parts.append(tf.reshape(tf.bitcast(x, tf.uint16), (tf.shape(x)[0], -1)))
            return tf.cast(tf.concat(parts, 1), tf.float32)

    inputs = {
        name: keras.Input(shape, dtype=dtype, name=name)
        for name, (dtype, shape) in config["inputs"].items()
    }
    bits = keras.layers.Reshape((config["width"],))(Bits(autocast=False)(inputs))
    known = bits[:, : config["width"] - 4 * ("described" in inputs)]
    total = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomUniform(0, 1e-6, 0))(
        known
    )
    model = keras.Model(
        inputs, keras.layers.concatenate([total, bits]) if config["shows"] else total
    )
    # Only the bits that are known beforehand count. Any that differs gives a loss of at least 1.
    count = known.shape[1]

    def wrong_bits(y, output):
        return keras.ops.sum(keras.ops.abs(y - output)[:, 1 : 1 + count], axis=1)

    model.compile(keras.optimizers.SGD(0.0), wrong_bits if config["shows"] else "mse")
    return model


def config_for(inputs, shows):
    inputs = dict(sorted(inputs.items(), key=lambda item: item[0] == "described"))
    sizes = {"string": 4, "int64": 4, "float64": 4}
    width = sum(
        sizes.get(dtype, 2) * int(np.prod([size or LONGEST for size in shape]))
        for dtype, shape in inputs.values()
    )
    return {"inputs": inputs, "width": width, "shows": shows}
