#!/usr/bin/env bash
# Runs a command as two nodes: two network namespaces, joined by a virtual cable. Needs root and iproute2.
#   benchmarks/two_nodes.sh python benchmarks/same_as_ddp.py --nodes 2 --devices 2
# The nodes have no other network, so the model must be in the Hugging Face cache already.
set -euo pipefail
name=zero3-$$
trap 'ip netns delete "$name-0"; ip netns delete "$name-1"' EXIT
ip netns add "$name-0"
ip netns add "$name-1"
ip link add cable netns "$name-0" type veth peer name cable netns "$name-1"

nodes=()
for node in 0 1; do
  ip -n "$name-$node" address add "192.0.2.$((node + 1))/24" dev cable
  ip -n "$name-$node" link set cable up
  ip -n "$name-$node" link set lo up
  NODE_RANK=$node MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=cable HF_HUB_OFFLINE=1 \
    ip netns exec "$name-$node" "$@" &
  nodes+=($!)
done
for process in "${nodes[@]}"; do wait "$process"; done
