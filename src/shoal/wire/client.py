"""One question to the control service or an agent, from a process outside the cluster."""

import os
import socket
from typing import Any

from shoal.wire.addresses import AGENT, CONTROL
from shoal.wire.connection import READ_BYTES
from shoal.wire.folder import Note, Site, connect_local
from shoal.wire.framing import FrameReader, encode
from shoal.wire.messages import Answer, Hello, Ping, Question
from shoal.wire.tcp import Credentials

_PATIENCE_S = 30.0


def ask_control(site: Site, question: Question, timeout_s: float | None = None) -> Any:
    return _ask(site, _connect(site), CONTROL, question, timeout_s or _PATIENCE_S)


def ping_agent(note: Note) -> None:
    _ask(note.site, connect_local(note.site.folder, AGENT), note.agent, Ping(0), _PATIENCE_S)


def _ask(
    site: Site, sock: socket.socket, receiver: str, question: Question, timeout_s: float
) -> Any:
    question.number = 1
    reader = FrameReader()
    with sock:
        sock.settimeout(timeout_s)
        sock.sendall(encode([Hello(os.urandom(8).hex(), receiver), question]))
        while data := sock.recv(READ_BYTES):
            for message in reader.feed(data):
                if isinstance(message, Answer):
                    return message.body
    raise ConnectionError(f"The cluster at {site.cluster_address} hung up without an answer")


def _connect(site: Site) -> socket.socket:
    if not site.networked:
        return connect_local(site.folder, CONTROL)
    return Credentials(site.token_file, site.tls).connect(site.control)
