"""The lease requests that the control service has open for submitted jobs.

They wait in the agents' queues with those of tasks and actors. A gang first gets a placement group,
which takes all its nodes or none, and then asks for a lease in each of the group's bundles.
"""

import itertools
from functools import partial

from msgspec.structs import replace

from shoal._core.control.groups.states import GroupTable
from shoal._core.control.nodes.states import NodeState, NodeTable
from shoal._core.control.submissions.lines import FRONT_SIZE, Lines
from shoal._core.control.submissions.requests import (
    group_spec_of,
    present_slot_size,
    program_of,
    request_of,
    shares_supervisors,
)
from shoal._core.control.submissions.states import SubmissionState, SubmittedJob
from shoal._core.control.submissions.supervisors import LeasedSupervisor, SupervisorTable
from shoal._core.ids import job_id_for_submission, numbered_group_id
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    AwaitGroup,
    CreateGroup,
    GroupState,
    LeaseGranted,
    LeaseRequest,
    RemoveGroup,
    WithdrawLeaseRequest,
)
from shoal._core.protocol.questions import PendingReply, Questions
from shoal._core.scheduling.commands import needs_slot
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import Membership, Request


class LeaseQueue:
    """One of the service's queues of work, as agents know them: a job, or one rank of a gang."""

    def __init__(self, number: int, job: SubmittedJob, request: Request, rank: int | None) -> None:
        self.number = number
        self.job = job
        self.request = request
        self.rank = rank
        self.asked = 0  # How many leases it has asked for, and not yet been granted.
        self.round = 0
        self.has_given_way = False  # It has given a lease up, for having got it out of turn.


class _Gang:
    """The placement group of a gang."""

    def __init__(self, group: str) -> None:
        self.group = group
        self.node_ids: list[str] = []  # By rank, once it is placed.


class CommandLeaseRequester:
    """Keeps the open requests in step with the runs that could begin."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        nodes: NodeTable,
        groups: GroupTable,
        supervisors: SupervisorTable,
        first_number: int,
    ) -> None:
        self.lines = Lines()
        self.by_number: dict[int, LeaseQueue] = {}
        self._outbox = outbox
        self._questions = questions
        self._nodes = nodes
        self._groups = groups
        self._supervisors = supervisors
        self._numbers = itertools.count(first_number)
        self._queues: dict[SubmittedJob, list[LeaseQueue]] = {}
        self._gangs: dict[SubmittedJob, _Gang] = {}
        self._changed: dict[SubmittedJob, None] = {}
        self._slot_size = 0  # As in the open requests.
        self._send_soon = Debounce(clock, self._send)

    def restore(self, running: list[SubmittedJob]) -> None:
        """Keeps the groups of the gangs that are running. The others are placed anew."""
        by_key = {job.spec.key: job for job in running}
        for group in self._groups.live.values():
            if not group.spec.is_command:
                continue
            job = by_key.get(group.spec.namespace)
            if job is not None and job not in self._gangs:
                self._gangs[job] = _Gang(group.id)
            else:
                self._outbox[CONTROL].append(RemoveGroup(group.id))

    def update(self, job: SubmittedJob, run_count: int) -> None:
        """So many of the job's runs could begin now. Call it too when it has lost a supervisor."""
        moved = self.lines.set_run_count(job, run_count)
        for each in filter(None, (job, moved)):
            if each in self.lines.at_front or each in self._queues or each in self._gangs:
                self._changed[each] = None
                self._send_soon()

    def group_of(self, job: SubmittedJob) -> str:
        return self._gangs[job].group if job in self._gangs else ""

    def queues_of(self, job: SubmittedJob) -> list[int]:
        return [queue.number for queue in self._queues.get(job, ())]

    def note_granted(self, grant: LeaseGranted) -> LeaseQueue | None:
        """Returns the queue that asked for the lease, unless that has been closed."""
        queue = self.by_number.get(grant.queue)
        if queue is not None and not grant.is_extra:
            queue.asked = max(0, queue.asked - 1)
        return queue

    def ask_again(self, job: SubmittedJob) -> None:
        """For a request that was dropped. Those behind it ask again too, to stay behind it."""
        if job not in self.lines.at_front:
            return
        front = self.lines.line_of(job).front
        for each in front[front.index(job) :]:
            for queue in self._queues.get(each, ()):
                self._withdraw(queue)
            self._changed[each] = None
        self._send_soon()

    def give_way(self, supervisor: LeasedSupervisor) -> bool:
        """Gives up a lease that a job has got before its equals, unless it has done so before."""
        queues = self._queues.get(supervisor.job, [])
        if not queues or queues[0].has_given_way:
            return False
        queues[0].has_given_way = True
        self._supervisors.dismiss(supervisor)
        self.ask_again(supervisor.job)
        return True

    def release(self, job: SubmittedJob) -> None:
        """Closes the job's queues, and gives up all that it holds but is not running in."""
        self._close_queues(job)
        self._supervisors.dismiss_idle(job)
        if gang := self._gangs.pop(job, None):
            self._outbox[CONTROL].append(RemoveGroup(gang.group))

    def node_died(self, node: NodeView) -> None:
        for job, gang in list(self._gangs.items()):
            if job.state is SubmissionState.QUEUED and node.node_id in gang.node_ids:
                self._place_anew(job)
        if node.waiting:  # An agent tells of what it has spilled there, but may have forgotten.
            for line in self.lines.all.values():
                self.ask_again(line.jobs[0])
        self.nodes_changed()

    def nodes_changed(self) -> None:
        if self._changed or self._queues:
            self._send_soon()

    def check(self) -> None:
        self.lines.check()
        assert len(self.by_number) == sum(map(len, self._queues.values()))

    def _send(self) -> None:
        if self._nodes.state_of(self._nodes.head_id) is not NodeState.ALIVE:
            return
        self._follow_slot_size()
        changed, self._changed = self._changed, {}
        for job in sorted(changed, key=lambda job: job.rank):
            if job in self.lines.at_front:
                self._ask_for(job)
            elif job.state.is_pending or job.state.is_over:
                self.release(job)
            elif shares_supervisors(job) and not job.is_cut_short:
                for queue in self._queues.get(job, ()):  # Its leases still count as this queue's.
                    self._withdraw(queue)
            else:
                self._close_queues(job)

    def _follow_slot_size(self) -> None:
        """When the cluster has grown or shrunk, those that wait for a slot ask anew."""
        size = present_slot_size(self._nodes)
        if size == self._slot_size:
            return
        self._slot_size = size
        for job in list(self._queues):
            if needs_slot(job.spec.shape) and not job.spec.nodes:
                self._close_queues(job)
                self._changed[job] = None

    def _ask_for(self, job: SubmittedJob) -> None:
        if job.spec.nodes:
            if job not in self._gangs:
                self._create_group(job)
        elif job not in self._queues:
            self._open_queue(job, request_of(job.spec, self._nodes), rank=None)
        run_count = min(self.lines.run_counts[job], FRONT_SIZE)
        idle_ranks = [each.rank for each in self._supervisors.idle_of(job)]
        for queue in self._queues.get(job, ()):
            wanted = run_count - idle_ranks.count(queue.rank)
            if wanted > queue.asked:
                self._request(queue, wanted - queue.asked)
            elif wanted <= 0:  # A copy of the request has been granted.
                self._withdraw(queue)

    def _open_queue(self, job: SubmittedJob, request: Request, rank: int | None) -> None:
        queue = LeaseQueue(next(self._numbers), job, request, rank)
        self.by_number[queue.number] = queue
        self._queues.setdefault(job, []).append(queue)

    def _close_queues(self, job: SubmittedJob) -> None:
        for queue in self._queues.pop(job, ()):
            del self.by_number[queue.number]
            # Even if all were granted: the agent then forgets where it has spilled them.
            self._send_to_head(WithdrawLeaseRequest(CONTROL, queue.number, queue.round))

    def _request(self, queue: LeaseQueue, count: int) -> None:
        """The head's agent is asked, and the job stays there if it fits."""
        queue.asked += count
        self._send_to_head(
            LeaseRequest(
                CONTROL,
                queue.number,
                program_of(queue.job),
                queue.request,
                count,
                prefer_local=True,
                round=queue.round,
            )
        )

    def _withdraw(self, queue: LeaseQueue) -> None:
        if queue.asked:
            self._send_to_head(WithdrawLeaseRequest(CONTROL, queue.number, queue.round))
            queue.round += 1
            queue.asked = 0

    def _send_to_head(self, message: LeaseRequest | WithdrawLeaseRequest) -> None:
        for agent in self._nodes.agents_of([self._nodes.head_id]):
            self._outbox[agent].append(message)

    def _create_group(self, job: SubmittedJob) -> None:
        group = numbered_group_id(next(self._numbers), job_id_for_submission(job.spec.key))
        gang = self._gangs[job] = _Gang(group)
        spec = group_spec_of(job, group, request_of(job.spec, self._nodes))
        self._outbox[CONTROL].append(CreateGroup(spec))
        self._questions.ask(CONTROL, AwaitGroup(group), partial(self._on_placed, job, gang))

    def _on_placed(self, job: SubmittedJob, gang: _Gang, _: PendingReply[bool]) -> None:
        if self._gangs.get(job) is not gang:
            return
        group = self._groups.live.get(gang.group)
        if group is None or group.state is not GroupState.CREATED:
            self._place_anew(job)
            return
        gang.node_ids = list(group.record.bundle_nodes)
        # The size of a slot may have changed since the group was asked for.
        request = replace(request_of(job.spec, self._nodes), shape=group.spec.layouts[0].shapes[0])
        for rank in range(job.spec.nodes):
            membership = Membership(gang.group, rank, captures_children=False)
            self._open_queue(job, replace(request, membership=membership), rank)
        self._changed[job] = None
        self._send_soon()

    def _place_anew(self, job: SubmittedJob) -> None:
        """A gang that has yet to begin does not hold on to some nodes while it waits for others."""
        self.release(job)
        self._changed[job] = None
        self._send_soon()
