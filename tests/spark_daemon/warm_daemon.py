"""Spark's Python daemon, with the slow imports done once, before it forks its workers.

Spark ends a worker that has been idle for a minute, so most tests would wait for these imports.
The tests that start a cluster of their own use Spark's ordinary daemon.
"""

import gc
import importlib

from pyspark.daemon import manager

if __name__ == "__main__":
    gc.disable()
    for name in ("pandas", "pyarrow", "ray", "tensorflow", "keras"):
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    manager()
