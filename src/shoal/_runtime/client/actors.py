"""How the client creates an actor."""

from functools import partial
from typing import NamedTuple

from shoal._core.ids import ActorId
from shoal._core.owner.actor_creation import PendingActor
from shoal._core.owner.records import ObjectRecord, PackedValue, ReleaseMessage, Value
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import ActorInfo, ActorSpec, KillActor, RegisterActor
from shoal._core.scheduling.request import Request
from shoal._runtime.client import observer
from shoal._runtime.client.definitions import PickledDefinition
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.serialization.layout import Pickled
from shoal._runtime.serialization.pickling import INLINE_LIMIT

_LARGEST_DETACHED_ARGUMENTS = 2**27


class NewActor(NamedTuple):
    """Everything that it takes to create an actor."""

    info: ActorInfo
    request: Request
    code: PickledDefinition
    arguments: bytes | Pickled
    inputs: list[tuple[int | str, ObjectRecord]] | None  # The arguments that are references.
    interface: bytes  # For the actor's handles. The client does not read it.
    is_async: bool
    is_ordered: bool
    concurrency_limits: dict[str, int]  # By concurrency group.
    schedule_timeout_s: float | None
    announces_restarts: bool  # As in `ActorConnection`.


class ActorIdentity(NamedTuple):
    """What a handle is made of."""

    actor_id: ActorId
    creator: str
    interface: bytes
    keepalive: ObjectRecord | None  # As in `ActorTarget`.


def create_actor(shell: OwnerShell, actor: NewActor) -> ActorIdentity:
    """See `Client.create_actor`."""
    info = actor.info
    pending = _prepare(shell, actor)
    keepalive = None if info.detached else _new_keepalive(shell, info.actor_id)
    if not info.name:
        shell.tell(CONTROL, RegisterActor(info))
    elif other := shell.ask(CONTROL, RegisterActor(info)):
        return ActorIdentity(other.actor_id, other.creator, other.interface, keepalive=None)
    create = shell.owner.actor_connections.create
    shell.reactor.step(create, info.actor_id, pending, actor.is_ordered, info.detached)
    return ActorIdentity(info.actor_id, shell.address, actor.interface, keepalive)


def _prepare(shell: OwnerShell, actor: NewActor) -> PendingActor:
    # What this process puts in the store dies with it, and a detached actor may restart after
    # that. So its class and its arguments travel in the messages.
    info, code = actor.info, actor.code
    on_placing = None
    if (limit_s := actor.schedule_timeout_s) is not None:
        on_placing = partial(shell.wait_watcher.timeouts.limit_actor, info.actor_id, limit_s)
    return PendingActor(
        request=actor.request,
        actor_spec=ActorSpec(
            code=b"",  # This and the next two are filled in once the arguments are ready.
            arguments=b"",
            inputs=None,
            interface=actor.interface,
            is_async=actor.is_async,
            concurrency_limits=actor.concurrency_limits,
            imports=code.imports,
        ),
        code=PackedValue(code.data, code.contained) if info.detached else code.value,
        arguments=_place_arguments(shell, info, actor.arguments),
        inputs=actor.inputs,
        may_restart=info.max_restarts != 0,
        on_placing=on_placing,
        announces_restarts=actor.announces_restarts,
    )


def _place_arguments(shell: OwnerShell, info: ActorInfo, arguments: bytes | Pickled) -> Value:
    if isinstance(arguments, bytes):
        return arguments
    if observer.current is not None and arguments.size > INLINE_LIMIT:
        observer.current.on_large_arguments(info.class_name, arguments)
    if info.detached and arguments.size <= _LARGEST_DETACHED_ARGUMENTS:
        return PackedValue(arguments.to_bytes(), arguments.contained)
    return shell.values.place(arguments, shell.address)


def _new_keepalive(shell: OwnerShell, actor_id: ActorId) -> ObjectRecord:
    """An empty object that handles hold. When it is freed, the actor is told to exit."""
    references = shell.references
    keepalive = ObjectRecord(references.origin, references.next_number(), 0, b"")
    reason = "The actor is dead because all references to the actor were removed."
    order = KillActor(actor_id, reason, gracefully=True)
    keepalive.release_message = ReleaseMessage(shell.owner.release_queue, CONTROL, order)
    return keepalive
