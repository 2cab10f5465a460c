"""The JSON behind the page of waiting work, and its form for trying a request."""

import dataclasses
from collections import Counter

from shoal._api.lifecycle import existing_client
from shoal._core.explain import obstacles, render
from shoal._core.explain.explainer import Explainer
from shoal._core.explain.findings import Finding, Momentary
from shoal._core.protocol.addresses import CONTROL
from shoal._core.query.collector import every_owner
from shoal._core.scheduling.phrases import unseen_work
from shoal._core.scheduling.request import JobPolicy
from shoal._state.nodes import node_row
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.request_form import parse_request
from shoal._tools.dashboard.views.base import Query, View, leases_snapshot
from shoal._tools.dashboard.views.paging import first_rows

_NEED_HELP = ("deadlock", "node_lost", "too_few_nodes", "too_large", "no_matching_node")


def waiting(cluster: StateReader, query: Query) -> Row:
    findings, totals = find_waiting(cluster)
    rows = [_row(finding, count) for finding, count in findings]
    # What will not run without help comes first, and what only follows other work comes last.
    rows.sort(key=lambda row: (row["verdict"] not in _NEED_HELP, row["verdict"] == "dependency"))
    return {"rows": first_rows(cluster, rows, "kinds of work"), "waiting": totals}


def find_waiting(cluster: StateReader) -> tuple[list[tuple[Finding, int]], Row]:
    """What `explain` lists, and its totals. Every page that counts waiting work asks here."""
    snapshot = existing_client().snapshot(backlogs=every_owner)
    findings = Explainer(snapshot).find_all()
    by_kind: Counter[str] = Counter()
    for finding, count in findings:
        by_kind[finding.subject.kind] += count
    if silent := len(snapshot.silent):
        cluster.notices.append(unseen_work(silent))
    return findings, {"total": by_kind.total(), "by_kind": by_kind, "is_complete": not silent}


def fit(cluster: StateReader, query: Query) -> Row:
    """What the scheduler and the autoscaler would say to a request, which is not actually made."""
    request = parse_request(query.get("resources", ""), query.get("selector", ""))
    snapshot = leases_snapshot()
    if CONTROL in snapshot.silent:  # Only it knows of the autoscaler, and of the dead nodes.
        raise TimeoutError
    obstacle = obstacles.of_request(snapshot, request, JobPolicy())
    if obstacle.blocker is Momentary.ABOUT_TO_START:
        verdict, lines = "fits", render.obstacle_summary(obstacle)
    else:
        obstacle = obstacles.with_forecast(snapshot, obstacle, request, JobPolicy())
        verdict, lines = obstacle.verdict, render.obstacle_lines(obstacle, is_trial=True)
    rows = [
        node_row(record) | dataclasses.asdict(obstacle.nodes[record.view.node_id])
        for record in cluster.nodes.values()
        if record.view.node_id in obstacle.nodes
    ]
    rows.sort(key=lambda row: row["reason"] != "fits")
    return {"reason": verdict, "lines": lines, "nodes": first_rows(cluster, rows, "nodes")}


def _row(finding: Finding, count: int) -> Row:
    return dataclasses.asdict(finding.subject) | {
        "count": count,
        "verdict": finding.verdict,
        "lines": render.body(finding),
        "nodes": finding.nodes,
    }


VIEWS: dict[str, View] = {"waiting": waiting, "fit": fit}
