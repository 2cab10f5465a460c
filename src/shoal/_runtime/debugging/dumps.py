"""For an agent: has a worker that holds the GIL dump its stacks, and reads them.

The worker has registered `faulthandler` for a signal that programs do not use (`worker/main.py`).
The signal goes to a thread that is in no system call of the program's, usually the runtime's own.
The dump is appended to the file of the worker's gate, whose first line is the id of that thread.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from shoal._core.agent.stack_sampling import OBSERVATION_S, ThreadActivity, is_gil_held_throughout
from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import ProcessStacks, SampleOutcome, Stack
from shoal._runtime.debugging.frames import program_positions
from shoal._runtime.debugging.sampling import SAMPLE_INTERVAL_S, describe_place
from shoal._runtime.linux.threads import (
    blocked_signals,
    caught_signals,
    is_stopped,
    signal_thread,
    thread_totals,
)
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.shortages import start_thread
from shoal._runtime.node.config import STACK_DUMP_SIGNAL

_TIMEOUT_S = 2.0
_PAUSE_S = 0.002
_LONGEST_HEADER = 32
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class WorkerFiles(Protocol):
    """Where a node's workers are."""

    def pid_and_gate(self, name: str) -> tuple[int, int] | None:
        """The process id of a live worker, and the descriptor of its gate."""


class SignalDumper:
    """The `StackDumper` of a real node."""

    def __init__(self, loop: EventLoop, workers: WorkerFiles) -> None:
        self._loop = loop
        self._workers = workers
        self._waiting: dict[str, list[Callable[[ProcessStacks | None], None]]] = {}  # By process.

    def dump(self, process: str, then: Callable[[ProcessStacks | None], None]) -> None:
        if process in self._waiting:  # Two dumps at once would be mixed up.
            self._waiting[process].append(then)
            return
        if worker := self._workers.pid_and_gate(name_of(process)):
            pid, gate = worker
            with contextlib.suppress(OSError):  # Out of descriptors.
                run = partial(self._dump_in_thread, process, pid, os.dup(gate))
                self._waiting[process] = [then]
                start_thread(self._loop, run, "shoal-stacks")
                return
        then(ProcessStacks(process, SampleOutcome.SILENT))

    def _dump_in_thread(self, process: str, pid: int, file: int) -> None:
        found: ProcessStacks | None = ProcessStacks(process, SampleOutcome.SILENT)
        try:
            found = _dump(process, pid, file)
        except (FileNotFoundError, ProcessLookupError):
            found = ProcessStacks(process, SampleOutcome.ENDED)
        except OSError:
            pass
        finally:
            os.close(file)
            self._loop.post(self._finish, process, found)

    def _finish(self, process: str, found: ProcessStacks | None) -> None:
        for then in self._waiting.pop(process):
            then(found)


def parse_dump(text: str) -> list[Stack]:
    """The stacks that have frames of the program, from the oldest thread on."""
    stacks = []
    for block in reversed(text.split("\n\n")):
        places = [
            (_unescape(path), int(line), _unescape(function))
            for path, line, function in reversed(_FRAME.findall(block))
        ]
        if positions := program_positions([path for path, _, _ in places]):
            frames = [describe_place(*places[each]) for each in positions]
            stacks.append(Stack(frames, seconds=SAMPLE_INTERVAL_S))
    return stacks


def _dump(process: str, pid: int, file: int) -> ProcessStacks | None:
    if is_stopped(pid):
        return ProcessStacks(process, SampleOutcome.STOPPED)
    header, is_whole, _ = os.pread(file, _LONGEST_HEADER, 0).partition(b"\n")
    if not is_whole or not _has_our_handler(pid):
        return ProcessStacks(process, SampleOutcome.SILENT)
    start = len(header) + 1
    os.ftruncate(file, start)
    threads = _observe_threads(pid)
    if not is_gil_held_throughout(threads.values()) or not _has_our_handler(pid):
        return None
    # A main thread that only computes has no system call to interrupt. And while it runs the
    # handler, it cannot return from its call and change the frames that are being read.
    main = threads.get(pid)
    is_computing = main is not None and main.cpu_s > 0 and not main.sleeps
    thread = pid if is_computing else int(header)
    signal_thread(pid, thread, STACK_DUMP_SIGNAL)

    def is_written() -> bool:
        has_begun = os.fstat(file).st_size > start
        return has_begun and STACK_DUMP_SIGNAL not in blocked_signals(pid, thread)

    if not _wait_until(is_written):
        return ProcessStacks(process, SampleOutcome.SILENT)
    text = os.pread(file, os.fstat(file).st_size, start).decode(errors="replace")
    return ProcessStacks(process, SampleOutcome.DUMPED, parse_dump(text))


def _observe_threads(pid: int) -> dict[int, ThreadActivity]:
    before = thread_totals(pid)
    time.sleep(OBSERVATION_S)
    activity = {}
    for thread, (cpu_s, sleeps) in thread_totals(pid).items():
        cpu_before_s, sleeps_before = before.get(thread, (0.0, 0))
        activity[thread] = ThreadActivity(cpu_s - cpu_before_s, sleeps - sleeps_before)
    return activity


def _has_our_handler(pid: int) -> bool:
    """A program that resets or handles every signal has replaced it, along with its neighbour's."""
    caught = caught_signals(pid)
    return STACK_DUMP_SIGNAL in caught and STACK_DUMP_SIGNAL + 1 not in caught


def _wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE_S)
    return True


def _unescape(text: str) -> str:
    """`faulthandler` escapes all that is not ASCII."""
    return text.encode().decode("unicode_escape", errors="replace")
