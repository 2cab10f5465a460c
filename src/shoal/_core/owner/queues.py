"""A queue of tasks that have equal requests, and a lease that serves such a queue.

These hold the data, and the steps that concern one queue or one lease. `leases.py` drives them.
"""

import heapq
import itertools
import operator
from collections import deque
from collections.abc import Callable

from shoal._core.owner.records import LeaseAgent
from shoal._core.owner.states import LEASE_TRANSITIONS, HeldLeaseState
from shoal._core.owner.tasks import Task
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    LeaseGranted,
    ParkLease,
    Placement,
    RecallTasks,
    ResumeLease,
)
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import CPU, UNIT, amount_in

_WINDOW_S = 0.002  # How much work a lease is sent ahead.
_WIDEST_WINDOW = 64
_QUICK_TASK_S = 0.01
_HEAP_TOP = 4  # Entries looked at, for each task that is wanted.

_tie_breakers = itertools.count()


class TaskQueue:
    """Tasks that can share leases, in the order in which they are to start."""

    __slots__ = (
        "number",
        "key",
        "request",
        "preferred_agent",
        "is_retriable",
        "is_fractional",
        "in_order",
        "out_of_order",
        "deposited",
        "starting",
        "may_deposit",
        "leases",
        "idle",
        "requested",
        "round",
        "mean_s",
        "window",
        "has_progressed",
        "prefetched",
    )

    def __init__(
        self, number: int, key: object, request: Request, preferred_agent: str, is_retriable: bool
    ) -> None:
        self.number = number
        self.key = key
        self.request = request
        self.preferred_agent = preferred_agent  # Empty if any node will do.
        self.is_retriable = is_retriable
        self.is_fractional = amount_in(request.shape, CPU) < UNIT  # It asks for less than a CPU.

        self.in_order: deque[Task] = deque()
        # A heap, by number, of tasks that had to wait for inputs or are to run again.
        self.out_of_order: list[tuple[int, int, Task]] = []
        self.deposited: dict[int, Task] = {}  # Those that the agent holds, by number.
        self.starting = 0  # How many more deposits the agent has been told to start.
        self.may_deposit = True

        self.leases: list[HeldLease] = []  # Those that are neither closing nor ended.
        self.idle: list[HeldLease] = []  # Those that could take a task now, and have none.
        self.requested = 0  # How many leases have been asked for, and not yet granted.
        self.round = 0  # How often its request for leases has been withdrawn.

        self.mean_s = 0.0  # How long its tasks have lately taken.
        self.window = 1  # How many tasks each lease may have in flight.
        self.has_progressed = False  # Whether a task has finished since the last review.
        self.prefetched: set[int] = set()  # The waiting tasks whose arguments were asked for.

    def add_out_of_order(self, task: Task) -> None:
        heapq.heappush(self.out_of_order, (task.number, next(_tie_breakers), task))

    def pop(self) -> Task | None:
        """The earliest task that has not ended. None if there is none, or the agent holds it."""
        in_order, out_of_order = self.in_order, self.out_of_order
        while in_order or out_of_order:
            if out_of_order and (not in_order or out_of_order[0][0] < in_order[0].number):
                if self.deposited and min(self.deposited) < out_of_order[0][0]:
                    return None
                _, _, task = heapq.heappop(out_of_order)
            else:
                if self.deposited and min(self.deposited) < in_order[0].number:
                    return None
                task = in_order.popleft()
            if not task.ended:
                return task
        return None

    def upcoming(self, count: int) -> list[Task]:
        """The tasks that are to start next. Of a long heap, it looks only at the top."""
        tasks = [*itertools.islice(self.in_order, count), *self.deposited.values()]
        tasks += [task for _, _, task in self.out_of_order[: _HEAP_TOP * count]]
        tasks = heapq.nsmallest(count, tasks, key=operator.attrgetter("number"))
        return [task for task in tasks if not task.ended]

    def drop_ended_at_front(self) -> None:
        while self.in_order and self.in_order[0].ended:
            self.in_order.popleft()
        while self.out_of_order and self.out_of_order[0][2].ended:
            heapq.heappop(self.out_of_order)

    def backlog(self) -> int:
        """How many tasks wait, including ended ones that have yet to be dropped."""
        return len(self.in_order) + len(self.out_of_order) + len(self.deposited)

    def check(self) -> None:
        for lease in self.idle:
            assert (
                lease.state in (HeldLeaseState.ACTIVE, HeldLeaseState.PARKED)
                and not lease.in_flight
            )
        if self.idle and self.backlog():
            deposits = [task.deposit for task in self.deposited.values()]
            is_reclaiming = any(deposit and deposit.is_reclaiming for deposit in deposits)
            assert is_reclaiming, "a task waits beside an idle lease"
        tasks = [*self.in_order, *self.deposited.values()]
        tasks += [task for _, _, task in self.out_of_order]
        if not all(task.ended for task in tasks):
            assert self.leases or self.requested, "nobody has asked for a lease"


class HeldLease:
    """The right to send one worker the tasks of one queue. `states.py` lists its states."""

    __slots__ = (
        "number",
        "agent",
        "runs_on",
        "worker",
        "queue",
        "state",
        "in_flight",
        "is_ordered",
        "busy_since",
        "functions",
        "next_ticket",
        "reviewed_ticket",
        "preempted_ticket",
        "awaited_deposit",
        "is_second_choice",
        "_outbox",
        "_feed",
    )

    def __init__(
        self,
        grant: LeaseGranted,
        placement: Placement,
        queue: TaskQueue,
        functions: set[int],
        outbox: Outbox,
        feed: "Callable[[HeldLease], None]",
    ) -> None:
        self.number = grant.lease
        self.agent = placement.agent
        self.runs_on = LeaseAgent(placement.agent)
        self.runs_on.placement = placement
        self.worker = grant.worker
        self.queue = queue
        self.state = HeldLeaseState.ACTIVE
        self.in_flight: dict[int, Task] = {}  # By number, in the order sent.
        self.is_ordered = True
        self.busy_since = 0.0
        self.functions = functions  # The numbers of those that its worker holds.
        self.next_ticket = grant.ticket
        self.reviewed_ticket = 0  # What `next_ticket` was at the last review.
        self.preempted_ticket = 0
        self.awaited_deposit = 0  # The serial of the one that the agent has been told to send it.
        # It is not on the node that the queue prefers, so it is not kept once it is idle.
        is_elsewhere = queue.preferred_agent not in ("", placement.agent)
        self.is_second_choice = grant.is_second_choice or is_elsewhere
        self._outbox = outbox
        self._feed = feed

    @property
    def is_over(self) -> bool:
        return self.state in (HeldLeaseState.CLOSING, HeldLeaseState.ENDED)

    def transition(self, state: HeldLeaseState) -> None:
        assert state in LEASE_TRANSITIONS[self.state], f"a lease went from {self.state} to {state}"
        self.state = state

    def park(self) -> None:
        """Lets the agent count an idle lease as free.

        It is kept while its queue has deposits, or less urgent work could get in before those.
        """
        if self.state is HeldLeaseState.ACTIVE and not self.queue.deposited:
            self.transition(HeldLeaseState.PARKED)
            self._outbox[self.agent].append(
                ParkLease(self.number, self.next_ticket - 1, is_final=False)
            )

    def resume(self) -> None:
        self.transition(HeldLeaseState.ACTIVE)
        self._outbox[self.agent].append(ResumeLease(self.number))

    def recall(self, kill_ticket: int = 0) -> None:
        """Asks for the tasks that have not begun. If `kill_ticket` has, the worker is killed."""
        if self.state is HeldLeaseState.ACTIVE:
            self.transition(HeldLeaseState.RECALLING)
        elif not kill_ticket:
            return
        self._outbox[self.agent].append(RecallTasks(self.number, kill_ticket))

    def close(self) -> None:
        """Takes the lease out of its queue's service, if it is still in it."""
        if not self.is_over:
            self.transition(HeldLeaseState.CLOSING)
            self.queue.leases.remove(self)
            if self in self.queue.idle:
                self.queue.idle.remove(self)

    # As a `WorkerConnection`

    def on_answered(self, task: Task, took_s: float) -> None:
        """Fits the queue's window to its tasks' duration, and asks for more when half is empty."""
        in_flight, queue = self.in_flight, self.queue
        del in_flight[task.number]
        queue.has_progressed = True
        task.spec.function.is_quick = took_s < _QUICK_TASK_S
        queue.mean_s = mean_s = queue.mean_s * 0.75 + took_s * 0.25
        window = queue.window
        if mean_s * window > _WINDOW_S:
            queue.window = max(1, int(_WINDOW_S / mean_s))
        elif window < _WIDEST_WINDOW and mean_s * (window + 1) <= _WINDOW_S:
            queue.window = window + 1
        if len(in_flight) * 2 <= window:
            self._feed(self)

    def on_handed_back(self, task: Task, drops_later: bool) -> None:
        self.on_answered(task, 0.0)

    def interrupt(self, task: Task, force: bool) -> None:
        if force:
            self.recall(kill_ticket=task.ticket)
        elif not task.is_first_in_flight:  # The task before it may hold the worker's GIL.
            self.recall()
