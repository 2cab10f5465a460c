"""Sends a state query down the tree of processes, and gathers the reports.

A query goes to the agents, and from each agent to the drivers and workers of its node, over
connections that exist already. A process of the cluster sends it to the agents itself, so that this
works while the control service is down. For anyone else, the control service does so.

There is one rule for those who do not answer. Each level waits for a fixed time, and then reports
what it has, with the names of the silent. A process or a node that is dead is left out unnamed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    ClusterReport,
    NodeReport,
    QueryNode,
    QueryProcess,
    StatePart,
    StateQuery,
    WaitQuery,
)
from shoal._core.protocol.questions import Questions, ask_all
from shoal._core.scheduling.node_view import NodeView

_PROCESS_TIMEOUT_S = 1.0
_HEAP_SEARCH_TIMEOUT_S = 5.0
_AGENT_MARGIN_S = 1.5  # An agent gets this much longer than its processes.

MEASURING_TIMEOUT_S = _PROCESS_TIMEOUT_S + _AGENT_MARGIN_S - 0.5
"""How long after a query has come an agent may wait for its own measurement."""

_FROM_EVERY_PROCESS = (
    StatePart.ACTIVITY | StatePart.TASKS | StatePart.TASK_COUNTS | StatePart.OBJECTS
)


def query_nodes(
    questions: Questions,
    clock: Clock,
    nodes: Iterable[NodeView],
    query: StateQuery,
    then: Callable[[ClusterReport], object],
) -> None:
    """Asks the agents of those of the nodes that the query concerns."""
    waits_by_site: defaultdict[str, dict[str, WaitQuery]] = defaultdict(dict)
    for process, wait_query in query.waits.items():
        waits_by_site[node_key_of(process)][process] = wait_query
    asked, node_ids = {}, {}
    for node in nodes:
        waits = waits_by_site[node_key_of(node.address)]
        if query.node_id in ("", node.node_id) and (waits or query.parts != StatePart.WAITS):
            asked[node.address] = QueryNode(replace(query, waits=waits))
            node_ids[node.address] = node.node_id

    def finish(wait_reporter: dict[str, NodeReport], silent: list[str]) -> None:
        then(ClusterReport(list(wait_reporter.values()), [node_ids[agent] for agent in silent]))

    ask_all(questions, clock, asked, _process_timeout_s(query) + _AGENT_MARGIN_S, finish)


def query_processes(
    questions: Questions,
    clock: Clock,
    processes: Iterable[str],
    query: StateQuery,
    then: Callable[[dict[str, bytes], list[str]], object],
) -> None:
    """For an agent: asks those of its processes that the query concerns.

    `then` gets the encoded reports by address, and the addresses of the silent.
    """
    asked = {}
    if query.parts & _FROM_EVERY_PROCESS:
        asked = {process: QueryProcess(replace(query, waits={})) for process in processes}
    for process, wait_query in query.waits.items():
        asked[process] = QueryProcess(replace(query, waits={process: wait_query}))
    ask_all(questions, clock, asked, _process_timeout_s(query), then)


def _process_timeout_s(query: StateQuery) -> float:
    return _HEAP_SEARCH_TIMEOUT_S if StatePart.OBJECTS in query.parts else _PROCESS_TIMEOUT_S
