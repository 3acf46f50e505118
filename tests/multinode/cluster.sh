#!/bin/sh
# Usage: unshare --net --mount --pid --fork --kill-child --mount-proc cluster.sh ray|spark PYTHON SCRIPT
# Runs SCRIPT on the head of a three-node cluster, of Ray or of standalone Spark. Each node has its
# own network namespace and its own /mnt, which is its home. The cluster ends with this process.
set -eu
kind=$1 && shift
export HOME=/mnt TMPDIR=/mnt RAY_TMPDIR=/mnt RAY_USAGE_STATS_ENABLED=0
export RAY_health_check_period_ms=1000 RAY_health_check_failure_threshold=3
unset SPARK_LOCAL_IP

mount -t tmpfs none /mnt
ip link set lo up
ip link add hub type bridge
ip address add 10.77.0.1/24 dev hub
ip link set hub up
# Java looks its own host name up, and wants an answer.
printf '127.0.0.1 localhost %s\n' "$(hostname)" > /mnt/hosts
mount --bind /mnt/hosts /etc/hosts

if [ "$kind" = ray ]; then
  export PATH="$(dirname "$1"):$PATH" RAY_AUTH_TOKEN=of-this-test
  memory="--object-store-memory 300000000 --memory 4000000000"
  ray start --head --node-ip-address 10.77.0.1 --num-cpus 0 --include-dashboard false $memory >&2
  export NODE_COMMAND="ray start --address 10.77.0.1:6379 --node-ip-address \$NODE_IP \
    --num-cpus 2 $memory --block"
else
  # As on a real cluster, no Python environment is activated on the workers.
  eval "$("$1" -c 'from orcalike.cluster.context import engine_environment as variables
for name in ("JAVA_HOME", "SPARK_HOME", "PYSPARK_PYTHON"): print(f"export {name}={variables()[name]!r}")')"
  daemon="$SPARK_HOME/bin/spark-class org.apache.spark.deploy"
  # Spark gives a silent worker up after a minute by default.
  export SPARK_DAEMON_JAVA_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Dspark.worker.timeout=20"
  # Ray starts the nodes of one machine 10 s apart, and takes ours for such by their common /tmp.
  export RAY_ON_SPARK_RAY_WORKER_NODE_STARTUP_INTERVAL=0
  export SPARK_LOCAL_IP=10.77.0.1
  $daemon.master.Master --host 10.77.0.1 >/mnt/master.log 2>&1 &
  export NODE_COMMAND="env SPARK_LOCAL_IP=\$NODE_IP $daemon.worker.Worker --host \$NODE_IP \
    --cores 2 --memory 2g --work-dir /mnt/work spark://10.77.0.1:7077"
  until ss --listening --tcp --numeric | grep -q :7077; do sleep 0.2; done
fi

export ADD_NODE="$(dirname "$0")/add_node.sh"
export NODE_2_PID="$("$ADD_NODE" 2)" NODE_3_PID="$("$ADD_NODE" 3)"

mkdir /mnt/project
cd /mnt/project
"$@"
