"""Tells a head which other nodes are being stopped with it.

A head that ended first would never learn that they were stopped, and what became of their work.
"""

import contextlib
import os
import time

import msgspec

from shoal._runtime.net.node_folder import NodeFile, Site

_FILE = "stopped-with"


class StopList(msgspec.Struct):
    """The nodes that a head is to wait for."""

    node_keys: list[str] = []
    deadline: float = 0.0  # By the machine's monotonic clock.


def write_stop_list(head: Site, nodes: list[NodeFile], wait_s: float) -> None:
    """Lists those of the nodes that are in this head's cluster."""
    others = [each.site for each in nodes if not each.is_head]
    keys = [site.key for site in others if site.cluster_id == head.cluster_id]
    # On a full disk, say, the head must still be stopped.
    with contextlib.suppress(OSError), open(os.path.join(head.folder, _FILE), "wb") as file:
        file.write(msgspec.json.encode(StopList(keys, time.monotonic() + wait_s)))


def read_stop_list(head_folder: str) -> StopList:
    try:
        with open(os.path.join(head_folder, _FILE), "rb") as file:
            return msgspec.json.decode(file.read(), type=StopList)
    except (OSError, msgspec.DecodeError):
        return StopList()
