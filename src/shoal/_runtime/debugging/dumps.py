"""For an agent: gets stacks from the memory of processes that do not answer, or cannot be asked.

A worker has written its `Landmarks` into the file of its gate (`worker/main.py`). Those of its
subprocesses follow from them, and those of a driver from the agent's own.
"""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from shoal._core.agent.stack_sampling import Dump
from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import ProcessStacks, SampleOutcome, Stack
from shoal._runtime.debugging.frames import Place
from shoal._runtime.debugging.interpreter_memory import UnreadableError, program_threads
from shoal._runtime.debugging.landmarks import Landmarks, landmarks_of
from shoal._runtime.debugging.sampling import SAMPLE_INTERVAL_S, describe_place
from shoal._runtime.debugging.subprocesses import sample_subprocesses
from shoal._runtime.linux.processes import children, is_running, is_stopped
from shoal._runtime.linux.this_process import interpreter_landmarks
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import pid_at
from shoal._runtime.net.shortages import start_thread

_OBSERVATION_S = 0.5  # If no thread moves for so long, the worker will not answer soon.
_LONGEST_LANDMARKS = 100


class WorkerFiles(Protocol):
    """Where a node's workers are."""

    def pid_and_gate(self, name: str) -> tuple[int, int] | None:
        """The process id of a live worker, and the descriptor of its gate."""


class MemoryDumper:
    """The `StackDumper` of a real node."""

    def __init__(self, loop: EventLoop, workers: WorkerFiles, node_folder: str) -> None:
        self._loop = loop
        self._workers = workers
        self._node_folder = node_folder
        self._waiting: dict[str, list[Callable[[Dump], None]]] = {}  # By process.

    def dump(self, process: str, then: Callable[[Dump], None]) -> None:
        if process in self._waiting:
            self._waiting[process].append(then)
        elif found := self._worker(process) or self._driver(process):
            self._waiting[process] = [then]
            start_thread(self._loop, partial(self._dump_in_thread, process, *found), "shoal-stacks")
        else:
            then(Dump(ProcessStacks(process, SampleOutcome.SILENT)))

    def sample_subprocesses(
        self, process: str, until: float, then: Callable[[list[Stack]], None]
    ) -> None:
        def sample(pid: int, landmarks: Landmarks) -> None:
            stacks = []
            try:
                stacks = sample_subprocesses(pid, landmarks, until)
            finally:
                self._loop.post(then, stacks)

        if (worker := self._worker(process)) and children(worker[0]):
            start_thread(self._loop, partial(sample, *worker), "shoal-stacks")
        else:
            then([])

    def _worker(self, process: str) -> tuple[int, Landmarks] | None:
        if worker := self._workers.pid_and_gate(name_of(process)):
            pid, gate = worker
            with contextlib.suppress(OSError):
                if numbers := os.pread(gate, _LONGEST_LANDMARKS, 0).rstrip(b"\0").split():
                    return pid, Landmarks(*map(int, numbers))
        return None

    def _driver(self, process: str) -> tuple[int, Landmarks] | None:
        with contextlib.suppress(OSError):
            pid = pid_at(self._node_folder, name_of(process))
            if landmarks := landmarks_of(pid, os.getpid(), Landmarks(*interpreter_landmarks())):
                return pid, landmarks
        return None

    def _dump_in_thread(self, process: str, pid: int, landmarks: Landmarks) -> None:
        dump = Dump(ProcessStacks(process, SampleOutcome.SILENT))
        try:
            dump = _dump(process, pid, landmarks)
        except (OSError, UnreadableError) as error:
            if not is_running(pid):
                dump = Dump(ProcessStacks(process, SampleOutcome.ENDED))
            else:
                dump = dump._replace(may_answer=isinstance(error, UnreadableError))
        finally:
            self._loop.post(self._finish, process, dump)

    def _finish(self, process: str, dump: Dump) -> None:
        for then in self._waiting.pop(process):
            then(dump)


def _dump(process: str, pid: int, landmarks: Landmarks) -> Dump:
    if is_stopped(pid):
        stacks = []
        with contextlib.suppress(PermissionError, UnreadableError):
            stacks = _to_stacks(program_threads(pid, landmarks))
        return Dump(ProcessStacks(process, SampleOutcome.STOPPED, stacks))
    before = program_threads(pid, landmarks)
    time.sleep(_OBSERVATION_S)
    after = program_threads(pid, landmarks)
    found = ProcessStacks(process, SampleOutcome.DUMPED, _to_stacks(after))
    return Dump(found, may_answer=before != after)


def _to_stacks(threads: dict[str, tuple[Place, ...]]) -> list[Stack]:
    return [
        Stack([describe_place(*place) for place in places], name, seconds=SAMPLE_INTERVAL_S)
        for name, places in threads.items()
    ]
