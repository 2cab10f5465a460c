"""An agent's view of the cluster's nodes, and what it tells others of its own.

Each agent reports its node to the control service, which passes the views on. An agent that was
sent work also reports straight to the sender. Views carry a version, so an older one never replaces
a newer. The agent tells its drivers and workers when nodes join, change their labels or leave.
"""

import math
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from shoal._core.protocol.addresses import (
    AGENT,
    CONTROL,
    make_address,
    node_key_from_id,
    node_key_of,
)
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    SMALL_CLUSTER,
    ClusterMember,
    FollowMembers,
    Heartbeat,
    MembersChanged,
    NodeViewReport,
    NodeViews,
)
from shoal._core.scheduling.fit import pool_for, pools_for
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import Request

_REPORT_INTERVAL_S = 0.005
_REPORT_S_PER_RESOURCE = 0.00002  # A report lists them all, and a node may have thousands.
_FOLLOW_LOAD_S = 5.0  # After the last spill.


class ClusterEvents(Protocol):
    """What the view tells the rest of the agent, and asks of it."""

    def cluster_changed(self) -> None: ...

    def node_replaced(self, old: NodeView | None, new: NodeView | None) -> None:
        """Another node has joined, has left, or reports another usage."""

    def has_waiting_requests(self) -> bool: ...

    def update_own_view(self) -> None:
        """Fills in the fields of this node's view that are worked out only when it is sent."""


class ClusterView:
    """The latest view of every node. `fence` cuts the connections to a node that is dead."""

    def __init__(
        self,
        here: NodeView,
        outbox: Outbox,
        clock: Clock,
        *,
        events: ClusterEvents,
        fence: Callable[[str], None],
    ) -> None:
        self.here = here
        self.nodes: dict[str, NodeView] = {here.node_id: here}
        self.has_joined = False
        resource_count = len(here.resource_pool.total.amounts)
        interval_s = max(_REPORT_INTERVAL_S, _REPORT_S_PER_RESOURCE * resource_count)
        self.report_soon = Debounce(clock, self.report, interval_s)
        self._outbox = outbox
        self._clock = clock
        self._events = events
        self._fence = fence
        self._node_ids: dict[str, str] = {}  # By node key.
        self._last_spill_at = -math.inf
        self._followers: dict[str, bool] = {}  # For each: whether it is told of all nodes.

    @property
    def has_local_processes(self) -> bool:
        return bool(self._followers)

    @property
    def local_processes(self) -> list[str]:
        """The node's drivers and workers."""
        return list(self._followers)

    def snapshot(self, *, with_bundles: bool = True) -> NodeView:
        """A copy of this node's view, newer than all before it."""
        self.here.version += 1
        self._events.update_own_view()
        return (self.here if with_bundles else replace(self.here, bundles={})).copy()

    def report(self, peer: str = CONTROL) -> None:
        self._outbox[peer].append(NodeViewReport(self.snapshot()))

    def agent_at(self, node_key: str) -> str | None:
        node_id = self._node_ids.get(node_key)
        return self.nodes[node_id].address if node_id is not None else None

    def needs_loads(self) -> bool:
        """In a large cluster, only agents that choose among nodes are told of their load."""
        has_spilled_lately = self._clock.now() < self._last_spill_at + _FOLLOW_LOAD_S
        return has_spilled_lately or self._events.has_waiting_requests()

    def note_spill(self) -> None:
        if not self.needs_loads() and len(self.nodes) > 1:
            self._outbox[CONTROL].append(Heartbeat(follows_load=True))
        self._last_spill_at = self._clock.now()

    def assume_placed(self, request: Request, node: NodeView, bundle: int) -> None:
        """Counts a request that is being spilled to a node as running there, until it reports."""
        node = self._own_copy_of(node)
        if request.for_actor:
            node.actors += 1
        free = pool_for(request, node, bundle).free
        free.take(request.shape, free.devices_for(request.shape))

    def assume_preempted(self, request: Request, node: NodeView) -> None:
        """Counts what a request could preempt on a node as gone, until that node reports."""
        for pool in pools_for(request, self._own_copy_of(node)):
            pool.allocations = ()

    def replace_all(self, views: list[NodeView]) -> None:
        """Takes the control service's whole list of nodes, on joining or on joining again."""
        self.has_joined = True
        dead = self.nodes.keys() - {view.node_id for view in views}
        self.on_node_views(CONTROL, NodeViews(views, sorted(dead)))

    def relabel(self, labels: dict[str, str]) -> None:
        self.here.labels = labels
        self._announce_own_change()

    def set_cordon(self, is_cordoned: bool) -> None:
        self.here.is_cordoned = is_cordoned
        self._announce_own_change()

    def close_to_work(self, deadline_s: float) -> None:
        """Tells everyone that this node is draining, and for how much longer."""
        self.here.is_draining = True
        self.here.drain_deadline = self._clock.date() + deadline_s
        self._announce_own_change()

    def on_follow_members(self, peer: str, message: FollowMembers) -> None:
        """In a large cluster, only a process that submits work is told of the other nodes."""
        wants_all = message.wants_all or len(self.nodes) <= SMALL_CLUSTER
        self._followers[peer] = wants_all
        nodes = self.nodes.values() if wants_all else [self.here]
        members = [_as_member(node) for node in nodes]
        self._outbox[peer].append(MembersChanged(members, left=[], is_partial=not wants_all))

    def on_node_view_report(self, peer: str, message: NodeViewReport) -> None:
        if message.view.node_id in self.nodes:  # Only the control service says who is a member.
            self.on_node_views(peer, NodeViews([message.view], []))

    def on_node_views(self, peer: str, message: NodeViews) -> None:
        news = MembersChanged(joined=[], left=[])
        for view in message.changed:
            known = self.nodes.get(view.node_id)
            if known is self.here or (known is not None and known.version >= view.version):
                continue
            self.nodes[view.node_id] = view
            self._node_ids[node_key_of(view.address)] = view.node_id
            if known is None or known.usage != view.usage:
                self._events.node_replaced(known, view)
            if known is None or known.labels != view.labels or known.takes_work != view.takes_work:
                news.joined.append(_as_member(view))
        for node_key in map(node_key_from_id, message.dead):
            if node_key != node_key_of(self.here.address):
                news.left.append(self._remove_node(node_key))
        if news.joined or news.left:
            self._tell_followers(news)
        self._events.cluster_changed()

    def peer_lost(self, peer: str) -> None:
        self._followers.pop(peer, None)

    def _own_copy_of(self, node: NodeView) -> NodeView:
        """A view may be shared with other machines in this process, so it is not changed itself."""
        copy = self.nodes[node.node_id] = node.copy()
        return copy

    def _remove_node(self, node_key: str) -> str:
        """Returns the address of its agent. The node may have died before it was ever heard of."""
        address = make_address(AGENT, node_key)
        if node_key in self._node_ids:
            view = self.nodes.pop(self._node_ids.pop(node_key))
            self._events.node_replaced(view, None)
            address = view.address
        self._fence(node_key)
        return address

    def _announce_own_change(self) -> None:
        self.report()
        self._tell_followers(MembersChanged([_as_member(self.here)], left=[]))
        self._events.cluster_changed()

    def _tell_followers(self, news: MembersChanged) -> None:
        about_here = [member for member in news.joined if member.address == self.here.address]
        for follower, wants_all in self._followers.items():
            if wants_all:
                self._outbox[follower].append(news)
            elif about_here or news.left:
                self._outbox[follower].append(
                    MembersChanged(about_here, news.left, is_partial=True)
                )


def _as_member(node: NodeView) -> ClusterMember:
    return ClusterMember(
        node_id=node.node_id,
        address=node.address,
        labels=node.labels,
        resources=node.resource_pool.total.amounts,
        gpu_sizes=node.resource_pool.total.gpu_sizes,
        takes_work=node.takes_work,
    )
