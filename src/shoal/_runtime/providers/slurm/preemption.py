"""Drains the node of a Slurm batch job when the job is preempted.

When the grace time begins, Slurm signals every process of the job's steps, but not the job's
script. If the node were a step, that signal would kill its workers. So the script runs the node
itself, and this module runs beside it with an idle step, whose end shows that preemption has begun.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

from shoal._core.protocol.messages import DrainNode, ListNodes
from shoal._runtime.net import discovery
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.node_folder import Site
from shoal._runtime.providers.base import drain_deadline_s
from shoal._runtime.providers.slurm.commands import run_slurm, step_variables

_IDLE_STEP = [
    "srun",
    "--job-name=shoal-preemption",
    "--nodes=1",
    "--ntasks=1",
    "--cpus-per-task=1",
    "--overlap",
    "--mem=0",
    "--gres=none",
    "--mpi=none",
    "--cpu-bind=none",
    "--input=none",
    "sh",
    "-c",
    "trap '' USR1 USR2; trap 'exit 0' TERM; sleep 2147483647 & echo started; wait",
]
_TIMEOUT_S = 5.0
_GRACE_IF_UNKNOWN_S = 120.0


def watch(address: str, name: str) -> None:
    """Waits for preemption, and drains the named node, which this process's parent runs."""
    node_pid = os.getppid()
    left_s = _await_preemption()
    if left_s is None:
        return
    with contextlib.suppress(OSError):
        if _drain(address, name, drain_deadline_s(left_s)):
            return
    if os.getppid() == node_pid:
        os.kill(node_pid, signal.SIGTERM)  # It drains too, with its usual deadline.


def _await_preemption() -> float | None:
    """Returns the seconds that are left, or None if the step has ended for another reason."""
    pipe = subprocess.PIPE
    step = subprocess.Popen(_IDLE_STEP, env=step_variables(), stdout=pipe, stderr=pipe, text=True)
    assert step.stdout is not None
    has_started = bool(step.stdout.readline())
    with contextlib.suppress(OSError, ValueError):
        if (left_s := _grace_left_s()) is not None:  # The signal came before the step.
            return left_s
    _, errors = step.communicate()
    if not has_started:
        print(f"This node will not notice preemption. {errors.strip()}", file=sys.stderr)
        return None
    try:
        return _grace_left_s()
    except (OSError, ValueError):
        return _GRACE_IF_UNKNOWN_S if step.returncode == 0 else None  # 0 follows a SIGTERM.


def _grace_left_s() -> float | None:
    """The seconds until the job is killed, or None if it has not been preempted.

    Preemption changes a job's EndTime. Its TimeLeft is of no use, since that follows its limit.
    """
    job = f"--jobs={os.environ['SLURM_JOB_ID']}"
    columns = "--Format=EndTime:30,PreemptTime:30,Partition:200"
    ends_at, preempted_at, partition = run_slurm(["squeue", job, "--noheader", columns]).split()
    if not preempted_at.isdecimal():
        return None
    began = int(preempted_at)
    # Slurm shows no end for a job without a time limit, even now that it has one.
    grace_s = int(ends_at) - began if ends_at.isdecimal() else _grace_of(partition)
    return max(0.0, grace_s - max(0.0, time.time() - began))


def _grace_of(partition: str) -> float:
    listing = run_slurm(["scontrol", "--all", "show", "partition", partition])
    found = re.search(r"\bGraceTime=([1-9]\d*)", listing)
    return int(found[1]) if found else _GRACE_IF_UNKNOWN_S


def _drain(address: str, name: str, deadline_s: float) -> bool:
    token_file, tls = discovery.credentials_for(address)
    site = Site("", "", address, networked=True, token_file=token_file, tls=tls)
    for node in ask_control(site, ListNodes(), _TIMEOUT_S):
        if node.info.name == name and node.is_alive:
            order = DrainNode(node.view.node_id, deadline_s, "Slurm is preempting its job.")
            return ask_control(site, order, _TIMEOUT_S) is None
    return False


if __name__ == "__main__":
    watch(*sys.argv[1:])
