"""The simulator must be able to fail: each bug here is caught, by the check meant for it."""

import inspect
import re
import sys
import textwrap
import warnings
from typing import NamedTuple

import pytest

from shoal._core.agent.leases.preemption import Preemptor
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.task_leases import TaskLeases
from shoal._core.agent.leases.time_limits import TimeLimits
from shoal._core.agent.membership.drain import NodeDrain
from shoal._core.agent.scheduler.fair_share import FairShare
from shoal._core.agent.scheduler.queued_request import QueuedRequest
from shoal._core.agent.scheduler.reservations import Reservations
from shoal._core.control.accounts.usage import UsageRecorder
from shoal._core.control.actors.manager import ActorManager
from shoal._core.control.groups.manager import GroupManager
from shoal._core.control.groups.placer import GroupPlacer
from shoal._core.control.groups.reservations import GroupReservations
from shoal._core.control.quota_ledger import Amounts
from shoal._core.control.quotas import QuotaManager
from shoal._core.control.submissions.dispatcher import RunDispatcher
from shoal._core.control.submissions.lifecycle import JobLifecycle
from shoal._core.control.submissions.states import ArrayRuns, SubmittedJob
from shoal._core.control.submissions.supervisors import SupervisorTable
from shoal._core.control.submissions.table import SubmissionTable
from shoal._core.owner.actor_connection import ActorConnection
from shoal._core.owner.leases import Leases as OwnerLeases
from shoal._core.owner.lineage import Lineage
from shoal._core.owner.objects import Objects
from shoal._core.owner.references import References
from shoal._core.owner.task_manager import TaskManager
from shoal._core.protocol.channels import ReliableChannels
from shoal._core.scheduling.labels import Constraint
from shoal._core.scheduling.node_view import Reservation
from shoal._core.scheduling.shares import Shares
from shoal._core.store.catalog import Catalog
from shoal._core.store.eviction import Evictor
from shoal._core.worker.backpressure import Backpressure
from shoal._core.worker.machine import WorkerMachine
from shoal.sim.seeds import has_accounts, has_contention, run_seed

SEEDS = 200


class Bug(NamedTuple):
    method: object
    wrong: str
    complaint: str = ""  # A pattern. Without one, the bug upsets too much to say what comes first.
    right: str = ""  # What `wrong` replaces. Without it, `wrong` becomes the first statement.
    needs_contention: bool = False
    needs_accounts: bool = False
    likely_seed: int = 0  # Tried first, only to save time.


BUGS = {
    "every actor call fails": Bug(
        ActorConnection.enqueue,
        "return self._tasks.fail(task, self._unavailable('it is restarting'))",
        "nothing explains the error of .*ActorUnavailableError",
        likely_seed=2,
    ),
    "every task in a group fails": Bug(
        OwnerLeases.enqueue,
        "if task.spec.request.membership: "
        "return self._tasks.fail(task, failure_of(WorkerCrashedError()))",
        "nothing explains the error of .*WorkerCrashedError",
        likely_seed=5,
    ),
    "actors never restart": Bug(
        ActorManager._may_restart,
        "return False",
        "nothing explains the error of .*ActorDiedError",
        likely_seed=6,
    ),
    "cancel does nothing": Bug(
        TaskManager.cancel, "return", "a cancelled task (goes on|was sent)", likely_seed=8
    ),
    "preemption does nothing": Bug(
        Preemptor.preempt, "return", "urgent work waits for preemptible work", likely_seed=6
    ),
    "a drain moves no objects": Bug(
        NodeDrain._move_objects,
        "return False",
        "has left with an object that is needed",
        likely_seed=9,
    ),
    "a running task does not hear that it is cancelled": Bug(
        WorkerMachine.on_cancel_task, "return", "a cancelled task goes on", likely_seed=10
    ),
    "a cancelled task's children go on": Bug(
        TaskManager.cancel_children, "return", "a cancelled task goes on", likely_seed=10
    ),
    "a forced cancel does not kill": Bug(
        TaskLeases.on_recall_tasks,
        "message.kill_ticket = 0",
        "a cancelled task goes on",
        likely_seed=2,
    ),
    "a time limit is ignored": Bug(
        TimeLimits.on_task_time_limit, "return", "a task outlives its time limit", likely_seed=15
    ),
    "a time limit comes early": Bug(
        TimeLimits.on_task_time_limit,
        "message.limit_s /= 10_000",
        "nothing explains the error of .*TaskTimeoutError",
        likely_seed=10,
    ),
    "max_retries is ignored": Bug(
        TaskManager.retry_or_fail,
        "if not task.route.actor_id and not task.cancelled: return self.fail(task, error(task))",
        "nothing explains the error of .*Worker(Crashed|LostWithNode)Error",
        likely_seed=0,
    ),
    "max_task_retries is ignored": Bug(
        TaskManager.retry_or_fail,
        "if task.route.actor_id: return self.fail(task, error(task))",
        "nothing explains the error of .*ActorUnavailableError",
        likely_seed=6,
    ),
    "retry_exceptions is ignored": Bug(
        TaskManager.on_task_done,
        "message.retriable = False",
        "nothing explains the error of .*ScriptedError",
        likely_seed=5,
    ),
    "a crash spends no retry": Bug(
        TaskManager.retry_or_fail,
        "task.attempts -= task.may_retry",
        "work ran beyond its retries",
        likely_seed=18,
    ),
    "a preempted task spends a retry": Bug(
        OwnerLeases.on_tasks_recalled,
        "message.is_preempted = False",
        "nothing explains the error of .*WorkerCrashedError",
        likely_seed=42,
    ),
    "a preempted actor spends a restart": Bug(
        ActorManager.worker_exited,
        "if message.exit.reason is ExitReason.PREEMPTED: message.exit = type(message.exit)()",
        "nothing explains the error of .*ActorDiedError",
        likely_seed=6,
    ),
    "actors restart without limit": Bug(
        ActorManager._may_restart,
        "return actor.info.max_restarts != 0",
        "an actor was restarted too often",
        likely_seed=13,
    ),
    "kill does nothing": Bug(
        ActorManager.on_kill_actor,
        "if message.reason == 'killed': message.actor_id = b''",
        "a killed actor goes on",
        likely_seed=11,
    ),
    "an item does not reach the reference that was taken in advance": Bug(
        TaskManager._add_item,
        "stream.peeked.pop(item.index, None)",
        "feasible work never finished",
        likely_seed=2,
    ),
    "an actor's limit is ignored": Bug(
        Backpressure._give_turns,
        "if False:",
        "an actor's generators are too far ahead",
        right="if counted and counted + options.objects_per_yield > options.actor_backpressure:",
        likely_seed=22,
    ),
    "a retry queues behind a generator that waits": Bug(
        ActorConnection._calls_to_wait_for,
        "return []",
        "feasible work never finished",
        likely_seed=72,
    ),
    "a rerun queues behind a generator that waits": Bug(
        ActorConnection._lift_backpressure, "return", "feasible work never finished", likely_seed=7
    ),
    "free does nothing": Bug(Objects.free, "return", "a freed object has a value", likely_seed=7),
    "a lost object is never made again": Bug(
        Lineage.add,
        "return",
        "nothing explains the error of .*ObjectReconstructionFailedError",
        likely_seed=3,
    ),
    "a removed group's tasks go on": Bug(
        LeaseRevoker.kill,
        "if not lease.request.for_actor: return",
        "a task outlives its group",
        likely_seed=39,
    ),
    "a group's lost bundle is not replaced": Bug(
        GroupManager.node_died,
        "return",
        "a group's lost bundle is not replaced",
        likely_seed=51,
    ),
    "a task that waits keeps its CPUs": Bug(
        TaskLeases.on_task_blocked, "return", "a task that waits keeps its CPUs", likely_seed=7
    ),
    "a dead driver's tasks go on": Bug(
        LeaseRevoker.peer_lost,
        "return",
        "a task outlives its driver|with every (driver gone|reference)",
        likely_seed=0,
    ),
    "a selector is ignored": Bug(
        Constraint.holds, "return True", "its selector rules out", likely_seed=2
    ),
    "a selector's negation is ignored": Bug(
        Constraint.holds, "if self.negated: return True", "its selector rules out", likely_seed=3
    ),
    "a detached actor dies with its creator": Bug(
        ActorManager.on_register_actor,
        "message.info.detached = False",
        "a detached actor has vanished",
        likely_seed=7,
    ),
    "a detached group dies with its creator": Bug(
        GroupManager.on_create_group,
        "message.spec.detached = False",
        "a detached group has vanished",
        likely_seed=5,
    ),
    "an actor outlives its creator": Bug(
        ActorManager.on_register_actor,
        "message.info.detached = True",
        "control has actors",
        likely_seed=0,
    ),
    "the queue ignores a job's priority": Bug(
        SubmittedJob.__init__,
        "spec.priority = 0",
        "jobs began out of turn",
        likely_seed=4,
    ),
    "the queue ignores a job's selector": Bug(
        SubmittedJob.__init__,
        "spec.selector = ()",
        "a job runs where its selector rules out",
        likely_seed=4,
    ),
    "a running job is not told to stop": Bug(
        SupervisorTable.stop, "return", "a stopped job (goes on|was killed)", likely_seed=4
    ),
    "a restarted service forgets its jobs": Bug(
        SubmissionTable.restore,
        "return",
        "a job was forgotten|a job that has room never began",
        likely_seed=134,
    ),
    "a restarted service forgets which runs have begun": Bug(
        RunDispatcher.restore,
        "return [self._table.take_back(job) for job in self._table.with_runs() "
        "if job.state is SubmissionState.RUNNING and not job.runs]",
        "a job's command was started twice",
        likely_seed=63,
    ),
    "a retry does not wait for a node that is cut off": Bug(
        JobLifecycle._retry_when_safe,
        "self._retry_at.clear()",
        "a job runs twice at once",
        likely_seed=199,
    ),
    "a job does not wait for those that it comes after": Bug(
        SubmissionTable.submit,
        "awaited = []",
        "a job began too soon|ran after one that failed",
        likely_seed=10,
    ),
    "a gang has room for only one rank": Bug(
        RunDispatcher._gather_gang,
        "return self._give_runs(supervisor, report)",
        "a job (succeeded|failed) without its command",
        likely_seed=4,
    ),
    "an array ignores its throttle": Bug(
        ArrayRuns.__init__,
        "spec = ArraySpec(spec.ranges)",
        "an array has passed its throttle",
        likely_seed=63,
    ),
    "nothing is reserved for a gang": Bug(
        GroupReservations._review,
        "return",
        "a gang was starved",
        needs_contention=True,
        likely_seed=16,
    ),
    "a lender is released before the owner knows the borrower": Bug(
        References.borrow,
        right="if lender and object_id in self._unconfirmed:",
        wrong="if False:",
        complaint="a borrowed object was freed",
        likely_seed=4,
    ),
    "a recall hands back the task that has begun": Bug(
        OwnerLeases.on_tasks_recalled,
        right="task.ticket > message.begun",
        wrong="task.ticket >= message.begun",
        likely_seed=3,
    ),
    "a revoked lease is freed while its task runs": Bug(
        LeaseRevoker.revoke,
        right="if not lease.is_running_a_task:",
        wrong="if True:",
        likely_seed=3,
    ),
    "a pinned blob's space is given away": Bug(
        Catalog._free, right="if not blob.pin_count:", wrong="if True:", likely_seed=3
    ),
    "a blob that is read while it moves to disk loses its block": Bug(
        Evictor.forget, right="self._moving.pop(blob, None)", wrong="pass", likely_seed=9
    ),
    "a blob whose file could not be written loses its block": Bug(
        Evictor._on_written,
        right="is_untouched and has_worked",
        wrong="is_untouched",
        complaint="a pinned block was given to another",
        likely_seed=4,
    ),
    "what a broken connection lost is not sent again": Bug(
        ReliableChannels._resend, right="if channel.log:", wrong="if False:", likely_seed=10
    ),
    "a group is committed before all nodes have prepared": Bug(
        GroupPlacer.on_bundles_prepared,
        right="elif not group.attempt.unprepared:",
        wrong="else:",
        complaint="a group counts as whole, and is not",
        likely_seed=2,
    ),
    "a restarted service does not repeat its orders about groups": Bug(
        GroupManager.node_returned,
        right="in registration.bundles.items():",
        wrong="in ():",
        likely_seed=144,
    ),
    "a quota grant that is on its way is not counted": Bug(
        QuotaManager._settle,
        right="if ledger.is_granted(reporter, request):",
        wrong="if False:",
        complaint="a quota is exceeded",
        likely_seed=69,
    ),
    "the lower priority goes first between jobs": Bug(
        QueuedRequest.rank,
        right="(-self.request.priority, *share,",
        wrong="(self.request.priority, *share,",
        complaint="a priority was passed over|an urgent .*task was starved",
        needs_contention=True,
        likely_seed=41,
    ),
    "weights are ignored": Bug(
        Shares.share_of,
        right="smoothed / weight",
        wrong="smoothed",
        complaint="jobs weighted",
        needs_contention=True,
        likely_seed=61,
    ),
    "nothing is kept for a large task": Bug(
        Reservations._would_starve,
        "return False",
        "large task was starved",
        needs_contention=True,
        likely_seed=1,
    ),
    "the weights of accounts are ignored": Bug(
        FairShare._weight_of, "return 1.0", "accounts weighted", needs_accounts=True, likely_seed=71
    ),
    "only one job counts against the quota of its account": Bug(
        Amounts.under,
        "quota = quota._replace(job=quota.job or 'capped-1')",
        complaint="a quota is exceeded",
        needs_accounts=True,
        likely_seed=111,
    ),
    "any job with a time limit is backfilled": Bug(
        Reservation.lets_through,
        right=" and request.time_limit_s <= self.backfill_s",
        wrong="",
        complaint="backfill has delayed",
        needs_accounts=True,
        likely_seed=191,
    ),
    "a reservation gives up on a command": Bug(
        Reservations._lose_patience,
        right=" and not lease.is_sure_to_end",
        wrong="",
        complaint="backfill has delayed|an urgent job was",
        needs_accounts=True,
        likely_seed=191,
    ),
    "use is counted again after a restart": Bug(
        UsageRecorder._save,
        right="for node_id in self._unsaved:",
        wrong="for node_id in ():",
        complaint="wrong usage",
        needs_accounts=True,
        likely_seed=191,
    ),
}


def plant(bug, monkeypatch):
    source = textwrap.dedent(inspect.getsource(bug.method))
    if bug.right:
        assert source.count(bug.right) == 1
        source = source.replace(bug.right, bug.wrong)
    else:
        source = re.sub(r"(\) -> .*:\n)", rf"\1    {bug.wrong}\n", source, count=1)
    module, made = sys.modules[bug.method.__module__], {}
    exec(source, vars(module), made)
    class_name, name = bug.method.__qualname__.split(".")
    monkeypatch.setattr(getattr(module, class_name), name, made[name])


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, monkeypatch):
    bug, others = BUGS[name], []
    plant(bug, monkeypatch)
    for seed in sorted(range(SEEDS), key=lambda seed: seed != bug.likely_seed):
        if (has_contention(seed), has_accounts(seed)) == (bug.needs_contention, bug.needs_accounts):
            try:
                run_seed(seed)
            except AssertionError as error:
                if re.search(bug.complaint, str(error)):
                    if seed != bug.likely_seed:
                        warnings.warn(f"{name}: likely_seed={seed} would be quicker", stacklevel=1)
                    return
                others.append(str(error))
    pytest.fail(f"No seed complained that {bug.complaint!r}. Other complaints: {others}")
