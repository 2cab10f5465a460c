"""The life of a node's process: it joins a cluster, serves until it must end, and cleans up.

A node that the cluster has declared dead comes back as a new one, by executing itself again.
What only a node on TCP or a head needs is imported late, to keep a plain `init()` fast.
"""

import contextlib
import logging
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from shoal._core.agent.agent import Agent
from shoal._core.agent.membership.liveness import NodeExitReason
from shoal._core.events.kinds import EventKind
from shoal._core.ids import NODE_ID_SIZE
from shoal._core.protocol.addresses import AGENT, CONTROL
from shoal._core.protocol.messages import (
    GetLaunchLabels,
    NodeLeaving,
)
from shoal._core.protocol.versions import OWN_VERSIONS
from shoal._runtime.net.busy_polling import BusyPoller
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.folder_claims import claim_folder
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import (
    NodeFile,
    Site,
    listen_local,
    log_to,
    make_folder,
    network_identity,
    publish_node_file,
)
from shoal._runtime.net.tokens import read_token, write_token
from shoal._runtime.node.config import (
    MAX_SETUP_BYTES,
    NODE_VARIABLES,
    REJOIN_VARIABLE,
    NodeConfig,
    NodeNotStarted,
    NodeStarted,
)
from shoal._runtime.node.launch import Daemon
from shoal._runtime.node.left_files import clear_abandoned_folders, clear_node_folder
from shoal._runtime.node.node_log import NODE_LOG, NodeLog, carry_over, take_carried_events
from shoal._runtime.node.wiring import RunningAgent, start_private_control_service
from shoal.exceptions import AuthenticationError, RayError

T = TypeVar("T")

_LAUNCHER_CHECK_S = 0.5
_QUICK_STOP_S = 0.5  # If a stop takes longer, other nodes are told to send no more work.
_SENDING_TIMEOUT_S = 5.0  # At a stop. Jobs' files that take longer are left on the disk.
_REJOIN_TIMEOUT_S = 600.0
_MOST_SIDECAR_PORTS = 2
_SAVING_TIMEOUT_S = 3.0  # For the control service to save that the head was stopped.
_LOG_CHECK_S = 10.0
_EXPELLED = (NodeExitReason.FENCED, NodeExitReason.CUT_OFF)  # The cluster counts it as dead.
_ORDERLY = (NodeExitReason.STOPPED, NodeExitReason.DRAINED)
_log = logging.getLogger("shoal")


def run_node(launcher: socket.socket, rejoin: str, fork_server: Daemon) -> NoReturn:
    """`rejoin` is the configuration of a node that is rejoining. Others get it from `launcher`."""
    status = 1
    fds: list[int] = []
    try:
        if rejoin:
            config = msgspec.json.decode(rejoin, type=NodeConfig)
        else:
            setup, fds, _, _ = socket.recv_fds(launcher, MAX_SETUP_BYTES, _MOST_SIDECAR_PORTS)
            config = msgspec.msgpack.decode(setup, type=NodeConfig)
        for fd in fds:
            os.set_inheritable(fd, False)
        status = _Node(config, launcher, [socket.socket(fileno=fd) for fd in fds]).run(fork_server)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


class _Node:
    """Runs the event loop from the node's start to its end."""

    _node_log: NodeLog  # Once it has a folder.

    def __init__(
        self, config: NodeConfig, launcher: socket.socket, sidecar_listeners: list[socket.socket]
    ) -> None:
        self._config = config
        self._sidecar_listeners = sidecar_listeners
        self._launcher = launcher
        self._launcher_pid = os.getppid()
        self._is_rejoining = bool(config.folder)
        # Neither a head, nor the small agent of a driver outside the cluster.
        self._is_worker_node = bool(config.head) and config.started_by != "driver"
        self._cleanup = contextlib.ExitStack()
        self._loop = EventLoop()
        self._busy_poller = BusyPoller(self._loop.epoll)
        self._endpoints: list[Endpoint] = []  # The agent's is the last.
        self._agent: Agent | None = None  # Once it has joined.
        self._exit_reason: NodeExitReason | None = None
        self._stop_autoscaling: Callable[[], None] = lambda: None

    def run(self, fork_server: Daemon) -> int:
        """Returns the exit status, unless the node rejoins."""
        with self._cleanup:
            self._watch_signals_and_launcher()
            try:
                agent, node_file = self._start(fork_server)
            except (OSError, ValueError, RayError) as error:
                self._cleanup.close()
                self._tell_launcher(NodeNotStarted(pickle.dumps(error)))
                return 1
            self._tell_launcher(NodeStarted(node_file))
            while self._exit_reason is None:
                self._turn()
            reason = self._exit_reason
            self._leave(agent, reason)
            rejoins = reason in _EXPELLED and self._is_worker_node
            if rejoins:
                self._prepare_to_rejoin(node_file.site, agent, reason)
            if reason is NodeExitReason.INCOMPATIBLE:
                self._report_mismatch(agent, node_file.site)
            elif reason is not NodeExitReason.STOPPED and self._config.started_by == "start":
                _log.warning("%s It %s.", reason.value, "joins anew" if rejoins else "stops")
        if rejoins:
            os.dup2(self._launcher.fileno(), 0)
            os.environ[REJOIN_VARIABLE] = msgspec.json.encode(self._config).decode()
            os.execv(sys.executable, sys.orig_argv)
        return 1 if reason is NodeExitReason.INCOMPATIBLE else 0

    # Starting.

    def _start(self, fork_server: Daemon) -> tuple[Agent, NodeFile]:
        config = self._config
        if config.started_by != "driver" and any(map(os.environ.get, NODE_VARIABLES)):
            from shoal._runtime.node.launcher_variables import apply_node_variables

            apply_node_variables(config)
        if self._is_rejoining:
            claim_folder(config.folder)  # Its lock was lost when this process executed itself.
        folder = config.folder or make_folder(config.temp_dir)
        self._cleanup.callback(clear_node_folder, folder)
        keeps_log = config.keeps_log or config.outlives_launcher
        self._node_log = NodeLog(folder)
        log_file = self._node_log.path if keeps_log else ""
        if log_file:  # Whoever reads the launcher's output must not be kept waiting by the node.
            log_to(log_file)
            self._node_log.date_warnings()
        self._keep_trimming_log()

        site = Site(folder, os.urandom(NODE_ID_SIZE).hex(), "", os.urandom(8).hex())
        site = replace(site, ports=config.ports, is_guest=config.started_by == "driver")
        while_joining = self._cleanup.enter_context(contextlib.ExitStack())
        if self._is_rejoining:
            self._publish_rejoining(site, while_joining)
        site = self._find_cluster(site)
        # Not sooner, since the token may have been in one of them.
        clear_abandoned_folders(config.temp_dir, config.overflow_dir)
        endpoint = Endpoint(self._loop, site, AGENT, self._listeners(site))
        self._endpoints.append(endpoint)
        agent = self._agent = self._join(endpoint, fork_server, log_file)

        if config.cluster_file:
            from shoal._runtime.node.head.autoscaler_supervisor import AutoscalerSupervisor

            autoscaler = AutoscalerSupervisor(config, site, self._loop)
            self._cleanup.callback(autoscaler.close)
            self._stop_autoscaling = autoscaler.begin_closing
        node_file = self._node_file(site, endpoint.address)
        while_joining.close()
        self._cleanup.enter_context(publish_node_file(node_file))
        if config.sidecar is not None:  # It finds the node by the file that was just published.
            from shoal._runtime.sidecar import Sidecar
            from shoal._runtime.sidecar_supervisor import SidecarSupervisor

            sidecar = Sidecar.taking_over(config.sidecar, self._sidecar_listeners)
            supervisor = SidecarSupervisor(sidecar, site, self._loop.clock, lasts_as_the_node=True)
            self._cleanup.callback(supervisor.close)
            supervisor.start()
        return agent, node_file

    def _find_cluster(self, site: Site) -> Site:
        """Reaches the control service, or on a head starts it. Returns the completed site."""
        config = self._config
        if config.head:
            from shoal._runtime.net.client import ask_control
            from shoal._runtime.node.joining import join_cluster

            site = self._retry_while_rejoining(partial(join_cluster, config, site))
            if config.name:  # Work must not be placed here by labels that are about to change.
                config.labels |= ask_control(site, GetLaunchLabels(config.name))
            return site
        if config.port is not None:
            from shoal._runtime.node.joining import create_cluster

            return create_cluster(config, site, self._loop, self._stop, self._cleanup)
        log_event = self._node_log.write_event
        self._endpoints.append(start_private_control_service(config, self._loop, site, log_event))
        return site

    def _listeners(self, site: Site) -> list[socket.socket]:
        if not site.networked:
            return []
        from shoal._runtime.node.joining import agent_listener

        return [agent_listener(self._config, site)]

    def _join(self, endpoint: Endpoint, fork_server: Daemon, log_file: str) -> Agent:
        """Starts the agent, and returns it once the control service has registered it."""
        if self._is_worker_node:
            from shoal._runtime.node.joining import check_reachable

            check = partial(check_reachable, endpoint, self._loop, self._turn_or_stop)
            self._retry_while_rejoining(check)
        agent = RunningAgent(
            self._config,
            self._loop,
            endpoint,
            fork_server,
            log_file,
            self._node_log.write_event,
            self._end,
            self._cleanup,
        ).agent
        while self._exit_reason is None and not agent.cluster.has_joined:
            self._turn()
        if not agent.cluster.has_joined:
            problem = endpoint.last_problem or "it closed the connection"
            address = endpoint.site.control
            raise ConnectionError(f"Could not join the cluster at {address}: {problem}")
        if self._config.head:
            site = endpoint.site
            self._node_log.write_line(f"Joined the cluster at {site.control}, as node {site.key}.")
        if self._is_rejoining:
            agent.events.adopt(take_carried_events(endpoint.site.folder))
        return agent

    def _node_file(self, site: Site, agent_address: str) -> NodeFile:
        is_head = not self._config.head
        started_by = self._config.started_by
        return NodeFile(site, agent_address, os.getpid(), is_head, started_by, network_identity())

    def _publish_rejoining(self, site: Site, undo: contextlib.ExitStack) -> None:
        """Rejoining may take minutes, and `shoal stop` must find the node meanwhile."""
        site = replace(site, control=self._config.head, cluster_id=self._config.cluster_id)
        node_file = self._node_file(site, agent_address="")
        node_file.is_rejoining = True
        # `read_node_file` believes the file only while something listens at this socket.
        undo.enter_context(listen_local(site.folder, AGENT))
        undo.enter_context(publish_node_file(node_file))

    def _retry_while_rejoining(self, step_of_joining: Callable[[], T]) -> T:
        """A node that is rejoining may still be cut off, so it keeps trying for a while."""
        deadline = time.monotonic() + (_REJOIN_TIMEOUT_S if self._is_rejoining else 0)
        last_problem = ""
        while True:
            try:
                return step_of_joining()
            except ConnectionError as error:
                if isinstance(error, AuthenticationError) or time.monotonic() >= deadline:
                    raise
                if str(error) != last_problem:
                    last_problem = str(error)
                    _log.warning("Trying to join anew. %s", error)
                self._poll(1.0)
                if self._exit_reason is not None:
                    raise

    def _tell_launcher(self, result: NodeStarted | NodeNotStarted) -> None:
        if not self._is_rejoining:
            with contextlib.suppress(ConnectionError):
                self._launcher.send(msgspec.msgpack.encode(result))

    # Serving.

    def _turn(self) -> None:
        """Sends what is waiting, and handles the next events and timers."""
        self._flush()
        if self._exit_reason is None:
            self._poll(self._loop.idle_s())

    def _turn_or_stop(self) -> None:
        self._turn()
        if self._exit_reason is not None:
            raise ConnectionError("The node was stopped before it had joined.")

    def _flush(self) -> None:
        while any(endpoint.outbox for endpoint in self._endpoints):
            for endpoint in self._endpoints:
                endpoint.flush()

    def _poll(self, timeout_s: float) -> None:
        events = self._busy_poller.poll() if timeout_s else None
        self._loop.dispatch(events or self._loop.epoll.poll(timeout_s))

    def _keep_trimming_log(self) -> None:
        self._node_log.trim()
        self._loop.clock.after(_LOG_CHECK_S, self._keep_trimming_log)

    # Ending.

    def _watch_signals_and_launcher(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._loop.post(self._drain))
        for number in signal.SIGINT, signal.SIGHUP:
            signal.signal(number, self._stop)
        if not self._config.outlives_launcher:
            self._loop.watch(self._launcher.fileno(), self._stop)
            self._check_launcher()

    def _check_launcher(self) -> None:
        """Watching the channel is not enough: a child that C code forked may hold it open."""
        if os.getppid() != self._launcher_pid:
            self._stop()
        self._loop.clock.after(_LAUNCHER_CHECK_S, self._check_launcher)

    def _drain(self) -> None:
        if self._agent is not None and self._is_worker_node:
            self._agent.drain.begin(self._config.drain_deadline_s, "It was sent SIGTERM.")
        else:
            self._stop()

    def _stop(self, *_: object) -> None:
        self._end(NodeExitReason.STOPPED)

    def _end(self, reason: NodeExitReason) -> None:
        self._exit_reason = self._exit_reason or reason
        self._loop.waker.wake()

    def _leave(self, agent: Agent, reason: NodeExitReason) -> None:
        if self._config.state_dir:  # Or it would replace the nodes that stop with the head.
            self._stop_autoscaling()
        # An expelled node's workers get no time to clean up: its actors may be running elsewhere.
        if reason not in _EXPELLED:
            self._end_workers(agent)
        if reason is NodeExitReason.STOPPED and (self._config.head or self._config.state_dir):
            self._serve_until(agent.drain.save_job_files, _SENDING_TIMEOUT_S)
        if reason in _ORDERLY and (self._config.head or self._config.state_dir):
            self._send_logs(agent)
        endpoint = self._endpoints[-1]
        if reason is NodeExitReason.STOPPED and self._config.state_dir:
            self._outlast_other_nodes(agent, endpoint.site)
        agent.events.send_now()
        endpoint.outbox[CONTROL].append(NodeLeaving(reason.value, reason.is_intended))
        endpoint.flush()
        if self._config.state_dir:
            self._serve_until(lambda: not endpoint.bytes_kept_for(CONTROL), _SAVING_TIMEOUT_S)

    def _end_workers(self, agent: Agent) -> None:
        """Goes on serving while their exit hooks run, for which the pool has a time limit."""
        if not self._config.outlives_launcher:
            self._loop.unwatch(self._launcher.fileno())  # Once closed, it is always readable.
        agent.workers.close()
        self._loop.clock.after(_QUICK_STOP_S, agent.cluster.close_to_work, 0.0)
        while any(worker.has_connected for worker in agent.workers.by_name.values()):
            self._flush()
            self._poll(self._loop.idle_s())

    def _outlast_other_nodes(self, agent: Agent, site: Site) -> None:
        from shoal._runtime.node.stop_list import read_stop_list

        others = read_stop_list(site.folder)
        self._serve_until(
            lambda: not any(map(agent.cluster.agent_at, others.node_keys)),
            others.deadline - time.monotonic(),
        )

    def _serve_until(self, is_done: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not is_done() and (left_s := deadline - time.monotonic()) > 0:
            self._flush()
            self._poll(min(self._loop.idle_s(), left_s))

    def _send_logs(self, agent: Agent) -> None:
        """It goes on for as long as the head takes them."""
        while not agent.logs.close() and agent.logs.head_silent_s < _SENDING_TIMEOUT_S:
            self._flush()
            self._poll(min(self._loop.idle_s(), _QUICK_STOP_S))

    def _prepare_to_rejoin(self, site: Site, agent: Agent, reason: NodeExitReason) -> None:
        """Makes the next node's folder, with a copy of the token, before this one's is removed."""
        config = self._config
        config.folder = make_folder(config.temp_dir, is_claimed=False)
        config.cluster_id = site.cluster_id
        config.token_file = os.path.join(config.folder, "token")
        write_token(config.token_file, read_token(site.token_file))
        text = f"Node {site.key} has killed its workers, to join under a new id. {reason.value}"
        agent.recorder.record(EventKind.NODE_REJOINING, text)
        carry_over(site.folder, config.folder, agent.events.take_unsaved())

    def _report_mismatch(self, agent: Agent, site: Site) -> None:
        """The head cannot be told, and the log is about to be deleted, so a copy is left."""
        _log.error(
            "Version mismatch: the head at %s has come back with %s, and this node has %s. The "
            "node ends its work and stops. Give it the head's versions, and start it again.",
            site.control,
            agent.liveness.head_versions,
            OWN_VERSIONS,
        )
        with contextlib.suppress(OSError):
            os.link(os.path.join(site.folder, NODE_LOG), f"{site.folder}.log")
