"""Has the control service place an actor, once the constructor's inputs have values.

The creator keeps the constructor's arguments alive for as long as the actor may need them: until it
is up or, if it may restart, until it is dead.
"""

import pickle
from collections.abc import Callable
from functools import partial

from shoal._core.ids import ActorId
from shoal._core.owner.members import ClusterMembers
from shoal._core.owner.objects import Objects
from shoal._core.owner.records import ObjectRecord, PackedValue, Value, inline_size
from shoal._core.owner.references import InputRecords, References
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import ActorSpec, Job, KillActor, PlaceActor
from shoal._core.protocol.wrapped_errors import as_actor_death
from shoal._core.scheduling.request import Request
from shoal._support.sizes import format_size
from shoal.exceptions import ActorDiedError

_LARGEST_INLINE_INPUTS = 640 * 2**20  # They are saved with the code in one row, of at most 1 GB.


class PendingActor:
    """An actor that this process has asked for, and what its constructor needs."""

    def __init__(
        self,
        request: Request,
        actor_spec: ActorSpec,
        code: Value,
        arguments: Value,
        inputs: InputRecords | None,
        may_restart: bool,
        on_placing: Callable[[], None] | None = None,
        announces_restarts: bool = False,
    ) -> None:
        self.request = request
        self.actor_spec = actor_spec  # Its code, arguments and inputs are filled in from these.
        self.code = code
        self.arguments = arguments
        self.inputs = inputs or []
        self.may_restart = may_restart or request.grace_s is not None  # Or be preempted.
        self.on_placing = on_placing  # Called when it begins to wait for a node.
        self.announces_restarts = announces_restarts  # For its creator's connection.
        self.missing_inputs = len(self.inputs)


class ActorCreator:
    """Takes the actors that this process creates as far as the control service."""

    def __init__(
        self,
        current_job: Callable[[], Job],
        outbox: Outbox,
        references: References,
        objects: Objects,
        members: ClusterMembers,
    ) -> None:
        self._current_job = current_job
        self._outbox = outbox
        self._references = references
        self._objects = objects
        self._members = members

    def place_when_ready(self, actor_id: ActorId, actor: PendingActor) -> None:
        if not actor.inputs:
            self._place(actor_id, actor)
        for _, record in actor.inputs:
            self._objects.when_settled(record, partial(self._on_input, actor_id, actor))

    def _on_input(self, actor_id: ActorId, actor: PendingActor, record: ObjectRecord) -> None:
        value = record.value
        if isinstance(value, PackedValue) and value.failure and isinstance(value.data, bytes):
            value.mark_seen()
            self._fail(actor_id, as_actor_death(value.data, actor_id.hex()))
            return
        actor.missing_inputs -= 1
        if not actor.missing_inputs:
            self._place(actor_id, actor)

    def _place(self, actor_id: ActorId, actor: PendingActor) -> None:
        size = sum(inline_size(record.value) for _, record in actor.inputs)
        if size > _LARGEST_INLINE_INPUTS:
            reason = (
                f"The small objects among its constructor's arguments take {format_size(size)}, "
                f"and the limit is {format_size(_LARGEST_INLINE_INPUTS)}. Pass their references in "
                "a list."
            )
            self._fail(actor_id, pickle.dumps(ActorDiedError(reason, actor_id.hex())))
            return
        if actor.on_placing is not None:
            actor.on_placing()
        spec = actor.actor_spec
        spec.code = self._references.to_wire(actor.code)
        spec.arguments = self._references.to_wire(actor.arguments)
        spec.inputs = self._references.inputs_to_wire(actor.inputs)
        preferred_agent = self._members.preferred_agent(actor.request, actor.inputs)
        self._outbox[CONTROL].append(
            PlaceActor(
                actor_id=actor_id,
                job=self._current_job(),
                request=actor.request,
                actor_spec=spec,
                agent=preferred_agent or self._members.agent,
                prefer_local=bool(preferred_agent),
            )
        )

    def _fail(self, actor_id: ActorId, error: bytes) -> None:
        self._outbox[CONTROL].append(KillActor(actor_id, reason="", error=error))
