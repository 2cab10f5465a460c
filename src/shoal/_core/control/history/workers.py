"""A copy of each agent's record of its workers, for when its node has died."""

from collections import defaultdict

from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.records import Records
from shoal._core.protocol.addresses import make_address, node_key_from_id, node_key_of
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import ListWorkersOfDeadNodes, WorkerRecord

MOST_WORKERS = 20_000

_KIND = "worker"


class WorkerHistory:
    """When there are too many, those that were reported first are dropped."""

    def __init__(self, outbox: Outbox, nodes: NodeTable, records: Records) -> None:
        self._outbox = outbox
        self._nodes = nodes
        self._records = records
        self._workers = records.restore(_KIND, WorkerRecord)  # By address, without host and port.

    def add(self, agent: str, workers: list[WorkerRecord]) -> None:
        for worker in workers:
            address = make_address(worker.name, node_key_of(agent))
            if self._workers.get(address) != worker:
                self._workers[address] = worker
                self._records.save(_KIND, address, worker)
        while len(self._workers) > MOST_WORKERS:
            oldest = next(iter(self._workers))
            del self._workers[oldest]
            self._records.erase(_KIND, oldest)

    def on_list_workers_of_dead_nodes(self, peer: str, message: ListWorkersOfDeadNodes) -> None:
        dead = {node_key_from_id(node_id): node_id for node_id in self._nodes.dead}
        by_node = defaultdict(list)
        for address, worker in self._workers.items():
            if node_id := dead.get(node_key_of(address)):
                by_node[node_id].append(worker)
        self._outbox[peer].append(message.answer(dict(by_node)))
