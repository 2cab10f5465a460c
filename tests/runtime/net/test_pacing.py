"""A paced sender has only as much on its way as its receiver has lately taken."""

import random
import socket
import threading
from collections import deque
from types import SimpleNamespace

import pytest

from shoal._runtime.net import pacing
from shoal._runtime.net.pacing import PacedReceiver, PacedSender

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
