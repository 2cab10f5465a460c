"""What waits for what, as owners and the control service describe it, and the messages that end
or report such waits. The descriptions travel in the reports of `state_query.py`."""

import enum

from shoal._core.ids import NO_ACTOR, ActorId, ObjectId, TaskId
from shoal._core.protocol.messages.actors import ActorState
from shoal._core.protocol.messages.base import Message, Part, Question
from shoal._core.scheduling.request import JobPolicy, Request

ObjectAndOwner = tuple[ObjectId, str]


class WorkMayBeStuck(Message, tag=131):
    """Tells a driver that some work of its job may never run, so that it looks into why."""


class CollectGarbage(Message, tag=132):
    """Has processes run Python's garbage collector, which may free actors and objects.

    It goes from an agent to the control service, then to every agent, and on to its processes.
    """

    is_work_stuck: bool = False  # And not merely a store nearly full.


class FailWait(Message, tag=135):
    """Has a worker end its long waits for an object, with an error."""

    object_id: ObjectId
    error: bytes


class Placement(Part):
    """How work came to be on its node."""

    agent: str
    asked: str  # The agent that was asked first.
    was_anchored: bool  # Whether that one was chosen for its data, or to spread the work.
    request: Request


class TaskStage(enum.IntEnum):
    """How far a task has come, as its owner sees it."""

    DEPENDENCY = 0  # An argument is not ready.
    QUEUED = 1
    SENT = 2  # To a worker, where it runs or is about to.
    FINISHED = 3
    FAILED = 4
    UNKNOWN = 5


class TaskInfo(Part):
    """A task or an actor call as its owner sees it."""

    task_id: TaskId
    owner: str
    stage: TaskStage
    name: str = ""
    request: Request | None = None  # None for an actor call.
    actor_id: ActorId = NO_ACTOR
    worker: str = ""
    is_first: bool = True  # Among those that its owner has sent to that worker.
    needs: list[ObjectAndOwner] = []  # The objects that it waits for, one of each kind.
    placement: Placement | None = None
    count: int = 1  # In a backlog, one entry stands for all the tasks that are alike.
    group: str = ""  # Set if this is no task, but the `ready()` of that placement group.
    concurrency_group: str = ""
    has_deadline: bool = False  # It fails by itself if it does not start in time.
    is_lost: bool = False  # It has finished, but its result is being made again.


class Stall(Part):
    """A long wait for objects."""

    awaited: list[ObjectAndOwner]
    needs_all: bool  # Otherwise any one of them ends the wait.


class CallStall(Part):
    """A long wait in one call of a concurrent actor."""

    task: TaskId
    caller: str
    stall: Stall
    concurrency_group: str
    blocks_group: bool  # It keeps the event loop of its concurrency group from running.


class WaitQuery(Part):
    """What one process is to describe: the tasks that make these objects, and what they need."""

    objects: list[ObjectId]
    wants_backlog: bool = False


class WaitReport(Part):
    """A process's answer to a `WaitQuery`."""

    job_id: str
    job_policy: JobPolicy
    tasks: list[TaskInfo]  # Those that were asked for, what they wait for, and those that run.
    backlog: list[TaskInfo]
    # The rest is about the calls that a worker is running.
    stall: Stall | None = None  # A wait that holds up the whole worker.
    running: list[tuple[TaskId, str]] = []  # The id and name of each call.
    call_stalls: list[CallStall] = []
    full_groups: dict[str, list[TaskId]] = {}  # With the calls that fill each.


class ActorRecord(Part):
    """What an explanation needs to know of an actor."""

    actor_id: ActorId
    state: ActorState
    class_name: str = ""
    name: str = ""
    creator: str = ""
    worker: str = ""
    queue: int = 0  # The queue of its open lease request.
    job_id: str = ""
    job_policy: JobPolicy = JobPolicy()
    request: Request | None = None  # None until its arguments are ready.
    placement: Placement | None = None
    error: bytes = b""
    is_death_intended: bool = False  # It was killed, went out of scope, or asked to exit.


class DescribeActors(Question[list[ActorRecord]], tag=136):
    """Asks for the actors that are not up, and for those with these names or starts of ids."""

    wanted: list[str]
