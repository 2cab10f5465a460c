"""Decides how many leases each queue asks for, and from which agent.

A queue asks for a few at first, and for as many more as it holds once those are granted. So a
burst of quick tasks takes few workers, and a long queue soon fills the cluster.
"""

import itertools
from collections.abc import Callable

from msgspec.structs import replace

from shoal._core.owner.members import ClusterMembers
from shoal._core.owner.queue_table import QueueTable
from shoal._core.owner.queues import TaskQueue
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    NO_IMPORTS,
    ExpectedImports,
    Job,
    LeaseRequest,
    WithdrawLeaseRequest,
)

FIRST_REQUEST_SIZE = 4


class LeaseRequester:
    """Sends and withdraws this process's requests for leases."""

    def __init__(
        self,
        address: str,
        current_job: Callable[[], Job],
        outbox: Outbox,
        members: ClusterMembers,
        queues: QueueTable,
    ) -> None:
        self._address = address
        self._current_job = current_job
        self._outbox = outbox
        self._members = members
        self._queues = queues

    def agent_for(self, queue: TaskQueue) -> str:
        """The agent that the queue asks first."""
        members = self._members
        return queue.preferred_agent if queue.preferred_agent in members.nodes else members.agent

    def request_enough(self, queue: TaskQueue) -> None:
        """Asks for more leases if the queue's backlog calls for them, and has it reviewed."""
        held = len(queue.leases)
        target = min(queue.backlog(), max(FIRST_REQUEST_SIZE, held))
        if queue.is_fractional and (queue.window > 1 or not held):
            # No resource bounds these tasks, and more processes than CPUs make none faster.
            target = min(target, self._members.cpus - held)
        if target > queue.requested:
            self._queues.park_idle_leases()
            request = self.make_request(queue, count=target - queue.requested)
            queue.requested = target
            self._outbox[self.agent_for(queue)].append(request)
        if queue not in self._queues.watched:
            self._queues.watch(queue)

    def make_request(self, queue: TaskQueue, count: int) -> LeaseRequest:
        return LeaseRequest(
            holder=self._address,
            queue=queue.number,
            job=self._current_job(),
            request=queue.request,
            count=count,
            prefer_local=bool(queue.preferred_agent),
            is_retriable=queue.is_retriable,
            round=queue.round,
            imports=_next_imports(queue, max(1, queue.requested + count)),
        )

    def withdraw(self, queue: TaskQueue) -> None:
        """Takes back all that the queue has asked for and not been granted."""
        if queue.requested:
            withdrawal = WithdrawLeaseRequest(self._address, queue.number, queue.round)
            queue.requested = 0
            queue.round += 1
            self._outbox[self.agent_for(queue)].append(withdrawal)

    def on_nodes_changed(self, have_some_left: bool) -> None:
        for queue in list(self._queues.by_key.values()):
            if have_some_left:  # The request may have been waiting on one of those nodes.
                self.withdraw(queue)
            self.request_enough(queue)


def _next_imports(queue: TaskQueue, count: int) -> ExpectedImports:
    """Those of the first of `count` tasks at the front of the queue, which share the new leases."""
    earlier = (task for _, _, task in queue.out_of_order)
    waiting = itertools.chain(earlier, queue.in_order, queue.deposited.values())
    functions = filter(None, (task.spec.function for task in itertools.islice(waiting, count)))
    first = next(functions, None)
    if first is None:
        return NO_IMPORTS
    if all(function is first or function.imports.modules for function in functions):
        return first.imports
    return replace(first.imports, may_wait=False)
