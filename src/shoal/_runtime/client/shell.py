"""The shell around a process's owner: the sockets, timers, threads and memory that it needs.

The owner (`_core/owner`) decides and does no I/O. This module builds it and connects it to the
outside. It is for this package, and for the worker, which runs its own machine in the same reactor.
All other code uses `Client`.
"""

import functools
import queue
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shoal._core.owner.owner import Owner, OwnerHooks
from shoal._core.owner.records import Value
from shoal._core.owner.references import InputValues
from shoal._core.owner.wait_reports import Awaited
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import (
    ActorSpec,
    AddMetrics,
    BreakpointReached,
    CallExpired,
    Job,
    Message,
    Output,
    Question,
    ReplyT,
    WorkMayBeStuck,
)
from shoal._core.protocol.questions import PendingReply
from shoal._core.scheduling.node_view import NodeView
from shoal._runtime.client import observer
from shoal._runtime.client.context import RunningCall, WorkerRole, concurrent_call
from shoal._runtime.client.garbage import GarbageCollector
from shoal._runtime.client.loop_reader import LoopReaders
from shoal._runtime.client.metrics import metric_buffer
from shoal._runtime.client.output import OutputPrinter
from shoal._runtime.client.reactor import Condition, Reactor
from shoal._runtime.client.values import ValueStore
from shoal._runtime.limits import RETRY_S
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site
from shoal._runtime.net.shortages import start_thread, warn_of_shortage
from shoal.exceptions import LocalRayletDiedError, RaySystemError

if TYPE_CHECKING:
    from shoal._core.explain.watcher import WaitWatcher

_DRIVER_TICK_S = 0.002
_WORKER_TICK_S = 0.003
BRIEF_WAIT_S = 0.005
"""A waiting task keeps its CPU for this long, because lending it out ends the task's lease."""


class OwnerShell:
    """One process's owner, with its event loop, endpoint, reactor and view of the store."""

    def __init__(self, site: Site, agent: str, job: Job, name: str) -> None:
        self.site = site
        self.agent = agent
        self.loop = EventLoop()
        self.endpoint = Endpoint(self.loop, site, name)
        self.address = self.endpoint.address
        is_driver = not job.driver
        self.job = replace(job, driver=self.address) if is_driver else job
        hooks = OwnerHooks(
            wake=self.loop.waker.wake,
            fence=self.endpoint.channels.fence,
            collect_garbage=GarbageCollector(self.run_in_callback_thread).collect_soon,
            # Lambdas, so that `wait_watcher` imports its code only if that is needed.
            on_late_calls=lambda limit_s, calls: self.wait_watcher.timeouts.fail_unsent(
                limit_s, calls
            ),
            on_rerun=lambda: self.wait_watcher.reruns.note_rerun(),
            on_task_event=observer.current.on_attempt_ended if observer.current else None,
        )
        self.owner = Owner(
            address=self.address,
            agent=agent,
            job=self.job,
            outbox=self.endpoint.outbox,
            clock=self.loop.clock,
            router=self.endpoint.router,
            hooks=hooks,
        )
        self.references = self.owner.references
        self.objects = self.owner.objects
        tick_s = _DRIVER_TICK_S if is_driver else _WORKER_TICK_S
        self.printer = OutputPrinter()
        self.reactor = Reactor(self.loop, self.endpoint, self.owner, self.printer, tick_s)
        self.loop_readers = LoopReaders(self.reactor, self.loop.epoll)
        self.values = ValueStore(self)
        self.role: WorkerRole | None = None
        self._callbacks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._runs_callbacks = False
        self._is_closed = False
        self.endpoint.router.add(self, self.printer)

    def current_call(self) -> RunningCall | None:
        return None if self.role is None else concurrent_call.get() or self.role.main_call()

    def block(
        self, ready: Condition, timeout_s: float | None, awaited: Awaited | None = None
    ) -> bool:
        """Waits for other work, and returns whether `ready()` came true in time.

        A task lends out its CPU meanwhile. `awaited` lets a long wait be checked for a deadlock.
        """
        role, reactor = self.role, self.reactor
        if role is None:
            return reactor.wait_until(ready, timeout_s)
        if role.info is not None:  # An actor keeps its resources.
            return role.wait_for(ready, timeout_s, awaited)
        if timeout_s is not None and timeout_s <= BRIEF_WAIT_S:
            if reactor.wait_until(ready, timeout_s):
                return True
            timeout_s = 0
        elif not self.owner.leases.is_waiting:
            began = time.monotonic()
            if reactor.wait_until(ready, BRIEF_WAIT_S):
                return True
            if timeout_s is not None:
                timeout_s = max(0.0, timeout_s - (time.monotonic() - began))
        return role.wait_without_cpu(ready, timeout_s, awaited)

    def tell(self, peer: str, message: Message) -> None:
        self.reactor.step(lambda: self.endpoint.outbox[peer].append(message))

    def flush_reports(self) -> None:
        """Sends ended tasks and metrics to the control service. Call it inside a step."""
        self.owner.task_events.ship()
        if readings := metric_buffer.take():
            self.endpoint.outbox[CONTROL].append(AddMetrics(readings))

    def finish_sending(self, timeout_s: float) -> None:
        """Sends all that is left, and waits until it has arrived. For a process that is ending."""
        self.reactor.step(self.owner.tasks.close_history)
        self.reactor.step(self.flush_reports)
        self.reactor.step(self.endpoint.channels.ask_for_acknowledgements)
        self.reactor.wait_until(lambda: not self.endpoint.has_backlog(), timeout_s)

    def serve_as_ray(self) -> None:
        """Makes `import ray` mean Shoal in new workers, although the job began without that."""
        self.job = self.owner.job = replace(self.job, as_ray=True)
        self.reactor.step(self.owner.leases.release_idle)

    def ask(self, peer: str, question: Question[ReplyT], timeout_s: float | None = None) -> ReplyT:
        """Waits for the reply. Unlike `block`, it keeps a task's CPU meanwhile."""
        pending: PendingReply[ReplyT] = self.reactor.step(self.owner.questions.ask, peer, question)
        if not self.reactor.wait_until(lambda: pending.settled, timeout_s):
            raise TimeoutError(f"No answer to {type(question).__name__} in {timeout_s} s")
        if not pending.answered:
            self.reactor.step(lambda: None)  # This raises if the whole runtime has failed.
            raise RaySystemError(f"Lost the connection to {peer}. {self.endpoint.last_problem}")
        return pending.reply

    def receive_constructor(self, spec: ActorSpec) -> tuple[Value, Value, InputValues | None]:
        """The class, arguments and inputs of the actor that this worker is to become."""

        def receive() -> tuple[Value, Value, InputValues | None]:
            # No process is named as the lender, because the creator keeps these alive.
            inputs = self.references.receive_inputs("", spec.inputs)
            code = self.references.receive("", spec.code)
            return code, self.references.receive("", spec.arguments), inputs

        return self.reactor.step(receive)

    def wait_until_borrows_confirmed(self) -> None:
        """Waits until the owners of all borrowed objects know that this process holds them."""
        self.reactor.wait_until(lambda: not self.references.has_unconfirmed)

    def wait_for_nodes(self) -> dict[str, NodeView]:
        """The cluster's nodes by address, once the agent has sent the list."""
        nodes = self.owner.members.nodes
        self.reactor.wait_until(lambda: self.agent in nodes)
        return nodes

    def run_in_callback_thread(self, callback: Callable[[], None]) -> None:
        """Runs the program's code soon, in a thread kept for that. Call it inside a step."""
        self.callback_queue().put(callback)

    def callback_queue(self) -> "queue.SimpleQueue[Callable[[], None] | None]":
        """The queue of that thread, which any code may then add to. Call it inside a step."""
        if not self._runs_callbacks:
            self._runs_callbacks = True
            start_thread(self.loop, self._run_callbacks, "shoal-callbacks")
        return self._callbacks

    @functools.cached_property
    def wait_watcher(self) -> "WaitWatcher":
        """Enforces `schedule_timeout_s` and warns of stuck work. Most programs never load it."""
        from shoal._core.explain.watcher import WaitWatcher

        return WaitWatcher(self.owner, self.endpoint.outbox, self.loop.clock, self._warn)

    def on_work_may_be_stuck(self, peer: str, message: WorkMayBeStuck) -> None:
        try:
            wait_watcher = self.wait_watcher
        except OSError as error:  # Importing takes a descriptor.
            warn_of_shortage(self.loop, error, "Warnings of stuck work")
            self.loop.clock.after(RETRY_S, self.on_work_may_be_stuck, peer, message)
        else:
            wait_watcher.on_work_may_be_stuck(peer, message)

    def on_call_expired(self, peer: str, message: CallExpired) -> None:
        self.wait_watcher.on_call_expired(peer, message)

    def on_breakpoint_reached(self, peer: str, message: BreakpointReached) -> None:
        pause = message.pause
        cause = f"after {pause.error}" if pause.error else "at a breakpoint"
        subject = (pause.task or pause.actor_id).hex() or pause.pid
        self._warn(
            f"{pause.title} is paused {cause}, in {pause.frame.path}:{pause.frame.line}. Attach "
            f"with:\n  shoal debug {subject} --address {self.site.cluster_address}"
        )

    def on_peer_lost(self, peer: str) -> None:
        if peer in (self.agent, CONTROL) and self.site.is_relayed:
            self.reactor.fail(
                RaySystemError(
                    f"This program has lost the cluster at {self.site.control}. The cluster has "
                    "ended, or the connection was down for longer than SHOAL_RECONNECT_GRACE_S "
                    "(30 s by default), after which the cluster ends the program's work."
                )
            )
        elif peer == self.agent:
            self.reactor.fail(
                LocalRayletDiedError(
                    "The agent of this node is gone: it was stopped or killed, or lost the cluster."
                )
            )
        elif peer == CONTROL:
            self.reactor.fail(
                RaySystemError("The cluster has ended, or has declared this node dead.")
            )

    def start(self, role: WorkerRole | None = None) -> None:
        """Begins to handle messages. A worker gives its role, which it builds on this shell."""
        self.role = role
        self.reactor.start()

    def close(self) -> None:
        self._is_closed = True
        if self.reactor.failure is None:
            self.reactor.step(self.reactor.fail, RaySystemError("The runtime has been shut down."))
        self.values.close()
        self.reactor.close()
        self._callbacks.put(None)

    def _warn(self, text: str) -> None:
        self.printer.on_output(self.address, Output(text, True, "shoal"))

    def _run_callbacks(self) -> None:
        while (callback := self._callbacks.get()) is not None:
            try:
                callback()
            except Exception:
                # A shutdown fails all that is pending, and few callbacks expect that error.
                if not self._is_closed:
                    traceback.print_exc()
            del callback  # It may keep objects alive while this thread sleeps.
