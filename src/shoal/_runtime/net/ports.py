"""Opens listening sockets, at the ports that a node has been given."""

import errno
import itertools
import os
import socket

from shoal._runtime.net.node_folder import PortRanges


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096)


def listen_in_range(host: str, ranges: PortRanges) -> socket.socket:
    """Listens at a free port of these ranges or, if there are none, at any."""
    if not ranges:
        return listen(host, 0)
    ports = [port for first, last in ranges for port in range(first, last + 1)]
    # Not by `random`, whose state is the program's.
    start = int.from_bytes(os.urandom(4)) % len(ports)
    for port in itertools.chain(ports[start:], ports[:start]):
        try:
            return listen(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    described = ", ".join(
        f"{first}-{last}" if first < last else f"{first}" for first, last in ranges
    )
    raise OSError(
        errno.EADDRINUSE,
        f"All of this node's ports ({described}) are in use. Its agent and each of its workers and "
        "drivers need one. Start the node with more, by --min-worker-port and --max-worker-port.",
    )
