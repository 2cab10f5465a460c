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
from shoal._state import history_notices
from shoal._state.progress import function_progress, job_progress, total_progress
from shoal._state.reader import Row, StateReader
from shoal._support.spelling import unknown
from shoal._support.value_checks import check_choice
from shoal._tools.dashboard.views.base import Query, View, leases_snapshot
from shoal._tools.dashboard.views.paging import PAGE_SIZE, first_rows, one_page, page_number
from shoal._tools.dashboard.views.shares import job_shares
from shoal.job_submission._details import details_of
from shoal.util.state._jobs import driver_row

_MOST_PROGRAMS = 5  # The progress of each takes a state query.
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
    if silent := [short_id(node_id) for node_id in snapshot.members if node_id in snapshot.silent]:
        names = phrases.listing(silent)
        cluster.gaps.append(f"What jobs hold on nodes that did not answer is left out: {names}.")
    shares, submitted = job_shares(snapshot), _page_of_submissions(cluster, wanted, query)
    progress, programs = job_progress(cluster), _programs_by_job(cluster)
    for row in (*shares, *submitted["rows"], *left["rows"]):
        known = [progress[each] for each in _programs_of(row, programs) if each in progress]
        row["tasks"] = total_progress(known) if known else None
    cluster.notices += history_notices.about_programs(cluster.history_gaps)
    return {"shares": shares, "submitted": submitted, "left": left}


def job(cluster: StateReader, query: Query) -> Row:
    """A submitted job, a run of an array, or a program that connected by itself."""
    name = query.get("id", "")
    report = cluster.ask(DescribeSubmission(name))
    if isinstance(report, Refusal):
        driver = next(
            (each for each in cluster.jobs_by_driver.values() if each.job_id == name), None
        )
        if driver is None:
            cluster.notices += history_notices.about_programs(cluster.history_gaps)
            return {"job": None, "problem": report.message}
        row = driver_row(cluster, driver)
    else:
        row = _submission_row(report)
    if row.get("array"):
        runs = _page_of_submissions(cluster, SubmissionFilter(array=name), query)
        return {"job": row, "runs": runs}
    programs = _programs_of(row, _programs_by_job(cluster))
    if len(programs) > _MOST_PROGRAMS:
        text = f"Only the latest {_MOST_PROGRAMS} of its {len(programs):,} programs are shown."
        cluster.notices.append(text)
        programs = programs[-_MOST_PROGRAMS:]
    functions = [
        function | {"job_id": job_id}
        for job_id in programs
        for function in function_progress(cluster, job_id)
    ]
    functions = first_rows(cluster, functions, "functions")
    return {"job": row, "programs": programs, "functions": functions}


def _programs_by_job(cluster: StateReader) -> dict[str, list[str]]:
    """A submitted job's command may run several programs, each with a job id of its own."""
    programs: dict[str, list[str]] = {}
    for driver in cluster.jobs_by_driver.values():
        programs.setdefault(driver.job_policy.job, []).append(driver.job_id)
    return programs


def _programs_of(row: Row, programs_by_job: dict[str, list[str]]) -> list[str]:
    first = [row["job_id"]] if row["job_id"] else []
    return programs_by_job.get(row.get("submission_id") or row.get("job", ""), first)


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
