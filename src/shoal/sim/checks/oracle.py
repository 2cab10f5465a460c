"""Decides whether an error that a program got is justified.

An error is accepted only if an injected fault, or the program's own act, explains that kind of
error for that piece of work. The oracle looks at the workers that the work was sent to, what became
of them, and its retries and restarts. A task may also fail because one of its arguments did.
"""

from shoal._core.protocol.addresses import node_key_of
from shoal.exceptions import (
    ActorDiedError,
    ActorUnavailableError,
    ObjectFreedError,
    ObjectReconstructionFailedError,
    ObjectRefStreamEndOfStreamError,
    OwnerDiedError,
    RayTaskError,
    TaskCancelledError,
    TaskPlacementGroupRemoved,
    TaskTimeoutError,
    WorkerCrashedError,
)
from shoal.sim.cluster import Cluster
from shoal.sim.history import ActorHistory, Attempt, GroupHistory, WorkHistory
from shoal.sim.task_script import GetFailed, ScriptedError


class Oracle:
    """Judges errors by the run's `History`, and not by what the state machines believe."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._world = cluster.world
        self._history = cluster.world.history

    def explains(self, work: WorkHistory, error: BaseException) -> bool:
        """Whether the history justifies the error, in the work itself or in its arguments."""
        if isinstance(error, GetFailed):
            return self.explains(self._history.work[error.key], error.cause)
        if isinstance(error, TaskCancelledError) and self._is_explained_directly(work, error):
            return True  # One that had begun is also a `RayTaskError`.
        if isinstance(error, RayTaskError):  # An argument could not be computed, or one of its own.
            return any(
                self.explains(each, error.cause) or self.explains(each, error)
                for each in work.inputs
            )
        if isinstance(error, ScriptedError) and error.args[0] != work.script.name:
            return any(self.explains(source, error) for source in work.inputs)
        return self._is_explained_directly(work, error)

    def may_be_dead(self, actor: ActorHistory, is_needed: bool = True) -> bool:
        """Whether an actor has a reason to be dead.

        `is_needed` says that a pending call keeps it alive even without a handle.
        """
        if actor.is_killed or (actor.group is not None and actor.group.is_removed):
            return True
        if actor.handle is not None and actor.handle() is None and not is_needed:
            return True
        if self.is_lost(actor.creator) and (actor.handle is not None or not actor.constructed_on):
            return True
        losses = sum(self._has_ended(worker, actor) for worker in self._workers_of(actor))
        return 0 <= actor.max_restarts < losses + actor.restarts_ordered

    def is_lost(self, address: str) -> bool:
        """Whether a fault has taken a process, or its whole node."""
        return address in self._history.crashed or self._is_node_lost(node_key_of(address))

    def _is_explained_directly(self, work: WorkHistory, error: BaseException) -> bool:
        script = work.script
        actor = work.actor
        match error:
            case ScriptedError():
                is_final = (
                    not script.retries_errors or work.is_cancelled or self._is_out_of_retries(work)
                )
                return script.raises > 0 and is_final
            case TaskCancelledError():
                return work.is_cancelled or (
                    work.parent is not None and self._may_be_stopped(work.parent)
                )
            case TaskTimeoutError():
                return self._is_overdue(work)
            case TaskPlacementGroupRemoved():
                return work.group is not None and work.group.is_removed
            case WorkerCrashedError() if actor is None:
                has_crashed = any(self._is_gone(attempt.worker) for attempt in work.attempts)
                return has_crashed and self._is_out_of_retries(work)
            case ActorDiedError() if actor is not None:
                return self.may_be_dead(actor, is_needed=not self._may_need_reconstruction(work))
            case ActorUnavailableError() if actor is not None:
                return self._may_be_unavailable(work, actor)
            case ObjectFreedError():
                return bool(work.freed)
            case ObjectRefStreamEndOfStreamError():  # For an item that was asked for in advance.
                return script.items > 0 and work.has_raised
            case OwnerDiedError():
                return self._is_gone(work.owner)
            case ObjectReconstructionFailedError():
                return self._may_be_lost_for_good(work)
        return False

    def _may_be_unavailable(self, work: WorkHistory, actor: ActorHistory) -> bool:
        if work.script.retries == 0:  # Such a call does not wait long for a restart either.
            outlived = actor.constructed_on[: work.newest_called]
            workers = [worker for worker in self._workers_of(actor) if worker not in outlived]
        elif self._is_out_of_retries(work):
            workers = [attempt.worker for attempt in work.attempts]
        else:
            return False
        return actor.restarts_ordered > 0 or any(self._has_ended(w, actor) for w in workers)

    def _is_out_of_retries(self, work: WorkHistory) -> bool:
        """Whether it has used its first attempt and every retry."""
        used = sum(self._uses_an_attempt(work, attempt) for attempt in work.attempts)
        return 0 <= work.script.retries < used

    def _uses_an_attempt(self, work: WorkHistory, attempt: Attempt) -> bool:
        """Work that was only queued at a worker does not, unless the whole node was lost."""
        worker = attempt.worker
        if attempt.is_answered or self._is_node_lost(node_key_of(worker)):
            return True
        if work.actor is not None:
            return work.actor.restarts_ordered > 0 or self._has_ended(worker, work.actor)
        is_ended = worker in self._history.crashed or self._is_evicted(worker, work.group)
        return is_ended and attempt.began_at is not None

    def _may_be_lost_for_good(self, work: WorkHistory) -> bool:
        return self._may_need_reconstruction(work) and self._cannot_be_reconstructed(work)

    def _may_need_reconstruction(self, work: WorkHistory) -> bool:
        """Whether its result has been lost, or is needed again for one that has."""
        node_keys = set(work.stored_on)
        # A copy replaces an original whose node has gone. Follow chains of such copies.
        for _ in range(len(self._history.copied_to)):
            departed = [key for key in node_keys if not self._cluster.is_member(key)]
            for node_key in departed:
                node_keys |= self._history.copied_to.get(node_key, set())
        if any(map(self._is_node_lost, node_keys)):
            return True
        return bool(node_keys) and any(map(self._may_need_reconstruction, work.users))

    def _cannot_be_reconstructed(self, work: WorkHistory) -> bool:
        if work.is_put or work.script.retries == 0 or self._is_out_of_retries(work):
            return True
        if work.actor is not None and self.may_be_dead(work.actor, is_needed=False):
            return True
        if work.script.items > 0 and any(map(self._may_be_lost_for_good, work.inputs)):
            return True  # A retry that fails on that argument leaves the earlier items lost.
        for source in (*work.inputs, *work.nested_refs):
            has_lineage = not source.is_put and source.script.retries != 0
            is_freed = source.result() is None or source.script.items > 0
            if is_freed and (source.script.returns_ref or (source.stored_on and not has_lineage)):
                return True
        return False

    def _may_be_stopped(self, work: WorkHistory) -> bool:
        if work.is_cancelled or work.script.grace_s is not None or self._is_overdue(work):
            return True
        if (work.group is not None and work.group.is_removed) or self._is_gone(work.owner):
            return True
        return work.parent is not None and self._may_be_stopped(work.parent)

    def _is_overdue(self, work: WorkHistory) -> bool:
        began_by = self._world.now - work.script.timeout_s
        starts = [a.began_at for a in work.attempts if a.began_at is not None]
        return work.script.timeout_s > 0 and any(start <= began_by for start in starts)

    def _is_gone(self, address: str) -> bool:
        """Whether a process has a reason to have ended. Merely being idle does not count."""
        if self.is_lost(address):
            return True
        for actor in self._history.actors.values():
            if address in actor.constructed_on:
                may_move = actor.is_preemptible or actor.restarts_ordered > 0
                is_dead = self.may_be_dead(actor, is_needed=False)
                return may_move or is_dead or self._has_ended(address, actor)
        last = self._history.last_begun.get(address)
        if address not in self._history.killed or last is None:
            return False
        return self._may_be_stopped(last) or self._is_evicted(address, last.group)

    def _has_ended(self, worker: str, actor: ActorHistory) -> bool:
        """Whether an actor's worker has ended in a way that uses up a restart."""
        return self.is_lost(worker) or self._is_evicted(worker, actor.group)

    def _is_evicted(self, worker: str, group: GroupHistory | None) -> bool:
        """A group that has lost a node may have to give up the rest of its bundles."""
        has_lost_node = not all(map(self._cluster.is_member, self._history.faulted_nodes))
        return group is not None and worker in self._history.killed and has_lost_node

    def _workers_of(self, actor: ActorHistory) -> set[str]:
        return self._cluster.workers_given_to(actor.actor_id)

    def _is_node_lost(self, node_key: str) -> bool:
        is_down = (
            not self._cluster.is_member(node_key) and node_key not in self._cluster.drained_early
        )
        return is_down and node_key in self._history.faulted_nodes
