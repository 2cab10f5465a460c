"""What `shoal status` does. Its flags are in `cluster`."""

import json
from collections import Counter
from functools import partial

import click

from shoal._api.lifecycle import existing_client, init
from shoal._core.protocol.messages import GroupState
from shoal._state.node_details import NodeDetails, total_reserved
from shoal._state.reader import Row, StateReader, silent_head_error
from shoal._tools.cli.scaling_status import scaling_status
from shoal._tools.cli.status_text import status_lines

_TIMEOUT_S = 30.0


def show_status(address: str | None, verbose: bool, as_json: bool) -> None:
    with init(address or "auto", _is_listed=False) as context:
        cluster = StateReader(partial(existing_client().ask, timeout_s=_TIMEOUT_S))
        try:
            status = {"address": context["address"], **_read_status(cluster)}
        except TimeoutError:
            raise silent_head_error(context["address"], _TIMEOUT_S) from None
    if as_json:
        click.echo(json.dumps(status, indent=2))
    else:
        click.echo("\n".join(status_lines(status, verbose)))
    for notice in dict.fromkeys([*cluster.gaps, *cluster.notices]):
        click.echo(notice, err=True)


def _read_status(cluster: StateReader) -> Row:
    details = NodeDetails.read(cluster, with_tasks=True)
    nodes: list[Row] = [
        details.node_row(record) | {"processes": details.process_rows(record.view.node_id)}
        for record in cluster.nodes.values()
        if not record.view.is_guest
    ]
    groups = Counter(group.state for group in cluster.groups)
    return {
        "reserved": total_reserved(node["reserved"] for node in nodes),
        "utilization": details.totals(),
        "programs": sum(job.is_running for job in cluster.jobs_by_driver.values()),
        "placement_groups": {
            "placed": groups.pop(GroupState.CREATED, 0),
            "waiting": groups.total() - groups[GroupState.REMOVED],
        },
        "autoscaler": scaling_status(),
        "nodes": nodes,
    }
