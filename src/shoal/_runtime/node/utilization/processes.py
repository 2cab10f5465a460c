"""Sorts a machine's processes into a node's workers, drivers and services, and measures each."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shoal._core.protocol.messages.utilization import ProcessRole, ProcessUtilization
from shoal._runtime.linux import counters
from shoal._runtime.linux.counters import ProcessStat
from shoal._runtime.linux.processes import command_line, initial_variable
from shoal._runtime.node.config import WORKER_VARIABLE

_NODE_ARGUMENT = "shoal-node"
_SERVICE_ARGUMENTS = {
    "shoal-control": ProcessRole.CONTROL,
    "shoal-autoscaler": ProcessRole.AUTOSCALER,
    "shoal._tools.dashboard": ProcessRole.DASHBOARD,
}


class NodeProcesses(NamedTuple):
    """The processes that the agent knows of."""

    agent: int
    workers: dict[int, str]  # Names by process id.
    drivers: dict[int, str]  # All others that are connected to it.


class Charge(NamedTuple):
    """Whom a process's use is counted for."""

    role: ProcessRole
    name: str = ""


class ProcessTree(NamedTuple):
    """The processes that have one charge, and their totals at one time."""

    stats: dict[int, ProcessStat]  # By id. Parents come before their children.
    disk_bytes: tuple[int, int] | None  # Read and written.


class ProcessCounters(NamedTuple):
    trees: dict[Charge, ProcessTree]
    all_stats: dict[int, ProcessStat]  # Also of processes that are not the node's.

    def node_stats(self) -> dict[int, ProcessStat]:
        return {pid: stat for tree in self.trees.values() for pid, stat in tree.stats.items()}


def read_processes(known: NodeProcesses) -> ProcessCounters:
    stats = counters.process_stats()
    trees = {}
    for charge, pids in sort_processes(stats, known).items():
        # What a fork server has reaped are whole workers.
        is_server = charge.role is ProcessRole.FORK_SERVERS
        disk_bytes = None if is_server else _sum_pairs(map(counters.process_disk_bytes, pids))
        trees[charge] = ProcessTree({pid: stats[pid] for pid in pids}, disk_bytes)
    return ProcessCounters(trees, stats)


def sort_processes(stats: dict[int, ProcessStat], known: NodeProcesses) -> dict[Charge, list[int]]:
    """No process gets two charges. So a submitted command's program is its supervisor's."""
    children = defaultdict(list)
    for pid, stat in stats.items():
        children[stat.parent].append(pid)
    charges: dict[int, Charge] = {}

    def charge_tree(root: int, charge: Charge) -> None:
        pending = [(root, charge)]
        while pending:
            pid, charge = pending.pop()
            if pid in stats and pid not in charges:
                charges[pid] = charge
                for child in children[pid]:
                    if of_child := _charge_of_child(child, stats[child], charge, known):
                        pending.append((child, of_child))

    for pid, name in known.workers.items():
        charge_tree(pid, Charge(ProcessRole.WORKER, name))
    charge_tree(known.agent, Charge(ProcessRole.AGENT))
    for pid in sorted(known.drivers.keys() & stats.keys(), key=lambda pid: stats[pid].start_time):
        charge_tree(pid, Charge(ProcessRole.DRIVER, known.drivers[pid]))
    pids = defaultdict(list)
    for pid, charge in charges.items():
        pids[charge].append(pid)
    return pids


def _charge_of_child(
    pid: int, stat: ProcessStat, parent: Charge, known: NodeProcesses
) -> Charge | None:
    """None for another node, which a driver or the autoscaler has started on this machine."""
    if parent.role is ProcessRole.WORKER or pid in known.workers:
        return parent
    if stat.session == pid:  # As each node and service is.
        arguments = command_line(pid)
        if _NODE_ARGUMENT in arguments:
            return None
        if parent.role is ProcessRole.AGENT:
            for argument, role in _SERVICE_ARGUMENTS.items():
                if argument in arguments:
                    return Charge(role)
    if parent.role is ProcessRole.AGENT:
        return Charge(ProcessRole.FORK_SERVERS)
    if parent.role is ProcessRole.FORK_SERVERS:  # They adopt the orphans of workers.
        name = known.workers.get(stat.group) or initial_variable(pid, WORKER_VARIABLE)
        if name in known.workers.values():
            return Charge(ProcessRole.WORKER, name)
    return parent


def measure_processes(
    before: ProcessCounters,
    after: ProcessCounters,
    shares: dict[int, tuple[int, int] | None],
    interval_s: float,
) -> dict[Charge, ProcessUtilization]:
    """`shares` are those of a `ProcessMemoryReader`."""
    measured = {}
    for charge, tree in after.trees.items():
        live = [pid for pid, stat in tree.stats.items() if not stat.is_zombie]
        if not live:
            continue
        sizes = _sum_pairs(map(shares.get, live)) if shares.keys() >= set(live) else None
        memory, resident = sizes or (None, None)
        read_per_s, written_per_s = _disk_rates(charge, before, tree, interval_s)
        measured[charge] = ProcessUtilization(
            role=charge.role,
            name=charge.name,
            pid=live[0],
            process_count=len(live),
            cpus=_ticks_used(charge, before, tree) / counters.TICKS_PER_S / interval_s,
            memory=memory,
            resident=resident,
            read_per_s=read_per_s,
            written_per_s=written_per_s,
            open_files=counters.open_file_count(live[0]),
        )
    return measured


def _ticks_used(charge: Charge, before: ProcessCounters, tree: ProcessTree) -> int:
    of_the_living = 0
    for pid, stat in tree.stats.items():
        earlier = _earlier_stat(pid, stat, before)
        of_the_living += stat.own_ticks - (earlier.own_ticks if earlier else 0)
    if charge.role is not ProcessRole.WORKER or charge not in before.trees:
        return of_the_living
    # This also has the children that have ended, but falls if one was reaped outside the tree.
    of_all = _all_ticks(tree) - _all_ticks(before.trees[charge])
    return max(of_the_living, of_all)


def _all_ticks(tree: ProcessTree) -> int:
    return sum(stat.own_ticks + stat.reaped_ticks for stat in tree.stats.values())


def _earlier_stat(pid: int, stat: ProcessStat, before: ProcessCounters) -> ProcessStat | None:
    """None for a process that has begun since."""
    earlier = before.all_stats.get(pid)
    return earlier if earlier and earlier.start_time == stat.start_time else None


def _disk_rates(
    charge: Charge, before: ProcessCounters, tree: ProcessTree, interval_s: float
) -> tuple[float, float] | tuple[None, None]:
    if charge in before.trees:
        earlier = before.trees[charge].disk_bytes
    else:  # A driver may have run for long before it connected.
        is_old = any(_earlier_stat(pid, stat, before) for pid, stat in tree.stats.items())
        earlier = None if is_old else (0, 0)
    if earlier is None or tree.disk_bytes is None:
        return None, None
    read, written = tree.disk_bytes
    return max(0, read - earlier[0]) / interval_s, max(0, written - earlier[1]) / interval_s


def _sum_pairs(pairs: Iterable[tuple[int, int] | None]) -> tuple[int, int] | None:
    """Of the processes that could be read: the others have ended, or are another user's."""
    known = [pair for pair in pairs if pair is not None]
    return (sum(a for a, _ in known), sum(b for _, b in known)) if known else None
