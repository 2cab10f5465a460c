"""Empties a node before it leaves.

A draining node takes no new work. What is running gets until the deadline to end. Meanwhile the
objects that processes elsewhere own are handed to other nodes, and at last the files that submitted
jobs wrote are sent to the head. The agent polls until all that is done, and then ends the node.
"""

import math
from collections.abc import Callable

from shoal._core.agent.leases.lease import Lease
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.membership.liveness import NodeExitReason
from shoal._core.agent.workers.pool import WorkerPool
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.ids import short_id
from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import AdoptBlob, AwaitDrain, BlobLocation, DrainNode, Ping
from shoal._core.protocol.questions import PendingReply, Questions
from shoal._core.scheduling.resources import STORE, UNIT
from shoal._core.store.catalog import Catalog

_POLL_S = 0.02
_OFFER_AGAIN_S = 5.0
_HOLDER_REPLY_S = 30.0
_HOLDERS_KEPT = 10_000
_OVERTIME_S = 30.0  # Past the deadline, for objects and jobs' files that are on their way out.


class NodeDrain:
    """Drains the node. `save_job_files` is called until it returns True, once work is over."""

    def __init__(
        self,
        cluster: ClusterView,
        revoker: LeaseRevoker,
        workers: WorkerPool,
        catalog: Catalog,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        recorder: EventRecorder,
        *,
        save_job_files: Callable[[], bool],
        end_node: Callable[[NodeExitReason], None],
    ) -> None:
        self._cluster = cluster
        self._revoker = revoker
        self._workers = workers
        self._catalog = catalog
        self._outbox = outbox
        self._clock = clock
        self._questions = questions
        self._recorder = recorder
        self.save_job_files = save_job_files
        self._end_node = end_node
        self._deadline = math.inf
        self._offered_at: dict[bytes, float] = {}  # By blob.
        # Jobs' supervisors: the open question of each, and the deadline that each has been told.
        self._awaiting: dict[str, AwaitDrain] = {}
        self._told_deadlines: dict[str, float] = {}
        # Holders that may not have heard that a lease has ended, and the pings that make sure.
        self._past_holders: dict[str, None] = {}
        self._pings: list[tuple[PendingReply[None], float]] = []  # Each with its deadline.

    def on_drain_node(self, peer: str, message: DrainNode) -> None:
        self.begin(message.deadline_s, message.cause)
        self._outbox[peer].append(message.answer(None))

    def on_await_drain(self, peer: str, message: AwaitDrain) -> None:
        self._awaiting[peer] = message
        self._tell_deadline()

    def begin(self, deadline_s: float, cause: str = "") -> None:
        """Draining again can only bring the deadline nearer."""
        deadline = self._clock.now() + deadline_s
        if deadline >= self._deadline:
            return
        was_draining = self._cluster.here.is_draining
        self._deadline = deadline
        node = short_id(self._cluster.here.node_id)
        text = f"Node {node} is draining, and leaves within {deadline_s:g} s. {cause}"
        self._recorder.record(EventKind.NODE_DRAINING, text.strip())
        self._tell_deadline()
        self._cluster.close_to_work(deadline_s)
        if not was_draining:
            self._poll()

    def lease_released(self, lease: Lease) -> None:
        if not lease.is_actor:
            self._past_holders[lease.holder] = None
            if len(self._past_holders) > _HOLDERS_KEPT:  # A lease may end after its holder has.
                del self._past_holders[next(iter(self._past_holders))]

    def peer_lost(self, peer: str) -> None:
        self._awaiting.pop(peer, None)
        self._told_deadlines.pop(peer, None)
        self._past_holders.pop(peer, None)

    def _tell_deadline(self) -> None:
        for peer in list(self._awaiting):
            if self._deadline < self._told_deadlines.get(peer, math.inf):
                self._told_deadlines[peer] = self._deadline
                left_s = max(0.0, self._deadline - self._clock.now())
                self._outbox[peer].append(self._awaiting.pop(peer).answer(left_s))

    def _poll(self) -> None:
        now = self._clock.now()
        self._revoker.revoke_all_but_actors(cause="the node is draining")
        self._workers.retire_idle()
        is_moving = self._move_objects(now)
        # A worker that lingers owns what others need, and a driver would die with the node.
        has_processes = bool(self._workers.by_name) or self._cluster.has_local_processes
        is_working = now < self._deadline and (has_processes or not self._have_holders_heard(now))
        is_saving = not is_working and not self.save_job_files()
        if is_working or ((is_moving or is_saving) and now < self._deadline + _OVERTIME_S):
            self._clock.after(_POLL_S, self._poll)
        else:
            self._end_node(NodeExitReason.DRAINED)

    def _have_holders_heard(self, now: float) -> bool:
        """A holder that heard of the node's end first would spend retries on tasks never begun."""
        for holder in self._past_holders:
            self._pings.append((self._questions.ask(holder, Ping()), now + _HOLDER_REPLY_S))
        self._past_holders.clear()
        return all(ping.settled or now >= deadline for ping, deadline in self._pings)

    def _move_objects(self, now: float) -> bool:
        """Asks other nodes to adopt blobs. Returns whether any has yet to leave."""
        free_bytes = {
            node.address: node.resource_pool.total.amounts.get(STORE, 0) // UNIT - node.store_used
            for node in self._cluster.nodes.values()
            if not (node.is_draining or node.is_guest)
        }
        blobs = self._catalog.blobs_owned_elsewhere() if free_bytes else []
        for blob in blobs:
            if now >= self._offered_at.get(blob.key, -math.inf) + _OFFER_AGAIN_S:
                self._offered_at[blob.key] = now
                agent = _choose_adopter(blob, free_bytes)
                free_bytes[agent] -= blob.size
                self._outbox[agent].append(AdoptBlob(blob))
        return bool(blobs) or self._catalog.has_unsealed_result()


def _choose_adopter(blob: BlobLocation, free_bytes: dict[str, int]) -> str:
    """The owner's node if that has room, since the blob could not outlast that node anyway."""
    for agent, free in free_bytes.items():
        if node_key_of(agent) == node_key_of(blob.owner) and free >= blob.size:
            return agent
    return max(free_bytes, key=lambda agent: free_bytes[agent])
