"""The leases that the control service asks for, and holds, on behalf of actors."""

import itertools

from shoal._core.control.actors.states import Actor, ActorLease, OpenRequest
from shoal._core.control.nodes.states import NodeTable
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    EndLease,
    LeaseGranted,
    LeaseRequest,
    Placement,
    WithdrawLeaseRequest,
)


class ActorLeaseRequester:
    """Sends actors' lease requests, and finds the actor that an agent's message is about."""

    def __init__(self, outbox: Outbox, nodes: NodeTable, first_queue: int) -> None:
        self.by_queue: dict[int, Actor] = {}
        self.by_lease: dict[tuple[str, int], Actor] = {}  # By agent and the lease's number.
        self.by_worker: dict[str, Actor] = {}
        self._outbox = outbox
        self._nodes = nodes
        self._queues = itertools.count(first_queue)  # Each request is a queue of its own.
        self._unheard: list[Actor] = []  # Asked for while the cluster had no node at all.

    def request(self, actor: Actor) -> None:
        placing = actor.placing
        assert placing is not None
        agent, queue = self._nodes.agent_or_any(placing.agent), next(self._queues)
        actor.request = OpenRequest(agent, queue)
        self.by_queue[queue] = actor
        if not self._nodes.is_alive(agent):
            self._unheard.append(actor)
        request = LeaseRequest(
            holder=CONTROL,
            queue=queue,
            job=placing.job,
            request=placing.request,
            count=1,
            prefer_local=placing.prefer_local,
            imports=placing.actor_spec.imports,
        )
        self._outbox[agent].append(request)

    def request_again(self, actor: Actor) -> None:
        self.release(actor)
        self.request(actor)

    def repeat_unheard(self) -> None:
        """Repeats the requests that were sent when there was no node to hear them."""
        unheard, self._unheard = self._unheard, []
        for actor in unheard:
            if actor.request is not None and not self._nodes.is_alive(actor.request.agent):
                self.request_again(actor)

    def accept(self, agent: str, grant: LeaseGranted) -> Actor | None:
        """Gives a new lease to the actor that waits for it. Returns None if none does."""
        if (agent, grant.lease) in self.by_lease or not self._nodes.is_alive(agent):
            return None
        actor = self.by_queue.pop(grant.queue, None)
        if actor is None:
            self.end_unwanted(agent, grant.lease)
            return None
        assert actor.request is not None and actor.placing is not None
        asked = actor.request.agent
        if grant.is_extra:  # The request itself still waits at the agent that was asked.
            self._outbox[asked].append(WithdrawLeaseRequest(CONTROL, grant.queue))
        actor.request = None
        actor.lease = ActorLease(agent, grant.lease, grant.worker)
        actor.placement = Placement(agent, asked, actor.placing.prefer_local, actor.placing.request)
        self.index(actor)
        return actor

    def index(self, actor: Actor) -> None:
        assert actor.lease is not None
        self.by_lease[actor.lease.agent, actor.lease.number] = actor
        self.by_worker[actor.lease.worker] = actor

    def release(self, actor: Actor, *, gracefully: bool = False, interrupts: bool = False) -> None:
        """Withdraws the actor's request, or ends its lease. See `EndLease` for the flags."""
        request, lease = actor.request, actor.lease
        if request is not None:
            del self.by_queue[request.queue]
            self._outbox[request.agent].append(WithdrawLeaseRequest(CONTROL, request.queue))
        if lease is not None:
            del self.by_lease[lease.agent, lease.number], self.by_worker[lease.worker]
            self._outbox[lease.agent].append(EndLease(lease.number, gracefully, interrupts))
        actor.request = actor.lease = None

    def end_unwanted(self, agent: str, number: int) -> None:
        """Ends a lease that belongs to no actor."""
        self._outbox[agent].append(EndLease(number, gracefully=False))
