"""What equal random numbers and global BatchNormalization add to a step on two workers.

Each is compared with the same model when every worker draws, or normalizes, for itself. The two
steps take turns many times in the same processes, since the machine's speed varies by far more.
New processes repeat that, since the ratio also differs from one pair of processes to the next.
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from pathlib import Path

from reporting import print_table, run_script, save, spread
from workloads import FEATURES

sys.path.append(str(Path(__file__).parents[1] / "tests"))

RUNS = 5
TURNS = 16
TURN_S = 0.1
MOST_STEPS = 100


def wide(keras, layer):
    x = inputs = keras.Input((FEATURES,))
    for _ in range(3):
        x = layer()(keras.layers.Dense(100, "relu")(x))
    return keras.Model(inputs, keras.layers.Dense(1)(x))


def transformer(keras, _):
    import keras_hub

    x = inputs = keras.Input((32, 128))
    for _ in range(2):
        x = keras_hub.layers.TransformerEncoder(512, 4, dropout=0.1)(x)
    return keras.Model(inputs, keras.layers.Dense(1)(x[:, 0]))


def resnet(keras, _):
    import keras_hub

    stacks = [64, 128, 256, 512], [2, 2, 2, 2], [1, 2, 2, 2]
    backbone = keras_hub.models.ResNetBackbone(
        [64], [7], *stacks, "basic_block", image_shape=(64, 64, 3)
    )
    pooled = keras.layers.GlobalAveragePooling2D()(backbone.output)
    return keras.Model(backbone.input, keras.layers.Dense(1)(pooled))


# The model, the batch size, and what is measured.
CASES = {
    "wide with dropout, batch 4,096": (wide, 4096, "randomness"),
    "wide with dropout, batch 256": (wide, 256, "randomness"),
    "transformer, batch 32": (transformer, 32, "randomness"),
    "wide with normalization, batch 4,096": (wide, 4096, "normalization"),
    "wide with normalization, batch 256": (wide, 256, "normalization"),
    "ResNet-18 at 64 pixels, batch 32": (resnet, 32, "normalization"),
}


def on_one_core(worker):
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    return "127.0.0.1"


def step_function(group, case, *, is_equal):
    import keras
    import tensorflow as tf

    from orcalike.patches.tools import replacing
    from orcalike.step import randomness
    from orcalike.step.function import StepFunction
    from orcalike.step.global_batch import GlobalBatch

    build, _, measured = CASES[case]
    layers = keras.layers
    keras.utils.set_random_seed(0)
    is_random = measured == "randomness"
    model = build(keras, lambda: layers.Dropout(0.2) if is_random else layers.BatchNormalization())
    model.compile(keras.optimizers.SGD(0.001, momentum=0.9), "mse")
    model.optimizer.build(model.trainable_variables)
    mode = "global" if is_equal else "local"
    steps = GlobalBatch(model=model, group=group, training=True, batch_norm=mode)
    spec = tf.TensorSpec(model.input_shape), tf.TensorSpec([None, 1])
    for_itself = replacing(randomness, "_by_rows", lambda whole: {})
    with contextlib.nullcontext() if is_equal else for_itself:
        return StepFunction(steps, spec)


def time_steps(cases):
    """On each worker. Returns the seconds of a step in each turn, without and with equality."""
    import tensorflow as tf

    from orcalike.collectives import rendezvous
    from orcalike.data.batches.steps import StepBlock

    group = rendezvous.connect(rendezvous.this_worker.seat, "", has_gpu=False, compression=None)
    results = {}
    for case in cases:
        functions = [step_function(group, case, is_equal=x) for x in (False, True)]
        rows = CASES[case][1] // group.size
        shapes = functions[0].steps.model.input_shape[1:], (1,)

        def block_of(steps, rows=rows, shapes=shapes):
            data = tuple(tf.random.normal((steps * rows, *shape)) for shape in shapes)
            shares = (rows,) * group.size
            return StepBlock(data=data, count=steps, shares=shares, rank=group.rank, size=0)

        def seconds(function, block):
            group.min_max([0], "start together")
            start = time.perf_counter()
            function(block)
            return (time.perf_counter() - start) / block.count

        *_, warm = (seconds(function, block_of(2)) for function in functions * 2)
        block = block_of(group.broadcast(min(int(TURN_S / warm) + 1, MOST_STEPS), "agree"))
        results[case] = []
        for turn in range(TURNS):
            order = -1 if turn % 2 else 1
            results[case].append([seconds(x, block) for x in functions[::order]][::order])
    return results


def measure(nodes, cases):
    import forked
    import tensorflow  # noqa: F401  (once, for both forked workers)

    forked.WAIT_S = 1500
    with forked.ForkedWorkers([0, nodes - 1], enter=on_one_core) as workers:
        return workers.run(time_steps, cases)[0]


def row_of(case, nodes, runs):
    turns = [turn for run in runs for turn in run[case]]
    without, with_it = (1000 * statistics.median(own) for own in zip(*turns, strict=True))
    added = [statistics.median(100 * (b / a - 1) for a, b in run[case]) for run in runs]
    return case, nodes, f"{without:.2f}", f"{with_it:.2f}", spread(added, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", choices=(1, 2), default=[1, 2])
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        (nodes,) = options.nodes
        cases = [x for x in CASES if nodes == 1 or CASES[x][2] == "normalization"]
        print("RESULT", json.dumps(measure(nodes, [x for x in cases if options.only in x])))
        return
    child = __file__, "--child", "--only", options.only, "--nodes"
    results = {nodes: [run_script(*child, nodes) for _ in range(RUNS)] for nodes in options.nodes}
    save("equality", results)
    print_table(
        ["Model", "Nodes", "Each for itself, ms", "Equal, ms", "Added, %"],
        [row_of(case, nodes, runs) for nodes, runs in results.items() for case in runs[0]],
    )


if __name__ == "__main__":
    main()
