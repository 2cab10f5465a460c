"""Takes the stacks of this process's threads and suspended coroutines, once or for a profile.

It runs in a thread of its own, so it sends no signal and sets no trace function.
"""

import gc
import linecache
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import AsyncGeneratorType, FrameType
from typing import Any, NamedTuple

from shoal._core.ids import NO_TASK, TaskId
from shoal._core.protocol.messages import Frame, ProcessStacks, SampleOutcome, Stack
from shoal._runtime.client.context import RunningCall, WorkerContext
from shoal._runtime.debugging.frames import Place, is_runtime, outwards, program_positions

SAMPLE_INTERVAL_S = 0.01
MOST_STACKS = 5000

_REST_PER_WORK = 20  # Where a sample takes long, they get rarer, to leave the program its speed.
_MOST_FRAMES = 200
_RUNTIME_FRAMES_SHOWN = 4  # Of a call that is in none of the program's code.
_LONGEST_LINE = 300
_CALL_RUNNERS = ("ThreadRunner.run", "CoroutineRunner._run")  # Each has the variable `call`.
_FRAME_AND_AWAITED = (
    ("cr_frame", "cr_await"),
    ("ag_frame", "ag_await"),
    ("gi_frame", "gi_yieldfrom"),
)


class _Sample(NamedTuple):
    """A `Stack` that can be counted."""

    places: tuple[Place, ...]
    thread: str
    is_awaiting: bool
    task: TaskId
    title: str


def sample_process(address: str, worker: WorkerContext | None, until: float) -> ProcessStacks:
    """Samples until a time of the monotonic clock, and at least once."""
    seconds: defaultdict[_Sample, float] = defaultdict(float)
    counts: Counter[_Sample] = Counter()
    for elapsed_s in sampling_turns(until):
        samples = Counter(_sample_all(worker))
        counts |= samples
        for sample, count in samples.items():
            seconds[sample] += count * elapsed_s
    longest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:MOST_STACKS]
    stacks = [_to_stack(sample, seconds[sample], counts[sample]) for sample in longest]
    return ProcessStacks(address, SampleOutcome.ANSWERED, stacks)


def sampling_turns(until: float) -> Iterator[float]:
    """Yields, whenever it is time for a sample, the seconds for which that stands."""
    previous = time.monotonic() - SAMPLE_INTERVAL_S
    while True:
        now, cpu_before = time.monotonic(), time.thread_time()
        # A call that has held the GIL is seen only as it returns, and gets all the time since.
        yield now - previous
        previous = now
        if now >= until:
            return
        rest_s = max(SAMPLE_INTERVAL_S, _REST_PER_WORK * (time.thread_time() - cpu_before))
        time.sleep(max(0.0, min(rest_s, until - time.monotonic())))


def describe_place(path: str, line: int, function: str) -> Frame:
    source = linecache.getline(path, line).strip()[:_LONGEST_LINE]
    return Frame(encodable(path), line, function.rpartition("<locals>.")[2], encodable(source))


def encodable(text: str) -> str:
    """A file's name, say, may hold surrogates, which no message can carry."""
    return text.encode(errors="backslashreplace").decode()


def _to_stack(sample: _Sample, seconds: float, count: int) -> Stack:
    frames = [describe_place(*place) for place in sample.places]
    thread = encodable(sample.thread)
    return Stack(frames, thread, sample.is_awaiting, sample.task, sample.title, seconds, count)


def _sample_all(worker: WorkerContext | None) -> Iterator[_Sample]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = sys._current_frames()
    del threads[threading.get_ident()]
    for ident, innermost in threads.items():
        name = names.get(ident, "")
        running = list(outwards(innermost))[::-1]
        if sample := _sample(worker, running, name, is_awaiting=False):
            yield sample
        for suspended in _suspended_coroutines(running):
            if sample := _sample(worker, suspended, name, is_awaiting=True):
                yield sample


def _sample(
    worker: WorkerContext | None, frames: list[FrameType], thread: str, is_awaiting: bool
) -> _Sample | None:
    """None for a thread or a coroutine that is only the runtime's."""
    call: RunningCall | None = _variable_of(frames, _CALL_RUNNERS, "call")
    positions = program_positions([frame.f_code.co_filename for frame in frames])
    shown = [frames[position] for position in positions[-_MOST_FRAMES:]]
    if not shown and call is None:
        return None
    if not shown:  # It is loading its arguments, say.
        shown = [each for each in frames if is_runtime(each.f_code.co_filename)]
        shown = shown[-_RUNTIME_FRAMES_SHOWN:]
    places = tuple((f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_qualname) for f in shown)
    if call is None or worker is None:
        return _Sample(places, thread, is_awaiting, NO_TASK, "")
    return _Sample(places, thread, is_awaiting, call.task_id, worker.title(call))


def _variable_of(frames: list[FrameType], functions: tuple[str, ...], name: str) -> Any:
    """The program's own frames are never read: that would keep their values alive."""
    for frame in frames:
        code = frame.f_code
        is_ours = is_runtime(code.co_filename) or "/asyncio/" in code.co_filename
        if code.co_qualname in functions and is_ours:
            return frame.f_locals.get(name)
    return None


def _suspended_coroutines(running: list[FrameType]) -> Iterator[list[FrameType]]:
    """The frames of each asyncio task that waits in the event loop that a thread is running."""
    loop = _variable_of(running, ("BaseEventLoop.run_forever",), "self")
    loop = loop or _variable_of(running, ("CoroutineRunner._run_loop",), "loop")  # As with uvloop.
    if loop is not None:
        for task in sys.modules["asyncio"].all_tasks(loop):
            frames = list(_awaited_frames(task.get_coro()))
            if frames and frames[0] not in running:
                yield frames


def _awaited_frames(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None:
        if type(awaitable).__name__ == "async_generator_asend":  # It hides its generator.
            referents = gc.get_referents(awaitable)
            awaitable = next((each for each in referents if type(each) is AsyncGeneratorType), None)
        for frame_name, awaited_name in _FRAME_AND_AWAITED:
            if hasattr(type(awaitable), frame_name):
                if (frame := getattr(awaitable, frame_name)) is not None:
                    yield frame
                awaitable = getattr(awaitable, awaited_name)
                break
        else:
            return
