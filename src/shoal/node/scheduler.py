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
from shoal.scheduling.fit import Fit, room_for
from shoal.scheduling.labels import failed_constraint
from shoal.scheduling.placement import Choice, affinity_obstacle, choose
from shoal.scheduling.request import Request, Room
from shoal.scheduling.resources import CPU, amount_in
from shoal.wire.addresses import AGENT, CONTROL, name_of
from shoal.wire.machine import Clock, Debounce, Outbox
from shoal.wire.messages import FollowGroup, Refused, Want, Withdraw

_Claimant = tuple[str, int]

_NEWS_DELAY_S = 0.5  # A node that has just joined may not be in the view yet.
_FORWARDS_KEPT = 10_000
_EVERY_ROUND = 2**62


class _Token:
    __slots__ = ("want", "turn", "since")

    def __init__(self, want: Want, turn: int, since: float) -> None:
        self.want = want
        self.turn = turn
        self.since = since


class Scheduler:
    def __init__(self, cluster: ClusterView, leases: Leases, outbox: Outbox, clock: Clock) -> None:
        self._cluster = cluster
        self._leases = leases
        self._outbox = outbox
        self._clock = clock
        self._waiting: dict[Request, OrderedDict[_Claimant, _Token]] = {}
        self._requests: dict[_Claimant, Request] = {}
        self._forwarded: OrderedDict[_Claimant, dict[str, int]] = OrderedDict()  # Agent and round.
        self._to_correct: set[str] = set()  # Agents that have spilled here since the last pass.
        self._followed_groups: set[str] = set()
        self._turns = itertools.count()
        self.soon = Debounce(clock, self.run)
        cluster.has_waiting = lambda: bool(self._waiting)
        self._again_later = Debounce(clock, self.soon, SLICE_S / 2)

    def on_want(self, peer: str, message: Want) -> None:
        claimant, request = (message.holder, message.queue), message.request
        tokens = self._waiting.setdefault(request, OrderedDict())
        if claimant in tokens:
            known = tokens[claimant].want
            if message.round == known.round:
                known.count += message.count
            elif message.round > known.round:
                tokens[claimant].want = message
        else:
            tokens[claimant] = _Token(message, next(self._turns), self._clock.now())
            self._requests[claimant] = request
        if name_of(peer) == AGENT:
            self._to_correct.add(peer)
        membership = request.membership
        if membership is not None and membership.group not in self._followed_groups:
            self._followed_groups.add(membership.group)
            self._outbox[CONTROL].append(FollowGroup(membership.group))
        self.soon()

    def on_withdraw(self, peer: str, message: Withdraw) -> None:
        claimant = (message.holder, message.queue)
        request = self._requests.get(claimant)
        if request is not None and self._waiting[request][claimant].want.round <= message.round:
            self._drop(claimant)
        forwards = self._forwarded.get(claimant, {})
        for agent in [agent for agent, sent in forwards.items() if sent <= message.round]:
            del forwards[agent]
            self._outbox[agent].append(message)
        if not forwards:
            self._forwarded.pop(claimant, None)

    def on_peer_lost(self, peer: str) -> None:
        for claimant in [c for c in (*self._requests, *self._forwarded) if c[0] == peer]:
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
        for request in list(self._waiting):
            if request.membership is not None and request.membership.group == group:
                for token in list(self._waiting[request].values()):
                    self._refuse(token, group_removed(request, group))

    def run(self) -> None:
        def order(request: Request) -> tuple[int, int]:
            return -request.depth, next(iter(self._waiting[request].values())).turn

        for request in sorted(self._waiting, key=order):
            while request in self._waiting and self._serve_first(request):
                pass
        self._shed_excess()
        for agent in sorted(self._to_correct):
            self._cluster.report(agent)
        self._to_correct.clear()

    def check(self) -> None:
        listed = {c: request for request, tokens in self._waiting.items() for c in tokens}
        assert listed == self._requests
        assert all(t.want.count > 0 for tokens in self._waiting.values() for t in tokens.values())

    def _serve_first(self, request: Request) -> bool:
        """Returns whether anything changed for the request's first token."""
        tokens, here, nodes = self._waiting[request], self._cluster.here, self._cluster.nodes
        token = self._neediest(tokens)
        if obstacle := affinity_obstacle(request, nodes):
            assert request.affinity is not None
            if request.affinity.node_id in nodes or self._clock.now() > token.since + _NEWS_DELAY_S:
                self._refuse(token, _unschedulable(request, obstacle))
                return True
            self._again_later()
            return False
        choice = choose(request, here, nodes, token.want.anchored)
        if choice is None:
            return False
        room = room_for(request, choice.node, choice.verdict.bundle)
        if choice.node is not here:
            self._forward(token, choice, room)
        elif choice.verdict.fit is not Fit.NOW:
            self._reclaim(token.want, room, choice.verdict.detail)
            return False
        elif not self._leases.make_way(room, request.shape):
            self._leases.grant(token.want, room, self._is_second_choice(request, choice))
            self._spend(token, 1)
        return True

    def _neediest(self, tokens: OrderedDict[_Claimant, _Token]) -> _Token:
        """Of the first few in line, the one that holds the fewest leases."""
        held = self._leases.counts
        return tokens[min(itertools.islice(tokens, 16), key=lambda claimant: held.get(claimant, 0))]

    def _forward(self, token: _Token, choice: Choice, room: Room) -> None:
        self._cluster.note_choice()
        want, shape, agent = token.want, token.want.request.shape, choice.node.address
        count = want.count
        if choice.verdict.fit is Fit.NOW:
            count = 1
            room.free.take(shape, room.free.devices_for(shape))  # Until it says otherwise.
            choice.node.actors += want.request.for_actor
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
                self._send_to_back(lease.claimant)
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

    def _spend(self, token: _Token, count: int) -> None:
        token.want.count -= count
        claimant = (token.want.holder, token.want.queue)
        if token.want.count:
            self._send_to_back(claimant)
        else:
            self._drop(claimant)

    def _send_to_back(self, claimant: _Claimant) -> None:
        if claimant in self._requests:
            tokens = self._waiting[self._requests[claimant]]
            tokens.move_to_end(claimant)
            tokens[claimant].turn = next(self._turns)

    def _refuse(self, token: _Token, error: RayError) -> None:
        want = token.want
        self._outbox[want.holder].append(Refused(want.queue, pickle.dumps(error)))
        self._drop((want.holder, want.queue))

    def _drop(self, claimant: _Claimant) -> None:
        request = self._requests.pop(claimant, None)
        if request is not None:
            del self._waiting[request][claimant]
            if not self._waiting[request]:
                del self._waiting[request]


def group_removed(request: Request, group: str) -> RayError:
    text = f"Its placement group, {group}, was removed."
    return ActorDiedError(text) if request.for_actor else TaskPlacementGroupRemoved(text)


def _unschedulable(request: Request, why: str) -> RayError:
    if request.for_actor:
        return ActorUnschedulableError(f"The actor is not schedulable: {why}.")
    return TaskUnschedulableError(f"The task is not schedulable: {why}.")
