"""The JSON behind the page of logs, and the log on other pages."""

from shoal._state.logs import LogFilter, LogReader
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.views.base import Query, View
from shoal.util.state._logs import submission_log

_LOG_LINES = 1000


def logs(cluster: StateReader, query: Query) -> Row:
    if submission_id := query.get("submission"):
        text = "".join(submission_log(cluster.ask, submission_id, _LOG_LINES, follow=False))
        return {"pieces": [{"text": text}] if text else []}
    wanted = LogFilter(
        task=query.get("task"),
        actor=query.get("actor"),
        node=query.get("node"),
        job=query.get("job"),
    )
    reader = LogReader(cluster.ask, wanted, _LOG_LINES)
    pieces = reader.read()
    cluster.notices += reader.notices
    return {"pieces": pieces}


VIEWS: dict[str, View] = {"logs": logs}
