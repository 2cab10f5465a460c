"""The layout of every id: how each is built, and how it is taken apart.

    job id       4 random bytes
    process id   12 random bytes, job id
    actor id     12 random bytes, job id
    group id     14 random bytes, job id
    task id      the submitter's counter (8 bytes), the submitter's process id
    object id    task id, index among the task's results (4 bytes)
    blob key     the writer's process id, its counter (8 bytes)

So an id says which job it belongs to, and that of a task or an object names its owner. The types
exist only for the type checker: in memory and on the wire an id is plain bytes, or hex digits for a
job or a group. Programs see Ray's classes instead (`TaskID` and so on, in
`protocol/public_ids.py`).
"""

import os
from collections.abc import Callable
from typing import NewType

JobId = NewType("JobId", str)
GroupId = NewType("GroupId", str)
ProcessId = NewType("ProcessId", bytes)
ActorId = NewType("ActorId", bytes)
TaskId = NewType("TaskId", bytes)
ObjectId = NewType("ObjectId", bytes)

RandomBytes = Callable[[int], bytes]
"""Gives so many random bytes. The simulator passes a seeded source."""

_COUNTER_SIZE = 8
_INDEX_SIZE = 4
_SHORT_ID_DIGITS = 12

JOB_ID_SIZE = 4
PROCESS_ID_SIZE = 16
ACTOR_ID_SIZE = PROCESS_ID_SIZE
GROUP_ID_SIZE = 18
TASK_ID_SIZE = _COUNTER_SIZE + PROCESS_ID_SIZE
OBJECT_ID_SIZE = TASK_ID_SIZE + _INDEX_SIZE
NODE_ID_SIZE = 28
WORKER_ID_SIZE = 28

NO_ACTOR = ActorId(b"")
NO_TASK = TaskId(b"")
NIL_OBJECT = ObjectId(b"\xff" * OBJECT_ID_SIZE)


# Jobs, and what ends with a job's id


def new_job_id(random_bytes: RandomBytes = os.urandom) -> JobId:
    return JobId(random_bytes(JOB_ID_SIZE).hex())


def job_id_for_submission(key: str) -> JobId:
    """The job of a submission's supervisors, from the random hex digits that are its key."""
    return JobId(key[: 2 * JOB_ID_SIZE])


def new_process_id(job_id: JobId, random_bytes: RandomBytes = os.urandom) -> ProcessId:
    return ProcessId(random_bytes(PROCESS_ID_SIZE - JOB_ID_SIZE) + bytes.fromhex(job_id))


def new_actor_id(job_id: JobId) -> ActorId:
    return ActorId(os.urandom(ACTOR_ID_SIZE - JOB_ID_SIZE) + bytes.fromhex(job_id))


def numbered_group_id(number: int, job_id: JobId) -> GroupId:
    """For a state machine, which has no source of random bytes."""
    return GroupId(number.to_bytes(GROUP_ID_SIZE - JOB_ID_SIZE).hex() + job_id)


def new_group_id(job_id: JobId) -> GroupId:
    return GroupId(os.urandom(GROUP_ID_SIZE - JOB_ID_SIZE).hex() + job_id)


def job_of(binary_id: ProcessId | ActorId | TaskId) -> JobId:
    return JobId(binary_id[-JOB_ID_SIZE:].hex())


def job_of_hex(hex_id: str) -> JobId:
    """The job of a group, or of a process, actor or task whose id is in hex."""
    return JobId(hex_id[-2 * JOB_ID_SIZE :])


# Tasks and objects


def make_task_id(number: int, owner: ProcessId) -> TaskId:
    return TaskId(number.to_bytes(_COUNTER_SIZE) + owner)


def creation_task_id(actor_id: ActorId) -> TaskId:
    """The task that stands for an actor's constructor. The actor counts as its owner."""
    return TaskId(actor_id.rjust(TASK_ID_SIZE, b"\xff"))


def driver_task_id(job_id: JobId) -> TaskId:
    """The parent of the tasks that a job's driver submits."""
    return TaskId(bytes.fromhex(job_id).rjust(TASK_ID_SIZE, b"\xff"))


def make_object_id(number: int, owner: ProcessId, index: int) -> ObjectId:
    return ObjectId(number.to_bytes(_COUNTER_SIZE) + owner + index.to_bytes(_INDEX_SIZE))


def first_result_of(task_id: TaskId) -> ObjectId:
    return ObjectId(task_id + bytes(_INDEX_SIZE))


def task_of(object_id: ObjectId) -> TaskId:
    return TaskId(object_id[:TASK_ID_SIZE])


def task_number_of(binary_id: TaskId | ObjectId) -> int:
    return int.from_bytes(binary_id[:_COUNTER_SIZE])


def owner_of(binary_id: TaskId | ObjectId) -> ProcessId:
    return ProcessId(binary_id[_COUNTER_SIZE:TASK_ID_SIZE])


def index_of(object_id: ObjectId) -> int:
    return int.from_bytes(object_id[TASK_ID_SIZE:])


# Blobs


def make_blob_key(writer: ProcessId, number: int) -> bytes:
    """Names a blob in a node's store, or a pin on one."""
    return writer + number.to_bytes(_COUNTER_SIZE)


def placeholder_object_id(blob_key: bytes) -> ObjectId:
    """What a list of objects calls a blob that belongs to no known object."""
    return ObjectId(blob_key.ljust(OBJECT_ID_SIZE, b"\0"))


# Ids as people see them


def worker_id_of(process_name: str) -> str:
    """A process id in hex, padded to the length of Ray's worker ids."""
    return process_name.ljust(2 * WORKER_ID_SIZE, "0")


def short_id(hex_id: str) -> str:
    """Enough of a node's or a process's id to tell it from the others."""
    return hex_id[:_SHORT_ID_DIGITS]
