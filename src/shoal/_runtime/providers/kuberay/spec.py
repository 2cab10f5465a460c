"""Reads the worker groups of a RayCluster, and works out what their nodes will offer."""

import math
import shlex
from typing import Any, NamedTuple

from shoal._core.autoscaler.replicas import Scale
from shoal._core.scheduling.accelerators import TPU
from shoal._core.scheduling.labels import check_labels
from shoal._core.scheduling.node_type import NodeType, NotReady
from shoal._core.scheduling.resources import CPU, GPU, to_units
from shoal._runtime.node.config import LABEL_VARIABLES, OVERRIDE_LABELS, OVERRIDE_RESOURCES
from shoal._runtime.providers.cluster_file import MAX_WORKERS
from shoal._runtime.providers.kubernetes.api import Object
from shoal._runtime.providers.kubernetes.templates import GPU_RESOURCE, parse_quantity
from shoal._support.pairs import parse_amount, parse_pairs, parse_resources

_DEFAULT_IDLE_S = 60
_DEFAULT_PORT = 6379
_FLAGS = {"num-cpus": CPU, "num-gpus": GPU, "memory": "memory"}
_CONTAINER_RESOURCES = {
    "cpu": CPU,
    "memory": "memory",
    "google.com/tpu": TPU,
    "aws.amazon.com/neuroncore": "neuron_cores",
}


class WorkerGroup(NamedTuple):
    """One of the `workerGroupSpecs`."""

    path: str  # Where it is in the RayCluster, for a JSON patch.
    node_type: NodeType
    scale: Scale
    workers_to_delete: list[str]


def worker_groups(cluster: Object) -> dict[str, WorkerGroup]:
    """By name."""
    spec = cluster["spec"]
    idle_s = spec.get("autoscalerOptions", {}).get("idleTimeoutSeconds", _DEFAULT_IDLE_S)
    groups = {}
    for index, group in enumerate(spec.get("workerGroupSpecs", [])):
        scale = _scale(group)
        groups[group["groupName"]] = WorkerGroup(
            f"/spec/workerGroupSpecs/{index}",
            _node_type(group, scale, group.get("idleTimeoutSeconds", idle_s)),
            scale,
            group.get("scaleStrategy", {}).get("workersToDelete", []),
        )
    return groups


def head_port(cluster: Object) -> int:
    return int(
        cluster["spec"]["headGroupSpec"].get("rayStartParams", {}).get("port", _DEFAULT_PORT)
    )


def _scale(group: Object) -> Scale:
    hosts = max(1, group.get("numOfHosts", 1))
    if group.get("suspend"):
        return Scale(0, 0, 0, hosts)
    most = min(group.get("maxReplicas", MAX_WORKERS), MAX_WORKERS // hosts)
    least = min(group.get("minReplicas", 0), most)
    return Scale(min(max(group.get("replicas", 0), least), most), least, most, hosts)


def _node_type(group: Object, scale: Scale, idle_s: float) -> NodeType:
    """A group that cannot be read gets no launches for work, and does not hold up the others."""
    not_ready = None
    try:
        resources, labels = _resources(group), _labels(group)
    except (TypeError, ValueError) as error:
        resources, labels = {}, {}
        not_ready = NotReady(f"Its group in the RayCluster is not usable. {error}", has_failed=True)
    return NodeType(
        group["groupName"],
        resources,
        labels,
        min_workers=scale.min_replicas * scale.hosts,
        max_workers=scale.max_replicas * scale.hosts,
        idle_timeout_s=float(idle_s),
        not_ready=not_ready,
    )


def _resources(group: Object) -> dict[str, int]:
    """Each source overrides those before it, as when the operator writes `ray start`."""
    stated = _container(group).get("resources", {})
    amounts: dict[str, Any] = {}
    if "cpu" in stated.get("requests", {}):
        amounts[CPU] = math.ceil(_quantity(stated["requests"]["cpu"]))
    for name, quantity in stated.get("limits", {}).items():
        ours = GPU if GPU_RESOURCE.fullmatch(name) else _CONTAINER_RESOURCES.get(name)
        if ours and _quantity(quantity):
            amounts[ours] = math.ceil(_quantity(quantity))
    amounts |= parse_resources(_flag(group, "resources"))
    for flag, name in _FLAGS.items():
        if text := _flag(group, flag):
            amounts[name] = parse_amount(name, text)
    for name, quantity in group.get("resources", {}).items():
        built_in = {"cpu": CPU, "gpu": GPU, "memory": "memory"}.get(name.lower())
        amount = _quantity(quantity)
        amounts[built_in or name] = math.ceil(amount) if built_in else amount
    amounts |= parse_resources(_variables(group).get(OVERRIDE_RESOURCES, ""))
    if CPU not in amounts:
        raise ValueError("Give its container a cpu limit, or its rayStartParams a num-cpus.")
    return {name: to_units(name, amount) for name, amount in amounts.items()}


def _labels(group: Object) -> dict[str, str]:
    variables = _variables(group)
    labels = {key: variables[name] for name, key in LABEL_VARIABLES.items() if variables.get(name)}
    labels |= parse_pairs(_flag(group, "labels")) | group.get("labels", {})
    return check_labels(labels | parse_pairs(variables.get(OVERRIDE_LABELS, "")))


def _flag(group: Object, name: str) -> str:
    """Its value as `ray start` gets it, which is by way of a shell."""
    return " ".join(shlex.split(group.get("rayStartParams", {}).get(name, "")))


def _variables(group: Object) -> dict[str, str]:
    """Those that are known before there is a pod."""
    variables = {each["name"]: each.get("value", "") for each in _container(group).get("env", [])}
    return {name: value for name, value in variables.items() if "$(" not in value}


def _container(group: Object) -> Object:
    container: Object = group["template"]["spec"]["containers"][0]
    return container


def _quantity(value: object) -> float:
    return float(parse_quantity(str(value)))
