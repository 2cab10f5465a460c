"""Checks the arguments of a list, and selects its rows."""

import contextlib
import dataclasses
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from shoal._core.ids import short_id
from shoal._state import summaries
from shoal._state.actors import actor_rows
from shoal._state.events import event_rows
from shoal._state.groups import group_rows
from shoal._state.nodes import node_rows, worker_rows
from shoal._state.objects import reference_rows
from shoal._state.reader import Row, StateReader, connect
from shoal._state.tasks import task_rows
from shoal._support.spelling import unknown
from shoal.util.state import common
from shoal.util.state._jobs import job_rows
from shoal.util.state.exception import BadQuery, RayStateApiException, ServerUnavailable

S = TypeVar("S", bound=common.StateSchema)
Filters = Sequence[tuple[str, str, str | bool | int | float]]

_EXAMPLE = 'filters=[("state", "=", "RUNNING")]'


class Fields(Protocol):
    """A row: a dict, or an object that works its fields out on demand."""

    def get(self, field: str, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Table(Generic[S]):
    """One kind of thing that can be listed: its record class, and where its rows come from."""

    schema: type[S]
    rows: Callable[[StateReader], Iterable[Fields]]

    def select(self, cluster: StateReader, filters: Filters | None) -> list[Fields]:
        tests = [self.test(each) for each in _checked(filters)]
        rows = list(self.rows(cluster))
        for test in tests:
            rows = list(filter(test, rows))
        return rows

    def records(
        self, cluster: StateReader, filters: Filters | None, limit: int, detail: bool
    ) -> list[S]:
        limit = _check_limit(limit)
        return [self.record(row, detail) for row in self.select(cluster, filters)[:limit]]

    def find(self, cluster: StateReader, column: str, value: str) -> S | None:
        rows = self.select(cluster, [(column, "=", value)])
        return self.record(rows[0]) if rows else None

    def record(self, row: Fields, detail: bool = True) -> S:
        return self.schema(**{name: row.get(name) for name in self.schema.list_columns(detail)})

    def test(self, condition: tuple[str, str, object]) -> Callable[[Fields], bool]:
        """Values are compared as text, without regard to case, so a command line can give any."""
        column, predicate, value = condition
        if column.lower() not in self.schema.filterable_columns():
            columns = self.schema.filterable_columns()
            raise BadQuery(unknown(f"filter column of {self.schema.__name__}", column, columns))
        if predicate not in ("=", "!="):
            raise BadQuery(f"A filter's predicate is '=' or '!=', not {predicate!r}.")
        if not isinstance(value, str | numbers.Real):
            raise BadQuery(f"A filter's value is text, a number or a bool, not {value!r:.100}.")
        column = column.lower()
        wanted = str(value).lower()
        is_equality = predicate == "="
        if column == "node_id" and wanted == short_id(wanted):  # As the commands show it.
            return lambda row: (short_id(str(row.get(column)).lower()) == wanted) == is_equality
        return lambda row: (str(row.get(column)).lower() == wanted) == is_equality


TASKS = Table(common.TaskState, task_rows)
ACTORS = Table(common.ActorState, actor_rows)
NODES = Table(common.NodeState, node_rows)
GROUPS = Table(common.PlacementGroupState, group_rows)
JOBS = Table(common.JobState, job_rows)
WORKERS = Table(common.WorkerState, worker_rows)
OBJECTS = Table(common.ObjectState, reference_rows)
EVENTS = Table(common.ClusterEventState, event_rows)


def summarize(cluster: StateReader, kind: str, with_internal: bool = True) -> Row:
    """The summary of "tasks", "actors" or "objects"."""
    if kind == "objects":
        return summaries.of_objects(reference_rows(cluster))
    if kind == "actors":
        rows = actor_rows(cluster)
        return summaries.of_actors([row for row in rows if with_internal or not row["is_internal"]])
    attempts = cluster.attempts()
    ended = cluster.task_counts() if cluster.history_gaps.unlisted_attempts else []
    if not with_internal:
        attempts = [attempt for attempt in attempts if not attempt.kind.is_internal]
        ended = [(key, count) for key, count in ended if not key.is_internal]
    return summaries.of_tasks(attempts, ended)


def _checked(filters: Any) -> list[tuple[str, str, object]]:
    conditions = [] if filters is None else filters
    if not isinstance(conditions, list | tuple) or not all(
        isinstance(each, list | tuple) and len(each) == 3 and isinstance(each[0], str)
        for each in conditions
    ):
        raise BadQuery(f"Filters are a list of triples, as in {_EXAMPLE}; not {filters!r:.100}.")
    return [tuple(each) for each in conditions]


def _check_limit(limit: object) -> int:
    if isinstance(limit, bool) or not isinstance(limit, numbers.Integral) or int(limit) < 0:
        raise BadQuery(f"limit must be a whole number that is not negative, not {limit!r}.")
    return int(limit)


@contextlib.contextmanager
def ray_connection_errors(timeout: float) -> Iterator[None]:
    """Checks the timeout, and turns a failure to reach the cluster into Ray's error."""
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise BadQuery(f"timeout must be a positive number of seconds, not {timeout!r}.")
    try:
        yield
    except TimeoutError:
        raise ServerUnavailable(f"The cluster did not answer within {timeout:g} s.") from None
    except ConnectionError as error:
        if type(error) is not ConnectionError:  # A wrong token, say.
            raise
        raise ServerUnavailable(str(error)) from None


@contextlib.contextmanager
def read_cluster(address: str | None, timeout: float, must_be_whole: bool) -> Iterator[StateReader]:
    """Gives a reader, and afterwards raises or warns if anything that was read is incomplete."""
    with ray_connection_errors(timeout):
        cluster = StateReader(connect(address, timeout))
        yield cluster
    if cluster.gaps and must_be_whole:
        advice = "Pass raise_on_missing_output=False to have the rest."
        raise RayStateApiException(" ".join([*cluster.gaps, advice]))
    for text in (*cluster.gaps, *cluster.notices):
        warnings.warn(text, stacklevel=4)
