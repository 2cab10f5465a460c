"""The address of a process: `name/node key/host:port`.

The name is the process's id in hex (or `agent`), and is also the name of its Unix socket. The *node
key* is the start of its node's id. Processes with the same key connect through the Unix sockets in
their node's folder, and all others over TCP. A cluster that takes no other nodes has no
`host:port`. The control service's address is just `control`.

A node that can be reached only through the head's relay has the host `<node key>.relayed`.
"""

from shoal._core.ids import ProcessId, short_id

CONTROL = "control"
AGENT = "agent"

_RELAYED = ".relayed"


def make_address(name: str, node_key: str, host_port: str = "") -> str:
    return f"{name}/{node_key}/{host_port}"


def name_of(address: str) -> str:
    return address.partition("/")[0]


def process_id_of(address: str) -> ProcessId:
    """For a driver or a worker."""
    return ProcessId(bytes.fromhex(name_of(address)))


def node_key_of(address: str) -> str:
    return address.partition("/")[2].partition("/")[0]


def node_key_from_id(node_id: str) -> str:
    return short_id(node_id)


def host_port_of(address: str) -> str:
    return address.rpartition("/")[2]


def relayed_host(node_key: str) -> str:
    return node_key + _RELAYED


def is_relayed(host_port: str) -> bool:
    return host_port.rpartition(":")[0].endswith(_RELAYED)


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.") or ip == "::1"


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_host_port(host_port: str) -> tuple[str, int]:
    host, _, port = host_port.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{host_port!r} is not an address: write host:port, as in 127.0.0.1:6379")
    return host.strip("[]"), int(port)
