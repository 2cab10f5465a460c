"""The event loop of an async actor: asyncio's own, with Nagle's algorithm off on every connection.

asyncio leaves it on for a socket that was made without naming TCP, as Serve's is. A reply in two
writes then waits 40 ms for a delayed acknowledgement. Ray runs actors on uvloop, which always turns
it off, but whose timers cannot be inspected to tell a deadlock from a wait with a timeout.
"""

import asyncio
import socket
from typing import Any


def new_event_loop() -> asyncio.AbstractEventLoop:
    """If the program has chosen another kind of loop, as in a setup hook, it gets that."""
    loop = asyncio.new_event_loop()
    if type(loop) is not asyncio.SelectorEventLoop:
        return loop
    loop.close()
    return _NoDelayLoop()


class _NoDelayLoop(asyncio.SelectorEventLoop):
    async def create_server(self, *args: Any, **options: Any) -> Any:
        _send_at_once(options.get("sock"))  # The connections that it accepts inherit this.
        return await super().create_server(*args, **options)

    async def create_connection(self, *args: Any, **options: Any) -> Any:
        _send_at_once(options.get("sock"))
        return await super().create_connection(*args, **options)


def _send_at_once(sock: socket.socket | None) -> None:
    if sock is None or sock.family not in (socket.AF_INET, socket.AF_INET6):
        return
    if sock.type == socket.SOCK_STREAM and not sock.proto:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
