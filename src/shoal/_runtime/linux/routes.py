"""What the kernel knows of this machine's route to another. Nothing here sends a packet."""

import contextlib
import fcntl
import socket
import struct

from shoal._runtime.limits import shortage_in

_LOOPBACK = "127.0.0.1"
_SIOCGIFFLAGS = 0x8913
_SIOCGIFADDR = 0x8915
_IFF_RUNNING = 0x40


def own_address_towards(host: str, port: int) -> str:
    """Connecting a datagram socket sends nothing, but has the kernel choose a route."""
    family, _, _, _, target = socket.getaddrinfo(host, port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect(target)
        return str(sock.getsockname()[0])


def own_main_address() -> str:
    """The IPv4 address by which other machines most likely reach this one, or else loopback.

    That is the address on the interface of the widest route, which is usually the default route.
    """
    with open("/proc/net/route") as table:
        headings, *rows = map(str.split, table)
    routes = [dict(zip(headings, row, strict=True)) for row in rows]
    routes.sort(key=lambda route: (int(route["Mask"], 16).bit_count(), int(route["Metric"])))
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for route in routes:
            with contextlib.suppress(OSError):  # The interface has no address.
                return _address_of(sock, route["Iface"])
    return _LOOPBACK


def is_own_host(host: str) -> bool:
    """Whether a name or an address is this machine's. Only then can a socket be bound to it."""
    try:
        family, _, _, _, target = socket.getaddrinfo(host, 0)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.bind(target)
    except (OSError, UnicodeError):
        return False
    return True


def has_link_to(ip: str) -> bool:
    """False if there is no route, or if the route's IPv4 interface has lost its carrier."""
    try:
        source = own_address_towards(ip, 1)
    except OSError as error:
        return bool(shortage_in(error))  # Having no descriptor says nothing about the route.
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
        if name := interface_with(source):
            (flags,) = struct.unpack_from("H", _ask_interface(sock, name, _SIOCGIFFLAGS), 16)
            return bool(flags & _IFF_RUNNING)
    return True


def interface_with(ip: str) -> str | None:
    """The name of this machine's interface that has an IPv4 address, if that can be told."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # The interface has no address.
                if _address_of(sock, name) == ip:
                    return name
    return None


def _address_of(sock: socket.socket, interface: str) -> str:
    return socket.inet_ntoa(_ask_interface(sock, interface, _SIOCGIFADDR)[20:24])


def _ask_interface(sock: socket.socket, interface: str, question: int) -> bytes:
    request = struct.pack("16s24x", interface.encode())  # struct ifreq; see netdevice(7).
    return fcntl.ioctl(sock, question, request)
