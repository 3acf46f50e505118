"""What a second core gains: two workers against one that is confined to a core.

Each worker has 4,096 rows of a batch, from a cached DataFrame of the wide table. The sides take
turns for three rounds, first on one node and then on two, which are network namespaces.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import psutil
from reporting import NAMESPACES, has_namespaces, print_table, run_script, save, spread
from workloads import FEATURES, WIDE

CLUSTER = Path(__file__).parents[1] / "tests" / "multinode" / "cluster.sh"
ROWS, ROWS_A_WORKER, EPOCHS, ROUNDS = 614_400, 4096, 6, 3


def measure():
    import keras
    import ray

    import orcalike

    class Confine(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            for thread in psutil.Process().threads():
                os.sched_setaffinity(thread.id, [max(os.sched_getaffinity(0))])

    is_cluster = "ADD_NODE" in os.environ
    context = orcalike.init("10.77.0.1:6379" if is_cluster else None)
    while is_cluster and len(ray.nodes()) < 3:
        time.sleep(0.5)
    values = ", ".join(f"float(randn({number}))" for number in range(FEATURES))
    df = context.spark.range(0, ROWS, 1, 8).selectExpr(f"array({values}) features")
    df = df.selectExpr("features", "features[0] label").cache()
    speeds = {1: [], 2: []}
    for number in range(ROUNDS):
        for workers in (1, 2)[:: -1 if number % 2 else 1]:
            options = {"num_workers": workers, "cores_per_worker": 1}
            with orcalike.Estimator.from_keras(lambda config: WIDE.model(keras), **options) as est:
                callbacks = [Confine()] if workers == 1 else []
                batch_size = workers * ROWS_A_WORKER
                history = est.fit(df, EPOCHS, batch_size, callbacks=callbacks, verbose=0)
            print(workers, history.time_split[-1], file=sys.stderr)
            speeds[workers].append(statistics.median(history.rows_per_second[1:]))
    return speeds


def compare():
    script = Path(__file__).resolve()
    results = {"1": run_script(script, "measure")}
    if has_namespaces("the speed-up on two nodes"):
        results["2"] = run_script(script, "measure", wrapper=[*NAMESPACES, CLUSTER, "ray"])
    save("speedup", results)
    rows = []
    for nodes, speeds in results.items():
        one, two = speeds.values()
        ratio = statistics.median(two) / statistics.median(one)
        rows.append((nodes, spread(one), spread(two), f"{ratio:.2f}"))
    print_table(["Nodes", "One worker, rows per second", "Two workers", "Ratio"], rows)


if __name__ == "__main__":
    if sys.argv[1:] == ["measure"]:
        print("RESULT", json.dumps(measure()))
    else:
        compare()
