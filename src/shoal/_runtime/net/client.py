"""Lets a process that is not connected ask one question, on a connection of its own."""

import os
import socket

from shoal._core.protocol.addresses import AGENT, CONTROL, name_of
from shoal._core.protocol.framing import FrameReader, encode
from shoal._core.protocol.messages import Answer, Hello, Ping, Question, ReplyT
from shoal._core.protocol.questions import decode_reply
from shoal._runtime.net.connection import READ_BYTES
from shoal._runtime.net.credentials import Credentials
from shoal._runtime.net.node_folder import NodeFile, Site, connect_local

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
    return _ask(site, _connect(site), CONTROL, question, timeout_s or _TIMEOUT_S)


def ask_local(site: Site, address: str, question: Question[ReplyT]) -> ReplyT:
    """Asks a process of a node on this machine, and waits for as long as that lives."""
    sock = connect_local(site.folder, name_of(address))
    return decode_reply(question, _ask(site, sock, address, question, None))


def ping_agent(node_file: NodeFile, timeout_s: float = _TIMEOUT_S) -> None:
    """Returns once the agent of a node on this machine has answered."""
    _ask(
        node_file.site,
        connect_local(node_file.site.folder, AGENT),
        node_file.agent,
        Ping(),
        timeout_s,
    )


def _ask(
    site: Site,
    sock: socket.socket,
    receiver: str,
    question: Question[ReplyT],
    timeout_s: float | None,
) -> Answer:
    question.number = 1
    reader = FrameReader()
    with sock:
        sock.settimeout(timeout_s)
        unsent = memoryview(encode([Hello(os.urandom(8).hex(), receiver), question]))
        while unsent:  # `sendall` would give a whole upload only the time of one step.
            unsent = unsent[sock.send(unsent[:READ_BYTES]) :]
        while data := sock.recv(READ_BYTES):
            for message in reader.feed(data):
                if isinstance(message, Answer):
                    return message
    raise ConnectionError(f"The cluster at {site.cluster_address} hung up without an answer")


def _connect(site: Site) -> socket.socket:
    if not site.networked:
        return connect_local(site.folder, CONTROL)
    return Credentials(site.token_file, site.tls).connect(site.control)
