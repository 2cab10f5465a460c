"""The machines of one owner, and the one place where they are wired together.

    tasks               submission, results, retries and cancellation
    leases              gets tasks to workers
    actor_connections   gets calls to actors
    references          lends and borrows references
    objects             gives records their values
    blobs               follows the values that lie in stores
    lineage             remembers how stored results were made
    reconstruction      makes lost results again

Each machine gets its own messages from the router. An event that concerns several of them, such as
a peer's death, comes to `Owner`, which calls them in the order that is written here.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from shoal._core.owner.actor_creation import ActorCreator
from shoal._core.owner.actors import ActorConnections
from shoal._core.owner.blobs import Blobs
from shoal._core.owner.functions import WorkerFunctions
from shoal._core.owner.leases import Leases
from shoal._core.owner.lineage import Lineage
from shoal._core.owner.members import ClusterMembers
from shoal._core.owner.objects import Objects
from shoal._core.owner.reconstruction import Reconstruction
from shoal._core.owner.records import (
    ObjectRecord,
    RecordsById,
    ReleaseQueue,
    failure_of,
    published_records,
)
from shoal._core.owner.references import References
from shoal._core.owner.shared_inputs import SharedInputs
from shoal._core.owner.task_events import TaskEvent, TaskEventBuffer
from shoal._core.owner.task_manager import TaskManager
from shoal._core.owner.tasks import Task
from shoal._core.owner.wait_reports import WaitReporter
from shoal._core.protocol.addresses import host_port_of, node_key_of
from shoal._core.protocol.machine import Clock, Outbox, Router
from shoal._core.protocol.messages import (
    Answer,
    CollectGarbage,
    IsNeeded,
    Job,
    MembersChanged,
    Ping,
    SuspectNode,
)
from shoal._core.protocol.questions import Questions
from shoal.exceptions import RayError


class OwnerHooks(NamedTuple):
    """What an owner needs from the process that it lives in."""

    wake: Callable[[], None]
    """Has `post_release_messages` called soon. Finalizers call it, so it must be a built-in."""

    fence: Callable[[str], None]
    """Treats every process on a node as dead, given the node's key."""

    collect_garbage: Callable[[], None]
    """Has Python's collector run soon, outside a step."""

    on_late_calls: Callable[[float, list[Task]], None]
    """Fails actor calls that could not be sent within their `schedule_timeout_s`, given first."""

    on_rerun: Callable[[], None]
    """Hears that a task is being run again to make a lost object."""

    on_task_event: Callable[[TaskEvent], None] | None = None
    """Hears of each attempt that ends, for a tool that observes the program."""


class Owner:
    """A driver or a worker, as the owner of the tasks that it submits and the objects it makes."""

    def __init__(
        self,
        address: str,
        agent: str,
        job: Job,
        outbox: Outbox,
        clock: Clock,
        router: Router,
        hooks: OwnerHooks,
        records: RecordsById = published_records,
    ) -> None:
        self.job = job  # A driver may still amend it. Requests that are made later see that.
        self.clock = clock
        self.work_stuck_at = -math.inf  # When it last heard that work waits in vain for resources.
        self._outbox = outbox
        self._hooks = hooks
        self._stays_for_job = False

        self.release_queue = ReleaseQueue(hooks.wake)
        self.questions = Questions(outbox)
        self.members = ClusterMembers(agent, outbox)
        pending: dict[int, Task] = {}
        self.task_events = TaskEventBuffer(self.questions, clock, pending, hooks.on_task_event)

        self.blobs = Blobs(outbox, clock, self.release_queue, self.questions)
        self._shared_inputs = SharedInputs(outbox, clock)
        self.references = references = References(
            address=address,
            outbox=outbox,
            release_queue=self.release_queue,
            blobs=self.blobs,
            shared_inputs=self._shared_inputs,
            records=records,
        )
        self.objects = Objects(outbox, clock, references, self.blobs, self._reconstruct)

        # Without other nodes, an object lasts for as long as its owner, and needs no lineage.
        self.lineage = Lineage(is_enabled=bool(host_port_of(address)))
        self.tasks = TaskManager(
            pending=pending,
            outbox=outbox,
            references=references,
            objects=self.objects,
            task_events=self.task_events,
            lineage=self.lineage,
            on_item_repeated=self._on_item_repeated,
            on_stream_ended=self._on_stream_ended,
        )
        self.reconstruction = Reconstruction(
            references=references,
            objects=self.objects,
            blobs=self.blobs,
            tasks=self.tasks,
            lineage=self.lineage,
            on_rerun=hooks.on_rerun,
        )

        self._functions = WorkerFunctions(outbox, references)
        self.leases = Leases(
            current_job=self._current_job,
            outbox=outbox,
            clock=clock,
            references=references,
            tasks=self.tasks,
            functions=self._functions,
            members=self.members,
            questions=self.questions,
        )
        self.actor_connections = ActorConnections(
            outbox=outbox,
            clock=clock,
            references=references,
            tasks=self.tasks,
            creator=ActorCreator(self._current_job, outbox, references, self.objects, self.members),
            on_late_calls=hooks.on_late_calls,
        )
        self.wait_reporter = WaitReporter(job, references, self.objects, self.tasks, self.leases)

        router.add(self, self.blobs, self._shared_inputs, references, self.objects)
        router.add(self.tasks, self._functions, self.leases, self.actor_connections)

    @property
    def is_needed(self) -> bool:
        """Whether others would lose an object, a result or an actor if this process ended."""
        has_objects = self.references.has_borrowers or self._stays_for_job
        return has_objects or bool(self.tasks.pending) or self.actor_connections.has_dependants

    def stay_until_job_ends(self) -> None:
        """For a worker whose program has pickled a reference. It may be called outside a step."""
        if not self._stays_for_job:
            self._stays_for_job = True
            # A connection to the driver is how the job's end is noticed.
            self.release_queue.queue.append((self.job.driver, Ping()))
            self.release_queue.wake()

    def post_release_messages(self) -> None:
        """Moves what finalizers have left to the outbox."""
        queue, outbox = self.release_queue.queue, self._outbox
        while queue:
            peer, message = queue.popleft()
            outbox[peer].append(message)

    def close(self, error: RayError) -> None:
        """Ends every wait with an error."""
        failure = failure_of(error)
        self.tasks.close(failure)
        self.references.close()
        self.objects.close(failure)
        self.questions.close()

    def check(self) -> None:
        self.references.check()
        self.objects.check()
        self.tasks.check()
        self.leases.check()
        self.actor_connections.check()

    # Messages and events

    def on_ping(self, peer: str, message: Ping) -> None:
        self.questions.on_ping(peer, message)

    def on_answer(self, peer: str, message: Answer) -> None:
        self.questions.on_answer(peer, message)

    def on_is_needed(self, peer: str, message: IsNeeded) -> None:
        self._outbox[peer].append(message.answer(self.is_needed))

    def on_collect_garbage(self, peer: str, message: CollectGarbage) -> None:
        if message.is_work_stuck:
            self.work_stuck_at = self.clock.now()
        self._hooks.collect_garbage()

    def on_members_changed(self, peer: str, message: MembersChanged) -> None:
        self.members.update(message)
        for agent in message.left:  # Its machine may be gone without having closed any socket.
            self._hooks.fence(node_key_of(agent))
        self.leases.on_nodes_changed(have_some_left=bool(message.left))

    def on_peer_lost(self, peer: str) -> None:
        self.questions.on_peer_lost(peer)
        self.references.forget_peer(peer)
        self.objects.forget_peer(peer)
        self._functions.forget_peer(peer)
        self.leases.forget_peer(peer)
        self.actor_connections.forget_peer(peer)
        self.blobs.forget_peer(peer)
        # Last, since the steps above may still have sent the dead peer a call with shared inputs.
        self._shared_inputs.forget_peer(peer)
        if peer == self.job.driver:
            self._stays_for_job = False

    def on_peer_unreachable(self, peer: str, was_refused: bool) -> None:
        """Has the agent find out whether the peer's node is still there."""
        self._outbox[self.members.agent].append(SuspectNode(node_key_of(peer)))

    def on_peer_restarted(self, peer: str) -> None:
        # Questions first: one may register an actor that is then followed.
        self.questions.on_peer_restarted(peer)
        self.actor_connections.follow_again(peer)

    # Reconstruction needs the objects and the tasks, and they need it. These close that circle.

    def _reconstruct(self, record: ObjectRecord, placeholder: ObjectRecord, loss: str) -> None:
        self.reconstruction.reconstruct(record, placeholder, loss)

    def _on_item_repeated(self, item: ObjectRecord) -> None:
        self.reconstruction.on_item_repeated(item)

    def _on_stream_ended(self, task: Task) -> None:
        self.reconstruction.on_stream_ended(task)

    def _current_job(self) -> Job:
        return self.job
