"""Messages about actors: their creation, their changes of state, and their end."""

import enum

from shoal._core.ids import ActorId
from shoal._core.protocol.messages.base import Message, Part, Question
from shoal._core.protocol.messages.calls import NO_IMPORTS, Assignment, ExpectedImports
from shoal._core.protocol.messages.leases import Job
from shoal._core.protocol.messages.values import WireInputs, WireValue
from shoal._core.scheduling.request import Request

SYSTEM_CONCURRENCY_GROUP = "_ray_system"  # The concurrency group that needs no declaring.


class ActorInfo(Part):
    """What the control service knows of an actor from the moment that it is asked for."""

    actor_id: ActorId
    class_name: str
    name: str
    namespace: str
    detached: bool
    max_restarts: int
    interface: bytes  # Only for a named actor: what `get_actor` needs.
    is_library_helper: bool = False  # One that Ray Data or Train detaches. It runs no user's code.
    is_internal: bool = False  # Pages and commands show it only when they are asked to.


class ActorSpec(Part):
    """How to build an actor. The actor's creator keeps alive the objects that this refers to."""

    code: WireValue
    arguments: WireValue
    inputs: WireInputs | None
    interface: bytes
    is_async: bool
    # How many calls may run at a time, by concurrency group. The default group's name is empty.
    concurrency_limits: dict[str, int]
    imports: ExpectedImports = NO_IMPORTS


class NamedActor(Part):
    """What is needed to make a handle to an actor that was found by its name."""

    actor_id: ActorId
    creator: str
    interface: bytes


class RegisterActor(Question[NamedActor | None], tag=66):
    """Announces a new actor. The reply is None, or the actor that has its name already."""

    info: ActorInfo


class PlaceActor(Message, tag=67):
    """From an actor's creator, once the arguments are ready: find it a worker, and build it."""

    actor_id: ActorId
    job: Job
    request: Request
    actor_spec: ActorSpec
    agent: str  # The one to ask first.
    prefer_local: bool  # As in a lease request.


class ConstructActor(Message, tag=68):
    """Has a leased worker build an actor. It goes from the control service through the agent."""

    lease: int
    info: ActorInfo
    creator: str
    actor_spec: ActorSpec
    restarts: int
    assignment: Assignment | None = None  # The agent adds it.


class ActorConstructed(Message, tag=69):
    """An actor's constructor has returned. It goes through the agent to the control service."""

    lease: int


class EndLease(Message, tag=70):
    """From the control service to an agent: end an actor's lease, and with it the worker."""

    lease: int
    gracefully: bool  # Whether the worker's exit hooks may run.
    interrupts: bool = False  # Whether they run without waiting for the running call.


class FollowActor(Message, tag=71):
    """Asks the control service for an `ActorUpdate` at each change of an actor's state."""

    actor_id: ActorId
    creator: str


class ActorState(enum.IntEnum):
    """An actor's state as its callers and users see it."""

    PENDING = 0
    ALIVE = 1
    RESTARTING = 2
    DEAD = 3


class ActorUpdate(Message, tag=72):
    """Tells a follower an actor's state, and where it runs or why it died."""

    actor_id: ActorId
    state: ActorState
    restarts: int
    worker: str = ""  # Like `agent`, only while it is alive.
    agent: str = ""
    error: bytes = b""  # Pickled: what its calls fail with, once it is dead.
    is_preempted: bool = False  # Whether that is why it is restarting.


class KillActor(Question[None], tag=73):
    """Ends an actor, or restarts it if `may_restart` is set and it has restarts left."""

    actor_id: ActorId
    reason: str  # For the error that its calls fail with.
    may_restart: bool = False
    gracefully: bool = False
    error: bytes = b""  # Pickled. If set, its calls fail with this instead.
    creator: str = ""  # Set by any other process, whose message may overtake the registration.


class FindActor(Question[NamedActor | None], tag=74):
    """Looks a live actor up by its name."""

    name: str
    namespace: str


class ListActors(Question[list[tuple[str, str]]], tag=75):
    """Asks for the namespace and name of each live actor that has one."""
