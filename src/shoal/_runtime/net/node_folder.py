"""A node's private folder: its Unix sockets, and a file that says what runs there."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator

import msgspec

from shoal._core.protocol.addresses import AGENT, node_key_from_id
from shoal._core.protocol.messages import PROTOCOL_VERSION
from shoal._runtime.files.tmpfiles import keep_folder
from shoal._runtime.linux.files import descriptor_path
from shoal._runtime.linux.processes import network_namespace, peer_pid
from shoal._runtime.net.folder_claims import claim_folder

PREFIX = "shoal-"
_ALIAS_PORTS_FILE = "alias-ports"
DASHBOARD_FILE = "dashboard"  # The file that holds the host:port of the node's dashboard.
DASHBOARD_LINK_FILE = "dashboard-link"
NODE_FILE = "node.json"
_ID_BYTES = 6
_LONGEST_SOCKET_PATH = 100

PortRanges = tuple[tuple[int, int], ...]
"""The first and the last port of each range."""


class Tls(msgspec.Struct, frozen=True):
    """The paths of the files for TLS."""

    certificate: str
    key: str
    authority: str


class HttpOptions(msgspec.Struct, frozen=True):
    """How a tool wants its requests to a dashboard made."""

    headers: tuple[tuple[str, str], ...]
    verify: str | bool  # Whether a certificate is checked, or the authorities to check it with.


class Site(msgspec.Struct, frozen=True):
    """How the processes of one node reach each other and the rest of the cluster."""

    folder: str
    node_id: str
    control: str  # Where the control service listens: host:port, or empty if in this folder.
    cluster_id: str = ""
    ip: str = "127.0.0.1"
    networked: bool = False
    token_file: str = ""
    tls: Tls | None = None
    ports: PortRanges = ()  # Where its processes may listen. Empty for anywhere.
    is_guest: bool = False  # It only lets a driver outside the cluster take part.
    is_relayed: bool = False  # It reaches other nodes, and is reached, through the head's port.
    http: HttpOptions | None = None  # Only of a tool. Then `control` is the URL of a dashboard.

    @property
    def key(self) -> str:
        """The node's key, as in the addresses of its processes."""
        return node_key_from_id(self.node_id)

    @property
    def cluster_address(self) -> str:
        return self.control or self.folder


class NodeFile(msgspec.Struct):
    """The content of node.json: what a running node tells its user's other programs."""

    site: Site
    agent: str
    pid: int
    is_head: bool
    started_by: str  # "init", "start", "cluster", or "driver" for a driver's own empty node.
    network: str  # Its `network_identity`.
    python: tuple[int, int] = sys.version_info[:2]
    protocol: int = PROTOCOL_VERSION
    is_rejoining: bool = False  # It is not in the cluster now, and is of no use to a program.


def temp_root() -> str:
    for variable in "SHOAL_TMPDIR", "RAY_TMPDIR", "TMPDIR":
        if root := os.environ.get(variable):
            return os.path.abspath(root)
    return "/tmp"


def make_folder(root: str | None = None, is_claimed: bool = True) -> str:
    """Once this process has ended, another may clear a folder that it has claimed."""
    root = os.path.abspath(root) if root else temp_root()
    os.makedirs(root, exist_ok=True)
    folder = os.path.join(root, PREFIX + os.urandom(_ID_BYTES).hex())
    os.mkdir(folder, 0o700)
    (claim_folder if is_claimed else keep_folder)(folder)
    return folder


def is_folder_name(name: str) -> bool:
    """Whether `make_folder` gives such names. A user's own folder may have the same prefix."""
    digits = name.removeprefix(PREFIX)
    return digits != name and len(digits) == 2 * _ID_BYTES and not digits.strip("0123456789abcdef")


def listed_folder(folder: str) -> str:
    """Where `running_nodes` looks for a node, wherever its own folder is."""
    return os.path.join(temp_root(), os.path.basename(folder))


def remove_folder(folder: str) -> None:
    """Removes a folder, even if a program has made parts of it read-only."""
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    if os.path.exists(folder):
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                with contextlib.suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)


def can_enter(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.X_OK)


def network_identity() -> str:
    """Tells apart hosts, and network namespaces, that share a file system."""
    try:
        return network_namespace()
    except OSError:
        return socket.gethostname()


def log_to(path: str) -> None:
    """Appends this process's stdout and stderr to a file from now on."""
    with open(path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


@contextlib.contextmanager
def publish_node_file(node_file: NodeFile) -> Iterator[None]:
    """Lets the user's other programs find a node, also one whose folder is somewhere else."""
    folder = node_file.site.folder
    path = os.path.join(folder, NODE_FILE)
    with open(path + ".new", "wb") as file:
        file.write(msgspec.json.encode(node_file))
    os.rename(path + ".new", path)
    with contextlib.ExitStack() as undo:
        undo.callback(_unlink, path)
        # A folder of links, because a link to the folder could not be locked.
        with contextlib.suppress(OSError):
            os.mkdir(listed := listed_folder(folder), 0o700)
            undo.callback(remove_folder, listed)
            undo.callback(os.close, claim_folder(listed))
            for name in AGENT, NODE_FILE:
                os.symlink(os.path.join(folder, name), os.path.join(listed, name))
        yield


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def read_node_file(folder: str) -> NodeFile | None:
    """What a folder's node.json says, if its node is this user's and is running."""
    try:
        if os.stat(folder).st_uid != os.geteuid():
            return None
        with open(os.path.join(folder, NODE_FILE), "rb") as file:
            node_file = msgspec.json.decode(file.read(), type=NodeFile)
        connect_local(folder, AGENT).close()
    except (OSError, msgspec.DecodeError):
        return None
    return node_file


def dashboard_of(site: Site) -> str | None:
    """The host:port of the dashboard that was started with a node."""
    try:
        with open(os.path.join(site.folder, DASHBOARD_FILE)) as file:
            return file.read()
    except OSError:
        return None


def add_alias_ports(site: Site, ports: list[int]) -> None:
    """Records that these ports, at any address of this machine, are to mean this head."""
    with open(os.path.join(site.folder, _ALIAS_PORTS_FILE), "a") as file:
        file.writelines(f"{port}\n" for port in ports)


def alias_ports_of(site: Site) -> list[int]:
    try:
        with open(os.path.join(site.folder, _ALIAS_PORTS_FILE)) as file:
            return list(map(int, file.read().split()))
    except OSError:
        return []


def running_nodes(root: str | None = None, also_rejoining: bool = False) -> list[NodeFile]:
    """This user's nodes under the temporary folder, oldest first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(root or temp_root()) as entries:
        for entry in entries:
            if entry.name.startswith(PREFIX) and (node_file := read_node_file(entry.path)):
                with contextlib.suppress(OSError):
                    found.append((os.stat(os.path.join(entry.path, NODE_FILE)).st_mtime, node_file))
    found.sort(key=lambda pair: pair[0])
    return [node_file for _, node_file in found if also_rejoining or not node_file.is_rejoining]


def listen_local(folder: str, name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with _socket_path(folder, name) as path:
        listener.bind(path)
    listener.listen(4096)
    listener.setblocking(False)
    return listener


def connect_local(folder: str, name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(True)  # Whatever default timeout the program has set.
        with _socket_path(folder, name) as path:
            connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def pid_at(folder: str, name: str) -> int:
    """Of the process that listens at a socket of the node, or 0. It need not accept or answer."""
    try:
        with connect_local(folder, name) as connection:
            return peer_pid(connection)
    except OSError:
        return 0


@contextlib.contextmanager
def _socket_path(folder: str, name: str) -> Iterator[str]:
    """A path to the socket that is short enough for the kernel, however deep the folder is."""
    path = os.path.join(folder, name)
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
        yield path
        return
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield os.path.join(descriptor_path(fd), name)
    finally:
        os.close(fd)
