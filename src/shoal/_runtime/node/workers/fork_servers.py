"""All the fork servers of a node.

There is a plain one for each interpreter, which is started on demand and ends with its last worker.
From it descend those that have preloaded heavy packages, as the `Preloader` directs.
"""

import logging
import os
import socket
from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from shoal._core.agent.workers.preloading import PLAIN_SERVER, Preloader, PreloadKey
from shoal._core.protocol.messages import (
    DriverImporting,
    ExpectedImports,
    StopPreloading,
    WorkerImporting,
)
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import can_enter
from shoal._runtime.node.config import (
    MAX_SETUP_BYTES,
    ForkServerEvent,
    ForkServerSetup,
    ImportFailed,
    ImportModules,
    ModulesImported,
    WorkerEnded,
    WorkerForked,
    WorkerSetup,
    Workplace,
)
from shoal._runtime.node.launch import Daemon
from shoal._runtime.node.workers.fork_server_client import ForkServerClient, Interpreter
from shoal._support.heavy_packages import RUN_TIME_VARIABLES, is_preloading_off

_NODE_INTERPRETER = Interpreter()

_log = logging.getLogger("shoal")


class ForkEvents(Protocol):
    """What the node is told by its fork servers."""

    def server_chosen(self, name: str, server: int) -> None:
        """The worker can now be forked, by passing this number to `ForkServers.fork`."""

    def worker_forked(self, event: WorkerForked) -> None: ...

    def worker_ended(self, event: WorkerEnded) -> None: ...

    def worker_orphaned(self, name: str) -> None:
        """Its fork server has died."""


class _ImportSetting(NamedTuple):
    """The `setting` of a `PreloadKey`."""

    interpreter: Interpreter
    workplace: Workplace
    threads: int


class _Preloading:
    """A server that has preloaded packages, or is doing so."""

    def __init__(
        self, client: ForkServerClient, interpreter: Interpreter, modules: list[str]
    ) -> None:
        self.client = client
        self.interpreter = interpreter
        self.modules = modules
        self.modification_times: dict[str, int] = {}
        self.is_released = False

    def is_outdated(self) -> bool:
        """Whether one of its packages may have been replaced on disk."""
        try:
            return any(os.stat(p).st_mtime_ns != at for p, at in self.modification_times.items())
        except OSError:
            return True


class ForkServers:
    """The `PreloadHost` of a real node. `first` is the plain server for the node's own Python."""

    def __init__(
        self,
        loop: EventLoop,
        first: Daemon,
        setup: ForkServerSetup,
        events: ForkEvents,
        *,
        has_cpus: bool,
    ) -> None:
        self._loop = loop
        self._setup = setup
        self._events = events
        self._has_cpus = has_cpus
        self._preloader = Preloader(loop.clock, self)
        self._plain = {_NODE_INTERPRETER: ForkServerClient(loop, first, self._on_event)}
        self._plain[_NODE_INTERPRETER].send(setup)
        self._preloading: dict[int, _Preloading] = {}

    def choose_server(
        self, setup: WorkerSetup, interpreter: Interpreter, imports: ExpectedImports, threads: int
    ) -> None:
        """Leads to `server_chosen`, at once or when the worker's packages have been imported."""
        workplace = setup.workplace
        if is_preloading_off(os.environ) or is_preloading_off(dict(workplace.variables)):
            self._events.server_chosen(setup.name, PLAIN_SERVER)
            return
        at_import = [pair for pair in workplace.variables if _may_affect_imports(*pair)]
        workplace = replace(workplace, variables=tuple(at_import))
        key = PreloadKey(workplace.job.driver, _ImportSetting(interpreter, workplace, threads))
        current = self._preloading.get(self._preloader.server_for(key))
        if current is not None and current.is_outdated():
            self._preloader.discard(key)
        self._preloader.place_worker(setup.name, key, imports)

    def fork(
        self, server: int, interpreter: Interpreter, setup: WorkerSetup, fds: list[int]
    ) -> ForkServerClient:
        """Returns the server that has been asked for the worker."""
        client = self._client(server, interpreter)
        client.workers.add(setup.name)
        client.send(setup, fds)
        return client

    def free_memory(self) -> bool:
        return self._preloader.free_memory()

    def close(self) -> None:
        for server in self._preloading.values():
            server.client.close()
        for client in reversed(self._plain.values()):
            client.close()

    # From the network.

    def on_driver_importing(self, peer: str, message: DriverImporting) -> None:
        """Most workers have no runtime environment and one thread, so that is the guess."""
        job = message.job
        if self._has_cpus and not is_preloading_off(os.environ) and can_enter(job.cwd):
            setting = _ImportSetting(_NODE_INTERPRETER, Workplace(job), threads=1)
            self._preloader.import_ahead(PreloadKey(job.driver, setting), message.module)

    def on_worker_importing(self, peer: str, message: WorkerImporting) -> None:
        self._preloader.learn(message.driver, message.name, message.module)

    def on_stop_preloading(self, peer: str, message: StopPreloading) -> None:
        self._preloader.stop_for(message.driver)

    def on_peer_lost(self, peer: str) -> None:
        self._preloader.driver_ended(peer)

    # From the preloader: `PreloadHost`.

    def begin_import(self, server: int, parent: int, key: PreloadKey, modules: list[str]) -> None:
        assert isinstance(key.setting, _ImportSetting)
        interpreter, workplace, threads = key.setting
        request = ImportModules(workplace, threads, modules)
        if len(msgspec.msgpack.encode(request)) > MAX_SETUP_BYTES:
            self._loop.clock.after(0, self._preloader.server_failed, server)
            return
        try:
            parent_client = self._client(parent, interpreter)
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        except OSError:
            self._loop.clock.after(0, self._preloader.server_failed, server)
            return
        theirs.setblocking(True)
        parent_client.send(request, [theirs.detach()])
        client = ForkServerClient(self._loop, Daemon(ours, pid=0), self._on_event)
        self._preloading[server] = _Preloading(client, interpreter, modules)

    def release_server(self, server: int) -> None:
        if server in self._preloading:
            self._preloading[server].is_released = True
        self._close_unneeded()

    def fork_worker(self, name: str, server: int) -> None:
        self._events.server_chosen(name, server)

    def _client(self, server: int, interpreter: Interpreter) -> ForkServerClient:
        if server != PLAIN_SERVER:
            return self._preloading[server].client
        if interpreter not in self._plain:
            client = ForkServerClient(self._loop, interpreter.start_fork_server(), self._on_event)
            self._plain[interpreter] = client
            if interpreter == _NODE_INTERPRETER:  # The first one has died.
                client.send(self._setup)
            else:
                setup = ForkServerSetup(
                    self._setup.site,
                    self._setup.agent,
                    is_isolated=bool(interpreter.command),
                    sees_drivers_packages=not interpreter.shoal_folder,
                )
                client.send(setup)
        return self._plain[interpreter]

    def _on_event(self, client: ForkServerClient, event: ForkServerEvent | None) -> None:
        match event:
            case WorkerForked():
                self._events.worker_forked(event)
            case WorkerEnded():
                client.workers.remove(event.name)
                self._events.worker_ended(event)
                self._close_unneeded()
            case ModulesImported():
                number = self._number_of(client)
                self._preloading[number].modification_times = event.modification_times
                self._preloader.import_succeeded(number, event.packages, is_new=event.is_new)
            case ImportFailed():
                number = self._number_of(client)
                modules = ", ".join(self._preloading[number].modules)
                _log.info("Each worker imports %s for itself: %s", modules, event.reason)
                self._preloader.server_failed(number)
            case None:
                self._on_server_died(client)

    def _number_of(self, client: ForkServerClient) -> int:
        numbers = (number for number, each in self._preloading.items() if each.client is client)
        return next(numbers, PLAIN_SERVER)

    def _on_server_died(self, client: ForkServerClient) -> None:
        number = self._number_of(client)
        if number == PLAIN_SERVER:
            self._plain = {key: each for key, each in self._plain.items() if each is not client}
        else:
            del self._preloading[number]
            self._preloader.server_failed(number)
        while client.workers:
            self._events.worker_orphaned(client.workers.pop())
        client.close()
        self._close_unneeded()

    def _close_unneeded(self) -> None:
        for number, server in list(self._preloading.items()):
            if server.is_released and not server.client.workers:
                self._preloading.pop(number).client.close()
        # A plain server takes its descendants with it.
        needed = {_NODE_INTERPRETER, *(server.interpreter for server in self._preloading.values())}
        for interpreter, client in list(self._plain.items()):
            if interpreter not in needed and not client.workers:
                self._plain.pop(interpreter).close()


def _may_affect_imports(name: str, value: str) -> bool:
    """Libraries pass variables on that the node has anyway. Only PYTHONPATH then means more."""
    is_inherited = os.environ.get(name) == value and name != "PYTHONPATH"
    return not is_inherited and name not in RUN_TIME_VARIABLES
