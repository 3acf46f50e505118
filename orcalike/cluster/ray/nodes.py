"""The nodes of the Ray cluster that this process has joined."""

import ray

from orcalike.cluster.budget import Resources
from orcalike.patches.ray import draining_node_ids

NODE_LABEL = "ray.io/node-id"


def is_connected() -> bool:
    return ray.is_initialized()


def live_nodes_by_id() -> dict[str, Resources]:
    """Leaves out the nodes that have been given notice, on which Ray starts nothing more."""
    alive = (node for node in ray.nodes() if node["Alive"])
    draining = draining_node_ids()
    return {node["NodeID"]: node["Resources"] for node in alive if node["NodeID"] not in draining}


def live_nodes() -> list[Resources]:
    return list(live_nodes_by_id().values())


def this_node() -> str:
    """The name of a resource that only this process's node has."""
    return f"node:{ray.util.get_node_ip_address()}"


def this_node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def nodes_with_cpus() -> dict[str, str]:
    """A label selector. Ray would put what holds no CPU on a head that offers none."""
    closed = [node for node, resources in live_nodes_by_id().items() if not resources.get("CPU")]
    return {NODE_LABEL: f"!in({','.join(closed)})"} if closed else {}


def live_node_ids() -> set[str]:
    return set(live_nodes_by_id())


def hosts_by_node() -> dict[str, str]:
    return {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
