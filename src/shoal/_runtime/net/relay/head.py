"""The head's side of the relay. Each request is served in the thread of its own handshake."""

import contextlib
import itertools
import queue
import select
import socket
import threading
import time
import weakref
from collections import deque

from shoal._core.protocol.addresses import is_relayed, split_host_port
from shoal._runtime.net import handshake
from shoal._runtime.net.credentials import BULK, Credentials
from shoal._runtime.net.loop import Waker
from shoal._runtime.net.relay.link import Link, Mark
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


class _Listener:
    """A `LISTEN` connection. It carries calls, and the link's marks, which are empty lines."""

    def __init__(self, sock: socket.socket, link: Link) -> None:
        self._sock = sock
        self._link = link
        self._calls: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._waker = Waker()

    def call(self, number: int) -> None:
        self._calls.put(number)
        self._waker.wake()

    def serve(self) -> None:
        """Returns when the node has hung up or fallen silent."""
        sock, link = self._sock, self._link
        link.ask_for_mark = self._waker.wake
        sock.settimeout(SILENCE_S)
        poller = select.poll()
        for fd in sock.fileno(), self._waker.fd:
            poller.register(fd, select.POLLIN)
        marks: deque[Mark] = deque()  # Those that are on their way.
        ping_at = heard_at = time.monotonic()
        while (now := time.monotonic()) < heard_at + SILENCE_S:
            self._waker.reset()
            while not self._calls.empty():
                send_line(sock, "CALL", self._calls.get())
            if now >= ping_at or link.is_mark_due():
                marks.append(link.mark())
                send_line(sock)
                ping_at = now + PING_S
            if sock.fileno() in dict(poller.poll((ping_at - now) * 1000)):
                if not marks or not (echoes := sock.recv(len(marks))):
                    return
                for _ in echoes:
                    link.confirm(marks.popleft())
                heard_at = time.monotonic()


class Relay:
    """Connects relayed nodes to the others, and the others to them."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._numbers = itertools.count(time.time_ns())  # Not those of an earlier service.
        self._changed = threading.Condition()  # It guards the tables.
        self._listeners: dict[str, _Listener] = {}  # By host.
        self._links = weakref.WeakValueDictionary[str, Link]()  # By host, while in use.
        self._answers: dict[int, socket.socket | None] = {}  # By call, while its caller waits.

    def on_relay_connection(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError, ValueError):
            cleanup.enter_context(sock)
            match read_words(sock, handshake.TIMEOUT_S):
                case ["DIAL", target, purpose, caller] if is_relayed(target):
                    self._dial_relayed(sock, target, purpose, self._link_for(caller, purpose))
                case ["DIAL", target, purpose, caller]:
                    link = self._link_for(caller, purpose)
                    serve_dial(self._credentials, sock, target, purpose, link)
                case ["LISTEN", host]:
                    self._listen(sock, host)
                case ["ANSWER", number]:
                    if self._hand_to_caller(sock, int(number)):
                        cleanup.pop_all()
                case ["ENDS"]:
                    send_line(sock, *ends_of(sock, is_client=False))

    def _link_for(self, host_port: str, purpose: str) -> Link | None:
        """What paces a connection to a process, if anything. A blob is paced by its sender."""
        if purpose == BULK or not is_relayed(host_port):
            return None
        return self._link_to(split_host_port(host_port)[0])

    def _link_to(self, host: str) -> Link:
        with self._changed:
            return self._links.setdefault(host, Link())

    def _dial_relayed(
        self, caller: socket.socket, target: str, purpose: str, link_to_caller: Link | None
    ) -> None:
        answer = self._call(split_host_port(target)[0])
        if answer is None:
            refuse_dial(caller, ConnectionError("that driver's connection to the head is down"))
            return
        with answer:
            send_line(answer, "DIAL", target, purpose)  # Its node sends the reply.
            pump(caller, answer, link_to_caller, self._link_for(target, purpose))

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
                    listener.call(number)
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

    def _listen(self, sock: socket.socket, host: str) -> None:
        listener = _Listener(sock, self._link_to(host))
        with self._changed:
            self._listeners[host] = listener
            self._changed.notify_all()
        try:
            listener.serve()
        finally:
            with self._changed:
                if self._listeners.get(host) is listener:
                    del self._listeners[host]
