"""What nodes really use, as rows, and the cluster's totals, which count a shared machine once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import msgspec

from shoal._core.protocol.messages import NodeReport, StatePart, StateQuery
from shoal._core.protocol.messages.utilization import (
    GpuUtilization,
    Level,
    NetworkTraffic,
    NodeUtilization,
    ProcessUtilization,
    Scope,
)
from shoal._state.reader import Row, StateReader

Scoped = TypeVar("Scoped", Level, NetworkTraffic)


def measurements_in(reports: Iterable[NodeReport]) -> dict[str, NodeUtilization]:
    """By node id, of the nodes that have one."""
    return {
        report.node_id: msgspec.msgpack.decode(report.utilization, type=NodeUtilization)
        for report in reports
        if report.utilization
    }


def cluster_utilization(cluster: StateReader) -> Row:
    """Has every node measure itself, and adds them up."""
    reports, _ = cluster.query(StateQuery(StatePart.UTILIZATION))
    return utilization_totals(measurements_in(reports), len(cluster.live_nodes()))


def utilization_totals(measurements: Mapping[str, NodeUtilization], live_nodes: int) -> Row:
    """Of the nodes that have been measured. A figure that none of them knows is None."""
    by_machine: defaultdict[str, list[NodeUtilization]] = defaultdict(list)
    for node in measurements.values():
        by_machine[node.machine].append(node)
    machines = list(by_machine.values())
    disks = {(n.machine, d.device): d for n in measurements.values() for d in n.disks}.values()
    disk_traffic = [nodes[0].disk_traffic for nodes in machines if nodes[0].disk_traffic]
    networks = [
        network
        for nodes in machines
        for network in _distinct([node.network for node in nodes if node.network])
    ]
    gpus = {gpu.uuid: gpu for node in measurements.values() for gpu in node.gpus if gpu.uuid}
    busy = [gpu.busy_percent for gpu in gpus.values() if gpu.busy_percent is not None]
    return {
        "machines": len(machines),
        "measured_nodes": len(measurements),
        "unmeasured_nodes": max(0, live_nodes - len(measurements)),
        "cpu": _total_level(machines, lambda n: n.cpu, lambda n: n.machine_cpus),
        "memory": _total_level(machines, lambda n: n.memory, lambda n: n.machine_memory.total),
        "disk": _sum_amounts([(disk.used, disk.used + disk.free) for disk in disks]),
        "disk_read_per_s": _sum([each.read_bytes.per_s for each in disk_traffic]),
        "disk_written_per_s": _sum([each.written_bytes.per_s for each in disk_traffic]),
        "network_received_per_s": _sum([each.received.per_s for each in networks]),
        "network_sent_per_s": _sum([each.sent.per_s for each in networks]),
        "gpu": _sum_amounts([(percent / 100, 1) for percent in busy]),
        "gpu_memory": _sum_amounts([(gpu.memory_used, gpu.memory_total) for gpu in gpus.values()]),
    }


def utilization_row(node: NodeUtilization, age_s: float) -> Row:
    """The figures of the node as a whole. `own` are those of its own processes."""
    traffic, network = node.disk_traffic, node.network
    sizes = [each.memory for each in node.processes]
    return {
        "age_s": age_s,
        "interval_s": node.interval_s,
        "machine": node.machine,
        "cpu": _level_row(node.cpu) | {"own": _sum([each.cpus for each in node.processes])},
        "memory": _level_row(node.memory) | {"own": None if None in sizes else _sum(sizes)},
        "disks": [
            {"folder": disk.folder, "used": disk.used, "total": disk.used + disk.free}
            for disk in node.disks
        ],
        "disk_read_per_s": traffic.read_bytes.per_s if traffic else None,
        "disk_written_per_s": traffic.written_bytes.per_s if traffic else None,
        "network_received_per_s": network.received.per_s if network else None,
        "network_sent_per_s": network.sent.per_s if network else None,
    }


def gpu_fields(gpu: GpuUtilization | None) -> Row:
    fields = msgspec.structs.asdict(gpu or GpuUtilization())
    return {name: None if value == "" else value for name, value in fields.items()}


def process_fields(process: ProcessUtilization | None) -> Row:
    """The measured figures. All are None for a worker that has started since the measurement."""
    left_out = ("role", "name", "pid")
    names = [name for name in ProcessUtilization.__struct_fields__ if name not in left_out]
    return {name: getattr(process, name) if process else None for name in names}


def _level_row(level: Level) -> Row:
    return {"used": level.used, "total": level.total, "scope": level.scope.value}


def _total_level(
    machines: list[list[NodeUtilization]],
    level_of: Callable[[NodeUtilization], Level],
    capacity_of: Callable[[NodeUtilization], float],
) -> Row | None:
    """Containers' limits may add up to more than their machine has, so that is the most."""
    amounts = []
    for nodes in machines:
        levels = _distinct([level_of(node) for node in nodes if level_of(node).used is not None])
        if summed := _sum_amounts([(level.used, level.total) for level in levels]):
            total = min(summed["total"], capacity_of(nodes[0]))
            amounts.append((min(summed["used"], total), total))
    return _sum_amounts(amounts)


def _distinct(figures: list[Scoped]) -> list[Scoped]:
    """Of one machine's nodes: one figure for each scope. The whole machine's covers all others."""
    by_scope = {(figure.scope, figure.scope_id): figure for figure in figures}
    whole = by_scope.get((Scope.MACHINE, ""))
    return [whole] if whole else list(by_scope.values())


def _sum_amounts(amounts: Iterable[tuple[float | None, float | None]]) -> Row | None:
    known = [(used, total) for used, total in amounts if used is not None and total is not None]
    if not known:
        return None
    return {"used": sum(used for used, _ in known), "total": sum(total for _, total in known)}


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
