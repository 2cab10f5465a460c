"""The agent's workers, from their start to their end, and the only code that writes to a handle.

A task lease gets an idle worker with the same `WorkerKey` if there is one, and an actor always gets
a new process. About one idle worker for each CPU is kept warm, and the others are retired.

To retire a worker is to ask it to exit. It replies that it is running its exit hooks, or that it
lingers because others need its objects. It is killed if the hooks take too long, or if it was told
to hurry and does not reply. However a worker ends, the host reports that to `process_ended`.
"""

import math
import pickle
from typing import Protocol

from msgspec.structs import replace

from shoal._core.agent.workers.handle import WorkerHandle, WorkerKey, WorkerPhase
from shoal._core.protocol.addresses import CONTROL, name_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    EXIT_GRACE_S,
    AskWorkerExit,
    ExitReason,
    ExpectedImports,
    Job,
    Output,
    Ping,
    Retire,
    Retiring,
    WorkerExit,
    WorkerExited,
    WorkerExiting,
    WorkerReady,
)
from shoal._core.protocol.tickets import AgentGate
from shoal.exceptions import RaySystemError, RuntimeEnvSetupError

REPLY_GRACE_S = 1.0  # A worker that takes longer to reply is in a call that holds the GIL.

_SPARE_IDLE_S = 2.0  # How long a worker beyond the warm ones may be idle.
_DISCONNECTED_GRACE_S = 1.0  # For a worker that has lost a connection to end by itself.
_EXITS_KEPT = 10_000
_MOST_FAILED_STARTS = 5


class WorkerHost(Protocol):
    """The machine, real or simulated, on which the workers run."""

    def spawn(
        self, job: Job, environment: str, imports: ExpectedImports, threads: int
    ) -> tuple[str, AgentGate]:
        """Starts a worker and returns its name. Even if that fails, its end is reported later."""

    def kill(self, name: str) -> None: ...

    def log_warning(self, text: str) -> None:
        """Writes to the node's own log."""


class WorkerEvents(Protocol):
    """What the pool tells the rest of the agent."""

    def worker_ready(self, worker: WorkerHandle) -> None: ...

    def worker_exit_progressed(self) -> None:
        """Some worker has replied to `Retire`, or has exited."""

    def worker_exited(self, worker: WorkerHandle, exit: WorkerExit) -> None: ...


class WorkerPool:
    """Starts, reuses, retires and kills the workers of one node."""

    def __init__(
        self, outbox: Outbox, clock: Clock, host: WorkerHost, events: WorkerEvents, warm_count: int
    ) -> None:
        self.by_name: dict[str, WorkerHandle] = {}  # All that have not exited.
        self._outbox = outbox
        self._clock = clock
        self._host = host
        self._events = events
        self._warm_count = warm_count
        self._idle: dict[WorkerKey, list[WorkerHandle]] = {}
        self._living_drivers: set[str] = set()
        self._past_exits: dict[str, WorkerExit] = {}  # By address, oldest first.
        self._is_closed = False
        self._exit_progressed_at = -math.inf
        self._is_trim_timer_set = False
        self._failed_starts = 0  # In a row.

    def find(self, address: str) -> WorkerHandle | None:
        return self.by_name.get(name_of(address))

    def has_idle(self, key: WorkerKey) -> bool:
        return key in self._idle

    def take_idle(self, key: WorkerKey) -> WorkerHandle | None:
        if key not in self._idle:
            return None
        worker = self._idle[key][-1]
        self._transition(worker, WorkerPhase.BUSY, cause="leased")
        return worker

    def start(self, key: WorkerKey, imports: ExpectedImports, threads: int) -> WorkerHandle:
        """`imports` and `threads` are those of the worker's first work."""
        name, gate = self._host.spawn(key.job, key.environment, imports, threads)
        worker = self.by_name[name] = WorkerHandle(name, key, gate, self._clock.now())
        driver = key.job.driver
        if driver not in self._living_drivers:
            self._living_drivers.add(driver)
            self._outbox[driver].append(Ping())  # Only with a connection is its end noticed.
        return worker

    def put_back(self, worker: WorkerHandle) -> None:
        """Takes back a worker that has no lease any more."""
        if worker.phase is WorkerPhase.BUSY:
            self._transition(worker, WorkerPhase.IDLE, cause="it has no lease")
            self._set_trim_timer()

    def note_actor_class(self, worker: WorkerHandle, class_name: str) -> None:
        worker.actor_class = class_name

    def stop_reusing(self, worker: WorkerHandle, *, cause: str) -> None:
        if not worker.is_leaving:
            self._transition(worker, WorkerPhase.LEAVING, cause=cause)

    def retire(
        self, worker: WorkerHandle, *, interrupts: bool = False, reason: ExitReason | None = None
    ) -> None:
        """Asks a worker to exit. Unless interrupted, it may linger for the objects that it owns."""
        if worker.phase is WorkerPhase.EXITED:
            return
        self._note_exit_reason(worker, reason)
        self.stop_reusing(worker, cause="retired")
        if worker.was_interrupted:
            return
        self._outbox[worker.address].append(Retire(interrupts))
        if worker.phase is not WorkerPhase.EXITING:
            self._transition(worker, WorkerPhase.ASKED_TO_EXIT, cause="retired")
        if interrupts:
            worker.was_interrupted = True
            self._set_exit_deadline(worker)
            self._clock.after(REPLY_GRACE_S, self._kill_if_silent, worker)

    def retire_idle(self) -> bool:
        """Retires all idle workers. Returns whether there were any."""
        idle = self._idle_workers()
        for worker in idle:
            self.retire(worker)
        return bool(idle)

    def end_actor(self, worker: WorkerHandle, *, interrupts: bool) -> None:
        """Ends an actor for good, after its exit hooks."""
        worker.is_ended_actor = True
        self.retire(worker, interrupts=interrupts)
        self._set_exit_deadline(worker)

    def preempt_actor(self, worker: WorkerHandle, grace_s: float) -> None:
        """Has an actor finish its call and exit, to be started again later."""
        worker.has_exit_deadline = True  # The grace period takes the place of the usual one.
        self.retire(worker, reason=ExitReason.PREEMPTED)
        self._clock.after(grace_s, self.kill, worker)

    def kill(
        self, worker: WorkerHandle, reason: ExitReason | None = None, error: bytes = b""
    ) -> None:
        if worker.phase is not WorkerPhase.EXITED:
            self.stop_reusing(worker, cause="killed")
            self._note_exit_reason(worker, reason, error)
            worker.was_killed = True
            self._host.kill(worker.name)

    def close(self) -> None:
        """Ends every worker after its exit hooks. Others hear only that the node has ended."""
        self._is_closed = True
        for worker in list(self.by_name.values()):
            if worker.has_connected:
                worker.has_exit_deadline = False  # A grace period for preemption may be longer.
                self.retire(worker, interrupts=True)
            else:
                self.kill(worker)

    def process_ended(self, name: str, exit: WorkerExit) -> None:
        """Takes the host's report. What the agent knew beforehand counts for more than that."""
        worker = self.by_name.pop(name, None)
        if worker is None:
            return
        self.stop_reusing(worker, cause="its process has ended")
        self._transition(worker, WorkerPhase.EXITED, cause="its process has ended")
        self._note_exit_progress()
        if self._is_closed:
            return
        exit = worker.known_exit or exit
        if not worker.has_connected and not exit.error:
            exit = self._count_failed_start(worker, exit)
        self._events.worker_exited(worker, exit)
        for owner in worker.exit_subscribers:
            self._outbox[owner].append(WorkerExited(worker.address, exit))
        self._past_exits[worker.address] = exit
        if len(self._past_exits) > _EXITS_KEPT:
            del self._past_exits[next(iter(self._past_exits))]

    def on_worker_ready(self, peer: str, message: WorkerReady) -> None:
        worker = self.find(peer)
        if worker is None:
            return
        if self._is_closed:
            self.kill(worker)
            return
        worker.address = peer
        self._failed_starts = 0
        if worker.phase is WorkerPhase.STARTING:
            self._transition(worker, WorkerPhase.BUSY, cause="it is ready")
        self._events.worker_ready(worker)

    def on_worker_exiting(self, peer: str, message: WorkerExiting) -> None:
        worker = self.find(peer)
        if worker is not None:
            self._note_exit_reason(worker, message.reason, message.error)
            self.stop_reusing(worker, cause=message.reason.name)
            self._set_exit_deadline(worker)

    def on_retiring(self, peer: str, message: Retiring) -> None:
        worker = self.find(peer)
        if worker is None or worker.phase is WorkerPhase.EXITING:
            return
        self.stop_reusing(worker, cause="it is retiring")
        if not message.lingers:
            self._transition(worker, WorkerPhase.EXITING, cause="its exit hooks have begun")
            self._set_exit_deadline(worker)
        elif not worker.was_interrupted:  # If it was, this is the reply to an earlier request.
            self._transition(worker, WorkerPhase.LINGERING, cause="others need its objects")
        self._note_exit_progress()

    def on_ask_worker_exit(self, peer: str, message: AskWorkerExit) -> None:
        if self._is_closed:
            return
        worker = self.find(message.worker)
        if worker is None:
            exit = self._past_exits.get(message.worker, WorkerExit())
            self._outbox[peer].append(WorkerExited(message.worker, exit))
        else:
            # The owner will retry the task, which must not be running here at the same time.
            worker.exit_subscribers.append(peer)
            self._kill_soon(worker, ExitReason.CALLER_DISCONNECTED)

    def peer_lost(self, peer: str) -> None:
        worker = self.find(peer)
        if worker is not None:
            self.stop_reusing(worker, cause="its connection is lost")
            self._kill_soon(worker, ExitReason.AGENT_DISCONNECTED)
        elif peer in self._living_drivers:
            self._living_drivers.remove(peer)
            self._clock.after(0, self._trim)

    def check(self) -> None:
        for key, workers in self._idle.items():
            assert workers
            for worker in workers:
                assert worker.key == key and worker.phase is WorkerPhase.IDLE, worker.log

    def _transition(self, worker: WorkerHandle, phase: WorkerPhase, *, cause: str) -> None:
        """Every change of a worker's phase goes through here."""
        now = self._clock.now()
        worker.log.record(now, worker.phase, phase, cause)
        if worker.phase is WorkerPhase.IDLE:
            self._idle[worker.key].remove(worker)
            if not self._idle[worker.key]:
                del self._idle[worker.key]
        worker.phase = phase
        worker.phase_since = now
        if phase is WorkerPhase.IDLE:
            self._idle.setdefault(worker.key, []).append(worker)

    def _note_exit_reason(
        self, worker: WorkerHandle, reason: ExitReason | None, error: bytes = b""
    ) -> None:
        """The first reason is the one that is reported."""
        if worker.known_exit is None and reason is not None:
            worker.known_exit = WorkerExit(reason, error=error)

    def _note_exit_progress(self) -> None:
        self._exit_progressed_at = self._clock.now()
        self._events.worker_exit_progressed()

    def _count_failed_start(self, worker: WorkerHandle, exit: WorkerExit) -> WorkerExit:
        """After too many, adds an error to the exit, so that the holder stops asking again."""
        self._failed_starts += 1
        if self._failed_starts < _MOST_FAILED_STARTS:
            return exit
        error_class = RuntimeEnvSetupError if worker.key.environment else RaySystemError
        error = error_class(f"New workers keep failing. The last one {exit.describe()}.")
        return replace(exit, error=pickle.dumps(error))

    def _set_exit_deadline(self, worker: WorkerHandle) -> None:
        if not worker.has_exit_deadline:
            worker.has_exit_deadline = True
            self._clock.after(EXIT_GRACE_S, self._kill_and_warn, worker, ExitReason.EXIT_TIMED_OUT)

    def _kill_soon(self, worker: WorkerHandle, reason: ExitReason) -> None:
        self._clock.after(_DISCONNECTED_GRACE_S, self.kill, worker, reason)

    def _kill_if_silent(self, worker: WorkerHandle) -> None:
        if worker.phase is not WorkerPhase.ASKED_TO_EXIT:
            return
        if self._clock.now() < self._exit_progressed_at + REPLY_GRACE_S / 2:
            # Others are still replying, so it may only be waiting for a CPU.
            self._clock.after(REPLY_GRACE_S / 2, self._kill_if_silent, worker)
        else:
            self._kill_and_warn(worker, ExitReason.RETIRE_IGNORED)

    def _kill_and_warn(self, worker: WorkerHandle, reason: ExitReason) -> None:
        if worker.phase is WorkerPhase.EXITED:
            return
        subject = f"The actor {worker.actor_class}" if worker.actor_class else "A worker"
        text = f"{subject} {WorkerExit(reason).describe()}. Its clean-up may be incomplete."
        if self._is_closed:  # The driver may have gone already.
            self._host.log_warning(text)
        elif worker.job.driver in self._living_drivers:
            self._outbox[worker.job.driver].append(Output(text, True, "shoal"))
        self.kill(worker, reason)

    def _idle_workers(self) -> list[WorkerHandle]:
        return [worker for workers in self._idle.values() for worker in workers]

    def _set_trim_timer(self) -> None:
        if not self._is_trim_timer_set:
            self._is_trim_timer_set = True
            self._clock.after(_SPARE_IDLE_S, self._on_trim_timer)

    def _on_trim_timer(self) -> None:
        self._is_trim_timer_set = False
        self._trim()

    def _trim(self) -> None:
        """Retires idle workers whose driver has ended, and those beyond the warm ones."""
        idle = sorted(self._idle_workers(), key=lambda worker: worker.phase_since, reverse=True)
        long_ago = self._clock.now() - _SPARE_IDLE_S
        warm = 0
        for worker in idle:
            if worker.job.driver not in self._living_drivers:
                self.retire(worker)
            elif warm < self._warm_count and worker.job.driver != CONTROL:  # Not a supervisor.
                warm += 1
            elif worker.phase_since <= long_ago:
                self.retire(worker)
            else:
                self._set_trim_timer()
