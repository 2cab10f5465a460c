"""Checks the arguments of the job client, and makes a job's spec or a filter of them."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from shoal._core.protocol.messages import SubmissionFilter, SubmissionSpec, SubmissionStatus
from shoal._core.scheduling.gpu_memory import check_gpu_memory
from shoal._core.scheduling.labels import parse_selector
from shoal._core.scheduling.resources import (
    CPU,
    GPU,
    GPU_MEMORY,
    STORE,
    UNIT,
    Shape,
    make_shape,
    to_units,
)
from shoal._core.scheduling.validation import (
    check_account,
    check_priority,
    check_quota,
    check_resources,
    check_weight,
)
from shoal._runtime.submitted_job import current_user, default_account, enclosing_jobs
from shoal._support.output_patterns import placeholders_in
from shoal._support.value_checks import check_choice, check_integer, check_nonempty_text
from shoal.job_submission._arrays import make_array

LARGEST_COMMAND = 120_000  # Linux allows one argument 128 KiB.
LARGEST_METADATA = 64 * 1024
_LONGEST_ID = 200
_LONGEST_PATH = 4000
_MOST_DEPENDENCIES = 10_000
_MOST_NODES = 10_000
_OPTION_FOR = {
    CPU: "entrypoint_num_cpus",
    GPU: "entrypoint_num_gpus",
    GPU_MEMORY: "entrypoint_gpu_memory",
    "memory": "entrypoint_memory",
}


def make_spec(
    entrypoint: str | Sequence[str],
    *,
    submission_id: str | None,
    metadata: Mapping[str, str],
    shape: Shape,
    label_selector: Mapping[str, str] | None,
    priority: int | None,
    weight: float | None,
    quota: Mapping[str, float] | None,
    time_limit_s: float | None,
    max_kept_bytes: int | None,
    account: str | None,
    array: str | Iterable[int] | None,
    after: str | Iterable[str] | None,
    retries: int | None,
    nodes: int | None,
    output: str | os.PathLike[str] | None,
) -> SubmissionSpec:
    """The job without its runtime environment, which has yet to be uploaded."""
    key, words = os.urandom(16).hex(), _words(entrypoint)
    spec = SubmissionSpec(
        submission_id=f"job-{key[:10]}" if submission_id is None else _check_id(submission_id),
        key=key,
        entrypoint=_printable(words[0] if len(words) == 1 else shlex.join(words)),
        command=[os.fsencode(word) for word in words],
        folder=_printable(os.getcwd()),
        shape=shape,
        selector=parse_selector(label_selector or {}),
        metadata=dict(metadata),
        priority=None if priority is None else check_priority("priority", priority),
        weight=None if weight is None else check_weight(weight),
        quota=() if quota is None else check_quota(quota),
        time_limit_s=None if time_limit_s is None else _check_time_limit(time_limit_s),
        max_kept_bytes=None if max_kept_bytes is None else _check_kept_bytes(max_kept_bytes),
        user=current_user(),
        account=check_account(default_account() if account is None else account),
        array=None if array is None else make_array(array),
        after=[] if after is None else _check_dependencies(after),
        retries=0 if retries is None else check_integer("retries", retries, 0),
        nodes=0 if nodes is None else _check_nodes(nodes),
        parent_jobs=enclosing_jobs(),
    )
    if output is not None:
        spec.output = _check_output(output, spec)
    return spec


def make_filter(
    status: str | Iterable[str] | None, user: str | None, account: str | None, array: str | None
) -> SubmissionFilter:
    """Empty text is refused, since an unset variable in a script must not come to mean all jobs."""
    statuses = [status] if isinstance(status, str) else list(status or ())
    known = tuple(map(str, SubmissionStatus))
    names = [check_nonempty_text("status", each).upper() for each in statuses]
    return SubmissionFilter(
        statuses=[SubmissionStatus(check_choice("status", name, known)) for name in names],
        user="" if user is None else check_nonempty_text("user", user),
        account="" if account is None else check_nonempty_text("account", account),
        array="" if array is None else check_nonempty_text("array", array),
    )


def entrypoint_shape(
    cpus: object, gpus: object, gpu_memory: object, memory: object, resources: object
) -> Shape:
    """The resources that the job's command holds."""
    amounts = {} if resources is None else _check_custom_resources(resources)
    named = ((CPU, "num_cpus", cpus), (GPU, "num_gpus", gpus), ("memory", "memory", memory))
    for resource, name, amount in named:
        if amount is not None:
            amounts[resource] = to_units(f"entrypoint_{name}", amount)
    if gpu_memory is not None:
        amounts[GPU_MEMORY] = check_gpu_memory("entrypoint_gpu_memory", gpu_memory)
    if amounts.get(GPU) and amounts.get(GPU_MEMORY):
        raise ValueError("Give entrypoint_num_gpus or entrypoint_gpu_memory, not both")
    return make_shape(amounts)


def check_metadata(metadata: Any) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for item in metadata.items() for text in item
    ):
        raise TypeError(f"metadata must be a dict of strings, not {metadata!r:.200}")
    if len(msgspec.msgpack.encode(dict(metadata))) > LARGEST_METADATA:
        raise ValueError(f"A job's metadata may take {LARGEST_METADATA} bytes at most")
    return dict(metadata)


def _check_custom_resources(resources: object) -> dict[str, int]:
    """Its errors name the options of jobs, which differ from those of tasks."""
    for name in resources if isinstance(resources, Mapping) else ():
        if option := _OPTION_FOR.get(name):
            flag = "--" + option.replace("_", "-")
            raise ValueError(f"Use {flag} ({option} in Python), not {name!r} among the resources")
        if name == STORE:
            raise ValueError(f"A job cannot reserve {STORE}")
    return check_resources("entrypoint_resources", resources)


def _check_dependencies(after: object) -> list[str]:
    if not isinstance(after, Iterable):
        raise TypeError(f"after must be a job's id or a list of them, not {after!r:.200}")
    ids = [after] if isinstance(after, str) else list(after)
    if len(ids) > _MOST_DEPENDENCIES:
        raise ValueError(f"A job can come after {_MOST_DEPENDENCIES:,} others at most")
    return list(dict.fromkeys(check_nonempty_text("after", each) for each in ids))


def _check_nodes(nodes: object) -> int:
    if (count := check_integer("nodes", nodes, 1)) > _MOST_NODES:
        raise ValueError(f"A gang can have {_MOST_NODES:,} nodes at most")
    return count


def _check_output(output: object, spec: SubmissionSpec) -> str:
    path = os.fspath(output) if isinstance(output, os.PathLike) else output
    pattern = os.path.expanduser(check_nonempty_text("output", path))
    if "\0" in pattern or len(pattern) > _LONGEST_PATH:
        raise ValueError(f"The output file's name is not a path: {pattern!r:.200}")
    if pattern in ("-", "/dev/stdout", "/dev/stderr"):  # On a node, those are the node's own.
        raise ValueError(
            f"The output must be a file, not {pattern}. `submit` prints the log anyway"
        )
    if pattern.endswith("/") or os.path.isdir(pattern):
        example = os.path.join(pattern, "%j.out")
        raise ValueError(f"The output file {pattern} is a folder. Name a file, as in {example}")
    letters = placeholders_in(pattern)
    if "a" in letters and spec.array is None:
        raise ValueError(f"{pattern} has %a, the index in an array, but the job is not an array")
    needed = ["a"] * (spec.array is not None) + ["n"] * (spec.nodes > 1)
    missing = [letter for letter in needed if letters.isdisjoint((letter, "j"))]
    if missing and pattern != os.devnull:
        stem, extension = os.path.splitext(pattern)
        example = stem + "".join(f"-%{letter}" for letter in missing) + extension
        raise ValueError(
            f"Several runs would write over each other in {pattern}. Give each a file, with %a "
            f"for its index in an array and %n for its rank in a gang: {example}"
        )
    if not os.path.isabs(pattern):  # Otherwise it may be a path that only the nodes have.
        _check_writable(pattern)
    return pattern


def _check_writable(path: str) -> None:
    """Says now what the job would otherwise find only when its turn has come."""
    existing = path
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing) or "."
    if existing != path and not os.path.isdir(existing):
        raise ValueError(f"The output file {path} cannot be made: {existing} is not a folder")
    if os.path.exists(existing) and not os.access(existing, os.W_OK):
        raise ValueError(f"The output file {path} cannot be made: {existing} is not writable")


def _check_kept_bytes(size: object) -> int:
    return to_units("max_kept_bytes", size) // UNIT


def _words(entrypoint: Any) -> list[str]:
    words = list(entrypoint) if isinstance(entrypoint, list | tuple) else [entrypoint]
    if not all(isinstance(word, str) for word in words):
        raise TypeError(f"entrypoint must be a string or a list of them, not {entrypoint!r:.200}")
    if not words or not words[0].strip():
        raise ValueError("The job's command is empty")
    if any("\0" in word for word in words):
        raise ValueError("A job's command cannot contain a NUL character")
    if sum(len(os.fsencode(word)) + 1 for word in words) > LARGEST_COMMAND:
        raise ValueError(f"A job's command may take {LARGEST_COMMAND} bytes at most")
    return words


def _printable(text: str) -> str:
    """Replaces the bytes of a path or an argument that are not valid UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def _check_id(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"submission_id must be a string, not {name!r}")
    if not name.isprintable() or not re.fullmatch(rf"\S(.{{0,{_LONGEST_ID - 2}}}\S)?", name):
        raise ValueError(
            f"submission_id must be 1 to {_LONGEST_ID} printable characters, with no space at "
            f"either end, not {name!r:.250}"
        )
    return name


def _check_time_limit(seconds: object) -> float:
    if units := to_units("The time limit", seconds):
        return units / UNIT
    raise ValueError("The time limit must be greater than 0. Leave it out to have none.")
