"""What an owner knows of the cluster's nodes, and which agent it asks for a lease."""

from shoal._core.owner.records import data_of
from shoal._core.owner.references import InputRecords
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import BlobLocation, FollowMembers, MembersChanged
from shoal._core.scheduling.fit import can_ever_run
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import CPU, UNIT, ResourceSet

_MOST_CACHED_REQUESTS = 1024


class ClusterMembers:
    """The nodes that this process's agent has told it of."""

    def __init__(self, agent: str, outbox: Outbox) -> None:
        self.agent = agent  # That of this process's own node.
        self.nodes: dict[str, NodeView] = {}  # By address. They show totals, not what is free.
        self.has_other_nodes = False
        self.cpus = 1  # In the whole cluster.
        self._outbox = outbox
        self._suitable: dict[Request, list[str]] = {}
        self._spread_count = 0
        self._is_partial = False

    def update(self, message: MembersChanged) -> None:
        for node in message.joined:
            resource_pool = ResourcePool.of(ResourceSet.of(node.resources, node.gpu_sizes))
            self.nodes[node.address] = NodeView(
                node.node_id, node.address, node.labels, resource_pool, is_guest=not node.takes_work
            )
        for address in message.left:
            self.nodes.pop(address, None)
        self._is_partial = message.is_partial
        self.has_other_nodes = message.is_partial or len(self.nodes) > 1
        self._suitable.clear()
        total = sum(node.resource_pool.total.amounts.get(CPU, 0) for node in self.nodes.values())
        self.cpus = max(1, total // UNIT)

    def learn_all(self) -> None:
        """Asks to be told of every node. In a large cluster, that is done only on request."""
        if self._is_partial:
            self._is_partial = False
            self._outbox[self.agent].append(FollowMembers(wants_all=True))

    def preferred_agent(self, request: Request, inputs: InputRecords | None) -> str:
        """The agent of the node that the work belongs on, or nothing if any will do.

        Spread work goes to each node in turn, and other work to where most of its inputs are.
        """
        if request.spread:
            suitable = self.suitable_agents(request)
            self._spread_count += 1
            return suitable[self._spread_count % len(suitable)] if suitable else ""
        if not inputs or request.affinity is not None:
            return ""
        stored_bytes: dict[str, int] = {}
        inline_bytes: dict[str, int] = {}
        for _, record in inputs:
            data = data_of(record.value)
            if isinstance(data, BlobLocation):
                stored_bytes[data.agent] = stored_bytes.get(data.agent, 0) + data.size
            elif data is not None and record.made_on:
                inline_bytes[record.made_on] = inline_bytes.get(record.made_on, 0) + len(data)
        suitable = self.suitable_agents(request)
        if self.agent in suitable:  # Inline values are on this node already.
            inline_bytes.clear()
        for sizes in stored_bytes, inline_bytes:
            holders = [agent for agent in sizes if agent in suitable]
            if holders:
                # A plain string, since a `LeaseAgent` cannot be put in a message.
                return str(max(holders, key=sizes.__getitem__))
        return ""

    def suitable_agents(self, request: Request) -> list[str]:
        agents = self._suitable.get(request)
        if agents is None:
            if len(self._suitable) >= _MOST_CACHED_REQUESTS:
                self._suitable.clear()
            # Only agents know where a group's bundles lie, so any node may suit work in a group.
            agents = self._suitable[request] = [
                address
                for address, node in self.nodes.items()
                if request.membership or can_ever_run(request, node)
            ]
        return agents
