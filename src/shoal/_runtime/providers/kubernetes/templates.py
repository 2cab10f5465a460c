"""Reads a `node_config`, which is a pod, and works out what its node will offer."""

import importlib.util
import math
import re
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.resources import CPU, GPU, LARGEST_AMOUNT, UNIT
from shoal._runtime.providers.base import whole_memory, with_memory
from shoal._runtime.providers.cluster_file import read_labels
from shoal._runtime.providers.kubernetes import labels
from shoal._runtime.providers.kubernetes.api import Object
from shoal._support.sizes import SMALLEST_MEMORY
from shoal._support.yamlfiles import Entry

_QUANTITY = re.compile(r"\+?(\d+\.?\d*|\.\d+)(?:([eE][-+]?\d{1,2})|([KMGTPE]i|[numkMGTPE]))?")
_SCALES = {
    **{letter: Decimal(1000) ** (power - 3) for power, letter in enumerate("num kMGTPE")},
    **{f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
}
GPU_RESOURCE = re.compile(r".+/gpu(\.shared)?|nvidia\.com/mig-.+")
_STANDARD = ("cpu", "memory", "ephemeral-storage")


def read_template(
    node_type: NodeType, node_config: Entry, warnings: list[str]
) -> tuple[NodeType, Object]:
    """Returns the type with the resources and labels that follow from its pod, and the pod.

    Resources that the type states itself take priority. Where the pod does not request them, the
    requests are added to it.
    """
    fields = node_config.fields(optional=["apiVersion", "kind", "metadata", "spec", "image"])
    for key, only in ("apiVersion", "v1"), ("kind", "Pod"):
        if key in fields:
            fields[key].choice([only])
    nothing = Entry.of(None, node_config.source)
    metadata = fields.get("metadata", nothing).fields(optional=["labels", "annotations"])
    spec_entry = fields.get("spec", nothing)
    spec = _typed(spec_entry, "V1PodSpec") if "spec" in fields else {}
    entries = spec_entry.mapping().get("containers", nothing).list()
    main_fields = entries[0].mapping() if entries else {}
    spec["containers"] = spec.get("containers") or [{}]
    main = spec["containers"][0]
    for key in "command", "args":
        if main.pop(key, None):
            warnings.append(str(main_fields[key].error("This has no effect: Shoal runs its own.")))
    if "image" in fields:
        main["image"] = fields["image"].text()

    levels = [each.get("resources", nothing) for each in (spec_entry.mapping(), main_fields)]
    resources = _offered(levels, node_type.resources)
    _add_requests(
        main.setdefault("resources", {}), spec.get("resources") or {}, node_type.resources
    )
    node_selector = {
        k: e.text() for k, e in spec_entry.mapping().get("nodeSelector", nothing).mapping().items()
    }
    stated = labels.from_pod(read_labels(metadata.get("labels", nothing))) | node_type.labels
    for ours, theirs in labels.TOPOLOGY.items():
        if ours in stated and node_selector.setdefault(theirs, stated[ours]) != stated[ours]:
            raise node_config.error(f"Its nodeSelector contradicts the label {ours}.")
    if node_selector:
        spec["nodeSelector"] = node_selector
    stated = labels.combine(labels.from_machine(node_selector, bool(resources.get(GPU))), stated)
    annotations = {k: e.text() for k, e in metadata.get("annotations", nothing).mapping().items()}
    pod = {"metadata": {"annotations": annotations}, "spec": spec}
    return replace(node_type, resources=resources, labels=stated), pod


def has_gpus(container: Object) -> bool:
    limits = container.get("resources", {}).get("limits", {})
    return any(GPU_RESOURCE.fullmatch(name) and limits[name] != "0" for name in limits)


def _offered(levels: list[Entry], stated: dict[str, int]) -> dict[str, int]:
    """The resources that a node offers. `levels` has the pod's `resources`, then its container's.

    A limit overrides a request, and within each the container overrides the pod.
    """
    sections = [each.fields(optional=["requests", "limits", "claims"]) for each in levels]
    amounts = {}
    for section in [own[key] for key in ("requests", "limits") for own in sections if key in own]:
        names = [name for name in section.mapping() if "/" in name or name.startswith("hugepages-")]
        for name, entry in section.fields(optional=[*_STANDARD, *names]).items():
            amounts[name] = math.ceil(_quantity(entry))
            if name == "memory" and 0 < amounts[name] < SMALLEST_MEMORY:
                raise entry.error(
                    "This is too little. Kubernetes reads 16 as bytes and 512m as thousandths of "
                    "a byte: write 16Gi or 512Mi."
                )
    found = {CPU: amounts["cpu"] * UNIT} if "cpu" in amounts else {}
    for name, amount in amounts.items():
        if "/" in name:
            ours = GPU if GPU_RESOURCE.fullmatch(name) else name
            found[ours] = found.get(ours, 0) + amount * UNIT
    memory = amounts.get("memory") or whole_memory(stated)
    return with_memory(found | stated, memory) if memory else found | stated


def _add_requests(resources: Object, of_pod: Object, stated: dict[str, int]) -> None:
    """Adds to a container's `resources` what the type states and nothing requests yet."""
    given = {*resources.get("requests", {}), *resources.get("limits", {})}
    given |= {*of_pod.get("requests", {}), *of_pod.get("limits", {})}
    if stated.get(CPU) and "cpu" not in given:
        resources.setdefault("requests", {})["cpu"] = f"{math.ceil(stated[CPU] / 10)}m"
    if whole_memory(stated) and "memory" not in given:
        resources.setdefault("limits", {})["memory"] = (
            f"{math.ceil(whole_memory(stated) / 2**20)}Mi"
        )
    if stated.get(GPU) and not any(map(GPU_RESOURCE.fullmatch, given)):
        resources.setdefault("limits", {})["nvidia.com/gpu"] = str(stated[GPU] // UNIT)


def _quantity(entry: Entry) -> Decimal:
    with entry.locating_errors():
        return parse_quantity(entry.text())


def parse_quantity(text: str) -> Decimal:
    """By Kubernetes' rules, unlike `parse_size`: 1G is 10**9 and m is milli."""
    found = _QUANTITY.fullmatch(text.strip()[:100])
    amount = Decimal(found[1] + (found[2] or "")) * _SCALES[found[3] or " "] if found else None
    if amount is None or amount > LARGEST_AMOUNT:
        raise ValueError(f"Expected a quantity such as 2, 500m or 4Gi, not {text[:100]!r}.")
    return amount


def _typed(entry: Entry, schema: str) -> Any:
    """Checks keys and types against the client's models. If it is missing, the server will."""
    if importlib.util.find_spec("kubernetes") is None:
        return entry.plain()
    import kubernetes.client  # Optional, and slow to import.

    if container := re.fullmatch(r"(list|dict)[\[(](?:str, )?(.+)[\])]", schema, re.IGNORECASE):
        if container[1].lower() == "list":
            return [_typed(each, container[2]) for each in entry.list()]
        return {key: _typed(each, container[2]) for key, each in entry.mapping().items()}
    model: Any = getattr(kubernetes.client, schema, None)
    if hasattr(model, "attribute_map"):
        schemas = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
        return {key: _typed(e, schemas[key]) for key, e in entry.fields(optional=schemas).items()}
    if schema == "int":
        entry.integer(-(2**63), 2**63)
        return entry.plain() if isinstance(entry.plain(), int) else entry.integer(-(2**63), 2**63)
    return {"str": entry.text, "bool": entry.boolean}.get(schema, entry.plain)()
