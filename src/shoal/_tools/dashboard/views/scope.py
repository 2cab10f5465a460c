"""The filters that the lists of tasks and actors and the timeline have in common."""

from typing import NamedTuple

from shoal._core.protocol.addresses import node_key_from_id, node_key_of
from shoal._state.attempts import Attempt
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.views.base import Query


class Scope(NamedTuple):
    """What the query's `job`, `node` and `internal` ask for."""

    job_id: str
    node_keys: set[str] | None  # None for all nodes.
    with_internal: bool

    @classmethod
    def of(cls, cluster: StateReader, query: Query) -> "Scope":
        """A node is given by its name, its id or the start of that."""
        node_keys = None
        if node := query.get("node"):
            node_keys = {node_key_from_id(node)} | {
                key
                for key, record in cluster.nodes.items()
                if record.info.name == node or record.view.node_id.startswith(node)
            }
        return cls(query.get("job", ""), node_keys, bool(query.get("internal")))

    def narrow(self, attempts: list[Attempt]) -> list[Attempt]:
        if self.job_id:
            attempts = [each for each in attempts if each.job_id == self.job_id]
        if self.node_keys is not None:
            attempts = [each for each in attempts if node_key_of(each.worker) in self.node_keys]
        return attempts

    def without_internal(self, attempts: list[Attempt]) -> list[Attempt]:
        """Unless they were asked for."""
        if self.with_internal:
            return attempts
        return [each for each in attempts if not each.kind.is_internal]

    def has_actor(self, row: Row) -> bool:
        is_on_node = (
            self.node_keys is None or node_key_from_id(row["node_id"] or "") in self.node_keys
        )
        return is_on_node and self.job_id in ("", row["job_id"])
