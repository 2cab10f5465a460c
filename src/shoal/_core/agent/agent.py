"""Builds the state machines of one agent, and wires them together.

A machine gets what it needs through its constructor. Where one must tell a machine that is built
later, it calls a method of `Agent`, which passes the news on. So whatever happens in a certain
order is written out here, in that order.
"""

from collections.abc import Callable

from shoal._core.agent.bundles import NodeBundles
from shoal._core.agent.garbage_collection import GarbageRequests
from shoal._core.agent.leases.actor_leases import ActorLeases
from shoal._core.agent.leases.command_slots import shrink_slots
from shoal._core.agent.leases.deposits import DepositRunner
from shoal._core.agent.leases.granting import LeaseGranter
from shoal._core.agent.leases.lease import Lease
from shoal._core.agent.leases.lending import CpuLending
from shoal._core.agent.leases.preemption import Preemptor
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.leases.task_leases import TaskLeases
from shoal._core.agent.leases.time_limits import TimeLimits
from shoal._core.agent.logs.sender import LogSender
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.membership.drain import NodeDrain
from shoal._core.agent.membership.idleness import IdleShutdown
from shoal._core.agent.membership.liveness import Liveness, NodeExitReason
from shoal._core.agent.node_report import (
    GetUtilization,
    NodeReporter,
    ReadRunningCalls,
    no_utilization,
)
from shoal._core.agent.scheduler.endings import Endings
from shoal._core.agent.scheduler.fair_share import FairShare
from shoal._core.agent.scheduler.quota_client import QuotaClient
from shoal._core.agent.scheduler.request_copies import RequestCopies
from shoal._core.agent.scheduler.request_manager import RequestManager
from shoal._core.agent.scheduler.request_queue import RequestQueue
from shoal._core.agent.scheduler.reservations import Reservations
from shoal._core.agent.scheduler.scheduler import Scheduler
from shoal._core.agent.scheduler.staggering import Staggering
from shoal._core.agent.scheduler.time_slicing import TimeSlicer
from shoal._core.agent.scheduler.worker_limit import NO_WORKER_CAP, WorkerCap, WorkerLimit
from shoal._core.agent.stuck_work import StuckWorkDetector
from shoal._core.agent.usage_meter import UsageMeter
from shoal._core.agent.workers.exit_events import record_exit
from shoal._core.agent.workers.handle import WorkerHandle
from shoal._core.agent.workers.idle_memory import IdleMemory
from shoal._core.agent.workers.job_exit import JobExitWaiter
from shoal._core.agent.workers.memory_pressure import MemoryPressure
from shoal._core.agent.workers.pool import WorkerHost, WorkerPool
from shoal._core.agent.workers.registry import WorkerRegistry
from shoal._core.events.kinds import EventKind, EventSource
from shoal._core.events.recorder import EventSink, discard
from shoal._core.events.reporter import EventReporter
from shoal._core.ids import short_id
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock, Debounce, Outbox, Router
from shoal._core.protocol.messages import (
    ActorInfo,
    Answer,
    BundleTerms,
    CordonNode,
    LeaseGranted,
    NodeInfo,
    Ping,
    RegisterNode,
    RelabelNode,
    UpdateAccounts,
    WorkerExit,
)
from shoal._core.protocol.probes import StartProbe
from shoal._core.protocol.questions import Questions
from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT, Account
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.resources import CPU, STORE, UNIT, Shape
from shoal._core.store.catalog import Catalog
from shoal._core.store.storage import Storage

_STORE_REPORT_INTERVAL_S = 0.05


class Agent:
    """All the machines of one node. The keyword arguments are what they need of the real world."""

    def __init__(
        self,
        here: NodeView,
        info: NodeInfo,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        *,
        host: WorkerHost,
        storage: Storage,
        fence: Callable[[str], None],
        probe: StartProbe,
        end_node: Callable[[NodeExitReason], None],
        save_job_files: Callable[[], bool] = lambda: True,
        worker_cap: WorkerCap = NO_WORKER_CAP,
        is_worker_large: Callable[[str], bool] = lambda name: False,
        log_event: EventSink = discard,
        get_utilization: GetUtilization = no_utilization,
        read_running_calls: ReadRunningCalls = lambda name: None,
    ) -> None:
        self._info = info
        self._outbox = outbox
        self._clock = clock
        self._schedule_soon = Debounce(clock, self._schedule_now)
        self._accounts: dict[str, Account] = {}  # As the control service last sent them.
        self.questions = questions
        self.events = EventReporter(
            EventSource.AGENT, short_id(here.node_id), clock, questions, log_event, here.node_id
        )
        self.recorder = self.events.recorder
        self.usage_meter = UsageMeter(outbox, clock)
        self.cluster = ClusterView(here, outbox, clock, events=self, fence=fence)

        totals = here.resource_pool.total.amounts
        cpus = max(1, totals.get(CPU, 0) // UNIT)
        store_bytes = totals.get(STORE, 0) // UNIT
        store_changed = Debounce(clock, self._report_store, _STORE_REPORT_INTERVAL_S)
        self.catalog = Catalog(
            here.address, outbox, clock, storage, store_bytes, store_changed, questions
        )
        self.workers = WorkerPool(outbox, clock, host, events=self, warm_count=cpus)
        self._build_lease_machines()
        self._build_scheduler(worker_cap)

        leases, revoker, workers = self.leases, self.revoker, self.workers
        self.deposits = DepositRunner(
            here, leases, revoker, self.queue, self.requests, outbox, clock, questions
        )
        self.bundles = NodeBundles(
            self.cluster,
            leases,
            revoker,
            self.requests,
            self.reservations,
            self.endings,
            outbox,
            events=self,
        )
        self.job_exit = JobExitWaiter(workers, leases, revoker, outbox, clock)
        self.memory_pressure = MemoryPressure(leases, revoker, workers, self.catalog, clock)
        self.idle_memory = IdleMemory(workers, clock, questions, is_worker_large)
        self.worker_registry = WorkerRegistry(clock)
        self.logs = LogSender(here.node_id, outbox, clock, questions, self.actor_of)
        self.reporter = NodeReporter(
            self.cluster,
            leases,
            self.queue,
            self.catalog,
            self.worker_registry,
            self.logs,
            outbox,
            clock,
            questions,
            get_utilization,
            read_running_calls,
        )
        self.garbage = GarbageRequests(self.cluster, outbox, clock)
        self.lending = CpuLending(
            self.cluster, leases, revoker, self.queue, outbox, clock, self.resources_changed
        )
        self.stuck_work = StuckWorkDetector(
            self.cluster, leases, self.queue, self.quotas, self.garbage, outbox, clock
        )

        self.liveness = Liveness(
            self.cluster,
            outbox,
            clock,
            questions,
            self.recorder,
            self.worker_registry,
            is_head=info.is_head,
            grace_s=info.grace_s,
            probe=probe,
            end_node=end_node,
        )
        self.drain = NodeDrain(
            self.cluster,
            revoker,
            workers,
            self.catalog,
            outbox,
            clock,
            questions,
            self.recorder,
            save_job_files=save_job_files,
            end_node=end_node,
        )
        self.idle_shutdown = IdleShutdown(
            self.cluster, leases, revoker, workers, self.drain, outbox, clock
        )

    def _build_lease_machines(self) -> None:
        here, workers, outbox, clock = self.cluster.here, self.workers, self._outbox, self._clock
        self.leases = leases = LeaseTable(here, workers, clock, events=self)
        self.revoker = revoker = LeaseRevoker(leases, workers, outbox, clock)
        self.granter = LeaseGranter(
            here,
            leases,
            revoker,
            workers,
            outbox,
            clock,
            start_deposited_task=self._start_deposited_task,
            resources_changed=self.resources_changed,
        )
        self.task_leases = TaskLeases(leases, revoker, workers, outbox, clock, self._schedule_now)
        self.actor_leases = ActorLeases(leases, workers, outbox)
        self.preemptor = Preemptor(leases, revoker, workers, self.recorder, self.resources_changed)
        self.time_limits = TimeLimits(leases, revoker, clock, self.recorder)
        self.endings = Endings(here.resource_pool, leases, self.time_limits, clock)

    def _build_scheduler(self, worker_cap: WorkerCap) -> None:
        leases, revoker, outbox, clock = self.leases, self.revoker, self._outbox, self._clock
        schedule_soon = self._schedule_soon
        copies = RequestCopies(self.cluster, outbox)
        self.queue = RequestQueue(self.cluster, leases.open_counts)
        self.fair_share = FairShare(self.cluster.here, self._accounts, clock)
        self.reservations = Reservations(
            self.cluster,
            self.endings,
            leases,
            revoker,
            self.fair_share,
            clock,
            schedule_soon=schedule_soon,
            resources_changed=self.resources_changed,
        )
        gpu_sizes = self.cluster.here.resource_pool.total.gpu_sizes
        self.quotas = QuotaClient(
            self._accounts, gpu_sizes, leases, revoker, self.preemptor, outbox, clock, schedule_soon
        )
        self.worker_limit = WorkerLimit(
            worker_cap, self.workers, leases, self.granter, revoker, outbox, clock, schedule_soon
        )
        self.requests = RequestManager(
            self.queue, copies, self.reservations, self.quotas, outbox, clock, schedule_soon
        )
        self.staggering = Staggering(
            self.cluster, self.queue, self.fair_share, clock, schedule_soon
        )
        time_slicer = TimeSlicer(leases, revoker, self.queue, self.fair_share, clock, schedule_soon)
        self.scheduler = Scheduler(
            cluster=self.cluster,
            queue=self.queue,
            requests=self.requests,
            copies=copies,
            leases=leases,
            granter=self.granter,
            revoker=revoker,
            fair_share=self.fair_share,
            time_slicer=time_slicer,
            preemptor=self.preemptor,
            reservations=self.reservations,
            quotas=self.quotas,
            worker_limit=self.worker_limit,
            clock=clock,
            schedule_soon=schedule_soon,
            requests_left_waiting=self._requests_left_waiting,
        )

    def join(self, router: Router) -> None:
        """Begins to take messages, and asks the control service to let this node join."""
        router.add(self, self.cluster, self.liveness, self.drain, self.idle_shutdown)
        router.add(self.requests, self.reservations, self.quotas, self.bundles)
        router.add(self.task_leases, self.actor_leases, self.time_limits, self.deposits)
        router.add(self.lending)
        router.add(self.workers, self.job_exit, self.worker_registry, self.logs, self.catalog)
        router.add(self.reporter, self.usage_meter, self.stuck_work, self.garbage)
        self._outbox[CONTROL].append(RegisterNode(self.cluster.snapshot(), self._info))

    def check(self) -> None:
        self.workers.check()
        self.leases.check()
        self.queue.check()
        self.reservations.check()
        self.bundles.check()
        self.catalog.check()
        self.logs.check()

    def actor_of(self, worker_name: str) -> ActorInfo | None:
        worker = self.workers.by_name.get(worker_name)
        lease = self.leases.of_worker(worker) if worker else None
        return lease.actor if lease else None

    # From the network.

    def on_peer_lost(self, peer: str) -> None:
        self.deposits.peer_lost(peer)
        self.questions.on_peer_lost(peer)
        self.cluster.peer_lost(peer)
        # Requests before leases: what a dead holder's leases free must not go to that holder.
        self.requests.peer_lost(peer)
        self.revoker.peer_lost(peer)
        self.workers.peer_lost(peer)
        self.liveness.peer_lost(peer)
        # After leases: releasing one makes the drain note its holder, which it must now forget.
        self.drain.peer_lost(peer)

    def on_peer_restarted(self, peer: str) -> None:
        """Tells a restarted control service all that it needs to know of this node."""
        self.reservations.peer_restarted(peer)
        # Quotas before registering: once every node is back, the service grants quota again.
        self.quotas.peer_restarted(peer)
        registration = RegisterNode(
            self.cluster.snapshot(),
            self._info,
            is_returning=self.cluster.has_joined,
            actor_leases=[lease.number for lease in self.leases if lease.hosts_actor],
            command_leases=[lease.number for lease in self.leases if lease.hosts_supervisor],
            bundles=self.bundles.holdings(),
        )
        self._outbox[peer].append(registration)
        # The rest after registering, so that the service knows who is speaking.
        self.questions.on_peer_restarted(peer)
        self.requests.peer_restarted(peer)
        self.usage_meter.peer_restarted(peer)
        self.worker_registry.report_all_again()

    def on_ping(self, peer: str, message: Ping) -> None:
        """`Questions` is kept out of the router, so that the two methods above can order it."""
        self.questions.on_ping(peer, message)

    def on_answer(self, peer: str, message: Answer) -> None:
        self.questions.on_answer(peer, message)

    def on_relabel_node(self, peer: str, message: RelabelNode) -> None:
        merged = {**self.cluster.here.labels, **message.labels}
        self.cluster.relabel({key: value for key, value in merged.items() if value is not None})
        self.revoker.revoke_all_but_actors(cause="it was granted under the old labels")
        self._outbox[peer].append(message.answer(None))

    def on_cordon_node(self, peer: str, message: CordonNode) -> None:
        if message.user and message.is_cordoned != self.cluster.here.is_cordoned:
            kind = EventKind.NODE_CORDONED if message.is_cordoned else EventKind.NODE_UNCORDONED
            verb = "cordoned" if message.is_cordoned else "uncordoned"
            text = f"Node {short_id(message.node_id)} was {verb} by {message.user}."
            self.recorder.record(kind, text, user=message.user)
        self.cluster.set_cordon(message.is_cordoned)
        if message.is_cordoned:
            self.revoker.revoke_all_but_actors(cause="the node is cordoned")
        if message.wants_answer:
            self._outbox[peer].append(message.answer(None))

    def on_update_accounts(self, peer: str, message: UpdateAccounts) -> None:
        before = self._accounts.copy()
        self._accounts.clear()
        self._accounts.update(message.accounts)
        for name in sorted(before.keys() | self._accounts):
            old, new = before.get(name, DEFAULT_ACCOUNT), self._accounts.get(name, DEFAULT_ACCOUNT)
            if old.quota != new.quota:
                self.quotas.quota_changed(name)
        if self.queue.entries:
            self._schedule_soon()
        if message.wants_answer:
            self._outbox[peer].append(message.answer(None))

    # From the host.

    def process_ended(self, name: str, exit: WorkerExit, limit_reached: str = "") -> None:
        """A worker's process has ended, perhaps because of a system limit that is named here."""
        worker = self.workers.by_name.get(name)
        if worker is None:
            return
        lease, pid = self.leases.of_worker(worker), self.worker_registry.pid_of(name)
        record_exit(self.recorder, worker, lease, worker.known_exit or exit, pid)
        self.worker_registry.note_end(name, worker.known_exit or exit)
        self.logs.worker_ended(name, worker.known_exit or exit)
        # Before the pool hears of it: after several failed starts, that would fail the work.
        if limit_reached and not worker.has_connected:
            self.worker_limit.note_failed_start(worker, limit_reached)
        self.workers.process_ended(name, exit)

    # From the lease table: `LeaseEvents`.

    def resources_changed(self) -> None:
        self._schedule_soon()
        self.cluster.report_soon()
        self.idle_shutdown.note_change()
        self.idle_memory.check_soon()

    def lease_holding_changed(self, lease: Lease, before: Shape) -> None:
        job_policy, request = lease.job_policy, lease.request
        is_charged = request.membership is None  # Otherwise its bundle is.
        self.fair_share.holding_changed(
            job_policy, request.priority, before, lease.held, is_charged=is_charged
        )
        if is_charged:
            self.usage_meter.holding_changed(job_policy, before, lease.held)

    def lease_released(self, lease: Lease) -> None:
        self.lending.lease_released(lease)
        self.time_limits.lease_released(lease)
        self.reservations.lease_released(lease)
        self.quotas.lease_released(lease)
        self.fair_share.lease_released(lease)
        self.staggering.lease_released(lease)
        self.bundles.return_emptied()
        self.drain.lease_released(lease)

    # From the bundles: `BundleEvents`, which has `resources_changed` too.

    def bundle_holding_changed(self, terms: BundleTerms, before: Shape, after: Shape) -> None:
        job_policy = terms.job_policy
        self.fair_share.holding_changed(job_policy, terms.priority, before, after, is_charged=True)
        self.usage_meter.holding_changed(job_policy, before, after)

    # From the worker pool: `WorkerEvents`.

    def worker_ready(self, worker: WorkerHandle) -> None:
        self.granter.worker_ready(worker)

    def worker_exit_progressed(self) -> None:
        self.job_exit.answer_finished()

    def worker_exited(self, worker: WorkerHandle, exit: WorkerExit) -> None:
        self.revoker.worker_exited(worker, exit)

    # From the view of the cluster: `ClusterEvents`.

    def cluster_changed(self) -> None:
        self._schedule_soon()

    def node_replaced(self, old: NodeView | None, new: NodeView | None) -> None:
        self.fair_share.node_replaced(old, new)
        if old is None:
            self._clock.after(0, shrink_slots, self.leases, self.cluster)  # Once it is in the view.

    def has_waiting_requests(self) -> bool:
        return bool(self.queue.entries or self.reservations.holds)

    def update_own_view(self) -> None:
        here = self.cluster.here
        here.usage = self.fair_share.usage_here()
        here.endings = self.endings.in_pool(here.resource_pool)
        if reservation := here.resource_pool.reservation:
            here.resource_pool.reservation = reservation.at(self._clock.date())
        here.waiting = len(self.queue.entries)
        here.lowest_waiting = self.queue.lowest_priority()

    # From single machines.

    def _schedule_now(self) -> None:
        # Work may be spilled to a new node before that has heard of the accounts' quotas.
        knows_accounts = self.cluster.has_joined or self._info.is_head
        if knows_accounts and not self.staggering.is_waiting:
            self.scheduler.run_pass()

    def _requests_left_waiting(self) -> None:
        self.stuck_work.check_soon()
        self.lending.check_soon()

    def _start_deposited_task(self, lease: Lease, grant: LeaseGranted) -> bool:
        return self.deposits.start_on_new_lease(lease, grant)

    def _report_store(self) -> None:
        allocator = self.catalog.allocator
        self.cluster.here.store_used = allocator.used
        self.garbage.note_store_use(allocator.used / max(1, allocator.capacity))
        self.cluster.report_soon()
