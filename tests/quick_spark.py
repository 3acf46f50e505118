"""Spark settings for tests."""

# Short-lived JVMs start much sooner without the optimising compiler.
QUICK_SPARK = {
    f"spark.{role}.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    for role in ("driver", "executor")
} | {"spark.sql.shuffle.partitions": 4}
