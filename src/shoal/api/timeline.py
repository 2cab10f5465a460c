"""The history of finished tasks, as a trace."""

import json
import os
from typing import Any

import msgspec

from shoal.api.lifecycle import existing_session
from shoal.api.logs import logger
from shoal.owner.history import Entry
from shoal.wire.addresses import CONTROL, name_of, site_of
from shoal.wire.messages import ListHistory


def timeline(filename: str | os.PathLike[str] | None = None) -> list[dict[str, Any]] | None:
    """Recent tasks in Chrome's trace format, which Perfetto opens: returned, or written to a file.

    Tasks that other processes submitted appear within a second of finishing.
    """
    session = existing_session()
    session.reactor.step(session.owner.journal.ship)
    batches, dropped = session.ask(CONTROL, ListHistory(0))
    if dropped:
        logger.warning("The history is bounded, and %d tasks are no longer in it.", dropped)
    events = [
        {
            "name": name,
            "cat": f"task::{name}",
            "ph": "X",
            "pid": site_of(worker),
            "tid": name_of(worker),
            "ts": began * 1e6,
            "dur": took_s * 1e6,
            "args": {"task_id": f"{number:016x}{name_of(owner)}", "succeeded": succeeded},
        }
        for owner, batch in batches
        for number, name, worker, began, took_s, succeeded in msgspec.msgpack.decode(
            batch, type=list[Entry]
        )
        if began  # A task that was cancelled in its worker's queue never began.
    ]
    if filename is None:
        return events
    with open(filename, "w") as file:
        json.dump(events, file)
    return None
