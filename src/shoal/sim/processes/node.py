"""A simulated node: its agent, its other processes and its object store's memory."""

import math
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal._core.agent.agent import Agent
from shoal._core.agent.membership.liveness import NodeExitReason
from shoal._core.ids import new_process_id
from shoal._core.protocol.addresses import AGENT, CONTROL, make_address, name_of, node_key_from_id
from shoal._core.protocol.messages import (
    BlobLocation,
    Block,
    ExitStatus,
    ExpectedImports,
    Job,
    NodeInfo,
    NodeLeaving,
    PinFailure,
    PinFailureReason,
    WorkerExit,
)
from shoal._core.protocol.questions import Questions
from shoal._core.protocol.tickets import AgentGate, FetchAndAdd
from shoal._core.scheduling.labels import NODE_ID
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.resources import UNIT, GpuSizes, ResourceSet
from shoal._core.store.catalog import GONE
from shoal._core.store.storage import WhenPulled, WhenWritten
from shoal.sim.engine.world import Process, World
from shoal.sim.processes.outbox import RecordingOutbox

StartWorker = Callable[["Node", str, Job, FetchAndAdd], Process]

_BROKEN_TRANSFER = PinFailure(PinFailureReason.TRANSFER_FAILED, "it broke")
_DISK_DELAYS_S = (0.001, 0.001, 0.01, 0.1)
_DISK_FAILURE_RATE = 0.1


class _Blob(NamedTuple):
    key: bytes
    size: int
    content: Any


class Node(Process):
    """The agent's process, and the machine under it.

    It is the agent's `host`, which starts and kills workers, and its `storage`, which holds blobs
    and copies them between nodes.
    """

    def __init__(
        self,
        world: World,
        node_id: str,
        host: str,
        resources: dict[str, float],
        start_worker: StartWorker,
        when_ended: Callable[["Node", NodeExitReason], None],
        labels: dict[str, str] | None = None,
        name: str = "",
        gpu_sizes: GpuSizes = (),
    ) -> None:
        self.node_key = node_key_from_id(node_id)
        address = make_address(AGENT, self.node_key, f"{host}:1")
        super().__init__(world, address, host, outbox=RecordingOutbox(world.history, address))
        self.node_id = node_id
        self.resources = resources
        self.gpu_sizes = gpu_sizes
        self.labels = labels or {}
        self.drained_by = math.inf  # Its deadline, once it is being drained.
        self.local_processes: dict[str, Process | None] = {}  # By name. None until it has started.
        self.memory: dict[int | str, _Blob] = {}  # By offset in the arena, or by overflow file.
        self._start_worker = start_worker
        self._when_ended = when_ended
        units = {name: round(amount * UNIT) for name, amount in resources.items()}
        total = ResourceSet.of(units, gpu_sizes)
        view = NodeView(
            node_id, self.address, {**self.labels, NODE_ID: node_id}, ResourcePool.of(total)
        )
        info = NodeInfo(ip=host, hostname=host, name=name or host, is_head=host == "head")
        self.agent = Agent(
            view,
            info,
            self.outbox,
            self.clock,
            Questions(self.outbox),
            host=self,
            storage=self,
            fence=self.channels.fence,
            probe=self.channels.probes.start,
            end_node=self._end,
        )
        self.agent.join(self.channels.router)
        self.step()

    @property
    def all_processes(self) -> list[Process]:
        """The agent, and then the drivers and workers that have started."""
        return [self, *filter(None, self.local_processes.values())]

    def address_for(self, name: str) -> str:
        return make_address(name, self.node_key, f"{self.host}:2")

    def die(self) -> None:
        super().die()
        for process in self.all_processes[1:]:
            process.die()

    def check(self) -> None:
        self.agent.check()

    def spawn(
        self, job: Job, environment: str, imports: ExpectedImports, threads: int
    ) -> tuple[str, AgentGate]:
        name = new_process_id(job.job_id, self.world.random.randbytes).hex()
        ticket_word = 0  # Stands for the shared memory that a real agent and worker both change.

        def add(amount: int) -> int:
            nonlocal ticket_word
            ticket_word += amount
            return ticket_word

        def fork() -> None:
            if name in self.local_processes:
                self.local_processes[name] = self._start_worker(self, name, job, add)

        self.local_processes[name] = None
        self.clock.after(0.001 + self.world.network.delay(is_local=True), fork)
        return name, AgentGate(add)

    def log_warning(self, text: str) -> None:
        self.world.note(f"{self.address} warns: {text}")

    def drain(self, deadline_s: float) -> None:
        self.drained_by = min(self.drained_by, self.world.now + deadline_s)
        self.agent.drain.begin(deadline_s)

    def kill(self, name: str) -> None:
        self.world.history.killed.add(self.address_for(name))
        self.clock.after(self.world.network.delay(is_local=True), self.end_process, name)

    def end_process(self, name: str) -> None:
        """Ends a process of this node, and has the agent hear of it a little later."""
        if name in self.local_processes:
            process = self.local_processes.pop(name)
            if process is not None:
                process.die()
            self.world.after(self.world.network.delay(is_local=True), self.step, self._reap, name)

    def write(self, block: Block, key: bytes, size: int, content: Any) -> None:
        """Destroys whatever it overlaps, so that a reader of freed memory is found out."""
        if not block.path:
            for offset, blob in list(self.memory.items()):
                if isinstance(offset, int) and -blob.size < offset - block.offset < size:
                    del self.memory[offset]
        self.memory[block.path or block.offset] = _Blob(key, size, content)

    def read(self, block: Block, key: bytes) -> Any:
        found = self.memory.get(block.path or block.offset)
        assert found is not None and found.key == key, "a pinned block was given to another"
        return found.content

    def overflow_path(self, key: bytes) -> str:
        return self.world.random_hex(4)

    def write_file(self, source: Block, size: int, file: Block, then: WhenWritten) -> None:
        """The disk is sometimes slow, and sometimes fails."""
        has_worked = self.world.random.random() > _DISK_FAILURE_RATE

        def finish() -> None:
            if has_worked and source.offset in self.memory:  # Whatever lies there by now.
                self.memory[file.path] = self.memory[source.offset]
            then(has_worked)

        self.clock.after(self.world.random.choice(_DISK_DELAYS_S), finish)

    def remove_file(self, path: str) -> None:
        self.memory.pop(path, None)

    def discard_pages(self, start: int, end: int) -> None:
        self.memory = {
            place: held
            for place, held in self.memory.items()
            if isinstance(place, str) or not start <= place < end
        }

    def is_locked(self, offset: int, size: int) -> bool:
        return False  # Simulated processes do not fork, and read nothing once disconnected.

    def pull(self, location: BlobLocation, block: Block, then: WhenPulled) -> None:
        delay_s = self.world.network.delay(is_local=False)
        self.world.after(delay_s, self._begin_transfer, location, block, then)

    def _begin_transfer(self, stored: BlobLocation, block: Block, then: WhenPulled) -> None:
        network = self.world.network
        source = self.world.processes.get(stored.agent)
        if not isinstance(source, Node):
            self.world.after(network.delay(is_local=False), self.step, then, _BROKEN_TRANSFER)
        elif source.is_frozen or network.is_cut(self, source):
            self.world.after(network.timeout_s, self.step, then, _BROKEN_TRANSFER)
        else:
            source.step(source._send_blob, self, stored, block, then)

    def _send_blob(
        self, receiver: "Node", stored: BlobLocation, block: Block, then: WhenPulled
    ) -> None:
        delay_s = self.world.network.delay(is_local=False)
        found = self.agent.catalog.begin_sending(stored.key, receiver.address)

        def finish() -> None:
            if found is not None and self.is_alive:
                source, pin = found
                self.world.history.copied_to.setdefault(self.node_key, set()).add(receiver.node_key)
                receiver.write(block, stored.key, stored.size, self.read(source, stored.key))
                self.step(self.agent.catalog.end_sending, pin)
            problem = None if self.is_alive else _BROKEN_TRANSFER
            if found is None:
                problem = GONE
            receiver.step(then, problem)

        self.world.after(delay_s, finish)

    def _reap(self, name: str) -> None:
        """Tells the agent that a process has ended, after all that the process had sent."""
        for end in list(self.ends):
            if end.other is not None and name_of(end.other.process.address) == name:
                end.drain()
        self.channels.hang_up(self.address_for(name))
        self.agent.process_ended(name, WorkerExit(status=ExitStatus(signal=signal.SIGKILL)))

    def _end(self, reason: NodeExitReason) -> None:
        def leave() -> None:
            self.agent.events.send_now()
            self.outbox[CONTROL].append(NodeLeaving(reason.value, reason.is_intended))
            self.channels.flush()
            self.die()
            self._when_ended(self, reason)

        self.world.after(0, self.step, leave)
