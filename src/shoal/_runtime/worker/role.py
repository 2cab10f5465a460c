"""What the client, and so the user's code, can learn from and ask of the worker that it runs in."""

import os
import pickle
import threading
from collections.abc import Callable
from functools import partial

from shoal._core.ids import TaskId
from shoal._core.owner.wait_reports import Awaited
from shoal._core.protocol.messages import (
    ActorInfo,
    Assignment,
    ConstructActor,
    WaitQuery,
    WaitReport,
)
from shoal._core.worker.invocations import DefinedFunction, Invocation
from shoal._core.worker.machine import WorkerMachine
from shoal._core.worker.waits import STALL_S, Wait
from shoal._runtime.client.client import Client
from shoal._runtime.client.context import RunningCall, concurrent_call
from shoal._runtime.client.reactor import Condition
from shoal._runtime.client.shell import BRIEF_WAIT_S, OwnerShell
from shoal._runtime.worker.actor import ActorInstance
from shoal._runtime.worker.cleanup import CallThread
from shoal._runtime.worker.devices import VisibleDevices
from shoal._runtime.worker.exiting import Exit
from shoal._runtime.worker.thread_pools import resize_thread_pools

_LONGEST_POLL_S = 5.0  # A wait that gives up sooner than this cannot be a deadlock.


class Role:
    """The `WorkerRole` that the client is given. That protocol documents the public methods."""

    def __init__(
        self,
        shell: OwnerShell,
        client: Client,
        worker: WorkerMachine,
        actor: ActorInstance,
        exit: Exit,
        devices: VisibleDevices,
    ) -> None:
        self.assignment: Assignment | None = None
        self.info: ActorInfo | None = None
        self.creator = ""
        self.interface = b""
        self.restarts = 0
        self.device_ids = devices.ids
        self._reactor = shell.reactor
        self._client = client
        self._worker = worker
        self._actor = actor
        self._exit = exit
        self._devices = devices
        self._is_async = False
        self._sets_thread_count = "OMP_NUM_THREADS" not in os.environ
        self._thread_count = 0  # Of the last lease.

    def become_actor(self, creation: ConstructActor) -> None:
        assert creation.assignment is not None
        self.info = creation.info
        self.creator = creation.creator
        self.interface = creation.actor_spec.interface
        self.restarts = creation.restarts
        self._is_async = creation.actor_spec.is_async
        self.assign(creation.assignment)

    def assign(self, assignment: Assignment) -> None:
        """Prepares the process for work under a lease: its devices, and what children inherit."""
        self.assignment = assignment
        request = assignment.request
        membership = request.membership
        is_preemptible = request.grace_s is not None
        ceiling = request.preemption_priority if is_preemptible else request.priority_ceiling
        inherited = self._client.inherited._replace(
            priority=request.priority,
            depth=0 if request.for_actor else request.depth + 1,
            membership=membership if membership and membership.captures_children else None,
            priority_ceiling=ceiling,
        )
        if inherited != self._client.inherited:  # A new object makes the API rebuild its requests.
            self._client.inherited = inherited
        if self._sets_thread_count:
            self._set_thread_count(request.threads)
        self._devices.assign(assignment)

    def running_code(self) -> str:
        """The name of the actor's class or of the task's function. Empty if there is neither."""
        if self.info is not None:
            return self.info.class_name
        call = self._worker.running.main
        return call.target.name if call and isinstance(call.target, DefinedFunction) else ""

    def main_call(self) -> RunningCall | None:
        return self._worker.running.main

    def calls_under_way(self) -> list[tuple[TaskId, float]]:
        return [(call.task_id, call.began) for call in self._worker.running.calls()]

    def describe_waits(self, query: WaitQuery) -> WaitReport:
        return self._worker.waits.describe(query)

    def title(self, call: RunningCall) -> str:
        assert isinstance(call, Invocation)
        return self._worker.running.title(call)

    def qualified_name(self, call: RunningCall) -> str:
        assert isinstance(call, Invocation)
        if isinstance(call.target, DefinedFunction):
            return f"{getattr(call.target.function, '__module__', '')}.{call.name}"
        assert self.info is not None
        return f"{self._actor.module}.{self.info.class_name}.{call.name}"

    def request_exit(self) -> None:
        """A call's own request takes effect when the call ends, and any other at once."""
        self._exit.is_requested = True
        call = self._current_call() if self._is_on_call_thread() else None
        if call is not None and not _is_in_spawned_task(call):
            call.ends_actor = True
        else:
            self._reactor.step(self._worker.drain)

    def wait_for(self, ready: Condition, timeout_s: float | None, awaited: Awaited | None) -> bool:
        reactor, waits = self._reactor, self._worker.waits
        is_poll = timeout_s is not None and timeout_s < _LONGEST_POLL_S
        if awaited is None or is_poll or not self._is_on_call_thread():
            return reactor.wait_until(ready, timeout_s)
        if reactor.wait_until(ready, STALL_S):
            return True
        errors: list[bytes] = []
        wait = Wait(self._current_call(), awaited, errors.append, blocks_group=self._is_async)
        left_s = None if timeout_s is None else timeout_s - STALL_S
        try:
            reactor.step(waits.stall, wait)
            is_over = reactor.wait_until(lambda: errors or ready(), left_s)
        finally:
            reactor.step(waits.end, wait)
        if errors:
            raise pickle.loads(errors[0])
        return is_over

    def wait_without_cpu(
        self, ready: Condition, timeout_s: float | None, awaited: Awaited | None
    ) -> bool:
        call = self._reactor.step(self._worker.waits.block)
        try:
            return self.wait_for(ready, timeout_s, awaited)
        finally:
            if call is not None:
                self._reactor.step(self._worker.waits.unblock, call)

    def suspend(
        self, awaited: Awaited | None, is_binding: Callable[[], bool], fail: Callable[[bytes], None]
    ) -> Callable[[], None]:
        wait = Wait(self._current_call(), awaited, fail, is_binding)
        self._worker.waits.suspend(wait, keeps_cpu_s=BRIEF_WAIT_S)
        return partial(self._worker.waits.end, wait)

    def _set_thread_count(self, count: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(count)
        if self._thread_count not in (0, count):
            resize_thread_pools()
        self._thread_count = count

    def _current_call(self) -> Invocation | None:
        call = concurrent_call.get() or self._worker.running.main
        return call if isinstance(call, Invocation) else None

    def _is_on_call_thread(self) -> bool:
        """False in a thread that a call has started: the call may go on without that."""
        thread = threading.current_thread()
        if thread is threading.main_thread():
            return True
        if self._is_async:  # Here `asyncio.to_thread` hands the call's context to other threads.
            return isinstance(thread, CallThread)
        return concurrent_call.get() is not None


def _is_in_spawned_task(call: Invocation) -> bool:
    """Whether this is an asyncio task that a call of an async actor has created."""
    if call.coroutine is None:
        return False
    import asyncio  # Slow to import, and only async actors get here.

    return call.coroutine() is not asyncio.current_task()
