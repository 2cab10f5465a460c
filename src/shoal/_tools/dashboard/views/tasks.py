"""The JSON behind the list of tasks, and the page of one task."""

import time
from functools import partial

from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.messages import TaskOutcome
from shoal._state.attempts import RUNNING, Attempt
from shoal._state.logs import parse_task_id
from shoal._state.progress import function_progress
from shoal._state.reader import Row, StateReader
from shoal._state.search import task_search
from shoal._state.sorting import SortKeys
from shoal._state.tasks import TaskRow, elapsed_s
from shoal._tools.dashboard.views.base import Query, View, explanation_of
from shoal._tools.dashboard.views.paging import one_page
from shoal._tools.dashboard.views.scope import Scope
from shoal.util.state import _query

_MOST_FUNCTIONS = 100


def task_record(attempt: Attempt, cluster: StateReader) -> Row:
    return _query.TASKS.record(TaskRow(attempt, cluster)).asdict()


def tasks(cluster: StateReader, query: Query) -> Row:
    scope = Scope.of(cluster, query)
    attempts = scope.narrow(cluster.attempts(with_preempted=True))
    if actor_id := query.get("actor"):
        attempts = [each for each in attempts if each.actor_id and each.actor_id.hex() == actor_id]
    if name := query.get("name"):
        attempts = [each for each in attempts if each.kind.name == name]
    if text := query.get("q", "").strip():
        attempts = list(filter(task_search(cluster, text), attempts))
    shown = attempts if actor_id else scope.without_internal(attempts)
    page = one_page(shown, query, _tab_of, _sort_keys(cluster))
    functions = function_progress(cluster, scope.job_id, scope.with_internal)
    return page | {
        "rows": [task_record(each, cluster) for each in page["rows"]],
        "hidden": len(attempts) - len(shown),
        "functions": functions[:_MOST_FUNCTIONS],
        "function_count": len(functions),
    }


def _tab_of(attempt: Attempt) -> str:
    if attempt.outcome is TaskOutcome.PREEMPTED:
        return TaskOutcome.RETRIED
    return attempt.outcome or (RUNNING if attempt.state == RUNNING else "WAITING")


def _sort_keys(cluster: StateReader) -> SortKeys[Attempt]:
    node_names = {key: record.info.name for key, record in cluster.nodes.items()}
    return {
        "name": lambda each: each.kind.name.lower(),
        "state": _tab_of,
        "job": lambda each: each.job_id,
        "node": lambda each: node_names.get(node_key_of(each.worker)),
        "began": lambda each: each.start_time,
        "took": partial(elapsed_s, now=time.time()),
    }


def task(cluster: StateReader, query: Query) -> Row:
    attempts = cluster.attempts(parse_task_id(query.get("id", "")), with_preempted=True)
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
