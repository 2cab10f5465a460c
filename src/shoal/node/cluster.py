"""An agent's view of the cluster, and what it tells others of itself."""

from collections.abc import Callable

from msgspec.structs import replace

from shoal.scheduling.request import NodeView
from shoal.wire.addresses import CONTROL
from shoal.wire.machine import Clock, Debounce, Outbox
from shoal.wire.messages import Attach, Member, Members, Report, Views

_REPORT_INTERVAL_S = 0.005


class ClusterView:
    def __init__(self, here: NodeView, outbox: Outbox, clock: Clock) -> None:
        self.here = here
        self.nodes: dict[str, NodeView] = {here.node_id: here}
        self.has_joined = False
        self.report_soon = Debounce(clock, self.report, _REPORT_INTERVAL_S)
        self.when_changed: Callable[[], None] = lambda: None
        self.when_left: list[Callable[[str], None]] = []
        self._outbox = outbox
        self._listeners: set[str] = set()

    def snapshot(self) -> NodeView:
        here = self.here
        here.version += 1
        bundles = {
            group: {index: room.copy() for index, room in rooms.items()}
            for group, rooms in here.bundles.items()
        }
        return replace(here, room=here.room.copy(), bundles=bundles)

    def report(self, peer: str = CONTROL) -> None:
        self._outbox[peer].append(Report(self.snapshot()))

    def relabel(self, labels: dict[str, str]) -> None:
        self.here.labels = labels
        self.report()
        self._tell_listeners(Members([_member(self.here)], []))

    def on_attach(self, peer: str, message: Attach) -> None:
        self._listeners.add(peer)
        self._outbox[peer].append(Members([_member(node) for node in self.nodes.values()], []))

    def on_report(self, peer: str, message: Report) -> None:
        if message.view.node_id in self.nodes:  # Only the control service says who is a member.
            self.on_views(peer, Views([message.view], []))

    def on_views(self, peer: str, message: Views) -> None:
        self.has_joined = True
        news = Members([], [])
        for view in message.changed:
            known = self.nodes.get(view.node_id)
            if known is self.here or (known is not None and known.version >= view.version):
                continue
            self.nodes[view.node_id] = view
            if known is None or known.labels != view.labels:
                news.joined.append(_member(view))
        for node_id in message.dead:
            if node_id in self.nodes and node_id != self.here.node_id:
                news.left.append(self.nodes.pop(node_id).address)
        if news.joined or news.left:
            self._tell_listeners(news)
        for address in news.left:
            for listener in self.when_left:
                listener(address)
        self.when_changed()

    def on_peer_lost(self, peer: str) -> None:
        self._listeners.discard(peer)

    def _tell_listeners(self, news: Members) -> None:
        for listener in sorted(self._listeners):
            self._outbox[listener].append(news)


def _member(node: NodeView) -> Member:
    return Member(node.node_id, node.address, node.labels, node.room.total.amounts, node.is_guest)
