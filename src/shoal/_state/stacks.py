"""The stacks of tasks, actors and drivers as rows, and their profiles as trees."""

import functools
from collections.abc import Iterator

import msgspec

from shoal._core.ids import job_of_hex
from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import (
    MOST_PROFILES_AT_ONCE,
    Frame,
    ProcessStacks,
    ReadSource,
    SampleOutcome,
    SampleStacks,
    Stack,
    StatePart,
    StateQuery,
)
from shoal._core.scheduling import phrases
from shoal._state.attempts import RUNNING, Attempt
from shoal._state.reader import Row, StateReader
from shoal._state.stack_targets import Target

SAMPLING_TIMEOUT_S = 30.0  # For the control service's answer, on top of a profile's duration.

_MOST_FILES_FETCHED = 5
_WAS_SEEN = (SampleOutcome.ANSWERED, SampleOutcome.DUMPED)
_CANNOT_NAME_ITS_CALLS = (SampleOutcome.DUMPED, SampleOutcome.SILENT, SampleOutcome.STOPPED)
_NO_PYTHON_IN_COMMAND = (
    "None of its processes could be read. Only those that run the node's own Python can be."
)
_NOTES = {
    SampleOutcome.DUMPED: "It does not answer, as happens in a call that holds the GIL.",
    SampleOutcome.SILENT: (
        "It did not answer, as when a call or many threads keep the GIL, "
        "and its memory could not be read. Try again, or use py-spy."
    ),
    SampleOutcome.STOPPED: "Its process has been stopped, by SIGSTOP or a native debugger.",
    SampleOutcome.ENDED: "Its process has ended.",
    SampleOutcome.NODE_SILENT: "Its node does not answer. It may be frozen or cut off.",
    SampleOutcome.TOO_MANY_PROFILES: (
        f"{MOST_PROFILES_AT_ONCE} profiles are being taken already. Try again when one has ended."
    ),
}


def stack_rows(cluster: StateReader, targets: list[Target]) -> list[Row]:
    """For each target: who and where it is, its `stacks`, and a `note` if there is more to say."""
    return [
        {**row, "stacks": _distinct_stacks(stacks)} for row, stacks in _sample(cluster, targets, 0)
    ]


def profile_rows(cluster: StateReader, targets: list[Target], duration_s: float) -> list[Row]:
    """Like `stack_rows`, with a `tree` of the time spent in each thread and call."""
    return [{**row, "tree": _tree(stacks)} for row, stacks in _sample(cluster, targets, duration_s)]


def _sample(
    cluster: StateReader, targets: list[Target], duration_s: float
) -> Iterator[tuple[Row, list[Stack]]]:
    addresses = list(dict.fromkeys(target.process for target in targets if target.process))
    processes = {each.process: each for each in cluster.ask(SampleStacks(addresses, duration_s))}
    _add_missing_sources(cluster, list(processes.values()))
    pauses = _pauses_and_pids(cluster, list(processes.values()))
    attempts = functools.cache(cluster.attempts)
    for target in targets:
        if not target.process:
            yield _row(cluster, target, target.why_not, has_answered=False), []
            continue
        process = processes[target.process]
        if target.is_command:
            yield _command_row(cluster, target, process), process.subprocess_stacks
            continue
        stacks = _stacks_of(target, process)
        is_idle = process.outcome is SampleOutcome.ANSWERED and not any(s.task for s in stacks)
        if target.only_if_busy and (is_idle or process.outcome is SampleOutcome.ENDED):
            continue
        notes = _notes(target, process, stacks, is_profile=bool(duration_s))
        if process.outcome in _CANNOT_NAME_ITS_CALLS and not target.task:
            notes += _calls_at(target.process, attempts())
        if target.process in pauses:
            notes.append("It is paused at a breakpoint. Attach with `shoal debug`.")
        has_answered = bool(stacks) or (process.outcome in _WAS_SEEN and not target.may_be_queued)
        if stacks or not target.task:
            stacks = stacks + process.subprocess_stacks
        yield _row(cluster, target, " ".join(notes), has_answered), stacks


def _command_row(cluster: StateReader, target: Target, process: ProcessStacks) -> Row:
    has_frames = any(stack.frames for stack in process.subprocess_stacks)
    if process.outcome in (SampleOutcome.ANSWERED, *_CANNOT_NAME_ITS_CALLS):
        note = "" if has_frames else _NO_PYTHON_IN_COMMAND
    else:
        note = _NOTES[process.outcome]
    return {**_row(cluster, target, note, has_frames), "pid": None}


def _notes(
    target: Target, process: ProcessStacks, stacks: list[Stack], is_profile: bool
) -> list[str]:
    if process.outcome is not SampleOutcome.ANSWERED:
        notes = [_NOTES[process.outcome]]
        if stacks and is_profile:
            notes.append("So this profile is a single sample.")
        if target.may_be_queued:
            notes.append("Whether this call has started is not known.")
        if target.task and len(stacks) > 1:
            notes.append("These are all the threads of its process.")
        return notes
    if stacks:
        return []
    if target.may_be_queued:
        return [target.why_not]
    return [
        "It is no longer running." if target.task else "It is idle: none of its code is running."
    ]


def _calls_at(process: str, attempts: list[Attempt]) -> list[str]:
    """What a process that cannot name its calls may be running. Its callers know what they sent."""
    sent = [a for a in attempts if a.worker == process and (a.state == RUNNING or a.may_be_running)]
    calls = phrases.listing([f"{each.kind.name} ({each.task_id.hex()})" for each in sent])
    if any(each.may_be_running for each in sent):
        return [f"It has been sent {calls}. Which of them have started is not known."]
    return [f"It is running {calls}."] if sent else []


def _row(cluster: StateReader, target: Target, note: str, has_answered: bool) -> Row:
    return {
        "title": target.title,
        "pid": cluster.pid_of(target.process),
        "node_id": cluster.node_id_of(target.process),
        "has_answered": has_answered,
        "note": note,
    }


def _pauses_and_pids(cluster: StateReader, processes: list[ProcessStacks]) -> set[str]:
    """The workers that are paused. The query also lets `cluster` know the process ids."""
    if any(each.outcome is not SampleOutcome.NODE_SILENT for each in processes):
        cluster.query(StateQuery(StatePart.WORKERS))
    return {pause.worker for pause in cluster.pauses}


def _stacks_of(target: Target, process: ProcessStacks) -> list[Stack]:
    """Those of calls come first. A task gets no other call's, unless that blocks its event loop."""
    stacks = process.stacks
    if target.task and process.outcome is SampleOutcome.ANSWERED:
        own = [each for each in stacks if each.task == target.task]
        loops = {each.thread for each in own if each.is_awaiting}
        others = [
            each
            for each in stacks
            if each.task != target.task
            and (not each.task or (each.thread in loops and not each.is_awaiting))
        ]
        return own + others if own else []
    return sorted(stacks, key=lambda each: (not each.task, each.is_awaiting))


def _add_missing_sources(cluster: StateReader, processes: list[ProcessStacks]) -> None:
    """A script or a notebook's cell may be known only to its driver."""
    drivers = {job.job_id: job.driver for job in cluster.jobs_by_driver.values() if job.is_running}
    files: dict[tuple[str, str], list[str]] = {}
    for process in processes:
        driver = drivers.get(job_of_hex(name_of(process.process)))
        stacks = process.stacks + process.subprocess_stacks
        lacking = [frame for stack in stacks for frame in stack.frames if not frame.source]
        for frame in lacking:
            if driver is None or frame.path.startswith("<frozen "):
                continue
            if (driver, frame.path) not in files and len(files) < _MOST_FILES_FETCHED:
                files[driver, frame.path] = cluster.ask(ReadSource(driver, frame.path))
            lines = files.get((driver, frame.path), [])
            if 0 < frame.line <= len(lines):
                frame.source = lines[frame.line - 1].strip()


def _distinct_stacks(stacks: list[Stack]) -> list[Row]:
    """Calls that are at the same place share an entry."""
    rows: dict[object, Row] = {}
    for stack in stacks:
        places = tuple(map(msgspec.structs.astuple, stack.frames))
        title = (
            f"{stack.count:,} coroutines, awaiting"
            if _is_several_coroutines(stack)
            else _title(stack)
        )
        first = {"title": title, "task_ids": [], "frames": list(map(_frame, stack.frames))}
        row = rows.setdefault((first["title"], places), first)
        if stack.task:
            row["task_ids"].append(stack.task.hex())
    return list(rows.values())


def _tree(stacks: list[Stack]) -> list[Row]:
    """Each node has its `seconds`, those of its `children` included. The longest come first."""
    root: Row = {"children": {}}
    for stack in stacks:
        if not stack.frames:
            continue
        node = root
        for label in [{"title": _title(stack)}, *map(_frame, stack.frames)]:
            new = {**label, "seconds": 0.0, "children": {}}
            node = node["children"].setdefault(tuple(label.values()), new)
            node["seconds"] += stack.seconds
    return _children(root)


def _children(node: Row) -> list[Row]:
    children = sorted(node["children"].values(), key=lambda each: -round(each["seconds"], 3))
    return [{**child, "children": _children(child)} for child in children]


def _is_several_coroutines(stack: Stack) -> bool:
    return stack.is_awaiting and stack.count > 1


def _title(stack: Stack) -> str:
    if stack.subprocess:
        thread = f"thread {stack.thread}" if stack.frames else "with no Python frames to show"
        return f"Subprocess {stack.subprocess}, {thread}"
    if stack.title:
        return f"{stack.title}, awaiting" if stack.is_awaiting else stack.title
    if stack.is_awaiting:
        return "A coroutine, awaiting"
    return f"Thread {stack.thread}" if stack.thread else "A thread"


def _frame(frame: Frame) -> Row:
    return msgspec.structs.asdict(frame)
