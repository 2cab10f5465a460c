"""`explain`: finds what the user named in a snapshot of the cluster, and says why it waits."""

import re
from typing import Any, overload

from shoal._api.lifecycle import existing_client
from shoal._api.objects.generators import ObjectRefGenerator
from shoal._api.objects.refs import ObjectRef
from shoal._api.placement_groups import PlacementGroup
from shoal._api.remote.handles import ActorHandle
from shoal._core.explain.explainer import Explainer
from shoal._core.explain.explanation import Explanation
from shoal._core.ids import OBJECT_ID_SIZE, TASK_ID_SIZE, ObjectId, TaskId, first_result_of, task_of
from shoal._core.protocol.messages import GroupState, TaskInfo, TaskStage
from shoal._core.query.collector import every_owner
from shoal._core.query.snapshot import ClusterSnapshot, Subject
from shoal._core.scheduling.phrases import unseen_work
from shoal._runtime.client.client import Client
from shoal._runtime.logs import logger

_SHORTEST_PREFIX = 4


@overload
def explain(subject: None = None) -> list[Explanation]: ...
@overload
def explain(
    subject: ObjectRef[Any] | ObjectRefGenerator[Any] | ActorHandle[Any] | PlacementGroup | str,
) -> Explanation: ...
def explain(subject: Any = None) -> Explanation | list[Explanation]:
    """Why a task, an actor, a placement group or a job waits, or why it runs where it does.

    It takes a reference, a handle, a group, or the id or name of one. Given nothing, it explains
    all that waits in the cluster, with one entry for each kind of work and reason.
    """
    if subject is None:
        explanations, silent = explain_all()
        if silent and not explanations:  # Otherwise each of them says so.
            logger.warning(unseen_work(silent))
        return explanations
    client = existing_client()
    found: Subject | None
    if isinstance(subject, ObjectRef | ObjectRefGenerator):
        snapshot, found = _find_task(client, subject)
    elif isinstance(subject, ActorHandle):
        target = subject._shoal_target
        snapshot = target.client().snapshot(actors=[target.actor_id.hex()])
        found = snapshot.actors.get(target.actor_id)
    elif isinstance(subject, PlacementGroup):
        snapshot = client.snapshot()
        found = snapshot.groups.get(subject.id.hex())
    elif isinstance(subject, str):
        snapshot, found = _find_by_text(client, subject.strip())
    else:
        raise TypeError(
            "explain() takes an ObjectRef, an actor's handle, a placement group, or the id of one; "
            f"not {subject!r:.100}"
        )
    if found is None and snapshot.silent:
        raise TimeoutError(
            f"The processes that know of {subject!r:.100} did not answer. Try again."
        )
    if found is None:
        raise ValueError(
            f"The cluster knows of no job, actor, group or unfinished task {subject!r:.100}."
        )
    return Explainer(snapshot).explain(found)


def explain_all() -> tuple[list[Explanation], int]:
    """All that is known to wait, and the number of processes that did not answer."""
    snapshot = existing_client().snapshot(backlogs=every_owner)
    return Explainer(snapshot).explain_all(), len(snapshot.silent)


def _find_task(
    client: Client, ref: ObjectRef[Any] | ObjectRefGenerator[Any]
) -> tuple[ClusterSnapshot, Subject | None]:
    record = ref._record
    client.check_owner(record)
    object_id = record.publish()
    owner = record.origin.address
    snapshot = client.snapshot(objects=[(object_id, owner)])
    task = snapshot.tasks.get(task_of(object_id))
    if task is None and not snapshot.silent:  # Its owner is dead.
        task = TaskInfo(task_of(object_id), owner, TaskStage.FAILED)
    is_ready = isinstance(ref, ObjectRef) and record.value is not None
    if is_ready and task and task.stage < TaskStage.FINISHED:
        task.stage = TaskStage.FINISHED  # An item of a generator that is still running.
    return snapshot, task


def _find_by_text(client: Client, text: str) -> tuple[ClusterSnapshot, Subject | None]:
    is_hex = len(text) >= _SHORTEST_PREFIX and re.fullmatch("[0-9a-f]+", text)
    if is_hex and len(text) in (2 * TASK_ID_SIZE, 2 * OBJECT_ID_SIZE):
        binary = bytes.fromhex(text)
        is_task = len(binary) == TASK_ID_SIZE
        object_id = first_result_of(TaskId(binary)) if is_task else ObjectId(binary)
        snapshot = client.snapshot(objects=[(object_id, "")])
        task = snapshot.tasks.get(task_of(object_id))
        is_known = task is not None and (task.group or task.stage is not TaskStage.UNKNOWN)
        return snapshot, task if is_known else None
    snapshot = client.snapshot(actors=[text] if text else [])
    if snapshot.named_commands:
        return snapshot, snapshot.named_commands[0]

    def matches(identity: str, name: str) -> bool:
        return bool((name and name == text) or (is_hex and identity.startswith(text)))

    found: list[Subject] = [
        actor for actor in snapshot.actors.values() if matches(actor.actor_id.hex(), actor.name)
    ]
    for group in snapshot.groups.values():
        name = "" if group.state is GroupState.REMOVED else group.spec.name  # It is free again.
        if matches(group.spec.group, name) and not group.spec.is_command:
            found.append(group)
    if len(found) > 1:
        raise ValueError(f"{text!r} could mean {len(found)} things. Give a whole id.")
    return snapshot, found[0] if found else None
