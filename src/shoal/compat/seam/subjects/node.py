"""`global_worker.node`: the node that this process is on, and its session and log folders."""

import os
from typing import Any

from shoal._api.context import RuntimeContext
from shoal._api.lifecycle import RayContext
from shoal._runtime.client.client import Client
from shoal._runtime.node.left_files import LIBRARY_LOGS

_DEFAULT_MAX_BYTES = 512 * 2**20
_DEFAULT_BACKUP_COUNT = 5


class Node:
    """The session folder is the node's own folder, of which `left_files` keeps a part."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.cluster_id = client.site.cluster_id
        self.node_id = client.site.node_id
        self.node_ip_address = client.site.ip
        self.address = self.gcs_address = client.site.cluster_address
        # When the libraries' log files are rotated, and how many old ones are kept.
        self.max_bytes = int(os.environ.get("RAY_ROTATION_MAX_BYTES", _DEFAULT_MAX_BYTES))
        self.backup_count = int(os.environ.get("RAY_ROTATION_BACKUP_COUNT", _DEFAULT_BACKUP_COUNT))

    @property
    def session_name(self) -> str:
        return RuntimeContext().get_session_name()

    @property
    def address_info(self) -> dict[str, Any]:
        return RayContext(self._client).address_info

    def get_temp_dir_path(self) -> str:
        return RuntimeContext().get_temp_dir()

    def get_session_dir_path(self) -> str:
        return self._client.site.folder

    def get_logs_dir_path(self) -> str:
        folder = os.path.join(self.get_session_dir_path(), LIBRARY_LOGS)
        os.makedirs(folder, exist_ok=True)
        return folder
