"""`shoal up` on Slurm: the head runs on this machine, and each worker is a batch job."""

import contextlib
import math
import os
import re
import shlex
import sys
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.resources import CPU, GPU, STORE, UNIT
from shoal._runtime.net.node_folder import Site
from shoal._runtime.net.tokens import TOKEN_FILE_VARIABLE, read_token, write_token
from shoal._runtime.providers.base import (
    Provider,
    ProviderError,
    drain_deadline_s,
    start_flags,
    whole_memory,
)
from shoal._runtime.providers.cluster_file import ClusterFile
from shoal._runtime.providers.local_head import LocalHeadDeployment
from shoal._runtime.providers.slurm.commands import own_address, parse_time, run_slurm
from shoal._runtime.providers.slurm.job_memory import fit_memory_to_job
from shoal._runtime.providers.slurm.provider import SbatchCall, SlurmProvider
from shoal._support.sizes import SMALLEST_MEMORY, format_size, parse_size
from shoal._support.yamlfiles import Entry

_SMALLEST_JOB = 100 * 2**20
_NOTICE_S = 120
_LONGEST_NOTICE_S = 65_535
_FLAGS = ("partition", "account", "qos", "time", "constraint", "reservation", "gres", "mem")
# A user may not set these: the provider would lose track of a job, or get several nodes from it.
_OWN_FLAGS = (
    "job-name",
    "comment",
    "nodes",
    "ntasks",
    "signal",
    "time",
    "output",
    "chdir",
    "array",
    "wait",
    "wrap",
    "requeue",
    "clusters",
    "test-only",
    "ntasks-per-node",
    "ntasks-per-gpu",
)
# Each key is a flag that Shoal derives from a node type. It is left out if the user gives one of
# these options, since sbatch would refuse the two together, or add them up.
_REPLACED_BY = {
    "cpus-per-task": {"cpus-per-gpu"},
    "gres": {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"},
    "mem": {"mem-per-cpu", "mem-per-gpu"},
}


class _JobTemplate(NamedTuple):
    """What all batch jobs of one node type have in common."""

    flags: list[str]
    notice_s: int  # How long before its time limit it gets SIGTERM.


class SlurmDeployment(LocalHeadDeployment):
    """Turns each node type into flags of sbatch, and a script that starts a node."""

    launch_timeout_s = math.inf  # A job that is cancelled loses its place in the queue.

    def __init__(self, file: ClusterFile, text: str) -> None:
        self._templates: dict[str, _JobTemplate] = {}
        super().__init__(file, text, ["python"])
        self.job_name = f"shoal-{self.name}"

    def head_ip(self) -> str:
        return self.setting("head_ip") or own_address()

    def complete(self, node_type: NodeType, node_config: Entry) -> NodeType:
        fields = node_config.fields(optional=[*_FLAGS, "drain_seconds", "options"])
        flags = {"cpus-per-task": str(max(1, math.ceil(node_type.resources.get(CPU, 0) / UNIT)))}
        if gpus := node_type.resources.get(GPU, 0) // UNIT:
            flags["gres"] = f"gpu:{gpus}"
        if memory := whole_memory(node_type.resources):
            flags["mem"] = f"{math.ceil(memory / 2**20)}M"
        options = [_option(e) for e in fields["options"].list()] if "options" in fields else []
        named = {option.removeprefix("--").partition("=")[0] for option in options}
        flags = {key: value for key, value in flags.items() if not named & _REPLACED_BY[key]}
        flags |= {key: _one_line(fields[key]) for key in _FLAGS if key in fields}
        if "mem" in fields:
            flags["mem"] = f"{_mebibytes(fields['mem'])}M"
        own = [f"--{key}={value}" for key, value in flags.items()]
        if job_bytes := _memory_of_job(own + options, node_type):
            node_type = self._limited_to(job_bytes, node_type, node_config)
        limit_s = _seconds(fields["time"]) if "time" in fields else math.inf
        notice_s = int(min(_NOTICE_S, limit_s / 4))
        if "drain_seconds" in fields:
            notice_s = fields["drain_seconds"].integer(1, min(_LONGEST_NOTICE_S, limit_s - 1))
        self._templates[node_type.name] = _JobTemplate(own + options, notice_s)
        return node_type

    def _limited_to(self, job_bytes: int, node_type: NodeType, node_config: Entry) -> NodeType:
        """A node must offer its job's memory, not its machine's."""
        fitted = fit_memory_to_job(node_type.resources, job_bytes)
        for name in "memory", STORE:
            if fitted[name] < node_type.resources.get(name, 0):
                problem = (
                    f"Its job has {format_size(job_bytes)} in all, so a node offers only "
                    f"{format_size(fitted[name] // UNIT)} of {name}."
                )
                self.warnings.append(str(node_config.error(problem)))
        return replace(node_type, resources=fitted)

    def submission(self, name: str, node_type: NodeType, address: str) -> SbatchCall:
        """The job for a node that joins `address`. No value from the file is read by a shell."""
        flags, notice_s = self._templates[node_type.name]
        log = os.path.join(self.directory, f"{name}.log").replace("%", "%%")  # It is a pattern.
        sbatch = [
            "sbatch",
            "--parsable",
            "--nodes=1",
            "--ntasks=1",
            "--no-requeue",
            "--export=ALL",
            f"--job-name={self.job_name}",
            f"--comment={name}/{node_type.name}",
            f"--chdir={self.directory}",
            f"--output={log}",
            f"--signal=B:TERM@{notice_s}",
            *flags,
        ]
        run_module = [self.setting("python", sys.executable), "-m"]
        watch = [*run_module, "shoal._runtime.providers.slurm.preemption", address, name]
        stated = [str(node_type.resources.get(each, "")) for each in ("memory", STORE)]
        measure = [*run_module, "shoal._runtime.providers.slurm.job_memory", *stated]
        start = [
            *run_module,
            "shoal",
            "start",
            "--block",
            f"--address={address}",
            f"--node-name={name}",
            *start_flags(node_type),
            f"--drain-deadline={drain_deadline_s(notice_s)}",
        ]
        token = shlex.quote(os.path.join(self.directory, "token"))
        script = (
            "#!/bin/sh\n"
            f"export {TOKEN_FILE_VARIABLE}={token}\n"
            f"{shlex.join(watch)} &\n"
            f"memory=$({shlex.join(measure)}) || exit\n"
            f"exec {shlex.join(start)} $memory\n"
        )
        return SbatchCall(sbatch, script)

    def describe(self) -> str:
        parts = ["# The head runs on this machine."]
        for node_type in self.limits.types:
            sbatch, script = self.submission("NAME", node_type, "HEAD:PORT")
            count = f"{node_type.min_workers} to {node_type.max_workers}"
            command = f"{shlex.join(sbatch)} <<'END'\n{script}END"
            parts.append(f"# {count} of {node_type.name}:\n{command}")
        return "\n\n".join(parts)

    def up(self) -> str:
        os.makedirs(self.directory, 0o700, exist_ok=True)
        for node_type in self.limits.types:
            if not node_type.max_workers:
                continue
            sbatch, script = self.submission("check", node_type, "HEAD:PORT")
            try:
                run_slurm([*sbatch, "--test-only"], script)
            except ProviderError as error:
                subject = f"Node type {node_type.name!r}"
                # Other refusals, such as a full queue or a partition that is down, may pass.
                if re.search("invalid|unrecognized|not installed", str(error), re.IGNORECASE):
                    raise ProviderError(f"{subject}: {error}") from None
                self.warnings.append(f"{subject} cannot be launched now: {error}")
        return super().up()

    def end_workers(self) -> None:
        run_slurm(["scancel", f"--user={os.getuid()}", f"--name={self.job_name}"])
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self.directory, "token"))

    def provider(self, head: Site, folder: str, started_by: str) -> Provider:
        os.makedirs(self.directory, 0o700, exist_ok=True)
        new_token = os.path.join(self.directory, f"token.{os.urandom(4).hex()}")
        write_token(new_token, read_token(head.token_file))
        os.replace(new_token, os.path.join(self.directory, "token"))
        submission_for = partial(self.submission, address=head.control)
        return SlurmProvider(self.job_name, self.directory, submission_for)


def _memory_of_job(flags: list[str], node_type: NodeType) -> int:
    """The bytes that these flags of sbatch ask for, or 0 if they do not say."""
    counts = {
        "": 1,
        "-per-cpu": math.ceil(node_type.resources.get(CPU, 0) / UNIT),
        "-per-gpu": node_type.resources.get(GPU, 0) // UNIT,
    }
    for flag in reversed(flags):
        if found := re.fullmatch(r"--mem(|-per-cpu|-per-gpu)=(\d{1,15})([KMGT]?)B?", flag, re.I):
            return int(parse_size(found[2] + (found[3] or "M"))) * counts[found[1]]
    return 0


def _one_line(entry: Entry) -> str:
    if not entry.text().isprintable():
        raise entry.error("Expected one line of text.")
    return entry.text()


def _option(entry: Entry) -> str:
    found = re.fullmatch(r"--([a-z][a-z-]*)(=.*)?", _one_line(entry))
    if not found:
        raise entry.error("Expected one long option of sbatch, such as --exclusive or --nice=10.")
    if found[1] in _OWN_FLAGS:
        hint = "Use the key 'time'." if found[1] == "time" else "Shoal decides it."
        raise entry.error(f"--{found[1]} cannot be given here. {hint}")
    return found[0]


def _seconds(entry: Entry) -> float:
    with entry.locating_errors():
        return parse_time(entry.text()) or math.inf


def _mebibytes(entry: Entry) -> int:
    """A number without a unit is in MiB, as for sbatch, and 0 is all that a machine has."""
    text = entry.text().strip()
    with entry.locating_errors():
        size = parse_size(f"{text}M" if text.isdecimal() else text, SMALLEST_MEMORY)
    if 0 < size < _SMALLEST_JOB:
        raise entry.error("This is too little for a node. Without a unit it is in MiB: write 16G.")
    return math.ceil(size / 2**20)
