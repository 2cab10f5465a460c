"""Samples the processes that a worker has started, such as a data loader's or a job's command."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator

from shoal._core.protocol.messages import Stack
from shoal._runtime.debugging.frames import Place
from shoal._runtime.debugging.interpreter_memory import UnreadableError, program_threads
from shoal._runtime.debugging.landmarks import Landmarks, landmarks_of
from shoal._runtime.debugging.sampling import MOST_STACKS, describe_place, encodable, sampling_turns
from shoal._runtime.linux.processes import command_line, descendants

_MOST_SUBPROCESSES = 64


def sample_subprocesses(worker: int, landmarks: Landmarks, until: float) -> list[Stack]:
    """One that cannot be read, as when it is not the worker's Python, has a stack of no frames."""
    titles = dict(_titles(worker))
    readable: dict[int, Landmarks] = {}
    for pid in titles:
        with contextlib.suppress(OSError):
            if found := landmarks_of(pid, worker, landmarks):
                readable[pid] = found
    seconds: defaultdict[tuple[int, str, tuple[Place, ...]], float] = defaultdict(float)
    for elapsed_s in sampling_turns(until if readable else 0.0):
        for pid, found in readable.items():
            with contextlib.suppress(OSError, UnreadableError):
                for thread, places in program_threads(pid, found).items():
                    seconds[pid, thread, places] += elapsed_s
    stacks = []
    longest = sorted(seconds.items(), key=lambda each: -each[1])[:MOST_STACKS]
    for (pid, thread, places), total_s in longest:
        frames = [describe_place(*place) for place in places]
        stacks.append(Stack(frames, thread, seconds=total_s, subprocess=titles[pid]))
    seen = {stack.subprocess for stack in stacks}
    return stacks + [Stack([], subprocess=title) for title in titles.values() if title not in seen]


def _titles(worker: int) -> Iterator[tuple[int, str]]:
    """Arguments are left out, since they may hold secrets."""
    for pid in descendants(worker)[:_MOST_SUBPROCESSES]:
        if program := "".join(command_line(pid)[:1]):  # A zombie has none.
            yield pid, f"{pid} ({encodable(os.path.basename(program.split(' ')[0]))})"
