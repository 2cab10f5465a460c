"""The JSON behind the page of logs and the log on other pages, and a log as a file.

The query names the subject (`task`, `actor`, `node`, `job`, `pid` or `submission`), the text to
`find`, and the place `before` which the lines are wanted. An answer gives that place as `earlier`.
"""

import re
from collections.abc import Iterator

from starlette.responses import Response, StreamingResponse

from shoal._state.log_reader import LogReader, Position, as_text
from shoal._state.logs import LogFilter
from shoal._state.reader import Row, StateReader
from shoal._state.submission_logs import SubmissionLog
from shoal._tools.dashboard.views.base import Query, View

_LINES = 1000
_LONGEST_SEARCH = 1000
_POSITION = re.compile(r"([0-9]{1,12}\.[0-9]{1,20}):([0-9]{1,18})")


def logs(cluster: StateReader, query: Query) -> Row:
    if submission_id := query.get("submission"):
        log = SubmissionLog(cluster.ask, submission_id, _text_to_find(query))
        pieces, offset = log.last_lines(_LINES, _number(query, "before") or None)
        return {"pieces": pieces, "earlier": offset and str(offset), "is_certain": True}
    reader = LogReader(cluster.ask, _filter_of(query))
    pieces = reader.last_lines(_LINES, _position(query))
    cluster.notices += reader.notices
    earlier = reader.has_earlier and f"{pieces[0]['time']!r}:{pieces[0]['line']}"
    return {"pieces": pieces, "earlier": earlier, "is_certain": not reader.notices}


def log_file(cluster: StateReader, query: Query) -> Response:
    """All that is kept of the subject, whatever is being searched for."""
    if submission_id := query.get("submission"):
        parts: Iterator[str] = iter([SubmissionLog(cluster.ask, submission_id).as_text()])
    else:
        parts = _whole_log(LogReader(cluster.ask, _filter_of({**query, "find": ""})))
    headers = {"Content-Disposition": 'attachment; filename="log.txt"'}
    return StreamingResponse(parts, headers=headers, media_type="text/plain")


def _whole_log(reader: LogReader) -> Iterator[str]:
    for rows in reader.read():
        notices = (f"[{notice}]\n" for notice in reader.take_notices())
        yield "".join([*notices, *map(as_text, rows)])


def _filter_of(query: Query) -> LogFilter:
    return LogFilter(
        task=query.get("task"),
        actor=query.get("actor"),
        node=query.get("node"),
        job=query.get("job"),
        pid=_number(query, "pid"),
        is_stderr={"stdout": False, "stderr": True}.get(query.get("stream", "")),
        text=_text_to_find(query),
    )


def _text_to_find(query: Query) -> str:
    text = query.get("find", "")
    if len(text) > _LONGEST_SEARCH:
        raise ValueError(f"A search is for {_LONGEST_SEARCH:,} characters at most.")
    return text


def _number(query: Query, name: str) -> int:
    text = query.get(name) or "0"
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ValueError(f"{name} is a number, not {text!r:.100}")
    return int(text)


def _position(query: Query) -> Position | None:
    if not (text := query.get("before")):
        return None
    if not (match := _POSITION.fullmatch(text)):
        raise ValueError(f"before is a place that this page gave, not {text!r:.100}")
    return Position(float(match[1]), int(match[2]))


VIEWS: dict[str, View] = {"logs": logs, "log_file": log_file}
