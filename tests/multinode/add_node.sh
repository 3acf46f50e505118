#!/bin/sh
# Usage, inside cluster.sh: add_node.sh N
# Runs NODE_COMMAND at 10.77.0.N, and prints the process id whose end takes the whole node away.
set -eu
NODE_IP=10.77.0.$1 unshare --net --mount --pid --fork --kill-child --mount-proc sh -ec "
  cd /
  mount -t tmpfs none /mnt
  until ip link show eth$1 >/dev/null 2>&1; do sleep 0.1; done
  ip link set lo up
  ip address add 10.77.0.$1/24 dev eth$1
  ip link set eth$1 up
  ip route add default via 10.77.0.1
  exec $NODE_COMMAND" >&2 &
until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
ip link add "port$1" type veth peer name "eth$1" netns $!
ip link set "port$1" master hub up
echo $!
