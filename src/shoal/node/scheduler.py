"""The agent's queue of wanted leases: it grants each here, spills it elsewhere, or lets it wait.

A `Want` is a token that agents split and pass on. One that is sent to a node which turns out to be
full simply waits there, and that node tells the sender its true state. Every waiting token is
looked at again whenever this node's resources or its view of the others change. The cost of a pass
follows the number of distinct requests, not the number of tasks.
"""

import itertools
import pickle
from collections import OrderedDict

from msgspec.structs import replace

from shoal.exceptions import (
    ActorDiedError,
    ActorUnschedulableError,
    RayError,
    TaskPlacementGroupRemoved,
    TaskUnschedulableError,
)
from shoal.node.cluster import ClusterView
from shoal.node.leases import SLICE_S, Lease, Leases
from shoal.node.waiting import Claimant, Family, Token, Waiting
from shoal.scheduling.fit import Fit, room_for
from shoal.scheduling.labels import failed_constraint
from shoal.scheduling.placement import Choice, affinity_obstacle, choose
from shoal.scheduling.request import Request, Room
from shoal.scheduling.resources import CPU, amount_in
from shoal.wire.addresses import AGENT, CONTROL, name_of
from shoal.wire.machine import Clock, Debounce, Outbox
from shoal.wire.messages import FollowGroup, Refused, Want, Withdraw

_NEWS_DELAY_S = 0.5  # A node that has just joined may not be in the view yet.
_FORWARDS_KEPT = 10_000
_EVERY_ROUND = 2**62


class Scheduler:
    def __init__(self, cluster: ClusterView, leases: Leases, outbox: Outbox, clock: Clock) -> None:
        self._cluster = cluster
        self._leases = leases
        self._outbox = outbox
        self._clock = clock
        self._waiting = Waiting()
        self._forwarded: OrderedDict[Claimant, dict[str, int]] = OrderedDict()  # Agent and round.
        self._to_correct: set[str] = set()  # Agents that have spilled here since the last pass.
        self._followed_groups: set[str] = set()
        self._reclaiming: set[Family] = set()  # In this pass.
        self._choices = itertools.count()
        self.soon = Debounce(clock, self.run)
        cluster.has_waiting = lambda: bool(self._waiting.tokens)
        self._again_later = Debounce(clock, self.soon, SLICE_S / 2)

    def on_want(self, peer: str, message: Want) -> None:
        self._waiting.add(message, self._clock.now())
        if name_of(peer) == AGENT:
            self._to_correct.add(peer)
        membership = message.request.membership
        if membership is not None and membership.group not in self._followed_groups:
            self._followed_groups.add(membership.group)
            self._outbox[CONTROL].append(FollowGroup(membership.group))
        self.soon()

    def on_withdraw(self, peer: str, message: Withdraw) -> None:
        claimant = (message.holder, message.queue)
        token = self._waiting.tokens.get(claimant)
        if token is not None and token.want.round <= message.round:
            self._waiting.remove(token)
        forwards = self._forwarded.get(claimant, {})
        for agent in [agent for agent, sent in forwards.items() if sent <= message.round]:
            del forwards[agent]
            self._outbox[agent].append(message)
        if not forwards:
            self._forwarded.pop(claimant, None)

    def on_peer_lost(self, peer: str) -> None:
        for claimant in [c for c in (*self._waiting.tokens, *self._forwarded) if c[0] == peer]:
            self.on_withdraw(peer, Withdraw(*claimant, _EVERY_ROUND))
        for (holder, queue), agents in self._forwarded.items() if name_of(peer) == AGENT else ():
            if peer in agents:  # Its holder may have heard of this death before the want was sent.
                del agents[peer]
                self._outbox[holder].append(Refused(queue, b""))

    def on_peer_restarted(self, peer: str) -> None:
        self.on_peer_lost(peer)  # It asks again for the actors that it still wants.
        self._outbox[peer] += [FollowGroup(group) for group in sorted(self._followed_groups)]

    def refuse_group(self, group: str) -> None:
        self._followed_groups.discard(group)
        for token in list(self._waiting.tokens.values()):
            request = token.want.request
            if request.membership is not None and request.membership.group == group:
                self._refuse(token, group_removed(request, group))

    def run(self) -> None:
        waiting, held = self._waiting, self._leases.counts
        self._reclaiming.clear()
        for request, family in waiting.in_order(self._is_hopeless):
            while (token := waiting.neediest(request, held)) and self._serve(token, family):
                pass
        self._shed_excess()
        for agent in sorted(self._to_correct):
            self._cluster.report(agent)
        self._to_correct.clear()

    def check(self) -> None:
        self._waiting.check()

    def _is_hopeless(self, family: Family) -> bool:
        """Whether the rest of a family can wait: it has no room, and room is being made."""
        if family not in self._reclaiming or len(family.members) < 2:
            return False
        choice = choose(family.least, self._cluster.here, self._cluster.nodes, True)
        return choice is None or choice.verdict.fit is not Fit.NOW

    def _serve(self, token: Token, family: Family) -> bool:
        """Returns whether anything changed for the token."""
        request, here, nodes = token.want.request, self._cluster.here, self._cluster.nodes
        if obstacle := affinity_obstacle(request, nodes):
            assert request.affinity is not None
            if request.affinity.node_id in nodes or self._clock.now() > token.since + _NEWS_DELAY_S:
                self._refuse(token, _unschedulable(request, obstacle))
                return True
            self._again_later()
            return False
        choice = choose(request, here, nodes, token.want.anchored, next(self._choices))
        if choice is None:
            return False
        room = room_for(request, choice.node, choice.verdict.bundle)
        if choice.node is not here:
            self._forward(token, choice)
        elif choice.verdict.fit is not Fit.NOW:
            self._reclaiming.add(family)
            self._reclaim(token.want, room, choice.verdict.detail)
            return False
        elif not self._leases.make_way(room, request.shape):
            self._leases.grant(token.want, room, self._is_second_choice(request, choice))
            self._spend(token, 1)
        return True

    def _forward(self, token: Token, choice: Choice) -> None:
        self._cluster.note_choice()
        want, shape, agent = token.want, token.want.request.shape, choice.node.address
        count = want.count
        if choice.verdict.fit is Fit.NOW:
            count = 1
            # Until it says otherwise. Views may be shared, so this changes a copy.
            node = self._cluster.nodes[choice.node.node_id] = choice.node.copy()
            node.actors += want.request.for_actor
            free = room_for(want.request, node, choice.verdict.bundle).free
            free.take(shape, free.devices_for(shape))
        self._outbox[agent].append(replace(want, count=count, anchored=True))
        self._forwarded.setdefault((want.holder, want.queue), {})[agent] = want.round
        if len(self._forwarded) > _FORWARDS_KEPT:
            self._forwarded.popitem(last=False)
        self._spend(token, count)

    def _reclaim(self, want: Want, room: Room, short: str) -> None:
        """Takes leases from those who are not using them, or have more than their share."""
        leases, claimant = self._leases, (want.holder, want.queue)
        for lease in self._rivals(room, short):
            if lease.claimant == claimant or lease.is_cut:
                continue
            own = leases.counts.get(claimant, 0)
            is_deeper = lease.request.depth > want.request.depth
            if not is_deeper and (not own or leases.counts[lease.claimant] > own + 1):
                self._waiting.send_to_back(lease.claimant)
                leases.revoke_if_due(lease)
                self._again_later()
            leases.revoke_when_idle(lease)

    def _shed_excess(self) -> None:
        """A task that wakes takes its CPU back at once, so another must give one up."""
        room = self._cluster.here.room
        excess = -room.free.amounts.get(CPU, 0)
        if excess > 0:
            for lease in self._rivals(room, CPU):
                # A task's own children are spared, or it would ask for a lease for each of them.
                if excess > 0 and not lease.is_cut and not lease.request.depth:
                    excess -= amount_in(lease.held, CPU)
                    self._leases.revoke(lease)

    def _rivals(self, room: Room, resource: str) -> list[Lease]:
        return [
            lease
            for lease in self._leases.table.values()
            if lease.room is room
            and lease.granted_at is not None
            and not lease.request.for_actor
            and amount_in(lease.held, resource)
        ]

    def _is_second_choice(self, request: Request, choice: Choice) -> bool:
        here = self._cluster.here
        return bool(
            choice.fallback
            or (request.affinity is not None and request.affinity.node_id != here.node_id)
            or failed_constraint(request.preferred, here.labels)
        )

    def _spend(self, token: Token, count: int) -> None:
        token.want.count -= count
        if token.want.count:
            self._waiting.send_to_back(token.claimant)
        else:
            self._waiting.remove(token)

    def _refuse(self, token: Token, error: RayError) -> None:
        self._outbox[token.want.holder].append(Refused(token.want.queue, pickle.dumps(error)))
        self._waiting.remove(token)


def group_removed(request: Request, group: str) -> RayError:
    text = f"Its placement group, {group}, was removed."
    return ActorDiedError(text) if request.for_actor else TaskPlacementGroupRemoved(text)


def _unschedulable(request: Request, why: str) -> RayError:
    if request.for_actor:
        return ActorUnschedulableError(f"The actor is not schedulable: {why}.")
    return TaskUnschedulableError(f"The task is not schedulable: {why}.")
