"""Forecasts a week of sales for many shops, and compares that with repeating the last week.

Usage: python tutorials/forecasting.py
"""

import keras

import orcalike
from orcalike.datasets import windows

SHOPS, DAYS = 200, 210
PAST, WEEK = 28, 7


def model_creator(config):
    sold = keras.Input((PAST,))
    level = keras.ops.mean(sold, axis=1, keepdims=True) + 1  # so that small and large shops agree
    hidden = keras.layers.Dense(64, "relu")(sold / level - 1)
    model = keras.Model(sold, level * (1 + keras.layers.Dense(WEEK)(hidden)))
    model.compile(keras.optimizers.Adam(0.003), "mae")
    return model


def made_up_sales(spark):
    """Each shop has its own size, its own best day of the week, and a slow trend."""
    days = spark.range(SHOPS * DAYS).selectExpr(f"id % {SHOPS} shop", f"int(id / {SHOPS}) number")
    week = "1 + 0.4 * sin(2 * pi() * (number + shop) / 7)"
    trend = "1 + (shop % 5 - 2) * number / 1000"
    return days.selectExpr(
        "shop",
        "date_add(date '2026-01-01', number) day",
        f"(20 + shop) * ({week}) * ({trend}) * (1 + 0.15 * randn(0)) sold",
    ).cache()


def main():
    sales = made_up_sales(orcalike.init().spark)
    last_week = f"day >= date_add(date '2026-01-01', {DAYS - WEEK})"
    examples = windows(
        sales.where(f"not {last_week}"), PAST, WEEK, time_col="day", series_col="shop"
    )

    est = orcalike.Estimator.from_keras(model_creator, num_workers=2, seed=0)
    columns = {"feature_cols": "sold", "label_cols": "sold"}
    est.fit(examples, epochs=5, batch_size=256, validation_split=0.1, **columns)

    forecasts = est.predict(examples.last()).selectExpr("shop", "day", "posexplode(prediction)")
    forecasts = forecasts.selectExpr("shop", "date_add(day, pos + 1) day", "col forecast")
    naive = sales.selectExpr("shop", f"date_add(day, {WEEK}) day", "sold naive")
    compared = sales.join(forecasts, ["shop", "day"]).join(naive, ["shop", "day"])
    errors = compared.selectExpr("avg(abs(forecast - sold))", "avg(abs(naive - sold))").first()
    print(f"Mean error: {errors[0]:.1f} for the model, and {errors[1]:.1f} for last week's sales.")
    return errors


if __name__ == "__main__":
    main()
