"""Objects as rows: one for each reference, as in Ray, or one for each object with its holders."""

from collections.abc import Iterator
from typing import NamedTuple

from shoal._core.ids import TaskId, owner_of, placeholder_object_id, task_number_of, task_of
from shoal._core.protocol.addresses import AGENT, name_of, node_key_from_id, node_key_of
from shoal._core.protocol.messages import BlobRecord, ObjectInfo, StatePart, StateQuery
from shoal._core.scheduling import phrases
from shoal._state.fields import worker_id
from shoal._state.reader import Row, StateReader

_NO_PROCESS: Row = {
    "reference_type": "UNKNOWN_STATUS",
    **dict.fromkeys(("pid", "node_id", "worker_id", "actor_id", "task_id", "job_id")),
    "inside": None,
    "argument_of": None,
}
_HELD_BY_RUNTIME = _NO_PROCESS | {
    "process": "the runtime",
    "reason": "a task's argument or function, a generator's item, or an input of a lost result",
}
_HOLDER_UNKNOWN = _NO_PROCESS | {
    "process": "unknown",
    "reason": "none of the processes that answered holds it",
}


class _Hold(NamedTuple):
    """One way in which a process keeps an object alive."""

    process: str
    reference_type: str  # Ray's name for it.
    reason: str
    inside: str | None = None  # The id of the object that contains it.
    argument_of: str | None = None  # The name of the tasks that take it.


class _Object:
    """What all the processes and nodes have reported of one object."""

    def __init__(self, info: ObjectInfo) -> None:
        self.info = info  # Its owner's report, if the owner has made one.
        self.by_process: dict[str, ObjectInfo] = {}
        self.copies: dict[str, BlobRecord] = {}  # By node id.

    def holds(self) -> Iterator[_Hold]:
        """For each process, they come in the order in which Ray ranks them."""
        for blob in self.copies.values():
            for reader in blob.readers:
                if name_of(reader) != AGENT:
                    reason = "a value that was read from it is still in use"
                    yield _Hold(reader, "PINNED_IN_MEMORY", reason)
        for process, info in self.by_process.items():
            variables = f": {', '.join(info.variables)}" if info.variables else ""
            if info.actor_id:
                reason = f"a handle to actor {info.actor_id.hex()}{variables}"
                yield _Hold(process, "ACTOR_HANDLE", reason)
                continue
            for name, count in info.tasks.items():
                reason = f"an argument of {phrases.counted(count, 'unfinished task')}, {name}"
                yield _Hold(process, "USED_BY_PENDING_TASK", reason, argument_of=name)
            if info.handles:
                reason = phrases.counted(info.handles, "reference") + variables
                yield _Hold(process, "LOCAL_REFERENCE", reason)
            for container in info.containers:
                outer = container.hex()
                yield _Hold(process, "CAPTURED_IN_OBJECT", f"inside object {outer}", outer)
            for borrower in info.borrowers:
                if borrower not in self.by_process:  # It has yet to arrive, or that one is silent.
                    yield _Hold(borrower, "UNKNOWN_STATUS", "it has been sent a reference")


class _Findings(NamedTuple):
    objects: list[_Object]  # The largest first.
    running: dict[str, TaskId]  # By address: the task of each worker that is running just one.


def reference_rows(cluster: StateReader) -> list[Row]:
    """A row for each object and process that holds it, the largest object first."""
    rows = []
    for each in _find_objects(cluster).objects:
        types: dict[str, str] = {}
        for hold in each.holds():
            types.setdefault(hold.process, hold.reference_type)
        for process, reference_type in types.items():
            has_task = each.info.status and reference_type != "ACTOR_HANDLE"
            rows.append(
                {
                    "object_id": each.info.object_id.hex(),
                    "object_size": each.info.size,
                    "task_status": each.info.status if has_task else "NIL",
                    "attempt_number": each.info.attempt + 1,
                    "reference_type": reference_type,
                    "call_site": "disabled",
                    "type": "DRIVER" if name_of(process) in cluster.jobs_by_driver else "WORKER",
                    "pid": cluster.pid_of(process),
                    "ip": cluster.ip_of(process),
                }
            )
    return rows


def memory_rows(cluster: StateReader) -> list[Row]:
    """A row for each object, the largest first. The handles of actors are left out."""
    objects, running = _find_objects(cluster)
    has_all_answers = not (cluster.silent_nodes or cluster.silent_processes)
    numbers = {task_number_of(each.info.object_id) for each in objects}
    task_names = {
        (attempt.owner, attempt.number): attempt.kind.name
        for attempt in cluster.history.newest_first()
        if attempt.number in numbers
    }
    rows = []
    for each in objects:
        info = each.info
        holders = [_holder_row(cluster, hold, running) for hold in each.holds()]
        if info.size == 0 or not (holders or each.copies):
            continue
        made_by = info.maker or task_names.get(
            (owner_of(info.object_id), task_number_of(info.object_id))
        )
        task_id = task_of(info.object_id).hex() if made_by else None
        copies = [_copy_row(cluster, node_id, blob) for node_id, blob in each.copies.items()]
        if (
            not made_by
            and info.owner
            and info.size > 0
            and not cluster.history_gaps.unlisted_attempts
        ):
            made_by = "put"  # The history is complete, and no task in it made the object.
        rows.append(
            {
                "object_id": info.object_id.hex(),
                "size": info.size if info.size >= 0 else None,
                "place": _place(cluster, each, copies),
                "node_ids": [copy["node_id"] for copy in copies if copy["node_id"]],
                "copies": copies,
                "made_by": made_by,
                "task_id": task_id,
                "owner": cluster.title_of(info.owner) if info.owner else None,
                "owner_ids": _process_ids(cluster, info.owner) if info.owner else None,
                "holders": holders or [_HELD_BY_RUNTIME if has_all_answers else _HOLDER_UNKNOWN],
            }
        )
    return rows


def memory_totals(rows: list[Row]) -> Row:
    """Of `memory_rows`. `size` counts each object once, and `taken` every copy, by its place."""
    taken = dict.fromkeys(("store", "disk", "driver", "owner"), 0)
    for row in rows:
        for copy in row["copies"]:
            taken[copy["place"]] += copy["size"]
        if row["place"] == "owner":
            taken["owner"] += row["size"]
    return {"count": len(rows), "size": sum(row["size"] or 0 for row in rows), "taken": taken}


def _copy_row(cluster: StateReader, node_id: str, blob: BlobRecord) -> Row:
    """The node of a driver outside the cluster is in no list, so its id would help nobody."""
    node = cluster.nodes.get(node_key_from_id(node_id))
    if node is not None and node.view.is_guest:
        return {"place": "driver", "node_id": None, "host": node.info.hostname, "size": blob.size}
    place = "disk" if blob.is_spilled else "store"
    return {"place": place, "node_id": node_id, "host": None, "size": blob.size}


def _place(cluster: StateReader, each: _Object, copies: list[Row]) -> str:
    """Where its most readily used copy is, or why it has none."""
    for place in "store", "disk", "driver":
        if any(copy["place"] == place for copy in copies):
            return place
    info, silent = each.info, set(map(node_key_from_id, cluster.silent_nodes))
    if info.stored:  # A node that did not answer may have a copy.
        return "unknown" if silent else "lost"
    if info.size >= 0:
        return "owner"
    is_owner_silent = info.owner in cluster.silent_processes or node_key_of(info.owner) in silent
    return "unknown" if is_owner_silent else "pending"


def _holder_row(cluster: StateReader, hold: _Hold, running: dict[str, TaskId]) -> Row:
    task = running.get(hold.process)
    return {
        "reference_type": hold.reference_type,
        "process": cluster.title_of(hold.process),
        **_process_ids(cluster, hold.process),
        "task_id": task.hex() if task else None,
        "inside": hold.inside,
        "argument_of": hold.argument_of,
        "reason": hold.reason,
    }


def _process_ids(cluster: StateReader, address: str) -> Row:
    name = name_of(address)
    actor, job = cluster.actors_by_worker.get(name), cluster.jobs_by_driver.get(name)
    return {
        "pid": cluster.pid_of(address),
        "node_id": cluster.node_id_of(address),
        "worker_id": worker_id(address),
        "actor_id": actor.info.actor_id.hex() if actor else None,
        "job_id": job.job_id if job else None,  # Only of a driver.
    }


def _find_objects(cluster: StateReader) -> _Findings:
    nodes, processes = cluster.query(StateQuery(StatePart.OBJECTS | StatePart.WORKERS))
    objects: dict[bytes, _Object] = {}
    for process, report in processes.items():
        for info in report.objects:
            each = objects.setdefault(info.object_id, _Object(info))
            each.by_process[process] = info
            if process == info.owner:
                each.info = info
    by_key = {each.info.stored.key: each for each in objects.values() if each.info.stored}
    for node in nodes:
        for blob in node.blobs:
            if blob.key not in by_key:  # Its object is gone, or it never had one.
                info = ObjectInfo(placeholder_object_id(blob.key), owner="", size=blob.size)
                by_key[blob.key] = objects[info.object_id] = _Object(info)
            by_key[blob.key].copies[node.node_id] = blob
    if omitted := sum(report.omitted_objects for report in processes.values()):
        cluster.gaps.append(f"{omitted:,} small objects are left out: there are too many.")
    running = {
        process: report.running[0][0]
        for process, report in processes.items()
        if len(report.running) == 1
    }
    return _Findings(sorted(objects.values(), key=lambda each: -each.info.size), running)
