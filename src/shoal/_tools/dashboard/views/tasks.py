"""The JSON behind the list of tasks, and the page of one task."""

from shoal._core.ids import TASK_ID_SIZE
from shoal._state.attempts import FAILED, FINISHED, RUNNING, Attempt
from shoal._state.logs import parse_task_id
from shoal._state.reader import Row, StateReader
from shoal._state.tasks import TaskRow
from shoal._tools.dashboard.views.base import Query, View, explanation_of
from shoal._tools.dashboard.views.paging import one_page
from shoal.util.state import _query

_SHORTEST_ID_SEARCH = 6  # A shorter text is only looked for in names.


def task_record(attempt: Attempt, cluster: StateReader) -> Row:
    record = _query.TASKS.record(TaskRow(attempt, cluster)).asdict()
    return record | {"took_s": attempt.took_s if attempt.has_ended and attempt.start_time else None}


def tasks(cluster: StateReader, query: Query) -> Row:
    attempts = cluster.attempts()
    if actor_id := query.get("actor"):
        attempts = [each for each in attempts if each.actor_id and each.actor_id.hex() == actor_id]
    if job_id := query.get("job"):
        attempts = [each for each in attempts if each.job_id == job_id]
    if text := query.get("q", "").strip().lower():
        attempts = _search(attempts, text)
    page = one_page(attempts, query, _task_tab)
    return page | {"rows": [task_record(each, cluster) for each in page["rows"]]}


def _search(attempts: list[Attempt], text: str) -> list[Attempt]:
    """By name or, failing that, by the id of the task or of an object that it makes."""
    names = {name for name in {each.kind.name for each in attempts} if text in name.lower()}
    if names or len(text) < _SHORTEST_ID_SEARCH:
        return [each for each in attempts if each.kind.name in names]
    digits = text[: 2 * TASK_ID_SIZE]
    return [each for each in attempts if digits in each.task_id.hex()]


def _task_tab(attempt: Attempt) -> str:
    return attempt.state if attempt.state in (RUNNING, FINISHED, FAILED) else "WAITING"


def task(cluster: StateReader, query: Query) -> Row:
    attempts = cluster.attempts(parse_task_id(query.get("id", "")))
    attempts.sort(key=lambda each: -each.attempt)
    explanation = None
    if attempts and not attempts[0].has_ended:
        latest = attempts[0]
        subject = latest.actor_id if latest.is_creation else latest.task_id
        explanation = explanation_of(subject.hex())
    return {
        "attempts": [task_record(each, cluster) for each in attempts],
        "explanation": explanation,
    }


VIEWS: dict[str, View] = {"tasks": tasks, "task": task}
