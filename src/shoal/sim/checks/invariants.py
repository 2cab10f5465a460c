"""What must hold of a whole simulated cluster: after every step, and when all is over."""

import math
from collections import Counter
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from shoal._core.agent.membership.liveness import NodeExitReason
from shoal._core.owner.records import ObjectRecord, PackedValue
from shoal._core.protocol.messages import BlobLocation, GroupState
from shoal._core.scheduling.commands import is_command_slot
from shoal._core.scheduling.quotas import Quota
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import CPU, GPU, GPU_MEMORY, UNIT, with_gpu_share
from shoal.sim.cluster import Cluster
from shoal.sim.engine.world import Process
from shoal.sim.history import GroupHistory
from shoal.sim.processes.control import ControlProcess
from shoal.sim.processes.node import Node
from shoal.sim.processes.owner import OwnerProcess
from shoal.sim.processes.worker import WorkerProcess
from shoal.sim.programs.driver import Driver
from shoal.sim.task_script import is_in_zone


class InvariantChecker:
    """An observer of the world that raises AssertionError when an invariant is broken."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._processes = cluster.world.processes
        self._history = cluster.world.history
        # The group, index and node id of each bundle, once its whole group has been placed.
        self._placed_bundles: set[tuple[str, int, str]] = set()
        self._last_lease: dict[str, int] = {}  # The newest that was checked, by node.
        # By object id: the borrowers that have passed the reference on.
        self._other_lenders: dict[bytes, list[OwnerProcess]] = {}

    def after_step(self, process: Process) -> None:
        if isinstance(process, ControlProcess):
            self._note_groups(process)
        if not process.is_alive:
            return
        process.check()
        if isinstance(process, Node):
            self._check_bundles(process)
            self._check_order(process)
        elif isinstance(process, Driver | WorkerProcess):
            self._note_borrows(process)
            self._check_use(process.node)
            self._check_quotas(process.job.job_policy)
            for record in process.held_refs:
                self._check_alive(process, record)

    def leaks(self) -> list[str]:
        """Describes all that is still held. Once programs have let go, it must be nothing."""
        return [
            f"{process.address} has {name}"
            for process in self._processes.values()
            for name, holdings in _holdings_of(process).items()
            if holdings
        ]

    def after_node_end(self, node: Process, reason: NodeExitReason) -> None:
        assert isinstance(node, Node)
        assert node.node_key in self._history.faulted_nodes, (
            f"a healthy node has ended: {reason.value}"
        )
        if reason is not NodeExitReason.DRAINED or not self._are_members(node):
            return
        if node.node_key in self._cluster.drained_early:
            is_busy = any(isinstance(each, WorkerProcess) for each in node.local_processes.values())
            assert not is_busy, "a drained node has left early, with work on it"
        for key, blob in node.agent.catalog._blobs.items():
            owner = self._processes.get(blob.owner)
            if blob.is_complete and isinstance(owner, OwnerProcess) and self._are_members(owner):
                value = owner.owner.blobs._own.get(key)
                is_here = (
                    value is not None
                    and isinstance(value.data, BlobLocation)
                    and value.data.agent == node.address
                )
                assert not is_here, "a drained node has left with an object that is needed"

    def _check_use(self, node: Node) -> None:
        """No resource is oversubscribed, going by what the workers' code is really using."""
        used: Counter[object] = Counter()
        for process in node.local_processes.values():
            if isinstance(process, WorkerProcess) and process.assignment_in_use is not None:
                shape: dict[str, Any] = dict(process.assignment_in_use.request.shape)
                memory = shape.pop(GPU_MEMORY, 0)
                for device in process.assignment_in_use.devices:
                    if memory:
                        assert node.gpu_sizes[device], "GPU memory was promised without a size"
                        shape[GPU] = Fraction(memory, node.gpu_sizes[device])
                    used[device] += min(shape[GPU], UNIT)
                for resource, amount in shape.items():
                    # A slot shrinks while it is in use, when the cluster grows.
                    if resource != CPU and not is_command_slot(resource):
                        used[resource] += amount
        for name, amount in used.items():
            limit = node.resources[name] if isinstance(name, str) else 1
            assert amount <= limit * UNIT, f"{name!r} is oversubscribed on {node.address}"

    def _check_quotas(self, job_policy: JobPolicy) -> None:
        if job_policy.quota:
            self._check_quota(Quota(job_policy.quota, job_policy.account, job_policy.job))
        if limits := self._history.account_quotas.get(job_policy.account):
            self._check_quota(Quota(limits, job_policy.account))

    def _check_quota(self, quota: Quota) -> None:
        """The code that runs under a quota uses no more than that."""
        used: Counter[str] = Counter()
        for process in self._processes.values():
            if not isinstance(process, WorkerProcess) or not quota.covers(process.job.job_policy):
                continue
            # Work on a node that was declared dead does not count.
            if process.assignment_in_use is None or not self._are_members(process):
                continue
            assignment, sizes = process.assignment_in_use, process.node.gpu_sizes
            held_sizes = [sizes[device] for device in assignment.devices if sizes]
            for name, amount in with_gpu_share(assignment.request.shape, held_sizes):
                # A task that wakes from a wait takes its CPUs back without asking.
                if name != CPU or not process.has_blocked:
                    used[name] += amount
        assert all(used[name] <= limit for name, limit in quota.limits), "a quota is exceeded"

    def _check_order(self, node: Node) -> None:
        """No new lease has overtaken a request that differs only by a higher priority."""
        known = self._last_lease.get(node.address, 0)
        for lease in [each for each in node.agent.leases if each.number > known]:
            self._last_lease[node.address] = lease.number
            granted = lease.request
            assert node.drained_by == math.inf, "a draining node has taken new work"
            for entry in node.agent.queue.entries.values():
                wanted = entry.request
                is_alike = replace(wanted, priority=granted.priority) == granted
                if is_alike and not node.agent.quotas.of(entry):
                    assert wanted.priority <= granted.priority, "a priority was passed over"

    def _note_groups(self, process: ControlProcess) -> None:
        """Records the groups that count as placed, and checks that they really are."""
        for name, group in process.control.groups.table.live.items():
            bundle_nodes = group.record.bundle_nodes
            assert group.record.state is not GroupState.PENDING or not any(bundle_nodes)
            if not all(bundle_nodes):
                continue
            if group.spec.is_command:  # No program has asked for it.
                gang = GroupHistory(name, "STRICT_SPREAD", ("",) * len(bundle_nodes), False)
                self._history.groups.setdefault(name, gang)
            wanted = self._history.groups[name]
            is_spread = len(set(bundle_nodes)) == len(bundle_nodes)
            assert is_spread or wanted.strategy != "STRICT_SPREAD", "a group is not spread out"
            for position, bundle_node in enumerate(bundle_nodes):
                self._placed_bundles.add((name, position, bundle_node))
                for node in [node for node in self._cluster.nodes if node.node_id == bundle_node]:
                    held = node.agent.bundles.holdings().get(name, ())
                    assert position in held, "a group counts as whole, and is not"
                    is_suitable = is_in_zone(node.labels, wanted.zones[position])
                    assert is_suitable, "a bundle lies on a node that its selector rules out"

    def _check_bundles(self, node: Node) -> None:
        """A node offers a bundle only once the whole group has been placed."""
        for group, pools in node.agent.cluster.here.bundles.items():
            self._history.groups[group].node_keys.add(node.node_key)
            for position in pools:
                assert (group, position, node.node_id) in self._placed_bundles, (
                    "a part of a group is held"
                )

    def _note_borrows(self, program: OwnerProcess) -> None:
        for lent in program.references._lent.values():
            for object_id, (record, *_) in lent.items():
                if record.origin is not program.references.origin:
                    lenders = self._other_lenders.setdefault(object_id, [])
                    if program not in lenders:
                        lenders.append(program)

    def _check_alive(self, holder: OwnerProcess, record: ObjectRecord) -> None:
        """An object that user code can still reach has not been freed."""
        owner = self._processes.get(record.origin.address)
        if not isinstance(owner, OwnerProcess) or not self._are_members(holder, owner):
            return
        if owner is not holder:
            # A reference that is still on its way from a lender can be lost with that lender.
            lenders = self._other_lenders.get(record.object_id, [])
            if all(lender.is_alive for lender in lenders) and self._are_members(*lenders):
                assert record.object_id in owner.records_by_id, "a borrowed object was freed"
        elif isinstance(record.value, PackedValue) and isinstance(record.value.data, BlobLocation):
            stored = record.value.data
            node = self._processes.get(stored.agent)
            if isinstance(node, Node) and self._are_members(node):
                assert stored.key in node.agent.catalog._blobs, "a referenced blob was freed"

    def _are_members(self, *processes: OwnerProcess | Node) -> bool:
        nodes = self._cluster.control.control.nodes
        return all(nodes.is_alive(process.address) for process in processes)


def _holdings_of(process: Process) -> dict[str, object]:
    """What a process can leak, by description. A value is true if it holds any."""
    if isinstance(process, ControlProcess):
        control = process.control
        return {
            "actors": control.actors.live,
            "groups": control.groups.table.live,
            "supervisors": control.submissions.supervisors.by_worker,
            "jobs' lease queues": control.submissions.leases.by_number,
            "quota in use": any(ledger.usages for ledger in control.quotas._ledgers.values()),
        }
    if isinstance(process, Node):
        agent = process.agent
        pool = agent.cluster.here.resource_pool
        return {
            "a drain that never ends": process.drained_by < math.inf,
            "resources": pool.free != pool.total or pool.free_after_tasks != pool.total,
            "blobs": agent.catalog._blobs or agent.catalog.allocator.used,
            "lease requests": agent.queue.entries,
            "a reservation": pool.reservation or agent.reservations.holds,
        }
    if isinstance(process, OwnerProcess):
        return {
            "tasks": process.owner.tasks.pending,
            "borrowers": process.references.has_borrowers,
            "lineage": process.owner.lineage.size,
        }
    return {}
