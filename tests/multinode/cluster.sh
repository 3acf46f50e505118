#!/bin/sh
# Usage: unshare --net --mount --pid --fork --kill-child --mount-proc cluster.sh PYTHON SCRIPT
# Runs SCRIPT on the head of a three-node Ray cluster. Each node has its own network namespace
# and its own /mnt, which holds its temporary files. The cluster ends with this process.
set -eu
export PATH="$(dirname "$1"):$PATH" TMPDIR=/mnt RAY_TMPDIR=/mnt RAY_USAGE_STATS_ENABLED=0
export RAY_health_check_period_ms=1000 RAY_health_check_failure_threshold=3
unset SPARK_LOCAL_IP
memory="--object-store-memory 300000000 --memory 4000000000"

mount -t tmpfs none /mnt
ip link set lo up
ip link add hub type bridge
ip address add 10.77.0.1/24 dev hub
ip link set hub up
# Java looks its own host name up, and wants an answer.
printf '127.0.0.1 localhost %s\n' "$(hostname)" > /mnt/hosts
mount --bind /mnt/hosts /etc/hosts
ray start --head --node-ip-address 10.77.0.1 --num-cpus 0 --include-dashboard false $memory >&2

export ADD_NODE="$(dirname "$0")/add_node.sh" NODE_MEMORY="$memory"
export NODE_2_PID="$("$ADD_NODE" 2)" NODE_3_PID="$("$ADD_NODE" 3)"

mkdir /mnt/project
cd /mnt/project
"$@"
