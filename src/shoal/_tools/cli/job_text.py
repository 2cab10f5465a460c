"""How `shoal job` shows jobs: in a line, in a table, in full, and as JSON."""

import json
import time
from collections.abc import Sequence

from shoal._core.ids import short_id
from shoal._support.durations import format_duration
from shoal._tools.cli.columns import columns
from shoal.job_submission import JobDetails, JobStatus

_LONGEST_CELL = 60
_HEADINGS = (
    "ID",
    "STATUS",
    "EXIT",
    "USER",
    "ACCOUNT",
    "PRIORITY",
    "WAITED",
    "RAN",
    "RUNS",
    "COMMAND",
)


def headline(job: JobDetails) -> str:
    return f"Job {job.submission_id}: {job.status}. {job.message}"


def as_json(jobs: JobDetails | Sequence[JobDetails]) -> str:
    if isinstance(jobs, JobDetails):
        return json.dumps(jobs.model_dump(), indent=2)
    # One job on each line, and no deep copy: there may be 100,000.
    return "[" + ",\n ".join(json.dumps(job, default=vars) for job in jobs) + "]"


def table(jobs: Sequence[JobDetails]) -> str:
    """The column of runs is there only if an array is."""
    rows = [_HEADINGS, *map(_row, jobs)]
    if any(job.array for job in jobs):
        return columns(rows)
    return columns([(*row[:-2], row[-1]) for row in rows])


def full_status(job: JobDetails) -> str:
    waited, ran = _times(job)
    on_node = f", on node {short_id(job.driver_node_id)}" if job.driver_node_id else ""
    ranks = ", ".join(f"{rank} on {short_id(node)}" for rank, node in enumerate(job.node_ids or ()))
    submitter = f" by {job.user}, for the account {job.account}" if job.user else ""
    facts = {
        "Command": job.entrypoint,
        "Submitted": _date(job.start_time or 0) + submitter,
        "Array": job.array,
        "After": ", ".join(job.after or ()),
        "Place": job.place and f"{job.place:,} in the queue",
        "Starts": job.place and _estimate(job),
        "Waited": waited,
        "Ran": ran and (ran if ranks or job.array else ran + on_node),
        "Ranks": not job.array and ranks,
        "Attempts": job.attempts > 1 and not job.array and str(job.attempts),
        "Output": job.output,
        "Stopped": job.stopped_by and f"by {job.stopped_by}",
    }
    lines = [f"  {name + ':':11}{fact}" for name, fact in facts.items() if fact]
    return "\n".join([headline(job), *lines])


def _row(job: JobDetails) -> tuple[str, ...]:
    code = "" if job.driver_exit_code is None else str(job.driver_exit_code)
    counts = job.run_counts or {}
    runs = ", ".join(f"{counts[each]:,} {each.lower()}" for each in JobStatus if counts.get(each))
    owner = (_one_line(job.user or ""), job.account or "")
    rest = (str(job.priority), *_times(job), runs, _one_line(job.entrypoint))
    return (job.submission_id, job.status, code, *owner, *rest)


def _estimate(job: JobDetails) -> str:
    if job.estimated_run_time is None:
        return "not known"
    left = format_duration(job.estimated_run_time / 1000 - time.time())
    return f"{_date(job.estimated_run_time)} (in {left}), estimated from time limits"


def _date(milliseconds: int) -> str:
    return time.strftime("%F %T", time.localtime(milliseconds / 1000))


def _times(job: JobDetails) -> tuple[str, str]:
    """How long it has waited, and how long it has run."""
    end = job.end_time or time.time() * 1000
    waited = format_duration(((job.run_time or end) - (job.start_time or 0)) / 1000)
    if job.status is JobStatus.UNKNOWN:
        return waited, "unknown"
    return waited, format_duration((end - job.run_time) / 1000) if job.run_time else ""


def _one_line(text: str) -> str:
    line = text[: _LONGEST_CELL + 1]
    if not line.isprintable():
        line = "".join(letter if letter.isprintable() else " " for letter in line)
    return line if len(line) <= _LONGEST_CELL else line[: _LONGEST_CELL - 3] + "..."
