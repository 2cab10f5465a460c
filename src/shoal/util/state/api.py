"""Lists, lookups and summaries of what a cluster does.

Without an address, they ask the runtime that this process is connected to, or else the one that is
running on this machine. They start nothing.

A list returns the first `limit` records that pass all its `filters`, each of which is a triple such
as ("state", "=", "FAILED"). Some fields are filled in only with `detail=True`.
"""

from typing import Any

from shoal._api.objects.refs import ObjectRef
from shoal._core.protocol.public_ids import BaseID
from shoal._state.actors import find_actor_row
from shoal._state.logs import parse_task_id
from shoal._state.tasks import task_rows
from shoal.util.state import _query
from shoal.util.state._logs import get_log, list_logs
from shoal.util.state._query import Filters, read_cluster
from shoal.util.state.common import (
    DEFAULT_LIMIT,
    DEFAULT_RPC_TIMEOUT,
    ActorState,
    ClusterEventState,
    JobState,
    NodeState,
    ObjectState,
    PlacementGroupState,
    TaskState,
    WorkerState,
)

__all__ = [
    "list_tasks",
    "list_actors",
    "list_nodes",
    "list_objects",
    "list_placement_groups",
    "list_jobs",
    "list_workers",
    "list_cluster_events",
    "list_logs",
    "get_task",
    "get_actor",
    "get_node",
    "get_objects",
    "get_placement_group",
    "get_job",
    "get_worker",
    "get_log",
    "summarize_tasks",
    "summarize_actors",
    "summarize_objects",
]


def list_tasks(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = DEFAULT_LIMIT,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    detail: bool = False,
    raise_on_missing_output: bool = True,
) -> list[TaskState]:
    """Attempts at tasks: those that run, then those that wait, then the ended ones."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return _query.TASKS.records(cluster, filters, limit, detail)


def list_actors(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = DEFAULT_LIMIT,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    detail: bool = False,
    raise_on_missing_output: bool = True,
) -> list[ActorState]:
    """Actors: the live ones first, and then the newest first."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return _query.ACTORS.records(cluster, filters, limit, detail)


def list_nodes(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = DEFAULT_LIMIT,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    detail: bool = False,
    raise_on_missing_output: bool = True,
) -> list[NodeState]:
    """Nodes: the live ones first."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return _query.NODES.records(cluster, filters, limit, detail)


def list_objects(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = DEFAULT_LIMIT,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    detail: bool = False,
    raise_on_missing_output: bool = True,
) -> list[ObjectState]:
    """A record for each object and process that holds it, the largest object first."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return _query.OBJECTS.records(cluster, filters, limit, detail)


def list_placement_groups(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = DEFAULT_LIMIT,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    detail: bool = False,
    raise_on_missing_output: bool = True,
) -> list[PlacementGroupState]:
    """Placement groups, the removed ones included."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return _query.GROUPS.records(cluster, filters, limit, detail)


def list_jobs(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = DEFAULT_LIMIT,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    detail: bool = False,
    raise_on_missing_output: bool = True,
) -> list[JobState]:
    """Submitted jobs and other programs, the newest first."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return _query.JOBS.records(cluster, filters, limit, detail)


def list_workers(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = DEFAULT_LIMIT,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    detail: bool = False,
    raise_on_missing_output: bool = True,
) -> list[WorkerState]:
    """Workers and drivers: the live ones first, and then the newest first."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return _query.WORKERS.records(cluster, filters, limit, detail)


def list_cluster_events(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = DEFAULT_LIMIT,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    detail: bool = False,
    raise_on_missing_output: bool = True,
) -> list[ClusterEventState]:
    """What has happened to nodes, workers, actors and jobs. As in Ray, the oldest comes first."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return _query.EVENTS.records(cluster, filters, limit, detail)


def get_actor(
    id: str | BaseID, address: str | None = None, timeout: float = DEFAULT_RPC_TIMEOUT
) -> ActorState | None:
    """The actor with this id, in detail, or None."""
    with read_cluster(address, timeout, must_be_whole=False) as cluster:
        row = find_actor_row(cluster, _hex(id))
    return _query.ACTORS.record(row) if row else None


def get_node(
    id: str | BaseID, address: str | None = None, timeout: float = DEFAULT_RPC_TIMEOUT
) -> NodeState | None:
    """The node with this id, in detail, or None."""
    with read_cluster(address, timeout, must_be_whole=False) as cluster:
        return _query.NODES.find(cluster, "node_id", _hex(id))


def get_placement_group(
    id: str | BaseID, address: str | None = None, timeout: float = DEFAULT_RPC_TIMEOUT
) -> PlacementGroupState | None:
    """The placement group with this id, in detail, or None."""
    with read_cluster(address, timeout, must_be_whole=False) as cluster:
        return _query.GROUPS.find(cluster, "placement_group_id", _hex(id))


def get_worker(
    id: str | BaseID, address: str | None = None, timeout: float = DEFAULT_RPC_TIMEOUT
) -> WorkerState | None:
    """The worker with this id, in detail, or None."""
    with read_cluster(address, timeout, must_be_whole=False) as cluster:
        return _query.WORKERS.find(cluster, "worker_id", _hex(id))


def get_task(
    id: str | BaseID | ObjectRef[Any],
    address: str | None = None,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    _explain: bool = False,  # Ray Data passes it. On Ray it prints how a slow query is going.
) -> TaskState | list[TaskState] | None:
    """A task in detail, or None. As in Ray, one that was retried gives its attempts, last first."""
    task = parse_task_id(_hex(id))
    with read_cluster(address, timeout, must_be_whole=False) as cluster:
        records = [_query.TASKS.record(row) for row in task_rows(cluster, task)]
    records.sort(key=lambda record: -record.attempt_number)
    return records if len(records) > 1 else next(iter(records), None)


def get_objects(
    id: str | ObjectRef[Any], address: str | None = None, timeout: float = DEFAULT_RPC_TIMEOUT
) -> list[ObjectState]:
    """A record for each process that holds the object."""
    with read_cluster(address, timeout, must_be_whole=False) as cluster:
        rows = _query.OBJECTS.select(cluster, [("object_id", "=", _hex(id))])
        return [_query.OBJECTS.record(row) for row in rows]


def get_job(
    id: str | BaseID, address: str | None = None, timeout: float = DEFAULT_RPC_TIMEOUT
) -> JobState | None:
    """The job with this job id or submission id, or None."""
    with read_cluster(address, timeout, must_be_whole=False) as cluster:
        jobs = [_query.JOBS.record(row) for row in _query.JOBS.select(cluster, None)]
    return next((job for job in jobs if _hex(id) in (job.job_id, job.submission_id)), None)


def summarize_tasks(
    address: str | None = None,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    raise_on_missing_output: bool = True,
) -> dict[str, Any]:
    """Counts of attempts by name and state, under the key "cluster"."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return {"cluster": _query.summarize(cluster, "tasks")}


def summarize_actors(
    address: str | None = None,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    raise_on_missing_output: bool = True,
) -> dict[str, Any]:
    """Counts of actors by class and state, under the key "cluster"."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return {"cluster": _query.summarize(cluster, "actors")}


def summarize_objects(
    address: str | None = None,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    raise_on_missing_output: bool = True,
) -> dict[str, Any]:
    """Counts and sizes of objects, under the key "cluster"."""
    with read_cluster(address, timeout, raise_on_missing_output) as cluster:
        return {"cluster": _query.summarize(cluster, "objects")}


def _hex(id: object) -> str:
    if isinstance(id, BaseID | ObjectRef):
        return id.hex()
    if not isinstance(id, str):
        raise TypeError(f"An id is a string of hex digits, not {id!r:.100}")
    return id
