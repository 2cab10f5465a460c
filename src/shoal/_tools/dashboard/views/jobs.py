"""The JSON behind the pages of jobs. The control service pages the queue, which may be long."""

from shoal._core.control.submissions.pages import SORT_KEYS
from shoal._core.ids import short_id
from shoal._core.protocol.messages import (
    DescribeSubmission,
    JobRecord,
    PageSubmissions,
    Refusal,
    SubmissionFilter,
    SubmissionReport,
    SubmissionStatus,
)
from shoal._core.scheduling import phrases
from shoal._state.reader import Row, StateReader
from shoal._support.spelling import unknown
from shoal._support.value_checks import check_choice
from shoal._tools.dashboard.views.base import Query, View, leases_snapshot
from shoal._tools.dashboard.views.paging import PAGE_SIZE, one_page, page_number
from shoal._tools.dashboard.views.shares import job_shares
from shoal.job_submission._details import details_of
from shoal.util.state._jobs import driver_row

_DRIVER_SORT_KEYS = {
    "began": lambda job: job.began_at,
    "lasted": lambda job: job.ended_at - job.began_at,
}


def jobs(cluster: StateReader, query: Query) -> Row:
    wanted = SubmissionFilter(user=query.get("user", ""), account=query.get("account", ""))
    drivers = reversed(cluster.jobs_by_driver.values())
    ended = [job for job in drivers if not (job.is_running or _is_submitted(job))]
    left = one_page(ended, query, lambda job: "", _DRIVER_SORT_KEYS, prefix="left_")
    left["rows"] = [driver_row(cluster, job) for job in left["rows"]]
    snapshot = leases_snapshot()
    if silent := [
        short_id(node.node_id) for agent, node in snapshot.nodes.items() if agent in snapshot.silent
    ]:
        names = phrases.listing(silent)
        cluster.gaps.append(f"What jobs hold on nodes that did not answer is left out: {names}.")
    return {
        "shares": job_shares(snapshot),
        "submitted": _page_of_submissions(cluster, wanted, query),
        "left": left,
    }


def job(cluster: StateReader, query: Query) -> Row:
    """A submitted job, a run of an array, or a program that connected by itself."""
    name = query.get("id", "")
    drivers = cluster.jobs_by_driver.values()
    report = cluster.ask(DescribeSubmission(name))
    if isinstance(report, Refusal):
        driver = next((each for each in drivers if each.job_id == name), None)
        if driver is None:
            return {"job": None, "problem": report.message}
        return {"job": driver_row(cluster, driver), "programs": [name]}
    view: Row = {"job": _submission_row(report)}
    if report.spec.array:
        view["runs"] = _page_of_submissions(cluster, SubmissionFilter(array=name), query)
    elif report.index is None:
        view["programs"] = [each.job_id for each in drivers if each.job_policy.job == name]
    elif report.progress.driver:
        view["programs"] = [report.progress.driver[0]]
    return view


def _is_submitted(driver: JobRecord) -> bool:
    return driver.job_policy.job not in ("", driver.job_id)


def _page_of_submissions(cluster: StateReader, wanted: SubmissionFilter, query: Query) -> Row:
    """Like `one_page`."""
    if state := query.get("state"):
        known = tuple(map(str, SubmissionStatus))
        wanted.statuses = [SubmissionStatus(check_choice("state", state, known))]
    order = query.get("sort", "")
    sort_by = order.removeprefix("-")
    if order and sort_by not in SORT_KEYS:
        raise ValueError(unknown("column to sort by", sort_by[:100], list(SORT_KEYS)))
    question = PageSubmissions(
        wanted,
        start=page_number(query) * PAGE_SIZE,
        limit=PAGE_SIZE,
        text=query.get("q", "").strip().lower(),
        sort_by=sort_by,
        is_descending=order.startswith("-"),
    )
    page = cluster.ask(question)
    return {
        "rows": list(map(_submission_row, page.reports)),
        "start": page.start,
        "size": PAGE_SIZE,
        "count": sum(page.counts.get(status, 0) for status in wanted.statuses or page.counts),
        "groups": page.counts,
    }


def _submission_row(report: SubmissionReport) -> Row:
    row = dict(vars(details_of(report)))
    if report.index is not None:
        row["array_id"] = report.spec.submission_id.rpartition("_")[0]
    return row


VIEWS: dict[str, View] = {"jobs": jobs, "job": job}
