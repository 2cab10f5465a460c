"""The records that `util.state` returns. Details are None unless they are asked for."""

import dataclasses
from typing import Any, dataclass_transform

from shoal.job_submission import DriverInfo, JobErrorType, JobStatus, JobType

__all__ = [
    "DEFAULT_LIMIT",
    "RAY_MAX_LIMIT_FROM_API_SERVER",
    "DEFAULT_RPC_TIMEOUT",
    "ActorState",
    "ClusterEventState",
    "JobState",
    "NodeState",
    "ObjectState",
    "PlacementGroupState",
    "StateSchema",
    "TaskState",
    "WorkerState",
]

DEFAULT_LIMIT = 100
RAY_MAX_LIMIT_FROM_API_SERVER = 10_000  # The largest `limit` in Ray. Shoal takes any.
DEFAULT_RPC_TIMEOUT = 30


def _detail(filterable: bool = False) -> Any:
    return dataclasses.field(default=None, metadata={"detail": True, "filterable": filterable})


def _unfilterable() -> Any:
    return dataclasses.field(default=None, metadata={"filterable": False})


@dataclass_transform()
@dataclasses.dataclass
class StateSchema:
    """A record whose fields can be read as attributes or as keys."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls)

    @classmethod
    def list_columns(cls, detail: bool = True) -> list[str]:
        return [f.name for f in dataclasses.fields(cls) if detail or not f.metadata.get("detail")]

    @classmethod
    def columns(cls) -> set[str]:
        return set(cls.list_columns())

    @classmethod
    def base_columns(cls) -> set[str]:
        return set(cls.list_columns(detail=False))

    @classmethod
    def filterable_columns(cls) -> set[str]:
        return {f.name for f in dataclasses.fields(cls) if f.metadata.get("filterable", True)}

    def asdict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key, default)

    def __getitem__(self, key: str) -> Any:
        if key not in vars(self):
            raise KeyError(key)
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)


class ClusterEventState(StateSchema):
    """Something that has happened in the cluster. The fields after `custom_fields` are Shoal's."""

    severity: str
    time: str = _unfilterable()
    source_type: str = ""
    message: str = _unfilterable()
    event_id: str = ""
    custom_fields: dict[str, str] | None = _detail()
    timestamp: float | None = _detail()
    kind: str | None = _detail(filterable=True)
    node_id: str | None = _detail(filterable=True)
    job_id: str | None = _detail(filterable=True)
    submission_id: str | None = _detail(filterable=True)
    actor_id: str | None = _detail(filterable=True)
    task_id: str | None = _detail(filterable=True)
    placement_group_id: str | None = _detail(filterable=True)
    pid: str | None = _detail(filterable=True)
    account: str | None = _detail(filterable=True)
    user: str | None = _detail(filterable=True)


class TaskState(StateSchema):
    """One attempt at a task, an actor call or an actor's constructor."""

    task_id: str
    attempt_number: int
    name: str
    state: str
    job_id: str
    actor_id: str | None
    type: str
    func_or_class_name: str
    parent_task_id: str
    node_id: str | None
    worker_id: str | None
    worker_pid: int | None
    error_type: str | None
    language: str | None = _detail(filterable=True)
    required_resources: dict[str, float] | None = _detail()
    runtime_env_info: dict[str, Any] | None = _detail()
    placement_group_id: str | None = _detail(filterable=True)
    events: list[dict[str, Any]] | None = _detail()
    start_time_ms: int | None = _detail()
    end_time_ms: int | None = _detail()
    error_message: str | None = _detail()
    label_selector: dict[str, str] | None = _detail()
    fallback_strategy: dict[str, Any] | None = _detail()
    # Ray lacks these fields.
    outcome: str | None = _detail(filterable=True)  # It tells a retried attempt from a failure.
    exception_type: str | None = _detail(filterable=True)
    error_summary: str | None = _detail()
    duration_s: float | None = _detail()
    is_estimate: bool | None = _detail()  # Its worker has not said if and when it began.
    is_internal: bool | None = _detail(filterable=True)
    is_debugger_paused: bool | None = _detail(filterable=True)
    # Ray has these fields too. Here they are always None.
    creation_time_ms: None = _detail()
    profiling_data: None = _detail()
    task_log_info: None = _detail()
    call_site: None = _detail()


class ActorState(StateSchema):
    """An actor, alive or dead."""

    actor_id: str
    class_name: str
    state: str
    job_id: str
    name: str
    node_id: str | None
    pid: int
    ray_namespace: str
    serialized_runtime_env: str | None = _detail()
    required_resources: dict[str, float] | None = _detail()
    death_cause: dict[str, Any] | None = _detail()
    is_detached: bool | None = _detail(filterable=True)
    placement_group_id: str | None = _detail(filterable=True)
    num_restarts: int | None = _detail()
    label_selector: dict[str, str] | None = _detail()
    fallback_strategy: dict[str, Any] | None = _detail()
    start_time_ms: int | None = _detail()
    end_time_ms: int | None = _detail()
    # Ray lacks these fields.
    death_summary: str | None = _detail()
    is_internal: bool | None = _detail(filterable=True)
    # Ray has these fields too. Here they are always None.
    repr_name: None = _detail()
    call_site: None = _detail()
    num_restarts_due_to_lineage_reconstruction: None = _detail()
    num_restarts_due_to_node_preemption: None = _detail()


class NodeState(StateSchema):
    """A node, alive or dead."""

    node_id: str
    node_ip: str
    is_head_node: bool
    state: str
    node_name: str
    version: str | None
    state_message: str | None = _unfilterable()
    resources_total: dict[str, float] = _unfilterable()
    labels: dict[str, str] = _unfilterable()
    start_time_ms: int | None = _detail()
    end_time_ms: int | None = _detail()


class PlacementGroupState(StateSchema):
    """A placement group."""

    placement_group_id: str
    name: str
    creator_job_id: str
    state: str
    bundles: list[dict[str, Any]] | None = _detail()
    is_detached: bool | None = _detail(filterable=True)
    strategy: str | None = _detail(filterable=True)
    stats: dict[str, Any] | None = _detail()  # Only its "scheduling_state".
    # Ray has these fields too. Here they are always None.
    topology_strategy: None = _detail()
    topology_assignments: None = _detail()


class ObjectState(StateSchema):
    """One process's hold on an object. The size is -1 while it is unknown."""

    object_id: str
    object_size: int
    task_status: str
    attempt_number: int
    reference_type: str
    call_site: str
    type: str
    pid: int
    ip: str


class WorkerState(StateSchema):
    """A worker or a driver, alive or ended."""

    worker_id: str
    is_alive: bool
    worker_type: str
    exit_type: str | None
    node_id: str | None
    ip: str
    pid: int
    exit_detail: str | None = _detail()
    start_time_ms: int | None = _detail()
    end_time_ms: int | None = _detail()
    num_paused_threads: int | None = _detail(filterable=True)


class JobState(StateSchema):
    """A submitted job, or a program that connected by itself. All its fields are always set."""

    job_id: str | None
    submission_id: str | None
    type: JobType
    status: JobStatus
    entrypoint: str
    message: str | None = _unfilterable()
    error_type: JobErrorType | None = _unfilterable()
    driver_info: DriverInfo | None = _unfilterable()
    start_time: int | None = _unfilterable()
    end_time: int | None = _unfilterable()
    metadata: dict[str, str] | None = _unfilterable()
    runtime_env: dict[str, Any] | None = _unfilterable()
    driver_agent_http_address: None = _unfilterable()
    driver_node_id: str | None = _unfilterable()
    driver_exit_code: int | None = _unfilterable()
    weight: float = _unfilterable()
    quota: dict[str, float] | None = _unfilterable()
