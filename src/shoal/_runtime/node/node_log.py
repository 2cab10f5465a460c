"""node.log: the dated lines that a node's processes append to one file in its folder."""

import contextlib
import logging
import os
import time

import msgspec

from shoal._core.protocol.messages import ClusterEvent

NODE_LOG = "node.log"
LARGEST_LOG = 16 * 2**20

_CARRIED_EVENTS = "unsent-events"
_DATE_FORMAT = "%Y-%m-%d %H:%M:%S"


def event_line(event: ClusterEvent) -> str:
    """One line, whatever the names in the event contain."""
    text = " ".join(event.message.split())
    if not text.isprintable():
        text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    date = time.strftime(_DATE_FORMAT, time.localtime(event.time))
    return f"{date} {event.severity} {event.kind}: {text}"


def carry_over(old_folder: str, new_folder: str, unsent: list[ClusterEvent]) -> None:
    """For a node that is about to rejoin: its log goes on, and its events are sent after all."""
    with contextlib.suppress(OSError):
        os.link(os.path.join(old_folder, NODE_LOG), os.path.join(new_folder, NODE_LOG))
    with (
        contextlib.suppress(OSError),
        open(os.path.join(new_folder, _CARRIED_EVENTS), "wb") as file,
    ):
        file.write(msgspec.msgpack.encode(unsent))


def take_carried_events(folder: str) -> list[ClusterEvent]:
    try:
        with open(os.path.join(folder, _CARRIED_EVENTS), "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=list[ClusterEvent])
    except (OSError, msgspec.DecodeError):  # The disk was full.
        return []


class NodeLog:
    """One process's handle on the file. What a full disk has no room for is left out."""

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, NODE_LOG)
        self._fd = -1
        with contextlib.suppress(OSError):
            self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)

    def date_warnings(self) -> None:
        """If this process's standard error is the file, has its warnings dated like the rest."""
        with contextlib.suppress(OSError):
            if os.path.sameopenfile(2, self._fd):
                line_format = "%(asctime)s %(levelname)s %(message)s"
                logging.basicConfig(format=line_format, datefmt=_DATE_FORMAT)

    def write_event(self, event: ClusterEvent) -> None:
        self._write(event_line(event))

    def write_line(self, text: str) -> None:
        self._write(f"{time.strftime(_DATE_FORMAT)} INFO {text}")

    def trim(self) -> None:
        """Cuts a file that has grown too large to its latest lines. Others have it open."""
        with contextlib.suppress(OSError):
            size = os.fstat(self._fd).st_size
            if size > LARGEST_LOG:
                latest = os.pread(self._fd, LARGEST_LOG, size - LARGEST_LOG // 4)
                os.ftruncate(self._fd, 0)
                note = b"[Earlier lines were dropped, because this file had grown too large.]\n"
                os.write(self._fd, note + latest.partition(b"\n")[2])

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._fd, f"{line}\n".encode())
