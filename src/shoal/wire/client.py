"""One question to the control service, from a process that is not part of the cluster."""

import os
import socket
from typing import Any

from shoal.wire.addresses import CONTROL
from shoal.wire.connection import READ_BYTES
from shoal.wire.folder import Site, connect_local
from shoal.wire.framing import FrameReader, encode
from shoal.wire.messages import Answer, Hello, Question
from shoal.wire.tcp import Credentials

_PATIENCE_S = 30.0


def ask_control(site: Site, question: Question, timeout_s: float | None = None) -> Any:
    question.number = 1
    reader = FrameReader()
    with _connect(site) as sock:
        sock.settimeout(timeout_s or _PATIENCE_S)
        sock.sendall(encode([Hello(os.urandom(8).hex(), CONTROL), question]))
        while data := sock.recv(READ_BYTES):
            for message in reader.feed(data):
                if isinstance(message, Answer):
                    return message.body
    raise ConnectionError(f"The cluster at {site.cluster_address} hung up without an answer")


def _connect(site: Site) -> socket.socket:
    if not site.networked:
        return connect_local(site.folder, CONTROL)
    return Credentials(site.token_file, site.tls).connect(site.control)
