"""The autoscaler's process: it connects the autoscaler's state machine to a provider.

The process keeps no state. So when cluster.yaml changes it simply exits, the head's agent starts
another, and that one finds the existing nodes by listing them.
"""

import logging
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import msgspec

from shoal._core.autoscaler.instances import LabelChanges
from shoal._core.autoscaler.machine import Autoscaler
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import AutoscalerStatus
from shoal._core.scheduling.node_type import NodeType
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.node.config import CLUSTER_FILE, MAX_SETUP_BYTES
from shoal._runtime.node.head.autoscaler_supervisor import AutoscalerSetup
from shoal._runtime.providers.base import Deployment
from shoal._runtime.providers.deployments import parse_deployment
from shoal._support.yamlfiles import read_yaml_text

_log = logging.getLogger("shoal")
_FILE_POLL_S = 0.5
_RETRY_S = 10.0


def run_autoscaler(channel: socket.socket) -> NoReturn:
    try:
        setup = msgspec.msgpack.decode(channel.recv(MAX_SETUP_BYTES), type=AutoscalerSetup)
        _AutoscalerProcess(setup, channel).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class _AutoscalerProcess:
    def __init__(self, setup: AutoscalerSetup, channel: socket.socket) -> None:
        self._setup = setup
        self._loop = EventLoop()
        self._endpoint = Endpoint(self._loop, setup.site, "autoscaler")
        self._path = os.path.join(setup.site.folder, CLUSTER_FILE)
        self._should_exit = False
        self._is_head_stopping = False
        self._loop.watch(channel.fileno(), self._on_head_stopping)

    def run(self) -> None:
        provider = None
        text, problem = _attempt(read_yaml_text, self._path)
        if not problem:
            provider, problem = _attempt(self._start, text)
        if provider is None:
            _log.error("The autoscaler cannot start: %s", problem)
            self._endpoint.outbox[CONTROL].append(AutoscalerStatus(problem=problem))
            self._loop.clock.after(_RETRY_S, self._exit)
        self._exit_if_file_differs(text)
        while not self._should_exit:
            self._endpoint.flush()
            self._loop.dispatch(self._loop.epoll.poll(self._loop.idle_s()))
        if provider is not None:
            provider.close()
            # The workers of a head with a state folder wait for it to return.
            if self._is_head_stopping and not self._setup.state_dir:
                provider.terminate_workers()

    def _start(self, text: str) -> "_ThreadedProvider":
        deployment = parse_deployment(text, CLUSTER_FILE)
        return _ThreadedProvider(deployment, self._setup, self._loop, self._endpoint)

    def _exit_if_file_differs(self, text: str | None) -> None:
        current, problem = _attempt(read_yaml_text, self._path)
        if not problem and current != text:
            self._exit()
        self._loop.clock.after(_FILE_POLL_S, self._exit_if_file_differs, text)

    def _on_head_stopping(self, _: int) -> None:
        self._is_head_stopping = True
        self._exit()

    def _exit(self) -> None:
        self._should_exit = True


class _ThreadedProvider:
    """The `AsyncProvider` of a real cluster, with the state machine that it serves.

    It calls the blocking provider in one other thread, and posts the results to the event loop.
    """

    idle_poll_s = 15.0

    def __init__(
        self, deployment: Deployment, setup: AutoscalerSetup, loop: EventLoop, endpoint: Endpoint
    ) -> None:
        folder = setup.state_dir or setup.site.folder
        self._provider = deployment.provider(setup.site, folder, setup.started_by)
        self.poll_s = self._provider.poll_s
        self.launch_timeout_s = deployment.launch_timeout_s
        self._loop = loop
        self._prints_events = setup.started_by == "start"
        self._thread = ThreadPoolExecutor(1, "shoal-provider")
        self._machine = Autoscaler(
            deployment.name,
            deployment.limits,
            self,
            endpoint.outbox,
            loop.clock,
            endpoint.channels.fence,
        )
        self._machine.join(endpoint.router)
        threading.Thread(target=self._provider.watch, args=[self._on_change], daemon=True).start()

    def launch(self, node_type: NodeType, names: list[str]) -> None:
        def run() -> None:
            problem = ""
            for name in names:
                if not problem:  # After one refusal, the rest would get the same.
                    _, problem = _attempt(self._provider.launch, name, node_type)
                self._loop.post(self._machine.launched, name, problem)

        self._thread.submit(run)

    def list(self) -> None:
        def run() -> None:
            instances, problem = _attempt(self._provider.instances)
            if (types := self._provider.node_types()) is not None:
                self._loop.post(self._machine.types_listed, types)
            self._loop.post(self._machine.listed, instances, problem)

        self._thread.submit(run)

    def terminate(self, name: str) -> None:
        self._thread.submit(_call_or_warn, self._provider.terminate, name)

    def relabel(self, name: str, changes: LabelChanges) -> None:
        self._thread.submit(_call_or_warn, self._provider.relabel, name, changes)

    def new_suffix(self) -> str:
        return os.urandom(4).hex()

    def note(self, event: str) -> None:
        if self._prints_events:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), "Autoscaler:", event, flush=True)

    def close(self) -> None:
        """Waits for a launch that is under way, so that the next listing shows it."""
        self._thread.shutdown(cancel_futures=True)

    def terminate_workers(self) -> None:
        instances, _ = _attempt(self._provider.instances)
        for instance in instances or []:
            if instance.type_name:  # The head has no type.
                _call_or_warn(self._provider.terminate, instance.name)

    def _on_change(self) -> None:
        self._loop.post(self._machine.list_soon)


def _call_or_warn(action: Callable[..., None], name: str, *arguments: object) -> None:
    _, problem = _attempt(action, name, *arguments)
    if problem:
        _log.warning("Could not %s %s: %s", action.__name__, name, problem)


def _attempt(action: Callable[..., Any], *arguments: object) -> tuple[Any, str]:
    """The result and "", or None and the text of the error."""
    try:
        return action(*arguments), ""
    except Exception as error:
        if not isinstance(error, OSError | ValueError | ImportError):
            traceback.print_exc()
        return None, str(error) or repr(error)
