"""The bundles of placement groups on one node.

The control service places a group in two phases: every node prepares its bundles, and then all
commit or all abort. Preparing takes a bundle's resources from the node. Committing makes them a
pool of their own, from which only the group's work is served. When the group is removed, they go
back to the node once the last lease in that pool has been released.
"""

import pickle
from typing import NamedTuple, Protocol

from shoal._core.agent.leases.lease import Lease
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.scheduler.endings import Endings
from shoal._core.agent.scheduler.request_manager import RequestManager, group_removed_error
from shoal._core.agent.scheduler.reservations import Reservations
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    AbortBundles,
    BundlesPrepared,
    BundleTerms,
    CommitBundles,
    EvictBundles,
    ExitReason,
    GroupRemoved,
    PrepareBundles,
)
from shoal._core.scheduling.labels import failed_constraint
from shoal._core.scheduling.node_view import ResourcePool
from shoal._core.scheduling.resources import CPU, Devices, Shape, sum_of


class _Bundle(NamedTuple):
    """One bundle that has taken resources from this node."""

    position: int  # Its index in its group.
    shape: Shape
    devices: Devices
    pool: ResourcePool
    terms: BundleTerms

    @property
    def held(self) -> Shape:
        """What it counts as for shares and usage."""
        return tuple(sorted(self.pool.total.amounts.items()))


class BundleEvents(Protocol):
    """What the bundles tell the rest of the agent."""

    def resources_changed(self) -> None: ...

    def bundle_holding_changed(self, terms: BundleTerms, before: Shape, after: Shape) -> None: ...


class NodeBundles:
    """This node's side of placing and removing placement groups."""

    def __init__(
        self,
        cluster: ClusterView,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        requests: RequestManager,
        reservations: Reservations,
        endings: Endings,
        outbox: Outbox,
        events: BundleEvents,
    ) -> None:
        self._cluster = cluster
        self._here = cluster.here
        self._node_pool = cluster.here.resource_pool
        self._leases = leases
        self._revoker = revoker
        self._requests = requests
        self._reservations = reservations
        self._endings = endings
        self._outbox = outbox
        self._events = events
        self._prepared: dict[str, list[_Bundle]] = {}  # By group.
        self._committed: dict[str, list[_Bundle]] = {}
        self._removed: list[_Bundle] = []  # Those that still have leases.

    def on_prepare_bundles(self, peer: str, message: PrepareBundles) -> None:
        node_pool = self._node_pool
        taken = []
        total = sum_of(shape for _, shape, _, _ in message.bundles)
        is_overtaking = self._reservations.reserve_if_group_starves_another(message.terms, total)
        for position, shape, devices, selector in message.bundles:
            while self._revoker.revoke_parked_in_the_way(node_pool, shape):
                pass
            if (
                is_overtaking
                or self._here.is_cordoned
                or failed_constraint(selector, self._here.labels)
            ):
                break
            if not node_pool.free.has(shape, devices):
                break
            node_pool.free.take(shape, devices)
            pool = ResourcePool.of(node_pool.free.part(shape, devices))
            if message.terms.is_command:
                self._endings.add_gang_bundle(pool, shape, devices, message.terms)
            else:
                node_pool.free_after_tasks.take(shape, devices)
            taken.append(_Bundle(position, shape, devices, pool, message.terms))
            self._events.bundle_holding_changed(message.terms, (), taken[-1].held)
        succeeded = len(taken) == len(message.bundles)
        if succeeded:
            self._prepared[message.group] = taken
        else:
            self._give_back(taken)
        view = self._cluster.snapshot(with_bundles=False)  # Or N groups would cost N² to place.
        self._outbox[peer].append(BundlesPrepared(message.group, message.attempt, succeeded, view))

    def on_commit_bundles(self, peer: str, message: CommitBundles) -> None:
        for bundle in self._prepared.pop(message.group, ()):
            self._committed.setdefault(message.group, []).append(bundle)
            self._here.bundles.setdefault(message.group, {})[bundle.position] = bundle.pool
        self._events.resources_changed()

    def on_abort_bundles(self, peer: str, message: AbortBundles) -> None:
        self._give_back(self._prepared.pop(message.group, []))

    def on_group_removed(self, peer: str, message: GroupRemoved) -> None:
        self._requests.refuse_group(message.group)
        for lease in self._remove_bundles(message.group):
            error = pickle.dumps(group_removed_error(lease.request, message.group))
            self._revoker.kill(lease, ExitReason.GROUP_REMOVED, error)
        self.return_emptied()

    def on_evict_bundles(self, peer: str, message: EvictBundles) -> None:
        """The group lives on and will be placed again, so its work may be retried."""
        for lease in self._remove_bundles(message.group):
            self._revoker.kill(lease, ExitReason.GROUP_EVICTED)
        self.return_emptied()

    def holdings(self) -> dict[str, list[int]]:
        """The positions of the committed and the prepared bundles, by group."""
        positions: dict[str, list[int]] = {}
        for group, bundles in [*self._committed.items(), *self._prepared.items()]:
            positions.setdefault(group, []).extend(bundle.position for bundle in bundles)
        return positions

    def return_emptied(self) -> None:
        """Gives the node back the removed bundles that have no lease left."""
        if not self._removed:
            return
        in_use = {id(lease.pool) for lease in self._leases}
        emptied = [bundle for bundle in self._removed if id(bundle.pool) not in in_use]
        self._removed = [bundle for bundle in self._removed if id(bundle.pool) in in_use]
        self._give_back(emptied)

    def check(self) -> None:
        expected = self._node_pool.total.copy()
        for bundles in [*self._prepared.values(), *self._committed.values(), self._removed]:
            for bundle in bundles:
                expected.take(bundle.shape, bundle.devices)
        for lease in self._leases.in_pool(self._node_pool):
            expected.take(lease.held, lease.devices)
        for loan in self._node_pool.loans:
            expected.give(((CPU, loan.cpus),), ())
        assert self._node_pool.free == expected, "the node's resources have leaked"

    def _remove_bundles(self, group: str) -> list[Lease]:
        """Closes a group's bundles to new work. Returns the leases that are in them."""
        self._here.bundles.pop(group, None)
        self._removed += self._prepared.pop(group, ())
        self._removed += self._committed.pop(group, ())
        return [
            lease
            for lease in self._leases
            if lease.request.membership is not None and lease.request.membership.group == group
        ]

    def _give_back(self, bundles: list[_Bundle]) -> None:
        for bundle in bundles:
            self._node_pool.free.give(bundle.shape, bundle.devices)
            if bundle.terms.is_command:
                self._endings.remove_gang_bundle(bundle.pool)
            else:
                self._node_pool.free_after_tasks.give(bundle.shape, bundle.devices)
            self._events.bundle_holding_changed(bundle.terms, bundle.held, ())
        if bundles:
            self._events.resources_changed()
