"""Retires idle workers in which tasks have left much memory behind, as in a global variable.

A worker that owns objects which others need is kept. It could not exit, so retiring it would free
nothing, and the next task would fill a second one.
"""

from collections.abc import Callable
from functools import partial

from shoal._core.agent.workers.handle import WorkerHandle, WorkerPhase
from shoal._core.agent.workers.pool import WorkerPool
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import IsNeeded
from shoal._core.protocol.questions import PendingReply, Questions

LARGEST_IDLE_WORKER = 2**30  # In bytes.

_IDLE_S = 5.0  # So that a model in a global survives the pauses of a running program.
_CHECK_INTERVAL_S = 2.0


class IdleMemory:
    """`is_large` says whether the worker with a name has more than `LARGEST_IDLE_WORKER`."""

    def __init__(
        self,
        workers: WorkerPool,
        clock: Clock,
        questions: Questions,
        is_large: Callable[[str], bool],
    ) -> None:
        self._workers = workers
        self._clock = clock
        self._questions = questions
        self._is_large = is_large
        self._asked: set[WorkerHandle] = set()
        self._has_timer = False

    def check_soon(self) -> None:
        if not self._has_timer:
            self._has_timer = True
            self._clock.after(_CHECK_INTERVAL_S, self._check)

    def _check(self) -> None:
        self._has_timer = False
        for worker in self._workers.by_name.values():
            if worker.phase is not WorkerPhase.IDLE or worker in self._asked:
                continue
            if self._clock.now() < worker.phase_since + _IDLE_S:
                self.check_soon()
            elif self._is_large(worker.name):
                self._asked.add(worker)
                decide = partial(self._decide, worker, worker.phase_since)
                self._questions.ask(worker.address, IsNeeded(), decide)

    def _decide(self, worker: WorkerHandle, since: float, is_needed: PendingReply[bool]) -> None:
        self._asked.remove(worker)
        if is_needed.answered and not is_needed.reply and worker.phase_since == since:
            self._workers.retire(worker)
        else:
            self.check_soon()
