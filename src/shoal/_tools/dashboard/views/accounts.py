"""The JSON behind the page of accounts."""

from shoal._core.protocol.messages import ListAccounts, PageSubmissions, SubmissionFilter
from shoal._state.accounts import account_row
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.views.base import Query, View
from shoal._tools.dashboard.views.shares import cluster_totals, share_of


def accounts(cluster: StateReader, query: Query) -> Row:
    listed, nodes = cluster.ask(ListAccounts()), cluster.live_nodes()
    queued = cluster.ask(PageSubmissions(SubmissionFilter(), start=0, limit=1)).queued_by_account
    waiting = {name for node in nodes for name in node.waiting_accounts} | queued.keys()
    # Only those that hold or want something take part in the sharing.
    weights = {
        record.name: record.account.effective_weight
        for record in listed.records
        if record.held or record.name in waiting
    }
    totals, total_weight = cluster_totals(nodes), sum(weights.values())
    rows = [
        account_row(record)
        | {
            "share": share_of(record.held, totals),
            "due": weights[record.name] / total_weight if record.name in weights else None,
            "is_waiting": record.name in waiting,
            "queued_jobs": queued.get(record.name, 0),
        }
        for record in listed.records
    ]
    return {"rows": rows, "half_life_s": listed.half_life_s}


VIEWS: dict[str, View] = {"accounts": accounts}
