"""What `shoal stop` does. Its flags are in `cluster`."""

import contextlib
import os
import signal
import time
from collections import Counter
from collections.abc import Iterable

import click

from shoal._core.protocol.messages import EXIT_GRACE_S
from shoal._core.scheduling.phrases import counted
from shoal._runtime.linux.processes import is_running
from shoal._runtime.net import discovery
from shoal._runtime.net.node_folder import NodeFile, listed_folder, remove_folder
from shoal._runtime.node.left_files import (
    clear_abandoned_folders,
    clear_node_folder,
    has_files_of_programs,
)
from shoal._runtime.node.stop_list import write_stop_list

_TIMEOUT_S = EXIT_GRACE_S + 15.0
_HEAD_SAVING_S = 5.0  # Of the time for a stop, a head keeps this for its own last steps.


def stop_nodes(address: str | None, force: bool) -> None:
    """Ends only nodes that `shoal start` made, by the process ids that they recorded."""
    nodes = _started_nodes()
    address = address or discovery.address_from_environment()
    if address and (address != "auto" or not all(node_file.is_rejoining for node_file in nodes)):
        named = discovery.nodes_of(discovery.explicit_address(address), nodes)
        nodes = [node_file for node_file in named if node_file.started_by == "start"]
        if not nodes:
            raise ValueError(f"No node of a cluster at {address} was started on this machine.")
    clusters = {node_file.site.cluster_id: node_file.site.control for node_file in nodes}
    if len(clusters) > 1:
        choices = "".join(f"\n  shoal stop --address={control}" for control in clusters.values())
        raise ValueError(f"This machine has nodes of {len(clusters)} clusters. Say which:{choices}")
    _stop(nodes, force, _TIMEOUT_S)


def stop_every_cluster(force: bool, grace_s: float | None) -> None:
    """The same, for this machine's nodes of all clusters."""
    _stop(_started_nodes(), force, _TIMEOUT_S if grace_s is None else grace_s)


def _started_nodes() -> list[NodeFile]:
    nodes = discovery.local_nodes(also_rejoining=True)
    return [node_file for node_file in nodes if node_file.started_by == "start"]


def _stop(nodes: list[NodeFile], force: bool, grace_s: float) -> None:
    _name_left_files(clear_abandoned_folders())
    if not nodes:
        click.echo("No cluster is running on this machine.")
        return
    if not force:
        for head in (each.site for each in nodes if each.is_head):
            write_stop_list(head, nodes, max(grace_s - _HEAD_SAVING_S, grace_s / 2))
        # All are signalled at once, or a head would move the others' work to itself.
        _end(nodes, signal.SIGINT, grace_s)  # SIGTERM would drain them.
    _end(
        [node_file for node_file in nodes if is_running(node_file.pid)], signal.SIGKILL, _TIMEOUT_S
    )
    for node_file in nodes:
        clear_node_folder(node_file.site.folder)
        remove_folder(listed_folder(node_file.site.folder))
    for control, count in Counter(node_file.site.control for node_file in nodes).items():
        click.echo(f"Stopped {counted(count, 'node')} of the cluster at {control}.")
    _name_left_files(filter(has_files_of_programs, (node_file.site.folder for node_file in nodes)))


def _name_left_files(folders: Iterable[str]) -> None:
    for folder in folders:
        click.echo(f"Files that programs wrote, and that the head does not have, are in {folder}.")


def _end(nodes: list[NodeFile], number: signal.Signals, timeout_s: float) -> None:
    for node_file in nodes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(node_file.pid, number)
    deadline = time.monotonic() + timeout_s
    while any(is_running(node_file.pid) for node_file in nodes) and time.monotonic() < deadline:
        time.sleep(0.005)
