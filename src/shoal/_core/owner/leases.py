"""Gets tasks to workers: keeps the granted leases fed, and takes back what is stuck.

Tasks with equal requests share a queue and its leases (`queues.py`), and the queue asks an agent
for those (`lease_requests.py`). An idle lease gets a task at once. A busy one is topped up, as its
results arrive, to about 2 ms of work. The rest stay here, or are deposited (`deposits.py`).

A periodic review (`review.py`) recalls stuck tasks and parks quiet leases. A parked lease counts as
free at its agent, and can be used again without asking until the agent takes it back. `states.py`
has all the states of a lease.
"""

from collections.abc import Callable
from functools import partial

from shoal._core.ids import NO_ACTOR
from shoal._core.owner.deposits import DepositedTask, Deposits
from shoal._core.owner.functions import WorkerFunctions
from shoal._core.owner.lease_requests import FIRST_REQUEST_SIZE, LeaseRequester
from shoal._core.owner.members import ClusterMembers
from shoal._core.owner.prefetch import prefetch_for_queue
from shoal._core.owner.queue_table import QueueTable
from shoal._core.owner.queues import HeldLease, TaskQueue
from shoal._core.owner.records import PackedValue, failure_of, system_failure
from shoal._core.owner.references import References
from shoal._core.owner.review import review_queue
from shoal._core.owner.states import HeldLeaseState
from shoal._core.owner.task_manager import TaskManager
from shoal._core.owner.tasks import Task
from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    AskWorkerExit,
    BeginLease,
    CancelTask,
    DepositDispatched,
    ExitReason,
    Job,
    LastResult,
    LeaseGranted,
    LeaseRefused,
    ParkLease,
    Ping,
    Placement,
    RunTask,
    TasksRecalled,
    WorkerExit,
    WorkerExited,
)
from shoal._core.protocol.questions import Questions
from shoal._core.protocol.tickets import LAST_COUNT
from shoal.exceptions import NodeDiedError, WorkerCrashedError

# Every task reads these, and a global is faster to look up than an enum's member.
_ACTIVE = HeldLeaseState.ACTIVE
_PARKED = HeldLeaseState.PARKED


class WorkerLostWithNodeError(NodeDiedError, WorkerCrashedError):
    """A task's worker died with its node. Programs catch either base class."""


class Leases:
    """The leases that this process holds. It is the `Route` of every task but actor calls."""

    actor_id = NO_ACTOR

    def __init__(
        self,
        current_job: Callable[[], Job],
        outbox: Outbox,
        clock: Clock,
        references: References,
        tasks: TaskManager,
        functions: WorkerFunctions,
        members: ClusterMembers,
        questions: Questions,
    ) -> None:
        self._outbox = outbox
        self._date = clock.date
        self._references = references
        self._tasks = tasks
        self._functions = functions
        self._members = members
        self._leases: dict[tuple[str, int], HeldLease] = {}  # By agent and number.
        self._queues = QueueTable(clock, self._review)
        self._requester = LeaseRequester(
            references.address, current_job, outbox, members, self._queues
        )
        self._deposits = Deposits(
            route=self,
            outbox=outbox,
            questions=questions,
            references=references,
            members=members,
            requester=self._requester,
            on_returned=self._feed_idle,
        )

    @property
    def is_waiting(self) -> bool:
        """Whether some task is waiting for a lease. It may be read outside a step."""
        queues = list(self._queues.by_key.values())
        return any(queue.backlog() and not queue.leases for queue in queues)

    def running(self) -> list[Task]:
        """The first task in flight on each lease."""
        busy = [lease for lease in self._leases.values() if lease.in_flight]
        return [next(iter(lease.in_flight.values())) for lease in busy]

    def enqueue(self, task: Task) -> None:
        # Every task passes here, so the usual key is just the request, with no tuple to build.
        key: object
        key = request = task.spec.request
        preferred_agent = ""
        if (task.inputs or request.spread) and len(self._members.nodes) > 1:
            preferred_agent = self._members.preferred_agent(request, task.inputs)
        is_retriable = task.spec.max_retries != 0  # Those are killed first when memory runs out.
        if preferred_agent or not is_retriable:
            key = (request, preferred_agent, is_retriable)
        queue = self._queues.by_key.get(key)
        if queue is None:
            queue = self._queues.add(key, request, preferred_agent, is_retriable)
            self._members.learn_all()
        if queue.idle and not queue.deposited:
            self._send(queue.idle.pop(), task)
            return
        if task.spec.function.is_quick or task.ticket or not self._deposits.offer(queue, task):
            in_order = queue.in_order
            if task.inputs or task.ticket or (in_order and in_order[-1].number > task.number):
                queue.add_out_of_order(task)
            else:
                in_order.append(task)
        if queue.idle:
            self._feed_idle(queue)
        if queue.requested < FIRST_REQUEST_SIZE:
            self._requester.request_enough(queue)

    def withdraw(self, task: Task) -> None:
        """A task that has ended is skipped when its turn comes, or dropped by a review."""
        if task.cancelled:
            for queue in self._queues.by_request.get(task.spec.request, ()):
                self._queues.watch(queue)

    def sweep(self) -> None:
        """Has the next review drop the tasks that have been failed while they waited."""
        for queue in self._queues.by_key.values():
            self._queues.watch(queue)

    def park_idle(self) -> None:
        self._queues.park_idle_leases()

    def release_idle(self) -> None:
        idle = [lease for queue in self._queues.by_key.values() for lease in queue.idle]
        for lease in idle:
            self._release(lease)

    def on_lease_granted(self, peer: str, message: LeaseGranted) -> None:
        queue = self._queues.by_number.get(message.queue)
        if queue is None:
            self._outbox[peer].append(ParkLease(message.lease, message.ticket - 1, is_final=True))
            return
        lease = self._add_lease(peer, message, queue)
        if peer != self._members.agent and queue.may_deposit:
            self._deposits.stop_for(queue)
        self._outbox[lease.worker].append(BeginLease(message.assignment))
        self._feed(lease)
        if message.is_extra and not queue.backlog():
            self._requester.withdraw(queue)
        if lease.in_flight:
            self._requester.request_enough(queue)
        else:
            lease.park()

    def on_deposit_dispatched(self, peer: str, message: DepositDispatched) -> None:
        deposit = self._deposits.take(message.serial)
        if (
            deposit is None
        ):  # This is the second notice. A cancellation may have overtaken the task.
            task = self._tasks.pending.get(message.task)
            if task and task.cancelled and task.worker == peer:
                self._outbox[peer].append(CancelTask(task.number, task.cancels_children))
            return
        task, queue = deposit.task, deposit.queue
        lease = self._leases.get((message.agent, message.grant.lease))
        if lease is None:  # The agent has granted it for this task alone.
            lease = self._add_lease(message.agent, message.grant, queue)
            lease.close()
        elif lease.state is HeldLeaseState.AWAITING_DEPOSIT:
            lease.transition(_ACTIVE)
        lease.awaited_deposit = 0
        task.sent_to = lease
        task.ticket = lease.next_ticket
        lease.next_ticket += 1
        if not lease.in_flight:
            lease.busy_since = self._date()
        lease.in_flight[task.number] = task
        self._deposits.lend_references(task, lease.worker)
        self._outbox[lease.worker].append(Ping())  # A connection is how its death is noticed.
        deposit.run_postponed()
        self._feed_idle(queue)

    def on_lease_refused(self, peer: str, message: LeaseRefused) -> None:
        queue = self._queues.by_number.get(message.queue)
        if queue is None:
            return
        self._requester.withdraw(queue)
        if message.error:
            # Deposited tasks come back, and fail when the queue's next request is refused.
            self._deposits.stop_for(queue)
            failure = system_failure(message.error)
            for task in list(iter(queue.pop, None)):
                self._tasks.fail(task, failure)
        self._requester.request_enough(queue)

    def on_tasks_recalled(self, peer: str, message: TasksRecalled) -> None:
        lease = self._leases.get((peer, message.lease))
        if lease is None:
            return
        returned = [task for task in lease.in_flight.values() if task.ticket > message.begun]
        for task in returned:
            del lease.in_flight[task.number]
        if message.next_ticket and not lease.is_over:
            lease.next_ticket = message.next_ticket
            if lease.state in (HeldLeaseState.RECALLING, HeldLeaseState.AWAITING_DEPOSIT):
                lease.transition(_ACTIVE)
        else:
            lease.close()
        if message.is_preempted:
            lease.preempted_ticket = message.begun
        if message.error:
            self._tasks.note_interruption(lease)
            for task in [task for task in lease.in_flight.values() if task.ticket == message.begun]:
                del lease.in_flight[task.number]
                self._tasks.fail(task, system_failure(message.error))
        for task in returned:
            self._tasks.requeue(task)
        if lease.awaited_deposit:  # At once, or the next lease would be parked for lack of it.
            self._deposits.put_back(lease.awaited_deposit, lease.number)
        if not lease.in_flight and lease not in lease.queue.idle:
            self._feed(lease)
        self._requester.request_enough(lease.queue)

    def on_last_result(self, peer: str, message: LastResult) -> None:
        """Sends the worker nothing while the agent's `TasksRecalled` is on its way.

        A task sent now would come back, and could not start while this process holds the GIL.
        """
        for lease in self._leases.values():
            if lease.worker == peer and lease.in_flight and lease.state is _ACTIVE:
                lease.transition(HeldLeaseState.RECALLING)

    def on_worker_exited(self, peer: str, message: WorkerExited) -> None:
        for lease in [lease for lease in self._leases.values() if lease.worker == message.worker]:
            self._lose(lease, message.exit)

    def on_nodes_changed(self, have_some_left: bool) -> None:
        self._requester.on_nodes_changed(have_some_left)

    def forget_peer(self, peer: str) -> None:
        """Ends the leases of a dead agent or worker."""
        for lease in list(self._leases.values()):
            if lease.agent == peer:
                self._lose(lease, WorkerExit(ExitReason.NODE_DIED, detail=node_key_of(peer)))
            elif lease.worker == peer and lease.in_flight:
                lease.close()  # Only the agent knows which of its tasks had begun.
                self._outbox[lease.agent].append(AskWorkerExit(peer))
            elif lease.worker == peer:
                self._release(lease)

    def check(self) -> None:
        for queue in self._queues.by_key.values():
            queue.check()
        for lease in self._leases.values():
            assert all(task.sent_to is lease for task in lease.in_flight.values())
            assert lease.is_over != (lease in lease.queue.leases)
            assert lease.state is not _PARKED or lease in lease.queue.idle
        self._deposits.check()

    def _add_lease(self, agent: str, grant: LeaseGranted, queue: TaskQueue) -> HeldLease:
        placement = Placement(
            agent=agent,
            asked=self._requester.agent_for(queue),
            was_anchored=bool(queue.preferred_agent),
            request=queue.request,
        )
        functions = self._functions.held_by(grant.worker)
        lease = HeldLease(grant, placement, queue, functions, self._outbox, self._feed)
        self._leases[agent, grant.lease] = lease
        queue.leases.append(lease)
        if queue.requested and not grant.is_extra:
            queue.requested -= 1
        return lease

    def _feed(self, lease: HeldLease) -> None:
        """Fills a lease's window from its queue. If it is left with no task, it idles or ends."""
        queue, in_flight = lease.queue, lease.in_flight
        if lease.state is not _ACTIVE:
            if lease.state is HeldLeaseState.CLOSING and not in_flight:
                self._release(lease)
            return
        if queue.in_order or queue.out_of_order:
            # Near the end of the queue, leave the other leases their share.
            share = queue.backlog() // len(queue.leases) + 1
            for _ in range(min(queue.window - len(in_flight), share)):
                task = queue.pop()
                if task is None:
                    break
                self._send(lease, task)
        if not in_flight:
            is_unwanted = lease.is_second_choice and not queue.deposited
            is_short_of_tickets = lease.next_ticket & LAST_COUNT > LAST_COUNT // 2
            if is_unwanted or is_short_of_tickets:
                self._release(lease)
            else:
                queue.idle.append(lease)
                if queue.deposited:
                    self._feed_idle(queue)
        if queue not in self._queues.watched:
            self._queues.watch(queue)

    def _feed_idle(self, queue: TaskQueue) -> None:
        """Gives each idle lease the queue's next task, be that here or deposited."""
        while queue.idle:
            if (task := queue.pop()) is not None:
                self._send(queue.idle.pop(), task)
            elif (deposit := self._deposits.next_to_start(queue)) is not None:
                self._start_deposit(queue.idle.pop(), deposit)
            else:
                break
        self._deposits.top_up(queue)
        if not queue.deposited:
            for lease in [lease for lease in queue.idle if lease.is_second_choice]:
                self._release(lease)
        self._requester.request_enough(queue)

    def _send(self, lease: HeldLease, task: Task) -> None:
        # Every task passes here, so plain arguments and absent inputs skip their calls.
        worker, spec = lease.worker, task.spec
        function = spec.function
        if function.number not in lease.functions:
            self._functions.define(worker, lease.functions, function)
        task.sent_to = lease
        task.ticket = ticket = lease.next_ticket
        lease.next_ticket = ticket + 1
        if not lease.in_flight:
            lease.busy_since = self._date()
        lease.in_flight[task.number] = task
        arguments = task.arguments
        self._outbox[worker].append(
            RunTask(
                ticket,
                task.number,
                function.number,
                arguments if type(arguments) is bytes else self._references.lend(worker, arguments),
                self._references.lend_inputs(worker, task.inputs) if task.inputs else None,
                spec.call_options,
            )
        )
        if lease.state is _PARKED:
            lease.resume()

    def _start_deposit(self, lease: HeldLease, deposit: DepositedTask) -> None:
        def reopen_if_unused() -> None:
            is_awaiting = lease.state is HeldLeaseState.AWAITING_DEPOSIT
            if is_awaiting and lease.awaited_deposit == deposit.serial:
                lease.awaited_deposit = 0
                lease.transition(_ACTIVE)
                self._feed(lease)

        function = deposit.task.spec.function
        if function.number not in lease.functions:  # So that the worker keeps it.
            self._functions.define(lease.worker, lease.functions, function)
        self._deposits.start(deposit, lease.number, lease.next_ticket, reopen_if_unused)
        if lease.state is _PARKED:
            lease.resume()
        lease.awaited_deposit = deposit.serial
        lease.transition(HeldLeaseState.AWAITING_DEPOSIT)

    def _release(self, lease: HeldLease) -> None:
        """Returns a lease to its agent.

        That is done even if the agent has revoked it. Otherwise, were this process to end now, the
        agent would take the worker to be running one of its tasks, and kill it.
        """
        release = ParkLease(lease.number, lease.next_ticket - 1, is_final=True)
        self._outbox[lease.agent].append(release)
        self._end(lease)
        self._requester.request_enough(lease.queue)

    def _lose(self, lease: HeldLease, exit: WorkerExit) -> None:
        """Ends a lease whose worker has died, and retries or fails its tasks."""
        self._end(lease)
        self._tasks.note_interruption(lease)
        while lease.in_flight:
            _, task = lease.in_flight.popitem()
            if task.ticket == lease.preempted_ticket:
                self._tasks.requeue_preempted(task)
            else:
                self._tasks.retry_or_fail(task, partial(_crash_failure, exit))
        self._requester.request_enough(lease.queue)

    def _end(self, lease: HeldLease) -> None:
        if lease.state is not HeldLeaseState.ENDED:
            lease.close()
            lease.transition(HeldLeaseState.ENDED)
            del self._leases[lease.agent, lease.number]

    def _review(self, queue: TaskQueue) -> bool:
        prefetch_for_queue(self._outbox, self._members, queue)
        return review_queue(queue, self._deposits, self._requester)


def _crash_failure(exit: WorkerExit, task: Task) -> PackedValue:
    """The error of a task whose worker has died."""
    if exit.error:
        return system_failure(exit.error)
    if task.may_retry:
        sequel = f"That was attempt {task.attempts + 1}, and the task is retried"
    elif task.attempts:
        sequel = f"The task has used all {task.attempts + 1} attempts"
    else:
        sequel = "The task has used its only attempt"
    text = (
        f"It was running {task.spec.name}, and {exit.describe()}. "
        f"{sequel} (max_retries={task.spec.max_retries})."
    )
    node_died = exit.reason is ExitReason.NODE_DIED
    return failure_of(WorkerLostWithNodeError(text) if node_died else WorkerCrashedError(text))
