"""Ray's log monitor, which ROLL runs in its driver to print and to save what workers write.

Ray's reads log files. Shoal has none, so this one follows the output that the head keeps.
"""

import sys
import warnings
from collections.abc import Mapping
from typing import Any, Protocol, TextIO

from shoal._api.lifecycle import existing_client
from shoal._runtime.client import current
from shoal._runtime.linux.processes import is_running as is_proc_alive
from shoal._state.log_reader import LogReader
from shoal._state.logs import LogFilter
from shoal._state.reader import Row
from shoal.exceptions import RaySystemError

__all__ = ["LogMonitor", "is_proc_alive", "print_to_stdstream", "print_worker_logs"]


class Publisher(Protocol):
    def publish_logs(self, batch: dict[str, Any], /) -> None: ...


class LogMonitor:
    """Hands the output of this node's workers to a publisher. It has no use for files or pids."""

    def __init__(
        self, node_ip_address: str, logs_dir: str, gcs_client: Publisher, is_proc_alive_fn: object
    ) -> None:
        self.ip = node_ip_address
        self.logs_dir = logs_dir
        self._publisher = gcs_client
        self._client = existing_client()

    def run(self) -> None:
        """It returns when this process has left the cluster."""
        client = self._client
        try:
            reader = LogReader(client.ask, LogFilter(node=client.site.node_id))
            for pieces in reader.read(follows=True):
                self._publish(pieces)
                for notice in reader.take_notices():
                    warnings.warn(notice, stacklevel=1)
                if current.client is not client:
                    return
        except RaySystemError:
            if client.is_connected:
                raise

    def _publish(self, pieces: list[Row]) -> None:
        for piece in pieces:
            if piece["gap"]:
                warnings.warn(piece["gap"], stacklevel=1)
                continue
            batch = {
                "ip": self.ip,
                "pid": piece["pid"],
                "is_err": piece["stream"] == "stderr",
                "lines": piece["text"].splitlines(),
                "task_name": piece["source"],  # For an actor's lines too.
            }
            self._publisher.publish_logs(batch)


def print_worker_logs(
    data: Mapping[str, Any], print_file: TextIO, ignore_prefix: bool = False
) -> None:
    source = f"{data['task_name']} pid={data['pid']}".lstrip()
    prefix = "" if ignore_prefix else f"({source}) "
    print_file.writelines(f"{prefix}{line}\n" for line in data["lines"])


def print_to_stdstream(data: Mapping[str, Any], ignore_prefix: bool = False) -> None:
    print_worker_logs(data, sys.stderr if data["is_err"] else sys.stdout, ignore_prefix)
