"""The time to sum a small gradient over 8 nodes whose links have a delay of 10 ms.

Each node is a network namespace, so this needs root. Not every kernel has netem, so a process
passes the packets on and delays them. The comparison is with TensorFlow's collectives of all
members: a ring all-reduce, and a ring gather followed by a sum.
"""

import collections
import ctypes
import fcntl
import json
import multiprocessing
import os
import select
import statistics
import struct
import subprocess
import sys
import time
from pathlib import Path

from reporting import NAMESPACES, has_namespaces, print_table, run_script, save, spread

sys.path.append(str(Path(__file__).parents[1] / "tests"))

NODES, DELAY_S, STEPS, ROUNDS = 8, 0.010, 10, 3
LENGTHS = (1_000, 27_301)
_CLONE_NEWNET, _TUNSETIFF, _IFF_TUN_NO_PI = 0x40000000, 0x400454CA, 0x1001

libc, functions = ctypes.CDLL(None), {}


def new_node(number):
    """Returns a new network namespace, and the far end of its one link."""
    assert libc.unshare(_CLONE_NEWNET) == 0
    link = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(link, _TUNSETIFF, struct.pack("16sH", b"link0", _IFF_TUN_NO_PI))
    steps = (
        f"link set lo up\naddress add 10.78.0.{number + 1}/24 dev link0\nlink set link0 mtu 9000 up"
    )
    subprocess.run(["ip", "-batch", "-"], input=steps, text=True, check=True)
    return os.open("/proc/self/ns/net", os.O_RDONLY), link


def pass_packets_on(links):
    travelling = collections.deque()
    while True:
        wait = max(travelling[0][0] - time.perf_counter(), 0) if travelling else None
        for link in select.select(links, [], [], wait)[0]:
            packet = os.read(link, 2**16)
            if packet[0] >> 4 == 4 and packet[16:19] == bytes([10, 78, 0]):
                travelling.append((time.perf_counter() + DELAY_S, links[packet[19] - 1], packet))
        while travelling and travelling[0][0] <= time.perf_counter():
            os.write(*travelling.popleft()[1:])


def connect():
    import tensorflow as tf

    from orcalike.collectives import rendezvous

    group = rendezvous.connect(rendezvous.this_worker.seat, "", has_gpu=False, compression=None)
    ways = {
        "orcalike": group.all_reduce,
        "ring all-reduce": lambda x: group._of_all("sum", "/CPU:0", x),
        "ring gather": lambda x: tf.reduce_sum(
            tf.reshape(group._of_all("gather", "/CPU:0", x), [NODES, -1]), 0
        ),
    }
    for name, way in ways.items():
        functions[name] = tf.function(way, autograph=False)
    return list(ways)


def time_of(way, length):
    import tensorflow as tf

    ones = tf.ones(length)
    for _ in range(3):  # traces it, and lines the nodes up
        assert functions[way](ones).numpy().tolist() == [NODES] * length
    start = time.perf_counter()
    for _ in range(STEPS):
        functions[way](ones)
    return (time.perf_counter() - start) / STEPS * 1000


def measure():
    import tensorflow  # noqa: F401  (once, for all the forked workers)
    from forked import ForkedWorkers

    namespaces, links = zip(*map(new_node, range(NODES)), strict=True)
    multiprocessing.get_context("fork").Process(
        target=pass_packets_on, args=[links], daemon=True
    ).start()

    def enter(worker):
        assert libc.setns(namespaces[worker], _CLONE_NEWNET) == 0
        return f"10.78.0.{worker + 1}"

    with ForkedWorkers(range(NODES), enter=enter) as workers:
        ways = workers.run(connect)[0]
        results = {length: {way: [] for way in ways} for length in LENGTHS}
        for length in LENGTHS:
            for way in ways * ROUNDS:
                results[length][way].append(max(workers.run(time_of, way, length)))
    return results


def report(results):
    save("rounds", results)
    rows = [
        (
            length,
            way,
            spread(own),
            f"{statistics.median(ways['orcalike']) / statistics.median(own):.2f}",
        )
        for length, ways in results.items()
        for way, own in ways.items()
    ]
    print_table(["Values", "Way", "Milliseconds", "orcalike's share of that"], rows)


if __name__ == "__main__":
    if "--inside" in sys.argv:
        print("RESULT", json.dumps(measure()))
    elif has_namespaces("the rounds"):
        report(run_script(__file__, "--inside", wrapper=NAMESPACES))
