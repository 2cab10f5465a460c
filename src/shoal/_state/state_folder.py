"""Reads the state folder of a cluster that is not running, and changes nothing there.

A copy of control.db is restored into a control service that has no sockets and whose time stands
still. So it answers as the real one would have when it last saved.
"""

import glob
import os
import time
from collections import defaultdict
from functools import cached_property
from typing import cast

from shoal._core.control.events import EventStore
from shoal._core.control.records import SavedHead
from shoal._core.control.service import ControlService
from shoal._core.control.settings import ControlSettings
from shoal._core.events.recorder import discard
from shoal._core.protocol.framing import FrameReader, encode
from shoal._core.protocol.machine import Clock, Outbox, Router
from shoal._core.protocol.messages import (
    Answer,
    ClusterReport,
    HistoryGaps,
    ListEvents,
    QueryCluster,
    Question,
    ReplyT,
)
from shoal._core.protocol.questions import decode_reply
from shoal._formats.control_records import DurableRecords
from shoal._runtime.node.head.database import read_rows

_DATABASE = "control.db"
_DEFAULT_FOLDERS = "~/.shoal/*/state"  # Where `shoal up` has a head keep its state.
_ASKER = "reader"


def default_folders() -> list[str]:
    """The state folders that need no flag, the most recently changed first."""
    pattern = os.path.join(os.path.expanduser(_DEFAULT_FOLDERS), _DATABASE)
    return sorted(map(os.path.dirname, glob.glob(pattern)), key=_changed_at, reverse=True)


def _changed_at(folder: str) -> float:
    files = glob.glob(os.path.join(glob.escape(folder), _DATABASE + "*"))
    return max(map(os.path.getmtime, files), default=0.0)


class StateFolder:
    """Its `ask` stands in for the control service, for questions that only read and never wait."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        database = os.path.join(self.path, _DATABASE)
        if not os.path.isfile(database):
            raise ValueError(f"{self.path} is not a head's state folder: it has no {_DATABASE}.")
        self._rows = read_rows(database)
        self._outbox: Outbox = defaultdict(list)
        self._head = self._records().restore("head", SavedHead).get("")
        self._clock = Clock(lambda: 0.0, time.time)

    @property
    def has_events(self) -> bool:
        """False for the folder of a version that kept none."""
        return self._head is not None

    def describe(self) -> str:
        """Says where answers come from, and how old they are."""
        source = f"This is read from {self.path}, not from a running cluster."
        if self._head is None:
            return source
        date = time.strftime("%F %T", time.localtime(self._head.seen_at))
        if self._head.is_stopped:
            return f"{source} Its head was stopped at {date}."
        return f"{source} Its head was last known to be up at {date}, and had not been stopped."

    def ask(self, question: Question[ReplyT]) -> ReplyT:
        if isinstance(question, QueryCluster):  # No node is there to be asked.
            return cast(ReplyT, ClusterReport([], []))
        router = self._events if isinstance(question, ListEvents) else self._service
        question.number = 1
        router.handlers[type(question)](_ASKER, question)
        (answer,) = FrameReader().feed(encode(self._outbox.pop(_ASKER)))
        assert isinstance(answer, Answer)
        reply = decode_reply(question, answer)
        if isinstance(reply, HistoryGaps):  # Reading the folder is no restart.
            reply.restarted_at = 0.0
        return reply

    @cached_property
    def _events(self) -> Router:
        """Apart from the service, which would add the events of a start that has not happened."""
        router = Router()
        router.add(EventStore("", self._outbox, self._clock, self._records(), discard))
        return router

    @cached_property
    def _service(self) -> Router:
        records, router = self._records(), Router()
        service = ControlService(
            records.next_incarnation(""),
            ControlSettings(head_id="", node_timeout_s=10.0),
            records,
            self._outbox,
            self._clock,
            fence=lambda node_key: None,
        )
        service.submissions.skip_waits_for_retries()
        service.join(router)
        return router

    def _records(self) -> DurableRecords:
        return DurableRecords(dict(self._rows))
