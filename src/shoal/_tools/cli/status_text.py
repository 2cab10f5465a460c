"""The text of `shoal status`, from the record that `--json` prints."""

from collections.abc import Iterator

from shoal._core.ids import short_id
from shoal._core.scheduling.labels import NODE_ID
from shoal._core.scheduling.phrases import counted
from shoal._state.reader import Row
from shoal._support.pairs import IN_BYTES
from shoal._support.sizes import format_size
from shoal._tools.cli.columns import columns, escape_controls

_UNKNOWN = "unknown"
_BUSIEST_SHOWN = 5
_OLD_S = 5.0  # An older measurement is shown with its age.
_WIDEST_WORK = 50


def status_lines(status: Row, verbose: bool) -> Iterator[str]:
    nodes, groups = status["nodes"], status["placement_groups"]
    alive = [node for node in nodes if node["state"] == "ALIVE"]
    count = counted(len(alive), "node")
    if dead := sum(node["condition"] == "DEAD" for node in nodes):
        count += f", {dead} dead"
    if left := sum(node["condition"] == "LEFT" for node in nodes):
        count += f", {left} drained or stopped"
    yield f"Cluster at {status['address']}: {count}"
    if troubled := sum(bool(n["warning"]) or n["condition"] == "NOT_ANSWERING" for n in alive):
        yield f"Warning: something is wrong with {troubled} of them. See below."
    yield f"Reserved: {_reserved(status['reserved'])}"
    yield f"Used: {_cluster_use(status['utilization'])}"
    yield f"Programs connected: {status['programs']}"
    if any(groups.values()):
        yield f"Placement groups: {groups['placed']} placed, {groups['waiting']} waiting"
    if status["autoscaler"]:
        yield ""
        yield from status["autoscaler"]
    for node in nodes:
        name = "" if node["node_name"] == node["node_ip"] else f" {node['node_name']}"
        yield f"\n{short_id(node['node_id'])}{name} at {node['node_ip']}: {_state(node)}"
        for line in _node_lines(node, verbose):
            yield f"  {escape_controls(line)}"


def _state(node: Row) -> str:
    condition = node["condition"].lower().replace("_", " ")
    if node["state"] == "DEAD":
        return f"{condition}. {node['state_message']}"
    if node["condition"] == "NOT_ANSWERING" and node["silent_s"]:
        condition += f" for {node['silent_s']:.0f} s"
    if node["is_head_node"]:
        condition = "head" if condition == "alive" else f"head, {condition}"
    return f"{condition}. {node['warning']}" if node["warning"] else condition


def _node_lines(node: Row, verbose: bool) -> Iterator[str]:
    if node["state"] == "ALIVE":
        heading = "reserved" if node["counts"] else "reserved, when it last reported"
        yield f"{heading}: {_reserved(node['reserved'])}"
        yield from _use_lines(node["utilization"])
        if node["counts"]:
            yield from _gpu_lines(node["gpus"])
    if labels := [f"{k}={v}" for k, v in sorted(node["labels"].items()) if v and k != NODE_ID]:
        yield f"labels: {', '.join(labels)}"
    yield f"version: {node['version'] or _UNKNOWN}"
    yield from _process_lines(node["processes"] or [], verbose)


def _reserved(amounts: Row) -> str:
    names = sorted(amounts, key=lambda name: (name not in ("CPU", "GPU"), name))
    return ", ".join(
        f"{name} {_amount(name, amounts[name]['used'])}/{_amount(name, amounts[name]['total'])}"
        for name in names
    )


def _amount(resource: str, amount: float) -> str:
    return format_size(amount) if resource in IN_BYTES else f"{round(amount, 4):.12g}"


def _cluster_use(totals: Row) -> str:
    if not totals["measured_nodes"]:
        return _UNKNOWN
    parts = [f"CPU {_share(totals['cpu'])}"]
    if totals["gpu"]:
        parts.append(f"GPU {_share(totals['gpu'])}")
    parts += [f"memory {_bytes_share(totals['memory'])}", f"disk {_bytes_share(totals['disk'])}"]
    text = f"{', '.join(parts)}, on {counted(totals['machines'], 'machine')}"
    if totals["unmeasured_nodes"]:
        text += f". That of {counted(totals['unmeasured_nodes'], 'node')} is unknown"
    return text


def _use_lines(use: Row | None) -> Iterator[str]:
    if use is None:
        yield f"used: {_UNKNOWN}"
        return
    cpu, memory = use["cpu"], use["memory"]
    heading = f"used, {use['age_s']:.0f} s ago" if use["age_s"] > _OLD_S else "used"
    yield (
        f"{heading}: CPU {_share(cpu)} of the {cpu['scope']} ({_cpus(cpu['own'])} by this node), "
        f"memory {_bytes_share(memory)} of the {memory['scope']} ({_size(memory['own'])})"
    )
    disks = [f"{disk['folder']} {_bytes_share(disk)}" for disk in use["disks"]]
    disks.append(f"read {_rate(use['disk_read_per_s'])}")
    disks.append(f"written {_rate(use['disk_written_per_s'])}")
    yield f"disk: {', '.join(disks)}"
    received, sent = _rate(use["network_received_per_s"]), _rate(use["network_sent_per_s"])
    yield f"network: received {received}, sent {sent}"


def _gpu_lines(gpus: list[Row]) -> Iterator[str]:
    for gpu in gpus:
        holders = ", ".join(f"{_work(each)} ({each['share']:g})" for each in gpu["holders"])
        parts = [f"reserved by {holders}" if holders else "not reserved"]
        if gpu["uuid"] or gpu["name"]:
            busy = _UNKNOWN if gpu["busy_percent"] is None else f"{gpu['busy_percent']}%"
            memory = _bytes_share({"used": gpu["memory_used"], "total": gpu["memory_total"]})
            parts.append(f"load {busy}, memory {memory}")
        else:
            parts.append(f"use {_UNKNOWN}")
        name = f" ({gpu['name']})" if gpu["name"] else ""
        yield f"GPU {gpu['index']}{name}: {'; '.join(parts)}"
    yield from dict.fromkeys(gpu["problem"] for gpu in gpus if gpu["problem"])


def _process_lines(processes: list[Row], verbose: bool) -> Iterator[str]:
    """Without `verbose`, only the busiest of the workers that have work."""
    ranked = sorted(processes, key=lambda each: (-(each["cpus"] or 0), -(each["memory"] or 0)))
    working = [each for each in ranked if each["role"] == "worker" and each["work"]]
    shown = ranked if verbose else working[:_BUSIEST_SHOWN]
    if not shown:
        return
    rows = [["PID", "RUNS", "CPU USED/RESERVED", "MEMORY", "DISK READ", "WRITTEN", "GPU MEMORY"]]
    rows += map(_process_cells, shown)
    if not any(each["gpu_memory"] or "GPU" in each["reserved"] for each in shown):
        rows = [row[:-1] for row in rows]
    yield from columns(rows).split("\n")
    if len(working) > len(shown):
        yield f"and {len(working) - len(shown):,} more with work. --verbose lists all."


def _process_cells(process: Row) -> list[str]:
    reserved, work = process["reserved"], process["work"]
    if process["role"] == "worker":
        runs = _work(work[0]) if work else "idle worker"
        cpus = f"{_cpus(process['cpus'])}/{_amount('CPU', reserved.get('CPU', 0))}"
    else:
        runs = f"driver of job {work[0]['id']}" if work else process["role"]
        cpus = _cpus(process["cpus"])
    memory = _size(process["memory"])
    if "memory" in reserved:
        memory += f"/{format_size(reserved['memory'])}"
    return [
        str(process["pid"]),
        escape_controls(runs)[:_WIDEST_WORK],
        cpus,
        memory,
        _rate(process["read_per_s"]),
        _rate(process["written_per_s"]),
        _size(process["gpu_memory"]),
    ]


def _work(work: Row) -> str:
    return f"{work['kind']} {work['name'] or work['id'] or ''}".rstrip()


def _share(level: Row | None) -> str:
    if level is None or level["used"] is None:
        return _UNKNOWN
    return f"{_cpus(level['used'])}/{level['total']:g}"


def _bytes_share(level: Row | None) -> str:
    if level is None or level["used"] is None:
        return _UNKNOWN
    return f"{format_size(level['used'])}/{format_size(level['total'])}"


def _cpus(cpus: float | None) -> str:
    return _UNKNOWN if cpus is None else f"{cpus:.2f}"


def _size(size: float | None) -> str:
    return _UNKNOWN if size is None else format_size(size)


def _rate(per_s: float | None) -> str:
    return _UNKNOWN if per_s is None else f"{format_size(round(per_s))}/s"
