"""Reads and checks a scenario file."""

import dataclasses
import re
from typing import NamedTuple

from shoal._api.options.requests import PREEMPTION_GRACE_S
from shoal._api.placement_groups import MOST_BUNDLES
from shoal._core.protocol.messages import Layout
from shoal._core.scheduling.bundles import STRATEGIES
from shoal._core.scheduling.labels import Selector, check_labels, parse_selector
from shoal._core.scheduling.node_type import Limits
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import (
    CPU,
    GPU,
    GPU_MEMORY,
    UNIT,
    GpuSizes,
    Shape,
    built_in_meant,
    make_shape,
    to_units,
)
from shoal._core.scheduling.validation import check_priority, check_quota, check_weight
from shoal._runtime.providers.cluster_file import read_gpu_sizes, read_limits
from shoal._support.durations import parse_duration
from shoal._support.pairs import parse_amount
from shoal._support.spelling import suggestion
from shoal._support.yamlfiles import Entry

FORMAT_VERSION = 1
MOST_NODES = 1000
MOST_WORK = 200_000
"""Tasks, actors and groups in all."""

_MOST_GPUS = 4096
_LONGEST_S = 10 * 365 * 86_400
_STARTUP_S = 60.0
_SCALING = ("available_node_types", "max_workers", "idle_timeout_minutes")
_COMMON = ("name", "at", "every", "duration", "from", "priority")
_PLACED = ("resources", "label_selector", "fallback_strategy", "scheduling_strategy", "preemptible")
_KEYS_OF = {
    "tasks": (*_COMMON, *_PLACED),
    "actors": (*_COMMON, *_PLACED),
    "groups": (*_COMMON, "bundles", "strategy", "label_selector"),
}

Fields = dict[str, Entry]


class NodeSpec(NamedTuple):
    """One node of a scenario."""

    name: str
    resources: dict[str, float]
    labels: dict[str, str]
    joins_at: float = 0.0
    kind: str = ""  # The name of its entry in the file, which may stand for several nodes.
    cost: float | None = None
    gpu_sizes: GpuSizes = ()


@dataclasses.dataclass(eq=False)
class Batch:
    """Tasks, actors or groups that are alike."""

    job_policy: JobPolicy  # Its `job` is the name that the scenario gives.
    name: str
    kind: str
    count: int
    at: float
    every: float
    duration: tuple[float, float] | None  # The least and the most, or None for no end.
    submitters: list[str]  # The names of the nodes that submit it, in turn.
    request: Request  # Of a group, only the priority counts.
    layout: Layout | None = None
    strategy: str = ""

    @property
    def job(self) -> str:
        return self.job_policy.job


@dataclasses.dataclass
class Scenario:
    """A scenario file, checked."""

    nodes: list[NodeSpec]  # The first is the head.
    batches: list[Batch]
    spills_back: bool = True
    seed: int = 0
    limits: Limits | None = None  # For an autoscaler.
    startups: dict[str, float] = dataclasses.field(default_factory=dict)  # By node type.


def read_scenario(root: Entry) -> Scenario:
    version = root.mapping().get("version")
    if version is not None and version.integer(least=1) > FORMAT_VERSION:
        raise version.error(f"This Shoal reads up to version {FORMAT_VERSION}. Upgrade it.")
    fields = root.fields(["jobs"], ["nodes", "version", "spillback", "seed", *_SCALING])
    if not fields.keys() & {"nodes", "available_node_types"}:
        raise root.error("The key 'nodes' is missing.")
    only_a_head = Entry.of([{"name": "head", "resources": {}}], root.source)
    nodes, named = _nodes(fields.get("nodes", only_a_head))
    scenario = Scenario(nodes, [])
    _read_types(fields, scenario)
    jobs: set[str] = set()
    total = 0
    for number, entry in enumerate(_non_empty_list(fields["jobs"]), 1):
        job = entry.fields(["work"], ["name", "priority", "weight", "quota"])
        job_policy = _job_policy(job, _name(job, f"job-{number}"))
        if job_policy.job in jobs:
            raise entry.error(f"Another job is named {job_policy.job!r}.")
        jobs.add(job_policy.job)
        for work in _non_empty_list(job["work"]):
            scenario.batches.append(_batch(work, job_policy, _priority(job, 0), named, nodes[0]))
            total += scenario.batches[-1].count
            if total > MOST_WORK:
                raise work.error(f"A scenario has at most {MOST_WORK:,} tasks, actors and groups.")
    scenario.spills_back = "spillback" not in fields or fields["spillback"].boolean()
    scenario.seed = fields["seed"].integer() if "seed" in fields else 0
    return scenario


def _read_types(fields: Fields, scenario: Scenario) -> None:
    types = fields.get("available_node_types")
    if types is None:
        for key in fields.keys() & _SCALING:
            raise fields[key].error(
                "This key has an effect only together with available_node_types."
            )
        return
    scenario.limits = limits = read_limits(types, fields, other_keys=["startup"], least_memory=0)
    most = min(limits.max_workers, sum(kind.max_workers for kind in limits.types))
    if len(scenario.nodes) + most > MOST_NODES:
        raise types.error(f"A scenario has at most {MOST_NODES:,} nodes. Lower max_workers.")
    for kind, entry in zip(limits.types, types.mapping().values(), strict=True):
        if kind.idle_timeout_s > _LONGEST_S:
            raise entry.error("Its idle timeout can be ten years at most.")
        if any(node.kind == kind.name for node in scenario.nodes):
            raise entry.error(f"A node is named {kind.name!r} too.")
        startup = entry.mapping().get("startup")
        scenario.startups[kind.name] = _seconds(startup) if startup else _STARTUP_S


def _nodes(listed: Entry) -> tuple[list[NodeSpec], dict[str, list[NodeSpec]]]:
    """Returns the nodes, and also the nodes that each name in a `from` stands for."""
    nodes: list[NodeSpec] = []
    named: dict[str, list[NodeSpec]] = {}
    for number, entry in enumerate(_non_empty_list(listed), 1):
        fields = entry.fields(
            ["resources"], ["name", "count", "labels", "joins_at", "cost", GPU_MEMORY]
        )
        name = _name(fields, f"node{number}")
        count = fields["count"].integer(1, MOST_NODES) if "count" in fields else 1
        if len(nodes) + count > MOST_NODES:
            raise entry.error(f"A scenario has at most {MOST_NODES:,} nodes.")
        gpus = fields["resources"].mapping().get(GPU)
        sizes = read_gpu_sizes(fields, int(min(_amount(GPU, gpus), _MOST_GPUS)) if gpus else 0)
        resources = {key: amount / UNIT for key, amount in _shape(fields["resources"])}
        if resources.get(GPU, 0) % 1 or resources.get(GPU, 0) > _MOST_GPUS:
            raise fields["resources"].error(f"A node has whole GPUs, and at most {_MOST_GPUS}.")
        labels = {}
        if "labels" in fields:
            with fields["labels"].locating_errors():
                labels = check_labels(_texts(fields["labels"]))
        joins_at = _time(fields, "joins_at")
        if joins_at and not nodes:
            raise fields["joins_at"].error(
                "The first node is the head, and is there from the start."
            )
        names = [f"{name}-{index}" for index in range(1, count + 1)] if count > 1 else [name]
        cost = fields["cost"].number(0, 1e12) if "cost" in fields else None
        added = [NodeSpec(each, resources, labels, joins_at, name, cost, sizes) for each in names]
        if taken := named.keys() & {name, *names}:
            raise entry.error(f"Another node is named {min(taken)!r}.")
        named.update({node.name: [node] for node in added})
        named[name] = added
        nodes += added
    return nodes, named


def _job_policy(job: Fields, name: str) -> JobPolicy:
    weight = 1.0
    quota = JobPolicy().quota
    if "weight" in job:
        with job["weight"].locating_errors():
            weight = check_weight(job["weight"].number())
    if "quota" in job:
        with job["quota"].locating_errors():
            quota = check_quota({key: _amount(key, n) for key, n in job["quota"].mapping().items()})
    return JobPolicy(name, weight, quota)


def _batch(
    entry: Entry,
    job_policy: JobPolicy,
    priority: int,
    nodes: dict[str, list[NodeSpec]],
    head: NodeSpec,
) -> Batch:
    given = entry.fields([], {*_KEYS_OF, *(key for keys in _KEYS_OF.values() for key in keys)})
    kinds = [kind for kind in _KEYS_OF if kind in given]
    if len(kinds) != 1:
        raise entry.error("Give a count of one of tasks, actors and groups, as in `tasks: 10`.")
    (kind,) = kinds
    required = {"tasks": ["duration"], "actors": [], "groups": ["bundles"]}[kind]
    fields = entry.fields([kind, *required], _KEYS_OF[kind])
    batch = Batch(
        job_policy,
        name=_name(fields, kind),
        kind=kind,
        count=fields[kind].integer(1, MOST_WORK),
        at=_time(fields, "at"),
        every=_time(fields, "every"),
        duration=_duration(fields["duration"]) if "duration" in fields else None,
        submitters=_submitters(fields["from"], nodes) if "from" in fields else [head.name],
        request=_request(fields, kind, _priority(fields, priority)),
    )
    if batch.at + batch.every * (batch.count - 1) > _LONGEST_S:
        raise entry.error("The last of these would arrive after more than ten years.")
    if kind == "groups":
        bundles = _non_empty_list(fields["bundles"])
        if len(bundles) > MOST_BUNDLES:
            raise fields["bundles"].error(f"A group has at most {MOST_BUNDLES} bundles.")
        shapes = [_shape(bundle) for bundle in bundles]
        if () in shapes:
            raise bundles[shapes.index(())].error("A bundle cannot be empty.")
        batch.layout = Layout(shapes, [batch.request.selectors[0]] * len(shapes))
        batch.strategy = fields["strategy"].choice(STRATEGIES) if "strategy" in fields else "PACK"
    return batch


def _request(fields: Fields, kind: str, priority: int) -> Request:
    selectors = [_selector(fields["label_selector"]) if "label_selector" in fields else ()]
    if "fallback_strategy" in fields:
        for fallback in fields["fallback_strategy"].list():
            selectors.append(_selector(fallback.fields(["label_selector"])["label_selector"]))
    strategy = fields.get("scheduling_strategy")
    is_preemptible = "preemptible" in fields and fields["preemptible"].boolean()
    return Request(
        _shape(fields["resources"]) if "resources" in fields else ((CPU, UNIT),),
        tuple(selectors),
        spread=strategy is not None and strategy.choice(("DEFAULT", "SPREAD")) == "SPREAD",
        for_actor=kind == "actors",
        priority=priority,
        grace_s=PREEMPTION_GRACE_S if is_preemptible else None,
    )


def _submitters(entry: Entry, nodes: dict[str, list[NodeSpec]]) -> list[str]:
    name = entry.text()
    if name not in nodes:
        raise entry.error(f"No node is named {name[:100]!r}.{suggestion(name[:100], nodes)}")
    if nodes[name][0].joins_at:
        raise entry.error("Work cannot be submitted from a node that has joins_at.")
    return [node.name for node in nodes[name]]


def _shape(entry: Entry) -> Shape:
    amounts = {}
    for name, amount in entry.mapping().items():
        if meant := built_in_meant(name):
            raise amount.error(f"This would be a custom resource. Did you mean {meant!r}?")
        with amount.locating_errors():
            amounts[name] = to_units("The amount", _amount(name, amount))
    with entry.locating_errors():
        return make_shape(amounts)


def _amount(name: str, entry: Entry) -> float:
    """Allows small amounts of memory, since a scenario may count it in any unit."""
    with entry.locating_errors():
        return parse_amount(name, entry.text(), smallest_memory=0)


def _selector(entry: Entry) -> Selector:
    with entry.locating_errors():
        return parse_selector(_texts(entry))


def _priority(fields: Fields, default: int) -> int:
    if "priority" not in fields:
        return default
    with fields["priority"].locating_errors():
        return check_priority("priority", fields["priority"].integer(least=-(10**15)))


def _duration(entry: Entry) -> tuple[float, float]:
    times = [_seconds(each) for each in entry.list()] if entry.is_list else [_seconds(entry)] * 2
    if len(times) != 2 or times[0] > times[1]:
        raise entry.error("Expected one time, or the least and the most, as in [10s, 2m].")
    return times[0], times[1]


def _time(fields: Fields, key: str) -> float:
    return _seconds(fields[key]) if key in fields else 0.0


def _seconds(entry: Entry) -> float:
    with entry.locating_errors():
        seconds = parse_duration(entry.text())
    if seconds > _LONGEST_S:
        raise entry.error("A time can be ten years at most.")
    return seconds


def _name(fields: Fields, default: str) -> str:
    name = fields["name"].text().strip() if "name" in fields else default
    if not re.fullmatch(r"[^\x00-\x1f\x7f-\x9f\ufffe\uffff]{1,60}", name):
        raise fields["name"].error("A name is one line of 1 to 60 characters.")
    return name


def _texts(entry: Entry) -> dict[str, str]:
    return {key: value.text() for key, value in entry.mapping().items()}


def _non_empty_list(entry: Entry) -> list[Entry]:
    if not (entries := entry.list()):
        raise entry.error("This list is empty.")
    return entries
