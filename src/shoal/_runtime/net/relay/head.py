"""The head's side of the relay. Each request is served in the thread of its own handshake."""

import contextlib
import itertools
import queue
import socket
import threading
import time

from shoal._core.protocol.addresses import is_relayed, split_host_port
from shoal._runtime.net import handshake
from shoal._runtime.net.credentials import Credentials
from shoal._runtime.net.relay.pump import pump
from shoal._runtime.net.relay.requests import (
    PING_S,
    SILENCE_S,
    ends_of,
    read_words,
    refuse_dial,
    send_line,
    serve_dial,
)


class Relay:
    """Connects relayed nodes to the others, and the others to them."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._numbers = itertools.count(time.time_ns())  # Not those of an earlier service.
        self._changed = threading.Condition()  # It guards the two tables.
        self._listeners: dict[str, queue.SimpleQueue[int]] = {}  # The calls to send, by host.
        self._answers: dict[int, socket.socket | None] = {}  # By call, while its caller waits.

    def on_relay_connection(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError, ValueError):
            cleanup.enter_context(sock)
            match read_words(sock, handshake.TIMEOUT_S):
                case ["DIAL", target, purpose] if is_relayed(target):
                    self._dial_relayed(sock, target, purpose)
                case ["DIAL", target, purpose]:
                    serve_dial(self._credentials, sock, target, purpose)
                case ["LISTEN", host]:
                    self._send_calls(sock, host)
                case ["ANSWER", number]:
                    if self._hand_to_caller(sock, int(number)):
                        cleanup.pop_all()
                case ["ENDS"]:
                    send_line(sock, *ends_of(sock, is_client=False))

    def _dial_relayed(self, caller: socket.socket, target: str, purpose: str) -> None:
        answer = self._call(split_host_port(target)[0])
        if answer is None:
            refuse_dial(caller, ConnectionError("that driver's connection to the head is down"))
            return
        with answer:
            send_line(answer, "DIAL", target, purpose)  # Its node sends the reply.
            pump(caller, answer)

    def _call(self, host: str) -> socket.socket | None:
        """Has a relayed node open a connection. It is waited for, as it may be connecting anew."""
        number = next(self._numbers)
        deadline = time.monotonic() + handshake.TIMEOUT_S
        called = None
        with self._changed:
            self._answers[number] = None
            while self._answers[number] is None and (left_s := deadline - time.monotonic()) > 0:
                listener = self._listeners.get(host)
                if listener is not None and listener is not called:
                    listener.put(number)
                    called = listener
                self._changed.wait(left_s)
            return self._answers.pop(number)

    def _hand_to_caller(self, sock: socket.socket, number: int) -> bool:
        with self._changed:
            if self._answers.get(number, sock) is not None:  # Answered already, or given up.
                return False
            self._answers[number] = sock
            self._changed.notify_all()
            return True

    def _send_calls(self, sock: socket.socket, host: str) -> None:
        """Serves a `LISTEN` connection, until it falls silent. The node echoes each empty line."""
        calls: queue.SimpleQueue[int] = queue.SimpleQueue()
        with self._changed:
            self._listeners[host] = calls
            self._changed.notify_all()
        try:
            while True:
                send_line(sock)
                read_words(sock, SILENCE_S)
                with contextlib.suppress(queue.Empty):
                    while True:
                        send_line(sock, "CALL", calls.get(timeout=PING_S))
        finally:
            with self._changed:
                if self._listeners.get(host) is calls:
                    del self._listeners[host]
