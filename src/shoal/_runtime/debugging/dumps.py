"""For an agent: has a worker that holds the GIL dump its stacks, and reads them.

The worker has registered `faulthandler` for a signal that programs do not use (`worker/main.py`).
The signal goes to the runtime's own thread, so no system call of the program is interrupted. The
dump is appended to the file of the worker's gate, whose first line is the id of that thread.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import ProcessStacks, SampleOutcome, Stack
from shoal._runtime.debugging.frames import program_positions
from shoal._runtime.debugging.sampling import SAMPLE_INTERVAL_S, describe_place
from shoal._runtime.linux.threads import (
    ThreadState,
    caught_signals,
    signal_thread,
    thread_count,
    thread_state,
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
        self._waiting: dict[str, list[Callable[[ProcessStacks], None]]] = {}  # By process.

    def thread_count(self, process: str) -> int:
        worker = self._workers.pid_and_gate(name_of(process))
        with contextlib.suppress(OSError):
            return thread_count(worker[0]) if worker else 0
        return 0

    def dump(self, process: str, then: Callable[[ProcessStacks], None]) -> None:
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
        found = ProcessStacks(process, SampleOutcome.SILENT)
        try:
            if thread_state(pid, pid) is ThreadState.STOPPED:
                found.outcome = SampleOutcome.STOPPED
            elif text := _dump(pid, file):
                found = ProcessStacks(process, SampleOutcome.DUMPED, parse_dump(text))
        except (FileNotFoundError, ProcessLookupError):
            found.outcome = SampleOutcome.ENDED
        except OSError:
            pass
        finally:
            os.close(file)
            self._loop.post(self._finish, found)

    def _finish(self, found: ProcessStacks) -> None:
        for then in self._waiting.pop(found.process):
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


def _dump(pid: int, file: int) -> str:
    """Empty if the worker cannot safely be made to write its stacks."""
    header, is_whole, _ = os.pread(file, _LONGEST_HEADER, 0).partition(b"\n")
    if not is_whole or not _has_our_handler(pid):
        return ""
    thread, start = int(header), len(header) + 1
    os.ftruncate(file, start)

    def is_asleep() -> bool:
        return thread_state(pid, thread) is ThreadState.SLEEPING

    # If it never sleeps, it lacks a core and not the GIL, and Python code may well be running.
    if not _wait_until(is_asleep):
        return ""
    signal_thread(pid, thread, STACK_DUMP_SIGNAL)
    _wait_until(lambda: os.fstat(file).st_size > start and is_asleep())
    return os.pread(file, os.fstat(file).st_size, start).decode(errors="replace")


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
