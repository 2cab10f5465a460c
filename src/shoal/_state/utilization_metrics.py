"""What nodes and their processes really use, as Prometheus' gauges under Ray's names.

A figure that is not known has no sample.
"""

from collections.abc import Iterator

from prometheus_client.core import Metric

from shoal._core.protocol.messages import NodeRecord
from shoal._core.protocol.messages.utilization import NodeUtilization, ProcessRole, Scope
from shoal._state.node_details import NodeDetails
from shoal._state.reader import Row, StateReader

Labels = dict[str, str]
_Figure = tuple[str, str, float | None]  # The metric's name, its description, and the value.

_MB = 1e6
_MIB = 2**20
_RAYS_COMPONENTS = {ProcessRole.AGENT: "raylet", ProcessRole.CONTROL: "gcs"}


def utilization_metrics(cluster: StateReader, details: NodeDetails) -> list[Metric]:
    families: dict[str, Metric] = {}
    for labels, figures in _labelled_figures(cluster, details):
        for name, about, value in figures:
            if value is not None:
                if name not in families:
                    families[name] = Metric(name, about, "gauge")
                families[name].add_sample(name, labels, value)
    return list(families.values())


def _labelled_figures(
    cluster: StateReader, details: NodeDetails
) -> Iterator[tuple[Labels, Iterator[_Figure]]]:
    yield {}, _cluster_figures(details.totals())
    for record in cluster.nodes.values():
        if not record.is_alive or record.view.is_guest:
            continue
        node_id, labels = record.view.node_id, _node_labels(record)
        row = details.node_row(record)
        yield labels, _answer_figures(row)
        if node := details.measurements.get(node_id):
            yield labels, _node_figures(node)
        for gpu in row["gpus"]:
            if gpu["uuid"]:
                named = {"GpuDeviceName": gpu["name"] or "", "GpuUuid": gpu["uuid"]}
                yield labels | named | {"GpuIndex": str(gpu["index"])}, _gpu_figures(gpu)
        for process in details.process_rows(node_id) or []:
            named = {"Component": _component(process), "pid": str(process["pid"])}
            yield labels | named, _process_figures(process)


def _node_labels(record: NodeRecord) -> Labels:
    is_head = record.info.is_head
    return {
        "ip": record.info.ip,
        "NodeId": record.view.node_id,
        "RayNodeType": "head" if is_head else "worker",
        "IsHeadNode": "true" if is_head else "false",
    }


def _component(process: Row) -> str:
    """Ray's name for a process: for a worker, that of its class or function."""
    role: str = process["role"]
    if role != ProcessRole.WORKER:
        return _RAYS_COMPONENTS.get(ProcessRole(role), role.replace(" ", "_"))
    if not process["work"]:
        return "ray::IDLE"
    work = process["work"][0]
    if work["kind"] == "job":
        return f"job::{work['id']}"
    # An actor's title is its class, and then its name.
    return f"ray::{(work['name'] or work['kind']).partition(' ')[0]}"


def _cluster_figures(totals: Row) -> Iterator[_Figure]:
    units = {"cpu": "CPUs", "memory": "Bytes of memory", "disk": "Bytes of disk"}
    for name, unit in units.items():
        for part, value in (totals[name] or {}).items():
            about = f"{unit}, {part}, over the nodes that answered. A machine counts once."
            yield f"shoal_cluster_{name}_{part}", about, value


def _answer_figures(row: Row) -> Iterator[_Figure]:
    about = "1 if the node answered this scrape. If not, ray_resources has its last report."
    yield "shoal_node_up", about, int(row["counts"] is not None)
    age_s = row["utilization"]["age_s"] if row["utilization"] else None
    yield "shoal_node_measurement_age_seconds", "Since the node measured what it uses.", age_s


def _node_figures(node: NodeUtilization) -> Iterator[_Figure]:
    cpu, memory, host = node.cpu, node.memory, node.machine_memory
    percent = None if cpu.used is None else 100 * cpu.used / cpu.total
    yield "ray_node_cpu_utilization", "Percent of the node's CPUs that is busy.", percent
    yield "ray_node_cpu_count", "CPUs that the node may use.", cpu.total
    available = None if memory.used is None else max(0, memory.total - memory.used)
    yield "ray_node_mem_used", "Bytes of memory in use, without caches.", memory.used
    yield "ray_node_mem_available", "Bytes of memory left.", available
    yield "ray_node_mem_total", "Bytes of memory that the node may use.", memory.total
    yield "ray_node_mem_used_host", "Bytes of memory in use on the machine.", host.used
    yield "ray_node_mem_total_host", "Bytes of memory of the machine.", host.total
    if memory.scope is Scope.CGROUP:
        yield "ray_node_cgroup_mem_used", "Bytes of memory in use in the cgroup.", memory.used
        yield "ray_node_cgroup_mem_total", "The cgroup's limit in bytes.", memory.total
    for disk in node.disks[:1]:
        full = 100 * disk.used / max(1, disk.used + disk.free)
        yield "ray_node_disk_usage", "Bytes used on the disk of the node's folder.", disk.used
        yield "ray_node_disk_free", "Bytes free on that disk.", disk.free
        yield "ray_node_disk_utilization_percentage", "How full that disk is.", full
    if disks := node.disk_traffic:
        read, written = disks.read_bytes, disks.written_bytes
        yield "ray_node_disk_io_read", "Bytes that the machine has read from disks.", read.total
        yield "ray_node_disk_io_write", "Bytes that it has written to disks.", written.total
        yield "ray_node_disk_io_read_speed", "Bytes read from disks in a second.", read.per_s
        yield "ray_node_disk_io_write_speed", "Bytes written to disks in a second.", written.per_s
        yield "ray_node_disk_io_read_count", "Reads from the machine's disks.", disks.reads.total
        yield "ray_node_disk_io_write_count", "Writes to its disks.", disks.writes.total
        yield "ray_node_disk_read_iops", "Reads from disks in a second.", disks.reads.per_s
        yield "ray_node_disk_write_iops", "Writes to disks in a second.", disks.writes.per_s
    if network := node.network:
        sent, received = network.sent, network.received
        yield "ray_node_network_sent", "Bytes sent, without loopback.", sent.total
        yield "ray_node_network_received", "Bytes received, without loopback.", received.total
        yield "ray_node_network_send_speed", "Bytes sent in a second.", sent.per_s
        yield "ray_node_network_receive_speed", "Bytes received in a second.", received.per_s


def _gpu_figures(gpu: Row) -> Iterator[_Figure]:
    """Ray gives a GPU's memory in mebibytes."""
    used, total = _in_units(gpu["memory_used"], _MIB), _in_units(gpu["memory_total"], _MIB)
    available = None if used is None or total is None else total - used
    yield "ray_node_gpus_available", "1 for each GPU.", 1
    yield "ray_node_gpus_utilization", "Percent of the time that it is busy.", gpu["busy_percent"]
    yield "ray_node_gram_used", "MiB of the GPU's memory in use.", used
    yield "ray_node_gram_available", "MiB of the GPU's memory left.", available
    yield "ray_node_gpu_power_milliwatts", "The power that the GPU draws.", gpu["power_mw"]
    yield "ray_node_gpu_temperature_celsius", "The GPU's temperature.", gpu["temperature_c"]


def _process_figures(process: Row) -> Iterator[_Figure]:
    """Each is of a process together with those that it has started."""
    own, resident = process["memory"], process["resident"]
    percent = None if process["cpus"] is None else 100 * process["cpus"]
    yield "ray_component_cpu_percentage", "Percent of one CPU.", percent
    about = "Resident memory. Pages that processes share are split among them."
    yield "ray_component_rss_bytes", about, resident
    yield "ray_component_rss_mb", about, _in_units(resident, _MB)
    about = "The same without the object store and mapped files."
    yield "ray_component_uss_bytes", about, own
    yield "ray_component_uss_mb", about, _in_units(own, _MB)
    shared = None if own is None else resident - own
    yield "ray_component_shared_bytes", "Its share of the object store and mapped files.", shared
    yield "ray_component_num_fds", "Open files, without its children's.", process["open_files"]
    gpu_memory = _in_units(process["gpu_memory"], _MIB)
    yield "ray_component_gpu_memory_mb", "MiB of the GPUs' memory.", gpu_memory
    yield "ray_component_gpu_percentage", "Percent of one GPU.", process["gpu_percent"]
    read, written = process["read_per_s"], process["written_per_s"]
    yield "shoal_component_disk_read_speed", "Bytes read from disks in a second.", read
    yield "shoal_component_disk_write_speed", "Bytes written to disks in a second.", written


def _in_units(size: float | None, unit: float) -> float | None:
    return None if size is None else size / unit
