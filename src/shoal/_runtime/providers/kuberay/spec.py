"""Reads the worker groups of a RayCluster, and works out what their nodes will offer."""

import math
import shlex
from typing import Any, NamedTuple

from shoal._core.autoscaler.replicas import Scale
from shoal._core.scheduling.accelerators import TPU
from shoal._core.scheduling.labels import ACCELERATOR_TYPE, check_labels
from shoal._core.scheduling.node_type import NodeType, NotReady
from shoal._core.scheduling.resources import CPU, GPU, UNIT, to_units
from shoal._runtime.node.config import LABEL_VARIABLES, OVERRIDE_LABELS, OVERRIDE_RESOURCES
from shoal._runtime.providers.cluster_file import MAX_WORKERS
from shoal._runtime.providers.kubernetes.api import Object
from shoal._runtime.providers.kubernetes.labels import from_machine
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
_TPU_GENERATIONS = {  # With the cores of a chip, by GKE's name.
    "tpu-v4-podslice": ("v4", 2),
    "tpu-v5-lite-device": ("v5litepod", 1),
    "tpu-v5-lite-podslice": ("v5litepod", 1),
    "tpu-v5p-slice": ("v5p", 2),
    "tpu-v6e-slice": ("v6e", 1),
    "tpu7x": ("v7x", 2),
}
_SUSPENDED = NotReady("Its group is suspended.", has_failed=True)
_RAYS_VARIABLES = "AUTOSCALER_"


class WorkerGroup(NamedTuple):
    """One of the `workerGroupSpecs`."""

    path: str  # Where it is in the RayCluster, for a JSON patch.
    node_type: NodeType
    scale: Scale
    workers_to_delete: list[str]


def worker_groups(cluster: Object) -> dict[str, WorkerGroup]:
    """By name."""
    spec = cluster["spec"]
    groups = {}
    for index, group in enumerate(spec.get("workerGroupSpecs", [])):
        scale = _scale(group)
        groups[group["groupName"]] = WorkerGroup(
            f"/spec/workerGroupSpecs/{index}",
            _node_type(group, scale, spec.get("autoscalerOptions", {})),
            scale,
            group.get("scaleStrategy", {}).get("workersToDelete", []),
        )
    return groups


def head_port(cluster: Object) -> int:
    return int(
        cluster["spec"]["headGroupSpec"].get("rayStartParams", {}).get("port", _DEFAULT_PORT)
    )


def settings_without_effect(cluster: Object) -> list[str]:
    """A sentence for each setting that is meant for Ray's own autoscaler."""
    options = cluster["spec"].get("autoscalerOptions", {})
    notes = [
        f"{each['name']} in autoscalerOptions.env has no effect: it tunes Ray's autoscaler."
        for each in options.get("env", [])
        if each["name"].startswith(_RAYS_VARIABLES)
    ]
    if "version" in options:
        notes.append(
            "autoscalerOptions.version affects only the operator: Shoal has one autoscaler."
        )
    if "ray.io/ippr" in cluster["metadata"].get("annotations", {}):
        notes.append("The annotation ray.io/ippr has no effect: pods are not resized in place.")
    return notes


def _scale(group: Object) -> Scale:
    hosts = max(1, group.get("numOfHosts", 1))
    if group.get("suspend"):
        return Scale(0, 0, 0, hosts)
    most = min(group.get("maxReplicas", MAX_WORKERS), MAX_WORKERS // hosts)
    least = min(group.get("minReplicas", 0), most)
    return Scale(min(max(group.get("replicas", 0), least), most), least, most, hosts)


def _node_type(group: Object, scale: Scale, options: Object) -> NodeType:
    """A group that cannot be read gets no launches for work, and does not hold up the others."""
    not_ready = _SUSPENDED if group.get("suspend") else None
    idle_s = (options | group).get("idleTimeoutSeconds", _DEFAULT_IDLE_S)
    try:
        resources = _resources(group)
        labels = _accelerator_label(group, resources) | _labels(group)
        if TPU in resources and (slice_type := _tpu_slice_type(group)):
            # Only a slice's first host will have it, but one launch brings the whole slice.
            resources.setdefault(f"TPU-{slice_type}-head", UNIT)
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
        priority=group.get("priority", 0),
        grows_gradually=options.get("upscalingMode") == "Conservative",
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
    built_in, custom = _own_resources(group)
    try:
        amounts |= custom or parse_resources(_flag(group, "resources"))
    except ValueError as error:
        raise ValueError(f"In rayStartParams.resources: {error}") from None
    for flag, name in _FLAGS.items():
        if text := _flag(group, flag):
            amounts[name] = parse_amount(name, text)
    amounts |= built_in | parse_resources(_variables(group).get(OVERRIDE_RESOURCES, ""))
    if CPU not in amounts:
        raise ValueError("Give its container a cpu limit, or its rayStartParams a num-cpus.")
    return {name: to_units(name, amount) for name, amount in amounts.items()}


def _own_resources(group: Object) -> tuple[dict[str, float], dict[str, float]]:
    """The group's `resources`: those that have flags of their own, and the custom ones."""
    built_in: dict[str, float] = {}
    custom: dict[str, float] = {}
    for name, quantity in group.get("resources", {}).items():
        if name.lower().endswith("gpu") or GPU_RESOURCE.fullmatch(name):
            built_in[GPU] = math.ceil(_quantity(quantity))
        elif name.lower() in ("cpu", "memory"):
            built_in[_CONTAINER_RESOURCES[name.lower()]] = math.ceil(_quantity(quantity))
        else:
            custom[name] = _quantity(quantity)
    return built_in, custom


def _accelerator_label(group: Object, resources: dict[str, int]) -> dict[str, str]:
    """The model that a node will find on its machine, if the `nodeSelector` settles it."""
    if TPU in resources and (slice_type := _tpu_slice_type(group)):
        return {ACCELERATOR_TYPE: f"TPU-{slice_type.partition('-')[0].upper()}"}
    of_machine = from_machine(_node_selector(group), has_gpus=bool(resources.get(GPU)))
    return {key: value for key, value in of_machine.items() if key == ACCELERATOR_TYPE}


def _tpu_slice_type(group: Object) -> str:
    """Such as "v6e-16", or empty if the `nodeSelector` does not say."""
    selector = _node_selector(group)
    known = _TPU_GENERATIONS.get(selector.get("cloud.google.com/gke-tpu-accelerator", ""))
    sides = selector.get("cloud.google.com/gke-tpu-topology", "").split("x")
    if known is None or not all(map(str.isdecimal, sides)):
        return ""
    generation, cores = known
    return f"{generation}-{cores * math.prod(map(int, sides))}"


def _node_selector(group: Object) -> dict[str, str]:
    selector: dict[str, str] = group["template"]["spec"].get("nodeSelector", {})
    return selector


def _labels(group: Object) -> dict[str, str]:
    variables = _variables(group)
    labels = {key: variables[name] for name, key in LABEL_VARIABLES.items() if variables.get(name)}
    labels |= group.get("labels") or parse_pairs(_flag(group, "labels"))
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
