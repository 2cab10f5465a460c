"""What must hold of a whole simulated cluster: after every step, and when all is over."""

from collections import Counter

from shoal.owner.records import Packed, Record
from shoal.scheduling.resources import CPU, GPU, UNIT
from shoal.sim.cluster import Cluster
from shoal.sim.driver import Driver
from shoal.sim.nodes import ControlProcess, Node
from shoal.sim.programs import Program
from shoal.sim.work import WorkerProcess
from shoal.sim.world import Process
from shoal.wire.messages import Stored


class Inspector:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._processes = cluster.world.processes
        self._decided: set[tuple[str, int, str]] = set()  # Bundles of groups that were whole.
        self._third_hand: dict[bytes, list[Program]] = {}  # Who, besides its owner, has lent it.

    def after_step(self, process: Process) -> None:
        if isinstance(process, ControlProcess):
            self._note_groups(process)
        if not process.is_alive:
            return
        process.check()
        if isinstance(process, Node):
            self._check_bundles(process)
        elif isinstance(process, Driver | WorkerProcess):
            self._note_loans(process)
            self._check_use(process.node)
            for record in process.in_hand:
                self._check_alive(process, record)

    def leftovers(self) -> list[str]:
        """What is still held although every program has let go of everything."""
        found = []
        for process in self._processes.values():
            held: dict[str, object] = {}
            if isinstance(process, ControlProcess):
                held = {
                    "actors": process.control.actors._live,
                    "groups": process.control.groups._live,
                }
            elif isinstance(process, Node):
                agent, room = process.agent, process.agent.cluster.here.room
                held = {
                    "resources": not room.free == room.unpinned == room.total,
                    "blobs": agent.catalog._blobs or agent.catalog.allocator.used,
                    "wants": agent.scheduler.waiting.tokens,
                }
            elif isinstance(process, Program):
                held = {"tasks": process.owner.tasks.pending, "loans": process.references.has_loans}
                held["lineage"] = process.owner.lineage.size
            found += [f"{process.address} has {name}" for name, what in held.items() if what]
        return found

    def _check_use(self, node: Node) -> None:
        """By what the workers' code is really doing, whatever the agent believes."""
        used: Counter[object] = Counter()
        for process in node.tenants.values():
            if isinstance(process, WorkerProcess) and process.using is not None:
                shape = dict(process.using.request.shape)
                used.update({name: amount for name, amount in shape.items() if name != CPU})
                used.update({device: min(shape[GPU], UNIT) for device in process.using.devices})
        for name, amount in used.items():
            limit = node.resources[name] if isinstance(name, str) else 1
            assert amount <= limit * UNIT, f"{name!r} is oversubscribed on {node.address}"

    def _note_groups(self, process: ControlProcess) -> None:
        for name, group in process.control.groups._live.items():
            homes = group.record.homes
            assert group.record.state != "PENDING" or not any(homes)
            for position, home in enumerate(homes) if all(homes) else ():
                self._decided.add((name, position, home))
                for node in [node for node in self._cluster.nodes if node.node_id == home]:
                    held = node.agent.bundles.holdings().get(name, ())
                    assert position in held, "a group counts as whole, and is not"

    def _check_bundles(self, node: Node) -> None:
        for group, rooms in node.agent.cluster.here.bundles.items():
            for position in rooms:
                assert (group, position, node.node_id) in self._decided, "a part of a group is held"

    def _note_loans(self, program: Program) -> None:
        for loans in program.references._loans.values():
            for object_id, (record, *_) in loans.items():
                if record.origin is not program.references.origin:
                    lenders = self._third_hand.setdefault(object_id, [])
                    lenders += [program] * (program not in lenders)

    def _check_alive(self, holder: Program, record: Record) -> None:
        owner = self._processes.get(record.origin.address)
        if not isinstance(owner, Program) or not self._are_members(holder, owner):
            return
        if owner is not holder:
            # A reference that is still on its way from a lender can be lost with that lender.
            lenders = self._third_hand.get(record.object_id, [])
            if all(lender.is_alive for lender in lenders) and self._are_members(*lenders):
                assert record.object_id in owner.directory, "a borrowed object was freed"
        elif isinstance(record.value, Packed) and isinstance(stored := record.value.data, Stored):
            node = self._processes.get(stored.agent)
            if isinstance(node, Node) and self._are_members(node):
                assert stored.key in node.agent.catalog._blobs, "a referenced blob was freed"

    def _are_members(self, *processes: Program | Node) -> bool:
        nodes = self._cluster.control.control.nodes
        return all(nodes.is_alive(process.address) for process in processes)
