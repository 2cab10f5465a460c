"""The process of a node's agent. A plain `init()` has its control service here too."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import traceback
from typing import NoReturn

import msgspec

from shoal.control.service import Control
from shoal.daemon.offer import describe_node
from shoal.daemon.storage import NodeStorage
from shoal.exceptions import RayError
from shoal.node.agent import Agent
from shoal.node.config import LARGEST_ORDER, NodeConfig, NotStarted, Started, TemplateSetup
from shoal.node.processes import Processes
from shoal.scheduling.resources import STORE, UNIT
from shoal.wire.addresses import AGENT, CONTROL, site_of
from shoal.wire.folder import (
    Note,
    Site,
    log_to,
    make_folder,
    network_identity,
    publish_note,
    remove_folder,
)
from shoal.wire.loop import Loop
from shoal.wire.messages import NodeCard
from shoal.wire.station import Station

_LAUNCHER_CHECK_S = 0.5
_log = logging.getLogger("shoal")


class _Node:
    def __init__(self, config: NodeConfig, launcher: socket.socket) -> None:
        self.status = 0
        self._config = config
        self._launcher = launcher
        self._launcher_pid = os.getppid()
        self._cleanup = contextlib.ExitStack()
        self._stations: list[Station] = []
        self._is_running = True

    def run(self, template: socket.socket, template_pid: int) -> None:
        with self._cleanup:
            try:
                note = self._start(template, template_pid)
            except (OSError, ValueError, RayError) as error:
                self.status = 1
                self._reply(NotStarted(pickle.dumps(error)))
                return
            self._reply(Started(note))
            if self._config.outlives_launcher:
                self._launcher.close()
            else:
                self._loop.watch(self._launcher.fileno(), self._stop)
                self._check_launcher()
            while self._is_running:
                self._turn()

    def on_peer_lost(self, peer: str) -> None:
        if peer == CONTROL:
            self._is_running = False
            if self._agent.cluster.has_joined and self._config.started_by == "start":
                _log.warning("The cluster's control service is gone, so this node stops.")

    def _start(self, template: socket.socket, template_pid: int) -> Note:
        config = self._config
        folder = make_folder(config.temp_dir)
        self._cleanup.callback(remove_folder, folder)
        log_file = os.path.join(folder, "node.log") if config.outlives_launcher else ""
        if log_file:  # Whoever reads the launcher's output must not be kept waiting by the node.
            log_to(log_file)
        site = Site(folder, os.urandom(28).hex(), "", os.urandom(8).hex())
        if config.head or config.port is not None:
            from shoal.daemon.network import join_network

            site = join_network(config, site, self._cleanup, [self._launcher, template])
        self._loop = loop = Loop()
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            signal.signal(number, self._stop)
        if not site.networked:
            control = Station(loop, site, CONTROL)
            self._stations.append(control)
            Control(site.cluster_id, control.outbox, loop.clock).join(control.router)
        station = Station(loop, site, AGENT)
        self._stations.append(station)
        view = describe_node(config, site, station.address)
        size = view.room.total.amounts[STORE] // UNIT
        storage = NodeStorage(loop, station, size, config.overflow_dir)
        self._cleanup.callback(storage.close)
        setup = TemplateSetup(site, station.address, [folder, storage.overflow], log_file)
        processes = Processes(loop, station, template, template_pid, setup)
        self._cleanup.callback(processes.close)
        self._cleanup.callback(station.abandon)  # So that nobody waits on a node that is ending.
        self._agent = agent = Agent(view, station.outbox, loop.clock, processes, storage)
        processes.pool, processes.questions = agent.pool, agent.questions
        storage.serve(agent.catalog)
        agent.cluster.when_left.append(
            lambda address: loop.clock.after(0, station.hang_up_site, site_of(address))
        )
        station.router.add(self)
        agent.join(station.router, NodeCard(site.ip, socket.gethostname(), config.name or site.ip))
        while self._is_running and not agent.cluster.has_joined:
            self._turn()
        if not agent.cluster.has_joined:
            problem = station.last_problem or "it closed the connection"
            raise ConnectionError(f"Could not join the cluster at {site.control}: {problem}")
        is_head = not config.head
        note = Note(
            site, station.address, os.getpid(), is_head, config.started_by, network_identity()
        )
        self._cleanup.enter_context(publish_note(note))
        return note

    def _turn(self) -> None:
        loop = self._loop
        while any(station.outbox for station in self._stations):
            for station in self._stations:
                station.flush()
        if self._is_running:
            loop.dispatch(loop.epoll.poll(loop.idle_s()))

    def _reply(self, reply: Started | NotStarted) -> None:
        with contextlib.suppress(ConnectionError):
            self._launcher.send(msgspec.msgpack.encode(reply))

    def _stop(self, *_: object) -> None:
        self._is_running = False
        self._loop.bell.ring()

    def _check_launcher(self) -> None:
        """The channel alone is not enough: a child that C code forked may hold it open."""
        if os.getppid() != self._launcher_pid:
            self._stop()
        self._loop.clock.after(_LAUNCHER_CHECK_S, self._check_launcher)


def run_node(launcher: socket.socket, template: socket.socket, template_pid: int) -> NoReturn:
    status = 1
    try:
        if order := launcher.recv(LARGEST_ORDER):
            config = msgspec.msgpack.decode(order, type=NodeConfig)
            node = _Node(config, launcher)
            node.run(template, template_pid)
            status = node.status
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
