"""Waits, on the head, until the autoscaler has tried every machine, so that `up` can report."""

import contextlib
import os
import time

import msgspec

from shoal._core.protocol.messages import AutoscalerStatus, DescribeAutoscaler
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.node_folder import Site
from shoal._runtime.providers.ssh.machines_file import MachinesFile
from shoal._runtime.providers.ssh.provider import PROGRESS_FILE
from shoal._runtime.providers.ssh.records import Progress, WorkersReport

_PATIENCE_S = 60.0  # A longer setup goes on without `shoal up`.
_POLL_S = 0.1


def await_workers(file: MachinesFile, head: Site, folder: str, up_id: str) -> WorkersReport:
    deadline = time.monotonic() + _PATIENCE_S
    status, warnings = AutoscalerStatus(problem="The autoscaler has not started."), []
    while file.workers and time.monotonic() < deadline:
        progress = _read_progress(folder)
        status = ask_control(head, DescribeAutoscaler()).status or status
        if progress and progress.up_id == up_id:  # Otherwise it may be an earlier autoscaler's.
            warnings = progress.warnings
            if _has_settled(status, file.cluster.limits.min_workers):
                break
        time.sleep(_POLL_S)
    report = WorkersReport(warnings=warnings)
    launching = {each.type_name for each in status.launching}
    for host, node_type in file.workers:
        if problem := _problem_of(node_type.name, status):
            report.problems[host] = problem
        if status.workers.get(node_type.name) and node_type.name not in launching:
            report.done.append(host)
        elif not problem:
            report.without_node.append(host)
    return report


def _read_progress(folder: str) -> Progress | None:
    with contextlib.suppress(FileNotFoundError):
        with open(os.path.join(folder, PROGRESS_FILE), "rb") as file:
            return msgspec.json.decode(file.read(), type=Progress)
    return None


def _has_settled(status: AutoscalerStatus, min_workers: int) -> bool:
    if any(each.not_ready and not each.not_ready.has_failed for each in status.types):
        return False
    if status.problem or any(each.type_name not in status.failures for each in status.launching):
        return False
    running = sum(status.workers.values()) - len(status.launching)
    return not any(
        each.min_workers or running < min_workers
        for each in status.types
        if not (each.not_ready or each.name in status.failures or status.workers.get(each.name))
    )


def _problem_of(name: str, status: AutoscalerStatus) -> str:
    not_ready = next((each.not_ready for each in status.types if each.name == name), None)
    launch = next((each for each in status.launching if each.type_name == name), None)
    if status.problem:
        return status.problem
    if not_ready:
        return not_ready.reason
    if name in status.failures:
        return status.failures[name].reason
    return (launch.detail or "It is joining.") if launch else ""
