"""Puts copies of a waiting request in other nodes' queues, when jobs or priorities compete.

A request waits at one agent, so it would never get a turn on a node whose leases others keep busy.
A copy does. It is only ever granted where it is, and the original stays where it was. So a lost
copy costs nothing, and if one lease too many is granted, its holder gives that back.
"""

from msgspec.structs import replace

from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.scheduler.queued_request import QueuedRequest
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import LeaseRequestCopy, QueueKey
from shoal._core.scheduling.fit import can_ever_run
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.placement import candidates_for

_MOST_NODES = 32


class RequestCopies:
    """Sends copies of this agent's requests to other agents, and withdraws them."""

    def __init__(self, cluster: ClusterView, outbox: Outbox) -> None:
        self._cluster = cluster
        self._outbox = outbox
        self._sent_to: dict[QueueKey, dict[str, None]] = {}  # Ordered sets of agents.

    def send(self, entry: QueuedRequest) -> None:
        """Chooses the nodes that should have a copy now, and tells those for which that is news."""
        before = self._sent_to.get(entry.queue_key, {})
        nodes = [
            node
            for node in candidates_for(entry.request, self._cluster.nodes)
            if node is not self._cluster.here and can_ever_run(entry.request, node)
        ]
        if len(nodes) > _MOST_NODES:
            nodes.sort(
                key=lambda node: (_has_rivals(node, entry), node.address in before), reverse=True
            )
        chosen = dict.fromkeys(node.address for node in nodes[:_MOST_NODES])
        for agent in before:
            if agent not in chosen:
                self._send_copy(entry, agent, count=0)
        for agent in chosen:
            if agent not in before:
                self._send_copy(entry, agent, count=entry.lease_request.count)
        self._sent_to[entry.queue_key] = chosen

    def withdraw(self, entry: QueuedRequest) -> None:
        if entry.is_copy:
            return
        for agent in self._sent_to.pop(entry.queue_key, ()):
            self._send_copy(entry, agent, count=0)

    def note_used_up(self, agent: str, queue_key: QueueKey) -> None:
        self._sent_to.get(queue_key, {}).pop(agent, None)

    def _send_copy(self, entry: QueuedRequest, agent: str, count: int) -> None:
        self._outbox[agent].append(LeaseRequestCopy(replace(entry.lease_request, count=count)))


def _has_rivals(node: NodeView, entry: QueuedRequest) -> bool:
    """Whether the node runs work of another job, or of a lower priority."""
    return any(
        job != entry.job or usage.lowest_priority < entry.request.priority
        for job, usage in node.usage.items()
    )
