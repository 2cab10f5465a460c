"""The JSON behind the page of waiting work, and its form for trying a request."""

import dataclasses

from shoal._api.explain import explain
from shoal._core.explain import obstacles, render
from shoal._core.scheduling.request import JobPolicy
from shoal._state.nodes import node_row
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.request_form import parse_request
from shoal._tools.dashboard.views.base import Query, View, leases_snapshot
from shoal._tools.dashboard.views.paging import first_rows

# What will not run without help comes first, and what only follows other work comes last.
_ORDER_OF_REASONS = {"deadlock": 0, "too_large": 0, "no_matching_node": 0, "dependency": 2}
_ORDER_OF_OTHER_REASONS = 1


def waiting(cluster: StateReader, query: Query) -> Row:
    rows = [dataclasses.asdict(explanation) for explanation in explain()]
    rows.sort(key=lambda row: _ORDER_OF_REASONS.get(row["reason"], _ORDER_OF_OTHER_REASONS))
    return {"rows": first_rows(cluster, rows, "kinds of work")}


def fit(cluster: StateReader, query: Query) -> Row:
    """What the scheduler would say to a request, which is not actually made."""
    request = parse_request(query.get("resources", ""), query.get("selector", ""))
    obstacle = obstacles.of_request(leases_snapshot(), request, JobPolicy())
    fits = any(verdict.reason == "fits" for verdict in obstacle.nodes.values())
    rows = [
        node_row(record) | dataclasses.asdict(obstacle.nodes[record.view.node_id])
        for record in cluster.nodes.values()
        if record.view.node_id in obstacle.nodes
    ]
    rows.sort(key=lambda row: row["reason"] != "fits")
    return {
        "reason": "fits" if fits else obstacle.reason,
        "lines": render.obstacle_summary(obstacle) if fits else render.obstacle_lines(obstacle),
        "nodes": first_rows(cluster, rows, "nodes"),
    }


VIEWS: dict[str, View] = {"waiting": waiting, "fit": fit}
