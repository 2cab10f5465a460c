"""The JSON behind the autoscaler's page."""

from msgspec.structs import asdict

from shoal._api.lifecycle import existing_client
from shoal._core.explain.autoscaler_text import list_demand
from shoal._core.protocol.messages import (
    AutoscalerStatus,
    DescribeAutoscaler,
)
from shoal._core.query.collector import waiting_owners
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.resources import to_floats
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.views.base import Query, View

_MOST_DEMAND_ENTRIES = 8


def autoscaler(cluster: StateReader, query: Query) -> Row:
    status = cluster.ask(DescribeAutoscaler()).status
    if status is None:
        return {"types": None}
    snapshot = existing_client().snapshot(backlogs=waiting_owners)
    wanted = list_demand(snapshot)
    if len(wanted) > _MOST_DEMAND_ENTRIES:
        count = f"the first {_MOST_DEMAND_ENTRIES} of {len(wanted):,} kinds"
        cluster.notices.append(f"This shows {count} of demand. The page Waiting has them all.")
    return {
        "types": [_node_type_row(node_type, status) for node_type in status.types],
        "max_workers": status.max_workers,
        "problem": status.problem,
        "launching": [asdict(launch) for launch in status.launching],
        "wanted": [
            {"title": entry.title, "lines": entry.forecast_lines(snapshot)}
            for entry in wanted[:_MOST_DEMAND_ENTRIES]
        ],
    }


def _node_type_row(node_type: NodeType, status: AutoscalerStatus) -> Row:
    workers = status.workers.get(node_type.name, 0)
    leaving = status.leaving.get(node_type.name, 0)
    launching = sum(launch.type_name == node_type.name for launch in status.launching)
    failure = status.failures.get(node_type.name)
    return asdict(node_type) | {
        "resources": to_floats(node_type.resources),
        "failure": asdict(failure) if failure else None,
        "not_ready": asdict(node_type.not_ready) if node_type.not_ready else None,
        "workers": workers,
        "launching": launching,
        "leaving": leaving,
        "running": workers - launching - leaving,
    }


VIEWS: dict[str, View] = {"autoscaler": autoscaler}
