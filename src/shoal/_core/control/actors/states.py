"""The phases of an actor in the control service, and the one method that changes them.

An actor is registered as soon as it is asked for, so that its name is taken. Its creator places it
once its arguments are ready. The service then asks an agent for a lease, and has the lease's worker
construct it. A restart goes back to waiting for a lease.

Callers and users see the coarser `ActorState`, which follows from the phase.
"""

import enum
from typing import NamedTuple

from msgspec.structs import replace

from shoal._core.control.records import SavedActor, SavedPlacement
from shoal._core.ids import job_of
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    ActorInfo,
    ActorProfile,
    ActorRecord,
    ActorState,
    ActorUpdate,
    NamedActor,
    Placement,
)
from shoal._core.scheduling.request import JobPolicy

_WORKERS_KEPT = 20  # Of each actor, to find its logs.


class ActorPhase(enum.Enum):
    """What an actor is doing, or waiting for."""

    AWAITING_ARGUMENTS = enum.auto()
    AWAITING_LEASE = enum.auto()
    CONSTRUCTING = enum.auto()
    RUNNING = enum.auto()
    DEAD = enum.auto()


TRANSITIONS = {
    ActorPhase.AWAITING_ARGUMENTS: {ActorPhase.AWAITING_LEASE, ActorPhase.DEAD},
    ActorPhase.AWAITING_LEASE: {ActorPhase.CONSTRUCTING, ActorPhase.DEAD},
    ActorPhase.CONSTRUCTING: {ActorPhase.RUNNING, ActorPhase.AWAITING_LEASE, ActorPhase.DEAD},
    ActorPhase.RUNNING: {ActorPhase.AWAITING_LEASE, ActorPhase.DEAD},
    ActorPhase.DEAD: set(),
}


class ActorLease(NamedTuple):
    """The lease on the worker that an actor runs in."""

    agent: str
    number: int
    worker: str


class OpenRequest(NamedTuple):
    """A lease request that has been sent for an actor, and has yet to be granted."""

    agent: str
    queue: int


class Actor:
    """All that the control service knows of a live actor."""

    def __init__(self, info: ActorInfo, creator: str, clock: Clock) -> None:
        self.info = info
        self.creator = creator
        self.profile = ActorProfile(replace(info, interface=b""), creator, clock.date())
        self.restarts = 0
        self.is_preempted = False  # Whether that is why it is restarting.
        # None before its arguments are ready, and once it is sure never to be built again.
        self.placing: SavedPlacement | None = None
        self.request: OpenRequest | None = None
        self.lease: ActorLease | None = None
        self.placement: Placement | None = None  # How it came to its node, for explanations.
        self.followers: dict[str, None] = {}  # The processes that are told of each change.
        # The asker and number of each kill that restarted it. A restarted service is sent the
        # question again, and must not restart the actor twice.
        self.kills: list[tuple[str, int]] = []
        self._clock = clock
        self._phase = ActorPhase.AWAITING_ARGUMENTS
        self._has_restarted = False

    @classmethod
    def restore(cls, saved: SavedActor, placing: SavedPlacement | None, clock: Clock) -> "Actor":
        """The actor as an earlier incarnation of the service saved it."""
        actor = cls(saved.info, saved.creator, clock)
        actor.placing = placing
        actor.kills = saved.kills
        actor.restarts = saved.restarts
        actor.is_preempted = saved.is_preempted
        actor._has_restarted = saved.state is ActorState.RESTARTING
        if placing is not None or saved.lease is not None:
            actor.transition(ActorPhase.AWAITING_LEASE)
        if saved.lease is not None:
            actor.lease = ActorLease(*saved.lease)
            actor.transition(ActorPhase.CONSTRUCTING)
        if saved.state is ActorState.ALIVE:
            actor.transition(ActorPhase.RUNNING)
        # The transitions above have noted the present time, which is not when they happened.
        unknown_times = {"created_at": 0.0, "housed_at": 0.0, "constructed_at": 0.0}
        actor.profile = saved.profile or replace(actor.profile, **unknown_times)
        actor.profile.restarts = saved.restarts
        if placing is not None:
            actor.profile.request = placing.request
        return actor

    @property
    def phase(self) -> ActorPhase:
        return self._phase

    @property
    def state(self) -> ActorState:
        if self._phase is ActorPhase.RUNNING:
            return ActorState.ALIVE
        if self._phase is ActorPhase.DEAD:
            return ActorState.DEAD
        return ActorState.RESTARTING if self._has_restarted else ActorState.PENDING

    def transition(self, phase: ActorPhase) -> None:
        """Moves to another phase, and notes that in the profile that users see."""
        old, profile = self._phase, self.profile
        assert phase in TRANSITIONS[old], f"an actor cannot go from {old.name} to {phase.name}"
        self._phase = phase
        if phase is ActorPhase.AWAITING_LEASE and old is not ActorPhase.AWAITING_ARGUMENTS:
            self._has_restarted = True
            profile.housed_at = profile.constructed_at = 0.0
            profile.has_worker = profile.is_constructed = False
        elif phase is ActorPhase.CONSTRUCTING:
            assert self.lease is not None
            profile.workers = [*profile.workers, self.lease.worker][-_WORKERS_KEPT:]
            profile.housed_at = self._clock.date()
            profile.has_worker = True
        elif phase is ActorPhase.RUNNING:
            self.is_preempted = False
            profile.constructed_at = self._clock.date()
            profile.is_constructed = True
        elif phase is ActorPhase.DEAD:
            profile.ended_at = self._clock.date()
        profile.state = self.state

    def count_restart(self) -> None:
        self.restarts += 1
        self.profile.restarts = self.restarts

    def as_update(self) -> ActorUpdate:
        """What its callers are told."""
        update = ActorUpdate(self.info.actor_id, self.state, self.restarts)
        update.is_preempted = self.is_preempted
        if self._phase is ActorPhase.RUNNING and self.lease is not None:
            update.worker, update.agent = self.lease.worker, self.lease.agent
        return update

    def as_saved(self) -> SavedActor:
        return SavedActor(
            info=self.info,
            creator=self.creator,
            state=self.state,
            restarts=self.restarts,
            lease=self.lease,
            kills=self.kills,
            is_preempted=self.is_preempted,
            profile=self.profile,
        )

    def as_record(self) -> ActorRecord:
        """What an explanation needs to know."""
        return ActorRecord(
            actor_id=self.info.actor_id,
            state=self.state,
            class_name=self.info.class_name,
            name=self.info.name,
            creator=self.creator,
            worker=self.lease.worker if self.lease else "",
            queue=self.request.queue if self.request else 0,
            job_id=job_of(self.info.actor_id),
            job_policy=self.placing.job.job_policy if self.placing else JobPolicy(),
            request=self.placing.request if self.placing else None,
            placement=self.placement,
        )

    def as_named(self) -> NamedActor:
        return NamedActor(self.info.actor_id, self.creator, self.info.interface)

    def check(self) -> None:
        has_worker = self._phase in (ActorPhase.CONSTRUCTING, ActorPhase.RUNNING)
        assert (self.lease is not None) == has_worker
        assert (self.request is not None) == (self._phase is ActorPhase.AWAITING_LEASE)
