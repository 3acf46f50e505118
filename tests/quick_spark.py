"""Spark settings for tests."""

# Short-lived JVMs start much sooner without the optimising compiler and the bytecode verifier.
QUICK_JVM = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
QUICK_SPARK = {f"spark.{role}.extraJavaOptions": QUICK_JVM for role in ("driver", "executor")} | {
    "spark.sql.shuffle.partitions": 4
}
