"""One question to the control service, from a process that is not part of the cluster."""

import os
from typing import Any

from shoal.wire.addresses import CONTROL
from shoal.wire.connection import READ_BYTES
from shoal.wire.folder import Site
from shoal.wire.framing import FrameReader, encode
from shoal.wire.messages import Answer, Hello, Question
from shoal.wire.tcp import Credentials

_PATIENCE_S = 30.0


def ask_control(site: Site, question: Question) -> Any:
    question.number = 1
    reader = FrameReader()
    with Credentials(site.token_file, site.tls).connect(site.control) as sock:
        sock.settimeout(_PATIENCE_S)
        sock.sendall(encode([Hello(os.urandom(8).hex(), CONTROL), question]))
        while data := sock.recv(READ_BYTES):
            for message in reader.feed(data):
                if isinstance(message, Answer):
                    return message.body
    raise ConnectionError(f"The cluster at {site.control} hung up without an answer")
