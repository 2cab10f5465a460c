"""A paced sender has only as much on its way as its receiver has lately taken."""

import random
import socket
import threading
from collections import deque
from types import SimpleNamespace

import pytest
from support import eventually

from shoal._core.protocol.framing import encode
from shoal._core.protocol.messages import Ping, PutPackage
from shoal._runtime.net import connection, pacing
from shoal._runtime.net.connection import detect_silence
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.pacing import (
    ConfirmingConnection,
    PacedConnection,
    PacedReceiver,
    PacedSender,
)

STEP = 2**14


class Tunnel:
    """Takes any amount at once, and delivers it at a fixed rate, in time of its own."""

    def __init__(self, rate, round_trip_s):
        self.now = self.free_at = self.longest_queue_s = 0.0
        self.rate, self.round_trip_s = rate, round_trip_s
        self.confirmations = deque()

    def sendall(self, data):
        for _ in range(len(data) // STEP):
            self.free_at = max(self.free_at, self.now) + STEP / self.rate
            self.confirmations.append(self.free_at + self.round_trip_s)
        self.longest_queue_s = max(self.longest_queue_s, self.free_at - self.now)

    def recv(self, most):
        self.now = max(self.now, self.confirmations.popleft())
        return b"\0"


@pytest.mark.parametrize(("rate", "round_trip_s"), [(30_000, 0.05), (10**6, 0.3), (10**7, 0.02)])
def test_a_link_is_kept_busy_and_its_queue_short(rate, round_trip_s, monkeypatch):
    tunnel = Tunnel(rate, round_trip_s)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: tunnel.now))
    sender, chunk = PacedSender(tunnel), memoryview(bytes(64 * STEP))
    chunks = 60 * rate // len(chunk) + 1
    for _ in range(chunks):
        sender.sendall(chunk)
    sender.finish_reply()
    assert tunnel.longest_queue_s < 1.5
    assert tunnel.now < 1.1 * chunks * len(chunk) / rate


def test_replies_of_any_size_arrive_whole_and_leave_the_connection_clean():
    replies = [random.Random(size).randbytes(size) for size in (1, STEP, 3 * STEP - 1, 10**6, 5)]
    near, far = socket.socketpair()
    requests = []

    def serve():
        sender = PacedSender(far)
        for reply in replies:
            requests.append(far.recv(1))
            sender.sendall(reply[:1])
            sender.sendall(reply[1:])
            sender.finish_reply()

    with near, far:
        near.settimeout(30)
        server = threading.Thread(target=serve, daemon=True)
        server.start()
        for reply in replies:
            near.sendall(b"?")
            receiver, received = PacedReceiver(near), bytearray(len(reply))
            rest = memoryview(received)
            while rest:
                rest = rest[receiver.recv_into(rest, len(rest)) :]
            assert received == reply
        server.join()
    assert requests == [b"?"] * len(replies)


def test_messages_wait_in_the_sender_until_the_receiver_reads():
    near_loop, far_loop = EventLoop(), EventLoop()
    near_socket, far_socket = socket.socketpair()
    at_near, at_far, scratch = [], [], memoryview(bytearray(2**18))
    near = PacedConnection(near_loop, scratch, lambda _, new: at_near.extend(new), print)
    far = ConfirmingConnection(far_loop, scratch, lambda _, new: at_far.extend(new), print)
    near.attach(near_socket)
    far.attach(far_socket)
    sent = [PutPackage("a", random.Random(size).randbytes(size)) for size in (10**6, 1, 90_000)]
    for message in sent:
        near.send(encode([message]))
    near_loop.dispatch(near_loop.epoll.poll(0))
    assert len(far_socket.recv(10**6, socket.MSG_PEEK)) == 2 * STEP
    assert near_loop.epoll.poll(0) == []  # It does not spin while it waits.

    far.send(encode([Ping()]))

    def has_all_arrived():
        for loop in far_loop, near_loop:
            loop.dispatch(loop.epoll.poll(0))
        return len(at_far) == len(sent)

    eventually(has_all_arrived)
    assert (at_far, at_near) == (sent, [Ping()])
    for each in near_socket, far_socket, near_loop, far_loop:
        each.close()


def test_the_kernel_is_to_wait_for_a_head_that_reads_at_the_pace_of_a_link(monkeypatch):
    monkeypatch.setattr(connection, "is_loopback", lambda _: False)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sock,
    ):
        detect_silence(sock, ConfirmingConnection.is_read_slowly)
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert not sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
