"""Connects the autoscaler's state machine to a provider whose calls block."""

import logging
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shoal._core.autoscaler.instances import LabelChanges
from shoal._core.autoscaler.machine import Autoscaler
from shoal._core.events.recorder import EventSink
from shoal._core.scheduling.node_type import Limits, NodeType
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.providers.base import Provider

_log = logging.getLogger("shoal")


class ThreadedProvider:
    """The `AsyncProvider` of a real cluster, with the state machine that it serves.

    It calls the blocking provider in one other thread, and posts the results to the event loop.
    """

    def __init__(
        self,
        provider: Provider,
        cluster: str,
        limits: Limits,
        launch_timeout_s: float,
        loop: EventLoop,
        endpoint: Endpoint,
        log_event: EventSink,
    ) -> None:
        self._provider = provider
        self.poll_s = provider.poll_s
        self.idle_poll_s = provider.idle_poll_s
        self.launch_timeout_s = launch_timeout_s
        self._loop = loop
        self._thread = ThreadPoolExecutor(1, "shoal-provider")
        self._machine = Autoscaler(
            cluster, limits, self, endpoint.outbox, loop.clock, endpoint.channels.fence, log_event
        )
        self._machine.join(endpoint.router)
        threading.Thread(target=self._provider.watch, args=[self._on_change], daemon=True).start()

    def launch(self, node_type: NodeType, names: list[str]) -> None:
        def run() -> None:
            problem = ""
            for name in names:
                if not problem:  # After one refusal, the rest would get the same.
                    _, problem = attempt(self._provider.launch, name, node_type)
                self._loop.post(self._machine.launched, name, problem)

        self._thread.submit(run)

    def list(self) -> None:
        def run() -> None:
            instances, problem = attempt(self._provider.instances)
            if (types := self._provider.node_types()) is not None:
                self._loop.post(self._machine.types_listed, types, self._provider.max_workers())
            self._loop.post(self._machine.listed, instances, problem)

        self._thread.submit(run)

    def terminate(self, name: str) -> None:
        self._thread.submit(_call_or_warn, self._provider.terminate, name)

    def relabel(self, name: str, changes: LabelChanges) -> None:
        self._thread.submit(_call_or_warn, self._provider.relabel, name, changes)

    def new_suffix(self) -> str:
        return os.urandom(4).hex()

    def close(self) -> None:
        """Waits for a launch that is under way, so that the next listing shows it."""
        self._thread.shutdown(cancel_futures=True)

    def terminate_workers(self) -> None:
        instances, _ = attempt(self._provider.instances)
        for instance in instances or []:
            if instance.type_name:  # The head has no type.
                _call_or_warn(self._provider.terminate, instance.name)

    def _on_change(self) -> None:
        self._loop.post(self._machine.list_soon)


def _call_or_warn(action: Callable[..., None], name: str, *arguments: object) -> None:
    _, problem = attempt(action, name, *arguments)
    if problem:
        _log.warning("Could not %s %s: %s", action.__name__, name, problem)


def attempt(action: Callable[..., Any], *arguments: object) -> tuple[Any, str]:
    """The result and "", or None and the text of the error."""
    try:
        return action(*arguments), ""
    except Exception as error:
        if not isinstance(error, OSError | ValueError | ImportError):
            traceback.print_exc()
        return None, str(error) or repr(error)
