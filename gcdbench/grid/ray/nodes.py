"""Asks the nodes of a cluster about their hardware, and which files and plugins they can load."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gcdbench.core.errors import InputError
from gcdbench.grid.ray.shipping import Shipment

_SECONDS_TO_ANSWER = 180


def describe() -> list[dict[str, Any]]:
    """Returns the fields of a `Node` for each node that has CPUs."""

    def examine() -> dict[str, Any]:
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):  # some versions of Ray hide GPUs from such a task
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        from gcdbench.engine import host

        return host.this_node().model_dump() | {"version": version("gcdbench")}

    nodes, described = _working_nodes(), []
    for name, found in _ask(nodes, examine).items():
        if (theirs := found.pop("version")) != version("gcdbench"):
            raise InputError(
                f"--address: {name} has gcdbench {theirs}, not {version('gcdbench')}. Install one version "
                "on all."
            )
        has = nodes[name]["Resources"]
        described.append(
            found
            | {"name": name, "cpus": has["CPU"], "gpus": has.get("GPU", 0)}
            | {"memory": min(found["memory"], int(has["memory"])), "ray_memory": int(has["memory"])}
            | ({} if has.get("GPU") else {"gpu_fault": ""})
        )
    return described


def look(names: Sequence[str], paths: Sequence[str]) -> dict[str, list[str]]:
    """Returns the paths that each node cannot read."""
    nodes = {name: node for name, node in _working_nodes().items() if name in names}
    return _ask(nodes, lambda: [path for path in paths if not os.access(path, os.R_OK)])


def load(names: Sequence[str], plugins: Shipment) -> dict[str, list[str]]:
    """Returns the reasons why plugins do not load on each node."""
    return _ask(
        {name: node for name, node in _working_nodes().items() if name in names}, lambda: plugins.faults()
    )


def _working_nodes() -> dict[str, Any]:
    alive = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return {f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": node for node in alive}


def _ask(nodes: Mapping[str, Any], question: Callable[[], Any]) -> dict[str, Any]:
    """Calls a function on each node. It reserves no CPU, so that a busy cluster answers too."""
    # A process that has started CUDA must not become a trial's, as Ray could no longer choose its GPU.
    has_gpus = any(node["Resources"].get("GPU") for node in nodes.values())
    remote = ray.remote(num_cpus=0, max_calls=1 if has_gpus else 0)(question)
    asked = {
        name: remote.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote()
        for name, node in nodes.items()
    }
    answers = {}
    for name, answer in asked.items():
        try:
            answers[name] = ray.get(answer, timeout=_SECONDS_TO_ANSWER)
        except ray.exceptions.RayError as error:
            raise InputError(
                f"--address: {name} cannot run gcdbench ({str(error).strip().splitlines()[-1]}). Start Ray "
                "on every node from an environment that has it."
            ) from None
    return answers
