"""Finds work that waits in a circle.

Everything is first taken to be stuck. Whatever could go on even so is then cleared, repeatedly.
What is left can only be waiting for itself. Whatever is unknown counts as able to go on, so a
deadlock may be missed, but is not made up.
"""

from collections import deque

from shoal.observe.scene import Holding, Scene
from shoal.scheduling.fit import rooms_for
from shoal.scheduling.placement import candidates_for
from shoal.scheduling.quotas import is_metered, over_quota
from shoal.scheduling.request import Entitlement, Request
from shoal.scheduling.resources import amount_in, sum_of
from shoal.wire.messages import TASK_ID_BYTES, ActorRecord, Stage, Work

Waiter = str | bytes
"""A worker by its address, or a task or an actor by its id."""


class Deadlocks:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        stalled = [address for address, owner in scene.owners.items() if owner.stall]
        self._holdings = [each for each in scene.holdings if each.lease.is_stalled]
        everything: list[Waiter] = [*stalled, *scene.works, *scene.actors] if stalled else []
        self._stuck: dict[Waiter, list[Waiter]] = {waiter: [] for waiter in everything}
        has_changed = True
        while has_changed:
            has_changed = False
            for waiter in list(self._stuck):
                self._stuck[waiter] = self._waits_for(waiter)
                if not self._stuck[waiter]:
                    del self._stuck[waiter]
                    has_changed = True

    def __contains__(self, waiter: Waiter) -> bool:
        return waiter in self._stuck

    def cycle_through(self, start: Waiter) -> list[Waiter]:
        """The shortest, or nothing."""
        paths, seen = deque([[start]] if start in self._stuck else []), set()
        while paths:
            path = paths.popleft()
            for following in self._stuck[path[-1]]:
                if following == start:
                    return path
                if following not in seen:
                    seen.add(following)
                    paths.append([*path, following])
        return []

    def _waits_for(self, waiter: Waiter) -> list[Waiter]:
        scene = self._scene
        if isinstance(waiter, str):
            stall = scene.owners[waiter].stall
            assert stall is not None
            stuck = self._among([object_id[:TASK_ID_BYTES] for object_id, _ in stall.awaited])
            return stuck if stall.needs_all or len(stuck) == len(stall.awaited) else []
        subject: Work | ActorRecord = scene.works.get(waiter) or scene.actors[waiter]
        if subject.worker:
            return self._among([subject.worker])
        if isinstance(subject, ActorRecord):
            return self._holders(subject.request, subject.entitlement) if subject.request else []
        if subject.stage is Stage.QUEUED and subject.request is not None:
            return self._holders(subject.request, scene.entitlement_of(subject))
        return self._among([subject.actor_id, *(o[:TASK_ID_BYTES] for o, _ in subject.needs)])

    def _among(self, waiters: list[Waiter]) -> list[Waiter]:
        return [waiter for waiter in waiters if waiter in self._stuck]

    def _holders(self, request: Request, entitlement: Entitlement) -> list[Waiter]:
        """The stuck workers that keep a request from every node, or from its quota."""
        firm = [
            each
            for each in self._holdings
            if each.lease.worker in self._stuck
            and (
                each.lease.request.grace_s is None
                or each.lease.request.priority >= request.priority
            )
        ]
        if is_metered(request, entitlement) and not over_quota(
            request.shape, entitlement.quota, {}
        ):
            own = [each for each in self._scene.metered(entitlement) if each in firm]
            used = dict(sum_of(each.lease.held for each in own))
            if short := over_quota(request.shape, entitlement.quota, used):
                return _holding(own, short)
        holders: list[Waiter] = []
        for node in candidates_for(request, self._scene.members):
            for room in rooms_for(request, node):
                left, within = room.total.copy(), [each for each in firm if each.room is room]
                for each in within:
                    left.take(each.lease.held, each.lease.devices)
                if not (short := left.lacks(request.shape)):
                    return []
                holders += _holding(within, short)
        return holders


def _holding(holdings: list[Holding], resource: str) -> list[Waiter]:
    return [each.lease.worker for each in holdings if amount_in(each.lease.held, resource)]
