"""Creates, finds, restarts and ends actors.

The control service holds each actor's lease, so an actor can outlive its creator and be restarted
without it. Calls never pass through here: a caller *follows* the actor, is sent an `ActorUpdate` at
each change, and calls the actor's worker directly. `states.py` has the phases.
"""

import pickle
from collections.abc import Callable

from shoal._core.control.actors.deaths import DeadActors, DeathReason
from shoal._core.control.actors.fault_events import ActorFaultRecorder
from shoal._core.control.actors.leases import ActorLeaseRequester
from shoal._core.control.actors.states import Actor, ActorPhase
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.records import Records, SavedActor, SavedDeath, SavedPlacement
from shoal._core.events.recorder import EventRecorder
from shoal._core.ids import ActorId
from shoal._core.protocol.error_summaries import summarize_error
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    ActorConstructed,
    ActorProfile,
    ActorState,
    ConstructActor,
    DescribeActors,
    ExitReason,
    FindActor,
    FollowActor,
    KillActor,
    LeaseGranted,
    LeaseRefused,
    ListActors,
    Ping,
    PlaceActor,
    ProfileActors,
    RegisterActor,
    RegisterNode,
    WorkerExited,
)
from shoal._core.protocol.questions import Questions
from shoal._core.scheduling.node_view import NodeView
from shoal.exceptions import ActorDiedError

_PROCESS_DIED = "The actor is dead because its worker process has died."
_KILLS_KEPT = 100


class ActorManager:
    """Handles the messages about actors."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        questions: Questions,
        records: Records,
        recorder: EventRecorder,
        first_queue: int,
    ) -> None:
        self.live: dict[ActorId, Actor] = {}
        self.dead = DeadActors(records)
        self._clock = clock
        self._outbox = outbox
        self._questions = questions
        self._records = records
        self._nodes = nodes
        self._faults = ActorFaultRecorder(recorder, nodes)
        self._leases = ActorLeaseRequester(outbox, nodes, first_queue)
        self._names: dict[tuple[str, str], Actor] = {}  # By namespace and name.
        self._by_peer: dict[str, dict[ActorId, Actor]] = {}  # Those that it made or follows.
        self._restore()

    def profiles(self) -> list[ActorProfile]:
        return [*self.dead.profiles.values(), *(actor.profile for actor in self.live.values())]

    def on_register_actor(self, peer: str, message: RegisterActor) -> None:
        info = message.info
        holder = self._names.get((info.namespace, info.name))
        if self._is_known(info.actor_id):  # The message has been sent again.
            holder = None
        elif holder is None:
            actor = Actor(info, peer, self._clock)
            self._add(actor)
            self._save(actor)
        if message.wants_answer:
            self._outbox[peer].append(message.answer(holder.as_named() if holder else None))

    def on_place_actor(self, peer: str, message: PlaceActor) -> None:
        actor = self.live.get(message.actor_id)
        if actor is None or actor.phase is not ActorPhase.AWAITING_ARGUMENTS:
            return
        actor.placing = SavedPlacement(
            job=message.job,
            request=message.request,
            actor_spec=message.actor_spec,
            agent=message.agent,
            prefer_local=message.prefer_local,
        )
        actor.profile.request = message.request
        self._records.save("order", message.actor_id.hex(), actor.placing)
        actor.transition(ActorPhase.AWAITING_LEASE)
        self._leases.request(actor)

    def on_follow_actor(self, peer: str, message: FollowActor) -> None:
        actor_id = message.actor_id
        if self._is_known(actor_id):
            self._follow(peer, actor_id)
        else:
            self._after_registration(message.creator, lambda: self._follow(peer, actor_id))

    def on_kill_actor(self, peer: str, message: KillActor) -> None:
        if message.creator and not self._is_known(message.actor_id):
            self._after_registration(message.creator, lambda: self._kill(peer, message))
        else:
            self._kill(peer, message)

    def on_find_actor(self, peer: str, message: FindActor) -> None:
        actor = self._names.get((message.namespace, message.name))
        self._outbox[peer].append(message.answer(actor.as_named() if actor else None))

    def on_list_actors(self, peer: str, message: ListActors) -> None:
        self._outbox[peer].append(message.answer(list(self._names)))

    def on_describe_actors(self, peer: str, message: DescribeActors) -> None:
        id_prefixes, names = tuple(message.wanted), set(message.wanted)
        records = [
            actor.as_record()
            for actor_id, actor in self.live.items()
            if actor.phase is not ActorPhase.RUNNING
            or (names and (actor.info.name in names or actor_id.hex().startswith(id_prefixes)))
        ]
        if id_prefixes:
            records += self.dead.records_of(id_prefixes)
        self._outbox[peer].append(message.answer(records))

    def on_profile_actors(self, peer: str, message: ProfileActors) -> None:
        if message.only is None:
            profiles = self.profiles()
        else:
            actor = self.live.get(message.only)
            profile = actor.profile if actor else self.dead.profiles.get(message.only)
            profiles = [profile] if profile else []
        self._outbox[peer].append(message.answer(profiles))

    def lease_granted(self, agent: str, message: LeaseGranted) -> None:
        if actor := self._leases.accept(agent, message):
            actor.transition(ActorPhase.CONSTRUCTING)
            self._save(actor)
            self._construct(actor)

    def lease_refused(self, message: LeaseRefused) -> None:
        actor = self._leases.by_queue.get(message.queue)
        if actor is None:
            return
        if message.error:
            self._faults.record_death(actor, summarize_error(message.error).text)
            self._end(actor, DeathReason.UNSPECIFIED, error=message.error)
        else:
            self._leases.request_again(actor)

    def on_actor_constructed(self, peer: str, message: ActorConstructed) -> None:
        actor = self._leases.by_lease.get((peer, message.lease))
        if actor is None or actor.phase is not ActorPhase.CONSTRUCTING:
            return
        is_preemptible = actor.placing is not None and actor.placing.request.grace_s is not None
        if not (self._may_restart(actor) or is_preemptible):
            # Its code and arguments, which may be large, are not needed again.
            actor.placing = None
            self._records.erase("order", actor.info.actor_id.hex())
        actor.transition(ActorPhase.RUNNING)
        self._publish(actor)

    def worker_exited(self, message: WorkerExited) -> None:
        actor = self._leases.by_worker.get(message.worker)
        if actor is None:
            return
        exit = message.exit
        text = f"It {exit.describe()}."
        if exit.reason is ExitReason.PREEMPTED:
            self._restart(actor, is_counted=False, is_preempted=True)
        elif exit.reason is ExitReason.STALE_IMPORT_AT_START:
            self._restart(actor, is_counted=False)
        elif exit.reason.forbids_restart:
            if exit.reason is ExitReason.SETUP_RAISED:
                self._faults.record_death(
                    actor, summarize_error(exit.error).text if exit.error else text
                )
            is_intended = exit.reason.is_user_exit
            self._end(actor, DeathReason.WORKER_DIED, text, exit.error, is_intended=is_intended)
        else:
            text = f"{_PROCESS_DIED} {text}"
            self._restart_or_end(actor, DeathReason.WORKER_DIED, text, exit.error)

    def peer_lost(self, peer: str) -> None:
        actors = self._by_peer.pop(peer, {}).values()
        for actor in actors:
            actor.followers.pop(peer, None)
        for actor in actors:
            if actor.creator != peer:
                continue
            if not actor.info.detached:
                self._end_with_owner(actor)
            elif actor.phase is ActorPhase.AWAITING_ARGUMENTS:
                text = "Its creator died before its arguments were ready."
                self._end(actor, DeathReason.OWNER_DIED, text)

    def end_owned_by(self, creator: str) -> None:
        """For a driver that is about to end, and waits for its actors' exit hooks."""
        for actor in list(self._by_peer.get(creator, {}).values()):
            if actor.creator == creator and not actor.info.detached:
                self._end_with_owner(actor)

    def node_died(self, node: NodeView) -> None:
        for actor in list(self.live.values()):
            if actor.lease is not None and actor.lease.agent == node.address:
                text = self._describe_loss_of(node)
                self._restart_or_end(actor, DeathReason.NODE_DIED, text, on_drain=node.is_draining)
            elif actor.phase is ActorPhase.AWAITING_LEASE:
                self._leases.request_again(actor)  # Its request may have been passed on to there.

    def _describe_loss_of(self, node: NodeView) -> str:
        record = self._nodes.dead.get(node.node_id)
        if record is not None and record.has_left:
            return f"The actor died because its node has left: {node.node_id}. {record.death}"
        text = f"The actor died because its node has died: {node.node_id}."
        return f"{text} That node was being drained." if node.is_draining else text

    def node_returned(self, registration: RegisterNode) -> None:
        """Sends again whatever an earlier incarnation may have died without sending."""
        agent = registration.view.address
        for number in registration.actor_leases:
            actor = self._leases.by_lease.get((agent, number))
            if actor is None:
                self._leases.end_unwanted(agent, number)
            elif actor.phase is ActorPhase.CONSTRUCTING:
                self._construct(actor)

    def capacity_grew(self) -> None:
        self._leases.repeat_unheard()

    def check(self) -> None:
        for actor in self.live.values():
            actor.check()
        assert all(actor.info.actor_id in self.live for actor in self._names.values())

    def _restore(self) -> None:
        placings = self._records.restore("order", SavedPlacement)
        for key, saved in self._records.restore("actor", SavedActor).items():
            actor = Actor.restore(saved, placings.get(key), self._clock)
            self._add(actor)
            if actor.lease is not None:
                self._leases.index(actor)
            elif actor.phase is ActorPhase.AWAITING_LEASE:
                self._leases.request(actor)
        for creator in self._by_peer:
            self._outbox[creator].append(Ping())  # If it has died meanwhile, this finds out.

    def _add(self, actor: Actor) -> None:
        info = actor.info
        self.live[info.actor_id] = actor
        self._by_peer.setdefault(actor.creator, {})[info.actor_id] = actor
        if info.name:
            self._names[info.namespace, info.name] = actor

    def _is_known(self, actor_id: ActorId) -> bool:
        return actor_id in self.live or actor_id in self.dead

    def _after_registration(self, creator: str, action: Callable[[], None]) -> None:
        """For a message about an actor that has overtaken the actor's registration.

        The creator answers a ping only after the registration that it sent earlier.
        """
        self._questions.ask(creator, Ping(), lambda _: action())

    def _save(self, actor: Actor) -> None:
        self._records.save("actor", actor.info.actor_id.hex(), actor.as_saved())

    def _publish(self, actor: Actor) -> None:
        """Saves the actor, and tells its followers."""
        self._save(actor)
        update = actor.as_update()
        for follower in actor.followers:
            self._outbox[follower].append(update)

    def _follow(self, peer: str, actor_id: ActorId) -> None:
        actor = self.live.get(actor_id)
        if actor is None:
            self._outbox[peer].append(self.dead.update_for(actor_id))
            return
        actor.followers[peer] = None
        self._by_peer.setdefault(peer, {})[actor_id] = actor
        if actor.state is not ActorState.PENDING:
            self._outbox[peer].append(actor.as_update())

    def _construct(self, actor: Actor) -> None:
        assert actor.lease is not None and actor.placing is not None
        message = ConstructActor(
            lease=actor.lease.number,
            info=actor.info,
            creator=actor.creator,
            actor_spec=actor.placing.actor_spec,
            restarts=actor.restarts,
        )
        self._outbox[actor.lease.agent].append(message)

    def _kill(self, peer: str, message: KillActor) -> None:
        actor = self.live.get(message.actor_id)
        if actor is not None and (peer, message.number) not in actor.kills:
            if message.may_restart and self._may_restart(actor):
                self._kill_and_restart(actor, peer, message)
            else:
                self._kill_for_good(actor, message)
        if message.wants_answer:
            self._outbox[peer].append(message.answer(None))

    def _kill_and_restart(self, actor: Actor, peer: str, message: KillActor) -> None:
        if message.wants_answer:
            actor.kills = [*actor.kills, (peer, message.number)][-_KILLS_KEPT:]
        if actor.lease is not None:
            self._restart(actor)
        elif actor.phase is ActorPhase.AWAITING_LEASE:  # It goes on waiting, and so do its calls.
            actor.count_restart()
            self._publish(actor)

    def _kill_for_good(self, actor: Actor, message: KillActor) -> None:
        if message.error:
            self._faults.record_death(actor, summarize_error(message.error).text)
            reason = DeathReason.UNSPECIFIED
        elif message.gracefully:
            reason = DeathReason.OUT_OF_SCOPE
        else:
            reason = DeathReason.RAY_KILL
        self._leases.release(actor, gracefully=message.gracefully)
        self._end(actor, reason, message.reason, message.error, is_intended=not message.error)

    def _end_with_owner(self, actor: Actor) -> None:
        self._leases.release(actor, gracefully=True, interrupts=True)
        self._end(actor, DeathReason.OWNER_DIED, "The actor is dead because its owner has died.")

    def _may_restart(self, actor: Actor) -> bool:
        limit = actor.info.max_restarts
        return limit < 0 or actor.restarts < limit

    def _restart_or_end(
        self,
        actor: Actor,
        reason: DeathReason,
        text: str,
        error: bytes = b"",
        *,
        on_drain: bool = False,
    ) -> None:
        if self._may_restart(actor):
            self._faults.record_restart(actor, text)
            self._restart(actor)
        else:
            text += f" It has no restarts left (max_restarts={actor.info.max_restarts})."
            self._faults.record_death(actor, text)
            self._end(actor, reason, text, error, on_drain=on_drain)

    def _restart(self, actor: Actor, is_counted: bool = True, is_preempted: bool = False) -> None:
        self._leases.release(actor)
        actor.is_preempted = is_preempted
        if is_counted:
            actor.count_restart()
        actor.transition(ActorPhase.AWAITING_LEASE)
        self._publish(actor)
        self._leases.request(actor)

    def _end(
        self,
        actor: Actor,
        reason: DeathReason,
        text: str = "",
        error: bytes = b"",
        *,
        is_intended: bool = False,
        on_drain: bool = False,
    ) -> None:
        """Its calls fail with the pickled `error`, or else with an `ActorDiedError` of `text`.

        `on_drain` means that it was lost with a draining node, which Ray's API calls preemption.
        """
        info, actor_id = actor.info, actor.info.actor_id
        if not error:
            if actor.state is ActorState.PENDING and not actor.profile.workers:
                text += " The actor never ran."
            text = f"Actor {info.class_name} ({info.name or actor_id.hex()}): {text}"
            error = pickle.dumps(ActorDiedError(text, actor_id.hex(), preempted=on_drain))
        self._leases.release(actor)
        actor.transition(ActorPhase.DEAD)
        if reason is DeathReason.NODE_DIED:
            profile = actor.profile
            profile.ended_at = self._nodes.end_time_of(profile.workers[-1], profile.housed_at)
        del self.live[actor_id]
        self._names.pop((info.namespace, info.name), None)
        for peer in actor.creator, *actor.followers:
            self._by_peer.get(peer, {}).pop(actor_id, None)
        self._records.erase("actor", actor_id.hex())
        self._records.erase("order", actor_id.hex())
        self.dead.add(actor.profile, reason, SavedDeath(actor.restarts, error, is_intended))
        update = self.dead.update_for(actor_id)
        for follower in actor.followers:
            self._outbox[follower].append(update)
