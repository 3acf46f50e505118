"""Warm training speed: orcalike and each peer in turns, on one cluster, from the same files.

A side's figure is the median over its epochs but the first. Its last loss and its number of
updates are checked against orcalike's, so that no side wins by doing less. A side's processes end
with its turn, because each idle Ray process takes about 1% of a core.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass

import numpy as np
import peers
import ray
from reporting import RESULTS, epoch_timer, print_table, save, spread
from workloads import IMAGES, RECOMMENDER, TEXT, WIDE, Workload

import orcalike

CORES = os.cpu_count()
OURS, STOCK = "orcalike", "stock recipe"
KERAS, KERAS_TUNED, CEILING = "plain Keras", "plain Keras, tuned", "no communication"
ONE_WORKER, STRATEGY = "orcalike, 1 worker", "orcalike, through the strategy"
TURNS = (ONE_WORKER, OURS, CEILING, KERAS_TUNED, KERAS, STRATEGY, STOCK)
_LOSS_TOLERANCE = 0.15


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    rows: int
    batch: int
    peers: tuple[str, ...] = ()
    workers: int = 2
    epochs: int = 3
    accumulation: int | None = None

    @property
    def threads(self):
        return max(CORES // self.workers, 1)

    def model(self, keras, steps_per_execution=1):
        options = {"gradient_accumulation_steps": self.accumulation} if self.accumulation else {}
        return self.workload.model(keras, steps_per_execution, **options)


ALONE = (ONE_WORKER, KERAS, KERAS_TUNED)
CASES = [
    Case("wide, batch 4096", WIDE, 614_400, 4096, (CEILING, STRATEGY, *ALONE, STOCK)),
    Case("wide, batch 256", WIDE, 204_800, 256, (CEILING, STRATEGY, *ALONE, STOCK)),
    Case("wide, 8 steps of 256", WIDE, 204_800, 256, (KERAS_TUNED,), accumulation=8),
    Case("recommender", RECOMMENDER, 614_400, 4096, ALONE),
    Case("text", TEXT, 102_400, 512, ALONE),
    Case("images", IMAGES, 25_600, 128, ALONE),
]


class Bench:
    def __init__(self, folder):
        peers.start_ray(cpus=5 * CORES + 1)
        self._spark = orcalike.init(cores=CORES).spark
        peers.isolate_raydps_fetch()
        self._folder = folder
        self._files = functools.cache(self._write)
        self._converted = functools.cache(
            lambda files: peers.stock_dataset(self._spark.read.parquet(files))
        )
        self._alone = functools.cache(lambda threads, rank: peers.Alone.remote(threads))
        self._estimators = []

    def end_turn(self):
        self._alone.cache_clear()  # Ray ends an actor that has no handle
        while self._estimators:
            self._estimators.pop().shutdown()

    def run(self, case, side):
        files = self._files(tuple(case.workload.features), case.rows)
        if side in (KERAS, KERAS_TUNED):
            process = self._alone(CORES, 0)
            return ray.get(process.keras_fit.remote(case, files, side == KERAS_TUNED))
        if side == CEILING:
            processes = enumerate(self._alone(case.threads, n) for n in range(case.workers))
            return ray.get([one.graph_loop.remote(case, files, n) for n, one in processes])[0]
        df = self._spark.read.parquet(files)
        if side == STOCK:
            return peers.stock(case, self._converted(files))
        import keras

        workers = 1 if side == ONE_WORKER else case.workers
        est = orcalike.Estimator.from_keras(
            lambda config: case.model(keras),
            num_workers=workers,
            cores_per_worker=max(CORES // workers, 1),
            communication="strategy" if side == STRATEGY else "auto",
        )
        self._estimators.append(est)
        timer = epoch_timer(keras)
        history = est.fit(df, case.epochs, case.batch, callbacks=[timer], verbose=0)
        print(f"  {history.time_split[-1]}")
        return timer.ends, history["loss"][-1], int(est.get_model().optimizer.iterations)

    def _write(self, features, rows):
        workload = next(c.workload for c in CASES if tuple(c.workload.features) == features)
        workload.write(folder := tempfile.mkdtemp(dir=self._folder), rows)
        return folder


def measure(cases, rounds, sides):
    results = {
        case.name: {side: {"rows_per_second": []} for side in (OURS, *case.peers) if side in sides}
        for case in cases
    }
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder)
        for number in range(rounds):
            for side in TURNS[:: -1 if number % 2 else 1]:
                for case in (case for case in cases if side in results[case.name]):
                    ends, loss, updates = bench.run(case, side)
                    speeds = list(case.rows / np.diff(ends)[1:])
                    print(f"{case.name}: {side}: {spread(speeds)}, loss {loss:.4f}", flush=True)
                    entry = results[case.name][side]
                    entry["rows_per_second"] += speeds
                    entry.update(loss=loss, updates=updates)
                bench.end_turn()
            save("training", results)
    return results


def report(results):
    rows, unequal = [], []
    for name, sides in results.items():
        ours = sides[OURS]
        for side, entry in sides.items():
            speeds = entry["rows_per_second"]
            ratio = statistics.median(ours["rows_per_second"]) / statistics.median(speeds)
            shown = "" if side == OURS else f"{ratio:.2f}"
            rows.append(
                [name * (side == OURS), side, spread(speeds), f"{entry['loss']:.4f}", shown]
            )
            worse = ours["loss"] > entry["loss"] * (1 + _LOSS_TOLERANCE)
            if worse or entry["updates"] != ours["updates"]:
                unequal.append(f"{name}: {side}")
    print_table(["Work", "Side", "Rows per second", "Last loss", "orcalike's ratio"], rows)
    plot(results)
    if unequal:
        sys.exit(f"These comparisons do not count, for a worse loss or other updates: {unequal}")


def plot(results):
    from matplotlib import pyplot

    heights = [len(sides) + 1 for sides in results.values()]
    figure, panels = pyplot.subplots(
        len(results), figsize=(7, 0.3 * sum(heights) + 0.6), height_ratios=heights, squeeze=False
    )
    for panel, (name, sides) in zip(panels[:, 0], results.items(), strict=True):
        speeds = [np.array(entry["rows_per_second"]) / 1000 for entry in sides.values()]
        low, middle, high = (np.array([f(one) for one in speeds]) for f in (min, np.median, max))
        colours = ["#1f6fb2" if side == OURS else "#b5bcc4" for side in sides]
        panel.barh(list(sides), middle, xerr=[middle - low, high - middle], color=colours)
        for position, (value, end) in enumerate(zip(middle, high, strict=True)):
            panel.text(
                end, position, f"  {value:,.0f}" if value > 20 else f"  {value:.1f}", va="center"
            )
        panel.set(xticks=[], xlim=(0, high.max() * 1.12))
        panel.set_title(name, loc="left", fontsize=10, fontweight="bold")
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("thousand rows a second: median and range of warm epochs", fontsize=10)
    figure.set_layout_engine("constrained")
    figure.savefig(RESULTS / "training.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the names of cases")
    parser.add_argument("--sides", nargs="*", choices=TURNS, default=TURNS)
    options = parser.parse_args()
    chosen = [case for case in CASES if any(part in case.name for part in options.only)]
    report(measure(chosen, options.rounds, options.sides))
