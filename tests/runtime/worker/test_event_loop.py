"""The event loop of an async actor."""

import asyncio
import socket

from shoal._runtime.worker.event_loop import new_event_loop


def delays_small_writes(writer):
    sock = writer.get_extra_info("socket")
    return not sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_connections_on_sockets_that_the_program_made_send_at_once():
    async def connect():
        accepted = asyncio.Queue()
        listener = socket.create_server(("127.0.0.1", 0))
        server = await asyncio.start_server(lambda _, w: accepted.put_nowait(w), sock=listener)
        sock = socket.socket()
        sock.connect(listener.getsockname())
        _, writer = await asyncio.open_connection(sock=sock)
        writers = [writer, await accepted.get()]
        delays = [delays_small_writes(each) for each in writers]
        for each in [*writers, server]:
            each.close()
        return delays

    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        assert runner.run(connect()) == [False, False]


def test_a_unix_socket_is_served_too(tmp_path):
    async def serve():
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0{tmp_path.name}{id(listener)}")
        async with await asyncio.start_server(print, sock=listener) as server:
            return server.is_serving()

    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        assert runner.run(serve())
