"""One page of the list of submitted jobs, for the dashboard. A queue may have 200,000."""

from shoal._core.protocol.messages.base import Part, Question
from shoal._core.protocol.messages.submissions import (
    SubmissionFilter,
    SubmissionReport,
    SubmissionStatus,
)


class SubmissionPage(Part):
    """Some of the matching jobs, and how many there are."""

    reports: list[SubmissionReport]
    start: int  # That of the last page, if the one that was asked for is beyond it.
    counts: dict[SubmissionStatus, int]  # As if the filter named no status.
    queued_by_account: dict[str, int]  # Of all jobs, whatever the filter.


class PageSubmissions(Question[SubmissionPage], tag=522):
    """Asks for jobs: those that run, then the queue in its order, then the ended from the latest.

    The runs of an array come by index.
    """

    wanted: SubmissionFilter
    start: int
    limit: int
    text: str = ""  # In lower case. A job's id or command must contain it.
    sort_by: str = ""  # In place of that order: "priority", "submitted", "waited" or "ran".
    is_descending: bool = False
