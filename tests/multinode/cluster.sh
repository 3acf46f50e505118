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

for node in 2 3; do
  # In a PID namespace of its own, so that one signal takes the whole node away.
  unshare --net --mount --pid --fork --kill-child --mount-proc sh -ec "
    mount -t tmpfs none /mnt
    until ip link show eth$node >/dev/null 2>&1; do sleep 0.1; done
    ip link set lo up
    ip address add 10.77.0.$node/24 dev eth$node
    ip link set eth$node up
    ip route add default via 10.77.0.1
    exec ray start --address 10.77.0.1:6379 --node-ip-address 10.77.0.$node --num-cpus 2 \
      $memory --block" >&2 &
  until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
  ip link add "port$node" type veth peer name "eth$node" netns $!
  ip link set "port$node" master hub up
  export "NODE_${node}_PID=$!"
done

mkdir /mnt/project
cd /mnt/project
"$@"
