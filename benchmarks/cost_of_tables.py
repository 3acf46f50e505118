"""The cost model for DynamicEmbeddings of a billion ids. It projects, and does not measure, a job.

    step = rows a worker * seconds a row * load + rounds * latency + stretch * bytes / bandwidth

Run `cost_model.py` and `recommenders.py` first, whose results give the constants. The lengths of
the messages, and the load of the worker that owns the most frequent ids, are counted in made-up
batches.
"""

import json
import math
import statistics

import dlrm
import numpy as np
from cost_model import MEGABITS, NODES
from recommenders import MIDDLE
from reporting import RESULTS, print_table

from orcalike.collectives.rounds import reduction_rounds
from orcalike.embeddings.hashing import buckets_of
from orcalike.utils.lazy_tf import tf

IDS = 1_000_000_000
VECTOR_BYTES = 4 * dlrm.WIDTH
# An id's request and reply, and a gradient's slice with its address.
LOOKUP_BYTES, SLICE_BYTES = 24 + 16 + VECTOR_BYTES, 8 + VECTOR_BYTES
STORED_BYTES = 8 + 2 * VECTOR_BYTES
DENSE_BYTES = 4 * 109_000
SENDERS = 8  # whose batches are drawn


def routes(nodes):
    """The bytes of a worker's padded messages in a step, and the busiest owner's relative load."""
    lookups, slices = np.zeros((2, SENDERS, nodes))
    for sender in range(SENDERS):
        x, _ = dlrm.clicks(1, IDS, sender)
        for column in range(dlrm.COLUMNS):
            ids, counts = np.unique(x[f"id_{column}"] + column * IDS, return_counts=True)
            owners = buckets_of(tf.constant(ids), nodes).numpy()
            lookups[sender] += np.bincount(owners, minlength=nodes)
            slices[sender] += np.bincount(owners, counts, nodes)
    longest = lookups.max() * LOOKUP_BYTES + slices.max() * SLICE_BYTES
    return nodes * longest, slices.sum(0).max() / slices.sum(0).mean()


def step_seconds(constants, seconds_a_row, nodes):
    """Three exchanges, each after a small reduction, and the sum of the dense gradients."""
    _, latency, stretch = constants
    padded, load = routes(nodes)
    doublings = math.ceil(math.log2(nodes))
    rounds = 3 * doublings + 4 * reduction_rounds(nodes)
    sent = doublings * padded / 2 + reduction_rounds(nodes) * DENSE_BYTES
    return dlrm.BATCH * seconds_a_row * load + rounds * latency + stretch * sent * 8e-6 / MEGABITS


def main():
    def result(name):
        return json.loads((RESULTS / f"{name}.json").read_text())

    constants = result("cost_model")["constants"]
    two_workers = statistics.median(result("recommenders_speed")["dynamic, 2 workers"]) / 1e3
    seconds_a_row = two_workers / (dlrm.BATCH / 2)
    bytes_an_id = result("recommenders_memory")["1"][0] / MIDDLE
    print(f"{1e6 * seconds_a_row:.0f} µs a row, {bytes_an_id:.0f} bytes an id in memory")
    print(f"A full checkpoint has {IDS * STORED_BYTES / 1e9:.0f} GB")
    print("A projection, with a one-core worker a node at 10 Gbit/s, and 4,096 rows a worker")
    rows = []
    for nodes in NODES:
        step = step_seconds(constants, seconds_a_row, nodes)
        memory = IDS * bytes_an_id / nodes / 1e9
        rows.append(
            (nodes, f"{memory:.1f}", f"{1e3 * step:.0f}", f"{nodes * dlrm.BATCH / step:,.0f}")
        )
    print_table(["Nodes", "GB of rows on each", "Step, ms", "Rows a second"], rows)


if __name__ == "__main__":
    main()
