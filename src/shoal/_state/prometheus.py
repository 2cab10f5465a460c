"""The cluster's metrics and its users' own, as a collector for prometheus-client."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from shoal._core.ids import worker_id_of
from shoal._core.protocol.messages import (
    ListMetrics,
    MetricSeries,
    ProcessReport,
    StatePart,
    StateQuery,
    TaskOutcome,
)
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.resources import STORE, UNIT
from shoal._state.actors import state_of
from shoal._state.attempts import FAILED, FINISHED, state_after, unfinished
from shoal._state.node_details import NODE_PARTS, NodeDetails
from shoal._state.reader import StateReader
from shoal._state.utilization_metrics import utilization_metrics

CONTENT_TYPE = CONTENT_TYPE_LATEST


class _Reading(NamedTuple):
    """The totals of one series of a user's metric."""

    series: MetricSeries
    process: str  # Set only for a gauge.
    values: list[float]


def exposition(cluster: StateReader) -> bytes:
    """The page that Prometheus scrapes."""
    return generate_latest(_ClusterCollector(cluster))


class _ClusterCollector(Collector):
    def __init__(self, cluster: StateReader) -> None:
        self._cluster = cluster

    def collect(self) -> Iterator[Metric]:
        cluster = self._cluster
        reports, processes = cluster.query(StateQuery(NODE_PARTS | StatePart.TASKS))
        built_in = [
            *_work_metrics(cluster, processes),
            *_node_metrics(cluster.live_nodes()),
            *utilization_metrics(cluster, NodeDetails(cluster, reports, processes)),
        ]
        yield from built_in
        totals = cluster.ask(ListMetrics())
        by_name: defaultdict[str, list[_Reading]] = defaultdict(list)
        for series, process, values in totals.readings:
            by_name[_sample_name(series)].append(_Reading(series, process, values))
        # Prometheus refuses a whole page on which one name has two meanings.
        taken = {family.name for family in built_in}
        dropped = totals.dropped
        for name, readings in by_name.items():
            kept = [] if name in taken else _like_the_first(readings)
            dropped += len(readings) - len(kept)
            if kept:
                yield _user_metric(name, kept)
        about = (
            "Series of users' metrics left out: too many, or at odds with another of their name."
        )
        yield GaugeMetricFamily("shoal_dropped_series", about, value=dropped)


def _work_metrics(cluster: StateReader, processes: dict[str, ProcessReport]) -> Iterator[Metric]:
    tasks = Counter((attempt.kind.name, attempt.state) for attempt in unfinished(processes))
    outcomes: Counter[tuple[str, str]] = Counter()
    for key, count in cluster.task_counts():
        outcomes[key.name, key.outcome.value] += count
        tasks.update({(key.name, FINISHED): 0, (key.name, FAILED): 0})  # Both series always exist.
        if key.outcome is not TaskOutcome.PREEMPTED:
            tasks[key.name, state_after(key.outcome)] += count
    about = "Attempts at tasks and actor calls. Ended ones are counted since the start."
    yield _gauge("ray_tasks", about, ["Name", "State"], tasks)
    about = "Ended attempts. FAILED counts only those that were not retried."
    family = CounterMetricFamily("shoal_task_attempts_total", about, labels=["Name", "Outcome"])
    for labels, count in outcomes.items():
        family.add_metric(labels, count)
    yield family
    actors = Counter((actor.info.class_name, state_of(actor)) for actor in cluster.actors.values())
    yield _gauge("ray_actors", "Actors.", ["Name", "State"], actors)
    groups = Counter((group.state.value,) for group in cluster.groups)
    yield _gauge("ray_placement_groups", "Placement groups.", ["State"], groups)
    gaps = cluster.history_gaps
    about = "Dead actors that are no longer listed, nor counted in ray_actors."
    yield CounterMetricFamily("shoal_history_dropped_actors_total", about, gaps.forgotten_actors)
    about = "Ended tasks that the history no longer has."
    dropped = sum(gaps.unlisted_attempts.values())
    yield CounterMetricFamily("shoal_history_dropped_tasks_total", about, value=dropped)


def _node_metrics(nodes: list[NodeView]) -> Iterator[Metric]:
    yield GaugeMetricFamily("ray_cluster_active_nodes", "Live nodes.", value=len(nodes))
    resources, held = {}, {}
    for node in nodes:
        for name, total in node.resource_pool.total.amounts.items():
            used = (
                node.store_used * UNIT
                if name == STORE
                else total - node.resource_pool.free.amounts[name]
            )
            if not name.startswith("node:"):
                resources[name, "USED", node.node_id] = used / UNIT
                resources[name, "AVAILABLE", node.node_id] = max(0, total - used) / UNIT
        for account, usage in node.usage.items():
            for name, amount in usage.held.items():
                held[account, name, node.node_id] = amount / UNIT
    yield _gauge("ray_resources", "Logical resources.", ["Name", "State", "NodeId"], resources)
    yield _gauge("shoal_job_resources", "What each job holds.", ["Job", "Name", "NodeId"], held)
    stores = {(node.node_id,): node.store_used for node in nodes}
    yield _gauge("ray_object_store_memory", "Bytes in the object store.", ["NodeId"], stores)


def _gauge(name: str, about: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    """The keys of `values` are tuples of the labels' values."""
    family = GaugeMetricFamily(name, about, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


def _sample_name(series: MetricSeries) -> str:
    name = f"ray_{series.name}"
    return f"{name.removesuffix('_total')}_total" if series.kind == "counter" else name


def _like_the_first(readings: list[_Reading]) -> list[_Reading]:
    first = readings[0].series
    return [
        each
        for each in readings
        if each.series.kind == first.kind and each.series.boundaries == first.boundaries
    ]


def _user_metric(name: str, readings: list[_Reading]) -> Metric:
    first = readings[0].series
    family_name = name.removesuffix("_total") if first.kind == "counter" else name
    family = Metric(family_name, first.description, first.kind)
    for tags, values in _sum_by_tags(readings).items():
        labels = dict(tags)
        if first.kind != "histogram":
            family.add_sample(name, labels, values[0])
            continue
        counts = list(itertools.accumulate(values[:-1]))
        for boundary, count in zip((*first.boundaries, math.inf), counts, strict=True):
            family.add_sample(f"{name}_bucket", labels | {"le": floatToGoString(boundary)}, count)
        family.add_sample(f"{name}_sum", labels, values[-1])
        family.add_sample(f"{name}_count", labels, counts[-1])
    return family


def _sum_by_tags(readings: list[_Reading]) -> dict[tuple[tuple[str, str], ...], list[float]]:
    """Adds up series that differ only in their descriptions."""
    totals: dict[tuple[tuple[str, str], ...], list[float]] = {}
    for series, process, values in readings:
        tags = (*series.tags, ("WorkerId", worker_id_of(process))) if process else series.tags
        earlier = totals.get(tags, [0.0] * len(values))
        totals[tags] = [a + b for a, b in zip(earlier, values, strict=True)]
    return totals
