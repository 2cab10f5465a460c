"""Lets a process that is not connected ask one question, on a connection of its own."""

import os
import socket

from shoal._core.protocol.addresses import AGENT, CONTROL, name_of
from shoal._core.protocol.framing import FrameReader, encode
from shoal._core.protocol.messages import Answer, BytesArrived, Hello, Ping, Question, ReplyT
from shoal._core.protocol.questions import decode_reply
from shoal._runtime.net.connection import READ_BYTES
from shoal._runtime.net.credentials import PACED_FRAMES, Credentials
from shoal._runtime.net.node_folder import NodeFile, Site, connect_local
from shoal._runtime.net.pacing import Window

_TIMEOUT_S = 30.0


def ask_control(site: Site, question: Question[ReplyT], timeout_s: float | None = None) -> ReplyT:
    """Waits for the reply. Raises an `OSError` if the control service cannot be reached."""
    return decode_reply(question, answer_from_control(site, question, timeout_s))


def answer_from_control(
    site: Site, question: Question[ReplyT], timeout_s: float | None = None
) -> Answer:
    """Like `ask_control`, with the reply not yet decoded."""
    if site.http is not None:
        from shoal._runtime.net.dashboard_route import ask_dashboard  # Slow to import.

        return ask_dashboard(site, question, timeout_s or _TIMEOUT_S)
    request = _request(CONTROL, question)
    if not site.networked:
        return _ask(site, connect_local(site.folder, CONTROL), request, timeout_s or _TIMEOUT_S)
    # Otherwise a tunnel would take an upload at once, and its answer would seem overdue.
    sock = Credentials(site.token_file, site.tls).connect(site.control, PACED_FRAMES)
    return _ask(site, sock, request, timeout_s or _TIMEOUT_S, Window())


def ask_local(site: Site, address: str, question: Question[ReplyT]) -> ReplyT:
    """Asks a process of a node on this machine, and waits for as long as that lives."""
    sock = connect_local(site.folder, name_of(address))
    return decode_reply(question, _ask(site, sock, _request(address, question), None))


def ping_agent(node_file: NodeFile, timeout_s: float = _TIMEOUT_S) -> None:
    """Returns once the agent of a node on this machine has answered."""
    sock = connect_local(node_file.site.folder, AGENT)
    _ask(node_file.site, sock, _request(node_file.agent, Ping()), timeout_s)


def _request(receiver: str, question: Question[ReplyT]) -> bytes:
    question.number = 1
    return encode([Hello(os.urandom(8).hex(), receiver), question])


def _ask(
    site: Site,
    sock: socket.socket,
    request: bytes,
    timeout_s: float | None,
    window: Window | None = None,
) -> Answer:
    """The timeout is for each step, and not for a whole upload. `window` paces the request."""
    reader = FrameReader()
    unsent, unconfirmed_bytes = memoryview(request), 0
    with sock:
        sock.settimeout(timeout_s)
        while True:
            room = window.size() - unconfirmed_bytes if window else READ_BYTES
            if unsent and room > 0:
                count = sock.send(unsent[: min(room, READ_BYTES)])
                unsent, unconfirmed_bytes = unsent[count:], unconfirmed_bytes + count
                continue
            if not (data := sock.recv(READ_BYTES)):
                address = site.cluster_address
                raise ConnectionError(f"The cluster at {address} hung up without an answer")
            for message in reader.feed(data):
                if isinstance(message, Answer):
                    return message
                if window and isinstance(message, BytesArrived):
                    window.confirm(message.count)
                    unconfirmed_bytes -= message.count
