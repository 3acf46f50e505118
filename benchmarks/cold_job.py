"""A whole job on the wide table, from the start of its process to a saved model."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time

from reporting import print_table, run_script, save, spread
from workloads import WIDE

BATCH, EPOCHS = 4096, 10


def ours(folder, rows):
    import orcalike

    def model_creator(config):
        import keras

        return WIDE.model(keras)

    est = orcalike.Estimator.from_keras(model_creator, num_workers=2)
    df = orcalike.init().spark.read.parquet(f"{folder}/in")
    history = est.fit(df, EPOCHS, BATCH, verbose=0)
    est.save(f"{folder}/model.keras")
    return {"loss": history["loss"][-1]}


def start_stock_spark():
    import peers
    import raydp

    from orcalike.cluster.ray.raydp_session import spark_settings

    peers.start_ray(cpus=os.cpu_count() + 3)
    spark = raydp.init_spark("stock", 1, os.cpu_count(), "6g", configs=spark_settings({}))
    peers.isolate_raydps_fetch()
    return spark


def stock(folder, rows):
    import peers
    from training import Case

    dataset = peers.stock_dataset(start_stock_spark().read.parquet(f"{folder}/in"))
    case = Case("cold", WIDE, rows, BATCH, epochs=EPOCHS)
    return {"loss": peers.stock(case, dataset, save_to=folder)[1]}


def raydp_estimator(folder, rows):
    os.environ.update(TF_USE_LEGACY_KERAS="1", RAY_TRAIN_V2_ENABLED="0")  # it predates both
    try:
        import tf_keras
        from raydp.tf import TFEstimator

        model = WIDE.model(tf_keras)
        est = TFEstimator(
            num_workers=2,
            model=model,
            optimizer=model.optimizer,
            loss="mse",
            metrics=["mse"],
            feature_columns="features",
            label_columns="label",
            batch_size=BATCH,
            num_epochs=EPOCHS,
        )
        est.fit_on_spark(start_stock_spark().read.parquet(f"{folder}/in"), max_retries=0)
        est.get_model().save(f"{folder}/raydp.keras")
    except Exception as error:
        cause = error.__cause__ or error
        return {"error": f"{type(cause).__name__}: {str(cause).strip().splitlines()[-1][:200]}"}
    return {"loss": None}  # it reports none


SIDES = {"orcalike": ours, "stock recipe": stock, "RayDP's TFEstimator": raydp_estimator}


def compare(rows, rounds, sides):
    results = {side: {"seconds": []} for side in sides}
    with tempfile.TemporaryDirectory() as folder:
        WIDE.write(f"{folder}/in", rows, files=16)
        for side in sides * rounds:
            if "error" not in results[side]:
                start = time.time()
                result = run_script(__file__, "--rows", rows, "--run", side, folder)
                results[side]["seconds"].append(result.pop("saved_at") - start)
                results[side].update(result)
    save("cold_job", results)
    base = results["orcalike"]
    table = [
        (side, f"does not run: {one['error']}", "", "")
        if "error" in one
        else (
            side,
            spread(one["seconds"]),
            one["loss"] and f"{one['loss']:.4f}",
            f"{statistics.median(one['seconds']) / statistics.median(base['seconds']):.2f}",
        )
        for side, one in results.items()
    ]
    print_table(["Side", "Seconds", "Last loss", "orcalike's ratio"], table)
    if any(base["loss"] > 1.15 * one["loss"] for one in results.values() if one.get("loss")):
        sys.exit("orcalike's loss is worse, so the comparison does not count")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_048_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sides", nargs="*", default=list(SIDES))
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        outcome = SIDES[options.run[0]](options.run[1], options.rows)
        print("RESULT", json.dumps({**outcome, "saved_at": time.time()}))
    else:
        compare(options.rows, options.rounds, options.sides)
