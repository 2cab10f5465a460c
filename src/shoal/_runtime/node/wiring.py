"""Connects the state machines in a node's process to their I/O."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from shoal._core.agent.agent import Agent
from shoal._core.agent.membership.liveness import NodeExitReason
from shoal._core.agent.workers.idle_memory import LARGEST_IDLE_WORKER
from shoal._core.control.records import Records
from shoal._core.control.service import ControlService
from shoal._core.control.settings import ControlSettings
from shoal._core.events.recorder import EventSink
from shoal._core.ids import TaskId
from shoal._core.protocol.addresses import CONTROL, name_of, node_key_of
from shoal._core.protocol.messages import (
    NodeInfo,
    Printed,
    WorkerExit,
)
from shoal._core.protocol.questions import Questions
from shoal._core.protocol.versions import OWN_VERSIONS
from shoal._core.scheduling.resources import CPU, STORE, UNIT
from shoal._runtime.debugging.call_table import read_call_table
from shoal._runtime.linux.memory import private_memory_exceeds
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import (
    Site,
    listed_folder,
)
from shoal._runtime.node.config import (
    ForkServerSetup,
    NodeConfig,
)
from shoal._runtime.node.head.job_archives import JobArchives
from shoal._runtime.node.launch import Daemon
from shoal._runtime.node.resources import describe_node
from shoal._runtime.node.storage import NodeStorage
from shoal._runtime.node.workers.memory_monitor import MemoryMonitor
from shoal._runtime.node.workers.processes import WorkerProcesses, max_workers_for_file_limit

if TYPE_CHECKING:  # Most nodes are never asked what they use.
    from shoal._core.agent.utilization import UtilizationCache


class RunningAgent:
    """An agent with its object store, worker processes and memory monitor.

    The constructor begins to join the cluster, and puts what must be closed on `cleanup`. This
    class is also the `ProcessEvents` of the worker processes, which it passes on to the agent.
    """

    def __init__(
        self,
        config: NodeConfig,
        loop: EventLoop,
        endpoint: Endpoint,
        fork_server: Daemon,
        log_file: str,
        log_event: EventSink,
        end_node: Callable[[NodeExitReason], None],
        cleanup: contextlib.ExitStack,
    ) -> None:
        site = self._site = endpoint.site
        self._config = config
        self._loop = loop
        self._utilization: UtilizationCache | None = None
        view = describe_node(config, site, endpoint.address)
        store_bytes = view.resource_pool.total.amounts[STORE] // UNIT
        storage = NodeStorage(loop, endpoint, store_bytes, config.overflow_dir)
        cleanup.callback(storage.close)
        after_workers_end = cleanup.enter_context(contextlib.ExitStack())

        setup = ForkServerSetup(
            site=site,
            agent=endpoint.address,
            folders_to_remove=[site.folder, listed_folder(site.folder), storage.overflow],
            log_file=log_file,
        )
        questions = Questions(endpoint.outbox)
        has_cpus = view.resource_pool.total.amounts.get(CPU, 0) > 0
        self._processes = WorkerProcesses(
            loop, endpoint, fork_server, setup, questions, self, has_cpus=has_cpus
        )
        cleanup.callback(self._processes.close)
        cleanup.callback(endpoint.abandon)  # So that nobody waits on a node that is ending.

        name = config.name or site.ip
        is_head = not config.head
        grace_s = config.reconnect_grace_s if site.is_relayed else None
        info = NodeInfo(site.ip, socket.gethostname(), name, is_head, OWN_VERSIONS, grace_s)
        self.agent = Agent(
            view,
            info,
            endpoint.outbox,
            loop.clock,
            questions,
            host=self._processes,
            storage=storage,
            fence=endpoint.channels.fence,
            probe=endpoint.channels.probes.start,
            end_node=end_node,
            save_job_files=self._processes.prepare_to_leave,
            worker_cap=max_workers_for_file_limit(),
            is_worker_large=self._is_worker_large,
            log_event=log_event,
            get_utilization=self._get_utilization,
            read_running_calls=self._read_running_calls,
        )
        self._memory_monitor: MemoryMonitor | None = None
        if config.memory_threshold < 1:
            self._memory_monitor = MemoryMonitor(
                loop.clock,
                self.agent.memory_pressure,
                config.memory_threshold,
                workers=self._processes.pids,
                free_fork_servers=self._processes.fork_servers.free_memory,
                is_busy=lambda: self.agent.leases.is_any_in_use,
            )
        endpoint.router.add(self, self._processes, self._processes.fork_servers)
        storage.serve(self.agent.catalog)
        after_workers_end.callback(self.agent.catalog.close)
        self.agent.join(endpoint.router)

    def on_peer_lost(self, peer: str) -> None:
        """Removes the socket of a driver or of a child process that ended without doing so."""
        if node_key_of(peer) == self._site.key:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._site.folder, name_of(peer)))

    def process_started(self, name: str, pid: int) -> None:
        self.agent.worker_registry.note_start(name, pid)

    def process_printed(self, name: str, printed: Printed) -> None:
        self.agent.logs.on_printed(name, printed)

    def process_ended(self, name: str, exit: WorkerExit, limit_reached: str) -> None:
        self.agent.process_ended(name, exit, limit_reached)

    def explain_kill(self, name: str) -> bytes:
        return self._memory_monitor.explain_kill(name) if self._memory_monitor else b""

    def hosts_library_helper(self, name: str) -> bool:
        actor = self.agent.actor_of(name)
        return actor is not None and actor.is_library_helper

    def _get_utilization(self, then: Callable[[bytes, float], None], timeout_s: float) -> None:
        if self._utilization is None:
            try:
                from shoal._runtime.node.utilization.wiring import measure_on_demand
            except OSError:  # Out of descriptors.
                then(b"", 0.0)
                return
            self._utilization = measure_on_demand(
                self._config, self._loop, self._site, self.agent.cluster, self._processes
            )
        self._utilization.get(then, timeout_s)

    def _read_running_calls(self, name: str) -> list[tuple[TaskId, float]] | None:
        _, gate_fd = self._processes.pid_and_gate(name) or (0, -1)
        return read_call_table(gate_fd) if gate_fd >= 0 else None

    def _is_worker_large(self, name: str) -> bool:
        pids = [pid for pid, worker in self._processes.pids().items() if worker == name]
        try:
            return any(private_memory_exceeds(pid, LARGEST_IDLE_WORKER) for pid in pids)
        except OSError:  # Out of descriptors.
            return False


def start_private_control_service(
    config: NodeConfig, loop: EventLoop, site: Site, log_event: EventSink
) -> Endpoint:
    """For a plain `init()`: a control service in the agent's process, which saves nothing."""
    endpoint = Endpoint(loop, site, CONTROL)
    records = Records()
    control = ControlService(
        records.next_incarnation(site.cluster_id),
        ControlSettings(site.node_id, config.node_timeout_s),
        records,
        endpoint.outbox,
        loop.clock,
        fence=endpoint.channels.fence,
        job_files=JobArchives(site.folder, survives_power_loss=False),
        log_event=log_event,
    )
    control.join(endpoint.router)
    return endpoint
