"""The autoscaler's process: it connects the autoscaler's state machine to a provider.

The process keeps no state. So when cluster.yaml changes it simply exits, the head's agent starts
another, and that one finds the existing nodes by listing them.
"""

import os
import socket
import traceback
import zlib
from typing import NoReturn

import msgspec

from shoal._core.events.kinds import EventKind, EventSource
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import AutoscalerStatus, ClusterEvent, ReportEvents
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.node.config import CLUSTER_FILE, MAX_SETUP_BYTES
from shoal._runtime.node.head.autoscaler_supervisor import AutoscalerSetup
from shoal._runtime.node.node_log import NodeLog
from shoal._runtime.providers.deployments import parse_deployment
from shoal._runtime.providers.threaded import ThreadedProvider, attempt
from shoal._support.yamlfiles import read_yaml_text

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
        self._node_log = NodeLog(setup.site.folder)
        self._node_log.date_warnings()
        self._loop = EventLoop()
        self._endpoint = Endpoint(self._loop, setup.site, "autoscaler")
        self._path = os.path.join(setup.site.folder, CLUSTER_FILE)
        self._should_exit = False
        self._is_head_stopping = False
        self._loop.watch(channel.fileno(), self._on_head_stopping)

    def run(self) -> None:
        provider = None
        text, problem = attempt(read_yaml_text, self._path)
        if not problem:
            provider, problem = attempt(self._start, text)
        if provider is None:
            self._record_failed_start(problem)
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

    def _start(self, text: str) -> ThreadedProvider:
        deployment = parse_deployment(text, CLUSTER_FILE)
        setup = self._setup
        return ThreadedProvider(
            deployment.provider(setup.site, setup.state_dir or setup.site.folder, setup.started_by),
            deployment.name,
            deployment.limits,
            deployment.launch_timeout_s,
            self._loop,
            self._endpoint,
            log_event=self._node_log.write_event,
        )

    def _record_failed_start(self, problem: str) -> None:
        """Each new try fails alike. Their events have one id, so the head keeps only the first."""

        def report(event: ClusterEvent) -> None:
            self._node_log.write_event(event)
            self._endpoint.outbox[CONTROL].append(ReportEvents([event]))

        event_id = f"autoscaler-{self._setup.site.key}-{zlib.crc32(ascii(problem).encode()):x}"
        recorder = EventRecorder(EventSource.AUTOSCALER, iter([event_id]), self._loop.clock, report)
        recorder.record(EventKind.AUTOSCALER_FAILED, f"The autoscaler cannot start: {problem}")

    def _exit_if_file_differs(self, text: str | None) -> None:
        current, problem = attempt(read_yaml_text, self._path)
        if not problem and current != text:
            self._exit()
        self._loop.clock.after(_FILE_POLL_S, self._exit_if_file_differs, text)

    def _on_head_stopping(self, _: int) -> None:
        self._is_head_stopping = True
        self._exit()

    def _exit(self) -> None:
        self._should_exit = True
