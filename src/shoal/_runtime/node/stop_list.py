"""Tells a head which other nodes are being stopped with it.

A head that ended first would never learn that they were stopped, and what became of their work.
"""

import contextlib
import os
import time

import msgspec

_FILE = "stopped-with"


class StopList(msgspec.Struct):
    """The nodes that a head is to wait for."""

    node_keys: list[str] = []
    deadline: float = 0.0  # By the machine's monotonic clock.


def write_stop_list(head_folder: str, node_keys: list[str], wait_s: float) -> None:
    """On a full disk, say, the head must still be stopped."""
    with contextlib.suppress(OSError), open(os.path.join(head_folder, _FILE), "wb") as file:
        file.write(msgspec.json.encode(StopList(node_keys, time.monotonic() + wait_s)))


def read_stop_list(head_folder: str) -> StopList:
    try:
        with open(os.path.join(head_folder, _FILE), "rb") as file:
            return msgspec.json.decode(file.read(), type=StopList)
    except (OSError, msgspec.DecodeError):
        return StopList()
