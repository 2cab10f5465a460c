"""For an agent: gets the stacks of a worker that does not answer, from its memory.

The worker has written its `Landmarks` into the file of its gate (`worker/main.py`).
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
from shoal._runtime.debugging.frames import Place, program_positions
from shoal._runtime.debugging.interpreter_memory import Landmarks, UnreadableError, read_threads
from shoal._runtime.debugging.sampling import SAMPLE_INTERVAL_S, describe_place
from shoal._runtime.linux.processes import is_running, is_stopped
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.shortages import start_thread

_OBSERVATION_S = 0.5  # If no thread moves for so long, the worker will not answer soon.
_LONGEST_LANDMARKS = 100


class WorkerFiles(Protocol):
    """Where a node's workers are."""

    def pid_and_gate(self, name: str) -> tuple[int, int] | None:
        """The process id of a live worker, and the descriptor of its gate."""


class MemoryDumper:
    """The `StackDumper` of a real node."""

    def __init__(self, loop: EventLoop, workers: WorkerFiles) -> None:
        self._loop = loop
        self._workers = workers
        self._waiting: dict[str, list[Callable[[Dump], None]]] = {}  # By process.

    def dump(self, process: str, then: Callable[[Dump], None]) -> None:
        if process in self._waiting:
            self._waiting[process].append(then)
            return
        if worker := self._workers.pid_and_gate(name_of(process)):
            pid, gate = worker
            with contextlib.suppress(OSError):
                if numbers := os.pread(gate, _LONGEST_LANDMARKS, 0).split():
                    run = partial(self._dump_in_thread, process, pid, Landmarks(*map(int, numbers)))
                    self._waiting[process] = [then]
                    start_thread(self._loop, run, "shoal-stacks")
                    return
        then(Dump(ProcessStacks(process, SampleOutcome.SILENT)))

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
            stacks = _program_stacks(pid, read_threads(pid, landmarks))
        return Dump(ProcessStacks(process, SampleOutcome.STOPPED, stacks))
    before = read_threads(pid, landmarks)
    time.sleep(_OBSERVATION_S)
    after = read_threads(pid, landmarks)
    found = ProcessStacks(process, SampleOutcome.DUMPED, _program_stacks(pid, after))
    return Dump(found, may_answer=before != after)


def _program_stacks(pid: int, threads: dict[int, list[Place]]) -> list[Stack]:
    """Those that have frames of the program."""
    stacks = []
    for thread, places in threads.items():
        if positions := program_positions([path for path, _, _ in places]):
            frames = [describe_place(*places[each]) for each in positions]
            name = "MainThread" if thread == pid else str(thread)
            stacks.append(Stack(frames, name, seconds=SAMPLE_INTERVAL_S))
    return stacks
