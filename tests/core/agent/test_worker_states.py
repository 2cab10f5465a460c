"""A worker goes through named phases, and why it ended is reported as data."""

import signal

import pytest
from agent_rig import DRIVER, AgentRig, request

from shoal._core.agent.workers.handle import WorkerPhase
from shoal._core.protocol.messages import (
    EXIT_GRACE_S,
    AskWorkerExit,
    ExitReason,
    ExitStatus,
    Output,
    Retiring,
    WorkerExit,
    WorkerExited,
)


@pytest.fixture
def rig():
    return AgentRig({"CPU": 1})


@pytest.fixture
def worker(rig):
    """An idle worker."""
    rig.ask(request({"CPU": 1}))
    rig.advance()
    (lease,) = rig.leases
    assert lease.worker.phase is WorkerPhase.BUSY
    rig.finish(lease)
    assert lease.worker.phase is WorkerPhase.IDLE
    return lease.worker


def reported_exit(rig, worker):
    rig.agent.workers.on_ask_worker_exit(DRIVER, AskWorkerExit(worker.address))
    (report,) = rig.take(WorkerExited)
    return report.exit


def test_a_worker_that_lingers_is_left_alone_and_not_reused(rig, worker):
    rig.agent.workers.retire(worker)
    assert worker.phase is WorkerPhase.ASKED_TO_EXIT
    rig.agent.workers.on_retiring(worker.address, Retiring(lingers=True))
    rig.ask(request({"CPU": 1}))
    rig.advance(2 * EXIT_GRACE_S)
    assert worker.phase is WorkerPhase.LINGERING
    assert rig.leases[0].worker is not worker


def test_a_hook_that_takes_too_long_is_killed_and_the_driver_is_told(rig, worker):
    rig.agent.workers.on_retiring(worker.address, Retiring())
    rig.advance(EXIT_GRACE_S - 0.1)
    assert worker.phase is WorkerPhase.EXITING and not rig.killed
    rig.advance(0.2)
    assert worker.phase is WorkerPhase.EXITED and rig.killed == [worker.name]
    (warning,) = rig.take(Output)
    assert "had not finished exiting after 30 s" in warning.text
    assert reported_exit(rig, worker).reason is ExitReason.EXIT_TIMED_OUT


@pytest.mark.parametrize(
    ("returncode", "words"),
    [
        (0, "exited with status 0"),
        (10, "exited with status 10"),
        (-signal.SIGSEGV, "was killed by SIGSEGV"),
        (-signal.SIGKILL, "was killed by SIGKILL, from `kill -9` or for lack of memory"),
    ],
)
def test_an_unexpected_exit_is_reported_with_its_status(rig, worker, returncode, words):
    status = ExitStatus.from_returncode(returncode)
    rig.agent.process_ended(worker.name, WorkerExit(status=status))
    exit = reported_exit(rig, worker)
    assert (exit.reason, exit.status, exit.describe()) == (ExitReason.UNKNOWN, status, words)


def test_every_reason_can_be_put_into_words():
    assert len({WorkerExit(reason).describe() for reason in ExitReason}) == len(ExitReason)
