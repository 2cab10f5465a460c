"""Lists this process's pending tasks and its objects, for a state query.

Nothing keeps a list of the objects, since every task would pay for that. The garbage collector
finds them instead, because each instance refers to its class.
"""

import gc
import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

from shoal._core.ids import NIL_OBJECT, NO_ACTOR, TaskId, owner_of, task_number_of
from shoal._core.owner.actor_connection import ActorConnection
from shoal._core.owner.owner import Owner
from shoal._core.owner.queues import HeldLease
from shoal._core.owner.records import ObjectRecord, PackedValue, Value, inline_size
from shoal._core.owner.tasks import Task, pending_task_of
from shoal._core.protocol.messages import (
    HISTORY_LIMIT,
    BlobLocation,
    ObjectInfo,
    PendingTask,
    ProcessReport,
    TaskKind,
    pending_state,
)
from shoal._runtime.client.holders import ActorHolder, ActorTarget, ObjectHolder, StreamHolder

MOST_OBJECTS = 50_000  # Beyond this, those in the object store are preferred.
_MOST_NAMED = 8  # Of the variables, and of the containers, that hold one object.
_LARGEST_SEARCHED_CONTAINER = 100_000


def add_tasks(report: ProcessReport, owner: Owner, only: TaskId) -> None:
    """Lists the one task `only` or, if that is empty, all of them."""
    pending = owner.tasks.pending
    if only:
        number = task_number_of(only)
        is_own = owner_of(only) == owner.references.origin.process_id
        tasks = [pending[number]] if is_own and number in pending else []
    else:
        tasks = list(itertools.islice(pending.values(), HISTORY_LIMIT))
        report.omitted_tasks = len(pending) - len(tasks)
    kinds: dict[TaskKind, int] = {}
    report.pending = []
    for task in tasks:
        if task.spec.is_recorded:
            kind = kinds.setdefault(task.spec.kind or task.spec.make_kind(), len(kinds))
            report.pending.append(_describe_task(task, kind))
    report.kinds = list(kinds)


def add_task_counts(report: ProcessReport, owner: Owner) -> None:
    """Counts the pending tasks by kind, and lists only those that a worker may have begun."""
    counts: Counter[TaskKind] = Counter()
    for spec, count in Counter(map(attrgetter("spec"), owner.tasks.pending.values())).items():
        if spec.is_recorded:
            counts[spec.kind or spec.make_kind()] += count
    positions = {kind: position for position, kind in enumerate(counts)}
    sent = owner.leases.running()
    for connection in owner.actor_connections.by_actor.values():
        most = 1 if connection.is_ordered else HISTORY_LIMIT
        sent += itertools.islice(connection.in_flight.values(), most)
    report.kinds, report.pending_by_kind = list(counts), list(counts.values())
    report.pending = [
        _describe_task(task, positions[task.spec.kind])
        for task in sent
        if task.spec.is_recorded and task.spec.kind in positions
    ]


def _describe_task(task: Task, kind: int) -> PendingTask:
    sent_to = task.sent_to
    worker = ""
    is_first = False
    if isinstance(sent_to, HeldLease | ActorConnection):
        worker = sent_to.worker
        is_first = next(iter(sent_to.in_flight), None) == task.number
    return PendingTask(
        number=task.number,
        kind=kind,
        actor_id=task.route.actor_id,
        attempt=task.attempts,
        parent=task.parent_id,
        lacks_arguments=task.missing_inputs > 0,
        worker=worker,
        is_first=is_first,
        is_for_concurrent_actor=isinstance(sent_to, ActorConnection) and not sent_to.is_ordered,
    )


def add_objects(report: ProcessReport, owner: Owner) -> None:
    """Lists the objects, each with what keeps it alive."""
    holder_types = _holder_types()
    found = gc.get_referrers(ObjectRecord, *holder_types)
    records = [each for each in found if _is_record_of(owner, each)]
    if len(records) > MOST_OBJECTS:
        records.sort(key=lambda record: _blob_of(record.value) is None)
        report.omitted_objects = len(records) - MOST_OBJECTS
        del records[MOST_OBJECTS:]
    described: dict[ObjectRecord | None, ObjectInfo] = {
        record: _describe_record(record) for record in records
    }
    discarded = ObjectInfo(NIL_OBJECT, "")  # Takes what is said of objects that are not listed.

    def info_of(record: ObjectRecord | None) -> ObjectInfo:
        return described.get(record, discarded)

    for holder in found:
        if type(holder) in holder_types:
            info = info_of(_record_held_by(holder))
            info.handles += 1
            info.actor_id = getattr(holder, "actor_id", NO_ACTOR)
    for name, held in _script_variables():
        _add_name(info_of(held).variables, name)
    for task in owner.tasks.pending.values():
        for record in _needed_by(task):
            counts = info_of(record).tasks
            counts[task.spec.name] = counts.get(task.spec.name, 0) + 1
    for record in records:
        for inner in _within(record.value):
            _add_name(info_of(inner).containers, record.object_id)
    for borrower, record in owner.references.borrowed_by_others():
        info_of(record).borrowers.append(borrower)
    # A lost object has a second record with the same id and no value. The one with a size wins.
    by_size = sorted(described.values(), key=lambda info: info.size)
    report.objects = list({info.object_id: info for info in by_size}.values())


def inline_bytes(owner: Owner) -> int:
    """The size of all the values that lie in this process's own memory."""
    found = gc.get_referrers(ObjectRecord)
    return sum(inline_size(each.value) for each in found if _is_record_of(owner, each))


def _is_record_of(owner: Owner, candidate: object) -> bool:
    return (
        type(candidate) is ObjectRecord
        and hasattr(candidate, "release_message")  # Another thread may still be initializing it.
        and candidate.origin.references is owner.references
    )


def _describe_record(record: ObjectRecord) -> ObjectInfo:
    info = ObjectInfo(record.object_id, record.origin.address)
    value = record.value
    if value is not None:
        data = value.data if isinstance(value, PackedValue) else value
        has_failed = isinstance(value, PackedValue) and value.failure
        info.size = data.size if isinstance(data, BlobLocation) else len(data)
        info.stored = _blob_of(value)
        info.status = "FAILED" if has_failed else "FINISHED"
    elif (task := pending_task_of(record)) is not None:
        info.maker = task.spec.name
        info.attempt = task.attempts
        info.status = pending_state(task.missing_inputs > 0, task.sent_to is not None)
    return info


def _blob_of(value: Value | None) -> BlobLocation | None:
    if isinstance(value, PackedValue) and isinstance(value.data, BlobLocation):
        return value.data
    return None


def _within(value: Value | None) -> list[ObjectRecord]:
    return value.contained if isinstance(value, PackedValue) else []


def _needed_by(task: Task) -> Iterable[ObjectRecord]:
    if task.inputs is None and task.keeps_alive is None:
        return _within(task.arguments)
    needed = set(_within(task.arguments))
    needed.update(record for _, record in task.inputs or ())
    if task.keeps_alive is not None:
        needed.add(task.keeps_alive)
    return needed


def _holder_types() -> list[type]:
    """The classes that the API has derived, for references, generators and handles."""
    bases = (ObjectHolder, StreamHolder, ActorTarget)
    return [kind for base in bases for kind in base.__subclasses__()]


def _record_held_by(holder: ObjectHolder | ActorTarget) -> ObjectRecord | None:
    try:
        return holder.keepalive if isinstance(holder, ActorTarget) else holder._record
    except AttributeError:  # Another thread is still initializing it.
        return None


def _script_variables() -> Iterator[tuple[str, ObjectRecord | None]]:
    """The globals of `__main__` that hold an object, directly or in a container.

    It does not look into subclasses of the built-in containers, so no code of the program's runs.
    """
    for name, value in getattr(sys.modules.get("__main__"), "__dict__", {}).copy().items():
        kind = type(value)
        members = [value]
        if kind is list or kind is tuple or kind is set or kind is dict:
            if len(value) > _LARGEST_SEARCHED_CONTAINER:
                continue
            members = [*value, *value.values()] if kind is dict else list(value)
            name = f"{name}[...]"
        for member in members:
            if issubclass(type(member), ActorHolder):
                yield name, member._shoal_target.keepalive
            elif issubclass(type(member), ObjectHolder):
                yield name, member._record


def _add_name(names: list[Any], name: object) -> None:
    if len(names) < _MOST_NAMED and name not in names:
        names.append(name)
