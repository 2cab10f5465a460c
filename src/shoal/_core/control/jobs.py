"""Jobs: the driver programs that have connected to the cluster, and how their workers end.

For the commands of `shoal job submit`, see `submissions/`.
"""

import copy
import itertools

from shoal._core.control.actors.manager import ActorManager
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.records import Records
from shoal._core.events.recorder import Subjects
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    DriverFailed,
    EndWorkers,
    JobRecord,
    ListJobs,
    Ping,
    RegisterJob,
)
from shoal._core.protocol.questions import Questions, ask_all

_ENDED_KEPT = 1000
_AGENT_TIMEOUT_S = 2.0  # A driver that is ending waits no longer than this for a silent node.


class JobManager:
    """Keeps the record of each job. A job runs for as long as its driver lives."""

    def __init__(self, outbox: Outbox, clock: Clock, nodes: NodeTable, records: Records) -> None:
        self._clock = clock
        self._nodes = nodes
        self._outbox = outbox
        self._records = records
        saved = records.restore("job", JobRecord).values()
        self._running = {job.driver: job for job in saved if job.is_running}
        self._ended = {job.driver: job for job in saved if not job.is_running}
        self.forgotten = records.restore("dropped jobs", int).get("", 0)
        for driver in self._running:
            outbox[driver].append(Ping())  # If it has ended meanwhile, this finds out.

    def on_register_job(self, peer: str, message: RegisterJob) -> None:
        message.job.began_at = self._clock.date()
        self._running[peer] = message.job
        self._records.save("job", peer, message.job)

    def on_driver_failed(self, peer: str, message: DriverFailed) -> None:
        if job := self._running.get(peer):
            job.uncaught = message.uncaught
            self._records.save("job", peer, job)

    def on_list_jobs(self, peer: str, message: ListJobs) -> None:
        jobs = [*self._ended.values(), *self._running.values()]
        self._outbox[peer].append(message.answer(jobs))

    def subjects_of(self, job_id: str) -> Subjects:
        """The account of a program, and the submitted job that ran it, for its events."""
        for job in itertools.chain(self._running.values(), reversed(self._ended.values())):
            if job.job_id == job_id:
                policy = job.job_policy
                submission_id = "" if policy.job == job_id else policy.job
                return Subjects(submission_id=submission_id, account=policy.account)
        return Subjects()

    def peer_lost(self, peer: str) -> None:
        if peer in self._running:
            job = self._ended[peer] = self._running.pop(peer)
            job.is_running = False
            job.ended_at = self._nodes.end_time_of(peer, job.began_at)
            self._records.save("job", peer, job)
        if len(self._ended) > _ENDED_KEPT:
            self._forget_one()

    def _forget_one(self) -> None:
        """The oldest of those that failed, or of the others, whichever are more."""
        failed = [job for job in self._ended.values() if job.uncaught]
        others = [job for job in self._ended.values() if not job.uncaught]
        driver = max(others, failed, key=len)[0].driver
        del self._ended[driver]
        self.forgotten += 1
        self._records.erase("job", driver)
        self._records.save("dropped jobs", "", self.forgotten)


class JobShutdown:
    """Ends the actors of a driver that is ending, and tells it if workers are still exiting."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        actors: ActorManager,
        questions: Questions,
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._actors = actors
        self._questions = questions

    def on_end_workers(self, peer: str, message: EndWorkers) -> None:
        def answer(is_exiting: dict[str, bool], silent: list[str]) -> None:
            self._outbox[peer].append(message.answer(any(is_exiting.values())))

        self._actors.end_owned_by(peer)
        asked = {record.view.address: copy.copy(message) for record in self._nodes.alive.values()}
        ask_all(self._questions, self._clock, asked, _AGENT_TIMEOUT_S, answer)
