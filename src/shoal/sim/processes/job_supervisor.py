"""The simulated commands of submitted jobs. Each start is checked against all earlier ones."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.messages import (
    Assignment,
    RunAssignment,
    SubmissionOutcome,
    SubmissionSpec,
    SubmissionStatus,
    run_name,
)
from shoal.sim.engine.world import World
from shoal.sim.history import CommandHistory
from shoal.sim.processes.owner import OwnerProcess
from shoal.sim.task_script import is_in_zone

_PORT = 29500


class Command(NamedTuple):
    """Stands for a job's command. It prints the id of its job or run, waits, and exits."""

    seconds: float
    exit_code: int = 0
    zone: str = ""
    failing_part: int | None = None  # If set, only the run or the rank of this number fails.
    throttle: int = 0  # As its array was submitted with.


class SimulatedCommandHost:
    """The `CommandHost` of a simulated worker. `note_use` is told what its command is using."""

    def __init__(self, worker: OwnerProcess, note_use: Callable[[Assignment | None], None]) -> None:
        self._worker = worker
        self._note_use = note_use
        self._assignment: Assignment | None = None
        worker.world.history.supervisors.append(worker.address)

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def free_port(self) -> int:
        return _PORT

    def start(
        self,
        spec: SubmissionSpec,
        run: RunAssignment,
        printed: Callable[[bytes], None],
        ended: Callable[[SubmissionOutcome], None],
    ) -> "_SimulatedCommand":
        worker, world = self._worker, self._worker.world
        command = msgspec.json.decode(spec.command[0], type=Command)
        name = run_name(spec.submission_id, run.index)
        record = CommandHistory(
            spec.submission_id, worker.address, run.attempt, run.rank, world.now
        )
        assert is_in_zone(worker.node.labels, command.zone), (
            "a job runs where its selector rules out"
        )
        _check_start(world, name, record, command)
        world.history.commands.setdefault(name, []).append(record)

        def finish(outcome: SubmissionOutcome) -> None:
            self._note_use(None)
            ended(outcome)

        self._note_use(self._assignment)
        worker.clock.after(0, printed, name.encode())
        part = run.index if run.rank is None else run.rank
        code = command.exit_code if command.failing_part in (None, part) else 0
        return _SimulatedCommand(worker, name, record, command.seconds, code, finish)


class _SimulatedCommand:
    """One run. If it is paused when its time is up, it ends on being resumed."""

    has_survivors = False

    def __init__(
        self,
        worker: OwnerProcess,
        name: str,
        record: CommandHistory,
        seconds: float,
        exit_code: int,
        ended: Callable[[SubmissionOutcome], None],
    ) -> None:
        self._worker = worker
        self._name = name
        self._record = record
        self._ended = ended
        self._ends_at = worker.world.now + seconds
        status = SubmissionStatus.FAILED if exit_code else SubmissionStatus.SUCCEEDED
        self._outcome = SubmissionOutcome(status, "", exit_code=exit_code)
        worker.clock.after(seconds, self._end_unless_paused)

    def stop(self, outcome: SubmissionOutcome, grace_s: float) -> None:
        self._worker.clock.after(0, self._end, outcome)

    def pause(self) -> None:
        self._record.is_paused = True

    def resume(self) -> None:
        _check_runs_alone(self._worker.world, self._name, self._record)
        self._record.is_paused = False
        left_s = max(0.0, self._ends_at - self._worker.world.now)
        self._worker.clock.after(left_s, self._end_unless_paused)

    def kill(self) -> None:
        self.stop(SubmissionOutcome(SubmissionStatus.FAILED, "It was killed."), 0.0)

    def _end_unless_paused(self) -> None:
        if not self._record.is_paused:
            self._end(self._outcome)

    def _end(self, outcome: SubmissionOutcome) -> None:
        if self._record.outcome is None:
            self._record.outcome = outcome
            self._ended(outcome)


def _check_start(world: World, name: str, new: CommandHistory, command: Command) -> None:
    history = world.history
    earlier = history.commands.get(name, [])
    of_same_rank = [each for each in earlier if each.rank == new.rank]
    assert all(each.attempt != new.attempt for each in of_same_rank), (
        "a job's command was started twice"
    )
    _check_runs_alone(world, name, new)
    peers = [node_key_of(each.worker) for each in earlier if each.attempt == new.attempt]
    assert node_key_of(new.worker) not in peers, "two ranks of a gang share a node"
    if command.throttle:
        running = {
            other
            for other, starts in history.commands.items()
            for each in starts
            if each.job == new.job and _is_running(world, each)
            if node_key_of(each.worker) not in history.faulted_nodes
        }
        assert len(running | {name}) <= command.throttle, "an array has passed its throttle"


def _check_runs_alone(world: World, name: str, record: CommandHistory) -> None:
    others = [e for e in world.history.commands.get(name, []) if e.attempt != record.attempt]
    assert not any(_is_running(world, each) for each in others), "a job runs twice at once"


def _is_running(world: World, record: CommandHistory) -> bool:
    worker = world.processes.get(record.worker)
    is_live = worker is not None and not worker.is_frozen
    return is_live and record.outcome is None and not record.is_paused
