"""A Slurm batch job for each node. The head runs where `shoal up` does."""

import contextlib
import math
import os
import re
import shlex
import socket
import subprocess
import sys
from typing import NamedTuple

from shoal.providers.base import (
    Provider,
    ProviderError,
    drain_deadline_s,
    start_flags,
    whole_memory,
)
from shoal.providers.head import HeadHere
from shoal.scaling.config import ClusterFile
from shoal.scaling.instances import Instance, Phase
from shoal.scheduling.resources import CPU, GPU, UNIT
from shoal.scheduling.scaling.model import NodeType
from shoal.wire.folder import Site
from shoal.wire.tokens import TOKEN_FILE_VARIABLE, read_token, write_token
from shoal.yamlfiles import Entry

_PATIENCE_S = 120
_NOTICE_S = 120
_LONGEST_NOTICE_S = 65_535
_FLAGS = ("partition", "account", "qos", "time", "constraint", "reservation", "gres", "mem")
_OWN_FLAGS = (  # The provider would lose track of a job, or get several nodes from one.
    *("job-name", "comment", "nodes", "ntasks", "signal", "time", "output", "chdir", "array"),
    *("wait", "wrap", "requeue", "clusters", "test-only"),
)
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "REVOKED", "SPECIAL_EXIT", "TIMEOUT"),
)
_PHASES = {
    **dict.fromkeys(_ENDED, Phase.ENDED),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), Phase.ENDING),
    **dict.fromkeys(("RUNNING", "RESIZING", "SIGNALING"), Phase.RUNNING),
}
# A job that is pending for one of these reasons stays so until somebody changes it or a limit.
_HOPELESS = re.compile(
    "BadConstraints|DependencyNeverSatisfied|Invalid(Account|QOS)|"
    "Partition(Config|NodeLimit|TimeLimit)|(Assoc|QOS)Max.*PerJob.*|.*requeued held"
)


class _JobTemplate(NamedTuple):
    flags: list[str]
    notice_s: int  # How long before its time limit it gets SIGTERM.


class SlurmDeployment(HeadHere):
    launch_timeout_s = math.inf  # A job that is cancelled loses its place in the queue.

    def __init__(self, file: ClusterFile, text: str) -> None:
        self._templates: dict[str, _JobTemplate] = {}
        super().__init__(file, text, ["directory", "python"])
        self.job_name = f"shoal-{self.name}"
        self.directory = os.path.expanduser(self.setting("directory", f"~/.shoal/{self.name}"))
        if not os.path.isabs(self.directory) or "\\" in self.directory:
            raise self.settings.get("directory", file.settings).error(
                "Expected a directory that begins with / or ~, and has no backslash."
            )

    def head_ip(self) -> str:
        return self.setting("head_ip") or own_address()

    def complete(self, kind: NodeType, node_config: Entry) -> NodeType:
        fields = node_config.fields(optional=[*_FLAGS, "drain_seconds", "options"])
        flags = {"cpus-per-task": str(max(1, math.ceil(kind.resources.get(CPU, 0) / UNIT)))}
        if gpus := kind.resources.get(GPU, 0) // UNIT:
            flags["gres"] = f"gpu:{gpus}"
        if memory := whole_memory(kind.resources):
            flags["mem"] = f"{math.ceil(memory / 2**20)}M"
        flags |= {key: _one_line(fields[key]) for key in _FLAGS if key in fields}
        limit_s = _seconds(fields["time"]) if "time" in fields else math.inf
        notice_s = int(min(_NOTICE_S, limit_s / 4))
        if "drain_seconds" in fields:
            notice_s = fields["drain_seconds"].integer(1, min(_LONGEST_NOTICE_S, limit_s - 1))
        options = [_option(e) for e in fields["options"].list()] if "options" in fields else []
        own = [f"--{key}={value}" for key, value in flags.items()]
        self._templates[kind.name] = _JobTemplate(own + options, notice_s)
        return kind

    def submission(self, name: str, kind: NodeType, address: str) -> tuple[list[str], str]:
        """The command and its script. The file's values are whole arguments of both."""
        flags, notice_s = self._templates[kind.name]
        log = os.path.join(self.directory, f"{name}.log").replace("%", "%%")  # It is a pattern.
        sbatch = [
            *("sbatch", "--parsable", "--nodes=1", "--ntasks=1", "--no-requeue", "--export=ALL"),
            *(f"--job-name={self.job_name}", f"--comment={name}/{kind.name}"),
            *(f"--chdir={self.directory}", f"--output={log}", f"--signal=B:TERM@{notice_s}"),
            *flags,
        ]
        start = [
            *(self.setting("python", sys.executable), "-m", "shoal", "start", "--block"),
            *(f"--address={address}", f"--node-name={name}", *start_flags(kind)),
            f"--drain-deadline={drain_deadline_s(notice_s)}",
        ]
        token = shlex.quote(os.path.join(self.directory, "token"))
        return (
            sbatch,
            f"#!/bin/sh\nexport {TOKEN_FILE_VARIABLE}={token}\nexec {shlex.join(start)}\n",
        )

    def describe(self) -> str:
        parts = ["# The head runs on this machine."]
        for kind in self.limits.types:
            sbatch, script = self.submission("NAME", kind, "HEAD:PORT")
            count = f"{kind.min_workers} to {kind.max_workers}"
            parts.append(f"# {count} of {kind.name}:\n{shlex.join(sbatch)} <<'END'\n{script}END")
        return "\n\n".join(parts)

    def up(self) -> str:
        os.makedirs(self.directory, 0o700, exist_ok=True)
        for kind in [kind for kind in self.limits.types if kind.max_workers]:
            sbatch, script = self.submission("check", kind, "HEAD:PORT")
            try:
                run_slurm([*sbatch, "--test-only"], script)
            except ProviderError as error:
                # Other refusals, such as a full queue or a partition that is down, may pass.
                if re.search("invalid|unrecognized|not installed", str(error), re.IGNORECASE):
                    raise ProviderError(f"Node type {kind.name!r}: {error}") from None
                self.warnings.append(f"Node type {kind.name!r} cannot be launched now: {error}")
        return super().up()

    def down(self) -> str:
        report = super().down()
        run_slurm(["scancel", f"--user={os.getuid()}", f"--name={self.job_name}"])
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self.directory, "token"))
        return report

    def provider(self, head: Site, folder: str, started_by: str) -> Provider:
        os.makedirs(self.directory, 0o700, exist_ok=True)
        draft = os.path.join(self.directory, f"token.{os.urandom(4).hex()}")
        write_token(draft, read_token(head.token_file))
        os.replace(draft, os.path.join(self.directory, "token"))
        return SlurmProvider(self, head.control)


class SlurmProvider(Provider):
    poll_s = 2.0

    def __init__(self, deployment: SlurmDeployment, address: str) -> None:
        self._deployment = deployment
        self._address = address
        self._jobs: dict[str, tuple[str, str]] = {}  # The id and state of each instance.

    def launch(self, name: str, kind: NodeType) -> None:
        answer = run_slurm(*self._deployment.submission(name, kind, self._address))
        self._jobs[name] = answer.strip().rpartition("\n")[2].partition(";")[0], "PENDING"

    def instances(self) -> list[Instance]:
        ours = [f"--user={os.getuid()}", f"--name={self._deployment.job_name}"]
        listing = run_slurm(
            ["squeue", *ours, "--all", "--states=all", "--noheader", "--format=%i|%T|%r|%k"]
        )
        found, jobs = [], {}
        for job in re.finditer(r"(?m)^(\d+)\|(\w+)\|(.*)\|([a-z0-9-]+)/([\w.-]+)$", listing):
            number, state, reason, name, kind = job.groups()
            jobs[name], phase = (number, state), _PHASES.get(state, Phase.PENDING)
            detail = f"Job {number} is {state}" + ("" if reason == "None" else f" ({reason})")
            if phase is Phase.PENDING and _HOPELESS.fullmatch(reason):
                phase = Phase.ENDED
            elif state == "FAILED":
                detail += self._last_words(name)
            found.append(Instance(name, kind, phase, detail))
        self._jobs = jobs
        return found

    def terminate(self, name: str) -> None:
        number, state = self._jobs.get(name, ("", "COMPLETED"))
        if state not in _ENDED or state == "SPECIAL_EXIT":
            run_slurm(["scancel", "--quiet", number])

    def _last_words(self, name: str) -> str:
        with contextlib.suppress(OSError, IndexError):
            with open(os.path.join(self._deployment.directory, f"{name}.log"), "rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 500))
                return ": " + log.read().decode(errors="replace").strip().splitlines()[-1]
        return ""


def own_address() -> str:
    """Slurm's machines reach each other by name."""
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        raise ValueError("This machine's name has no address, so give the head's.") from None


def run_slurm(command: list[str], script: str = "") -> str:
    # These would hide jobs from a listing, or have scancel ask questions.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, input=script.encode(), capture_output=True, timeout=_PATIENCE_S, env=variables
        )
    except FileNotFoundError:
        raise ProviderError(f"Slurm's {command[0]} is not installed, or not on PATH.") from None
    except subprocess.TimeoutExpired:
        raise ProviderError(f"{command[0]} did not answer in {_PATIENCE_S} s.") from None
    if done.returncode:
        raise ProviderError(" ".join(done.stderr.decode(errors="replace").split()))
    return done.stdout.decode(errors="replace")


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
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if entry.text().upper() in ("INFINITE", "UNLIMITED"):
        return math.inf
    found = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d{1,9}){0,2})", entry.text(), re.ASCII)
    if not found:
        raise entry.error("Expected a time such as 90 (minutes), 1:30:00 or 2-12 (days and hours).")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86_400 + sum(map(int.__mul__, parts, units))
    return seconds or math.inf


DEPLOYMENT = SlurmDeployment
