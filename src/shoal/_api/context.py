"""`get_runtime_context`: what code can learn about where it is running."""

import json
import os
from typing import Any

from shoal._api.lifecycle import SCRIPT_MODE, WORKER_MODE, require_client
from shoal._api.options.runtime_env import RuntimeEnv
from shoal._api.remote.handles import ActorHandle, make_handle
from shoal._core.protocol.messages import ActorInfo, Assignment
from shoal._core.protocol.public_ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID
from shoal._core.scheduling.accelerators import NUMBERED_ACCELERATORS
from shoal._core.scheduling.resources import GPU, to_floats
from shoal._runtime.client import current
from shoal._runtime.client.client import Client

_ACCELERATORS = (
    GPU,
    *NUMBERED_ACCELERATORS,
    "HPU",
    "NPU",
    "MLU",
    "RBLN",
    "MBLT",
    "FURIOSA",
    "TTNPU",
)


class ThisProcess:
    """Stands in for Ray's `global_worker`, with the parts that libraries use."""

    @property
    def connected(self) -> bool:
        return current.client is not None

    @property
    def mode(self) -> int | None:
        if current.client is None:
            return None
        return SCRIPT_MODE if current.client.worker is None else WORKER_MODE

    @property
    def node_ip_address(self) -> str:
        return require_client().site.ip


class RuntimeContext:
    """Describes the code that calls its methods, whichever thread or task made the object."""

    @property
    def _client(self) -> Client:
        return require_client()

    @property
    def _actor(self) -> ActorInfo | None:
        worker = self._client.worker
        return worker.info if worker else None

    @property
    def _assignment(self) -> Assignment | None:
        worker = self._client.worker
        return worker.assignment if worker else None

    @property
    def worker(self) -> ThisProcess:
        return ThisProcess()

    def get_job_id(self) -> str:
        return self._client.job.job_id

    def get_node_id(self) -> str:
        return self._client.node_id

    def get_worker_id(self) -> str:
        return self._client.worker_id

    def get_task_id(self) -> str | None:
        task_id = self._client.current_task_id()
        return task_id.hex() if task_id else None

    def get_task_name(self) -> str | None:
        return self._client.current_call_name()

    def get_task_function_name(self) -> str | None:
        worker, call = self._client.worker, self._client.current_call()
        return worker.qualified_name(call) if worker and call else None

    def get_actor_id(self) -> str | None:
        return self._actor.actor_id.hex() if self._actor else None

    def get_actor_name(self) -> str | None:
        return self._actor.name if self._actor else None

    def get_placement_group_id(self) -> str | None:
        membership = self._assignment.request.membership if self._assignment else None
        return membership.group if membership else None

    def get_assigned_resources(self) -> dict[str, float]:
        if self._assignment is None:
            raise AssertionError(
                "get_assigned_resources() is only available when the process is a worker"
            )
        return to_floats(self._assignment.request.shape)

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        worker = self._client.worker
        ids = worker.device_ids if worker else {}
        return {name: [str(each) for each in ids.get(name, ())] for name in _ACCELERATORS}

    get_resource_ids = get_accelerator_ids

    def get_node_labels(self) -> dict[str, str]:
        return self._client.node_labels()

    def get_runtime_env_string(self) -> str:
        return self._client.inherited.environment or "{}"

    def get_session_name(self) -> str:
        return f"session_{self._client.site.cluster_id}"

    def get_temp_dir(self) -> str:
        return os.path.dirname(self._client.site.folder)

    def is_canceled(self) -> bool:
        """Whether the running call has been cancelled. A plain actor's method must poll this."""
        call = self._client.current_call()
        if call is None:
            raise RuntimeError(
                "is_canceled() can be called only inside a task or an actor's method"
            )
        return call.cancelled

    def get(self) -> dict[str, Any]:
        ids = {"job_id": self.job_id, "node_id": self.node_id, "namespace": self.namespace}
        optional = {"task_id": self.task_id, "actor_id": self.actor_id}
        return ids | {key: value for key, value in optional.items() if value is not None}

    @property
    def job_id(self) -> JobID:
        return JobID.from_hex(self.get_job_id())

    @property
    def node_id(self) -> NodeID:
        return NodeID.from_hex(self.get_node_id())

    @property
    def task_id(self) -> TaskID | None:
        text = self.get_task_id()
        return TaskID.from_hex(text) if text else None

    @property
    def actor_id(self) -> ActorID | None:
        return ActorID(self._actor.actor_id) if self._actor else None

    @property
    def current_placement_group_id(self) -> PlacementGroupID:
        text = self.get_placement_group_id()
        return PlacementGroupID.from_hex(text) if text else PlacementGroupID.nil()

    @property
    def namespace(self) -> str:
        return self._client.job.namespace

    @property
    def gcs_address(self) -> str:
        return self._client.site.cluster_address

    @property
    def runtime_env(self) -> RuntimeEnv:
        environment = RuntimeEnv()
        environment.update(json.loads(self.get_runtime_env_string()))
        return environment

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return self._client.inherited.membership is not None

    @property
    def was_current_actor_reconstructed(self) -> bool:
        worker = self._client.worker
        if worker is None or worker.info is None:
            raise AssertionError("was_current_actor_reconstructed is only for use inside an actor")
        return worker.restarts > 0

    @property
    def current_actor(self) -> ActorHandle[Any]:
        """A handle to the calling actor. It does not keep the actor alive."""
        worker = self._client.worker
        if worker is None or worker.info is None:
            raise RuntimeError("current_actor is only available in an actor")
        return make_handle(worker.info.actor_id, worker.creator, worker.interface)


def get_runtime_context() -> RuntimeContext:
    require_client()
    return RuntimeContext()


def get_gpu_ids() -> list[int] | list[str]:
    """The caller's GPUs: numbers, or entries of a preset CUDA_VISIBLE_DEVICES."""
    worker = require_client().worker
    return worker.device_ids.get(GPU, []).copy() if worker is not None else []
