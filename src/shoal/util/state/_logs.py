"""Logs under Ray's names. There are no log files, but each worker's two streams get file names."""

import codecs
import fnmatch
import re
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

from shoal._core.ids import job_of_hex
from shoal._core.protocol.messages import (
    ListLogSources,
    LogQuery,
    QueryCluster,
    ReadSubmissionLog,
    Refusal,
    StatePart,
    StateQuery,
)
from shoal._core.protocol.questions import Ask
from shoal._state.fields import worker_id
from shoal._state.log_reader import FOLLOW_INTERVAL_S, LogReader
from shoal._state.logs import LogFilter, find_node
from shoal._state.reader import connect
from shoal._state.submission_logs import describe_dropped
from shoal.job_submission._head import LONG_TIMEOUT_S, HeadConnection
from shoal.util.state._query import ray_connection_errors, read_cluster
from shoal.util.state.common import DEFAULT_RPC_TIMEOUT
from shoal.util.state.exception import BadQuery

_FILE_NAME = re.compile(r"worker-([0-9a-f]+)-[0-9a-f]+-\d+\.(out|err)")
_ANSI_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def get_log(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    filename: str | None = None,
    actor_id: str | None = None,
    task_id: str | None = None,
    pid: int | None = None,
    follow: bool = False,
    tail: int = -1,
    timeout: float = DEFAULT_RPC_TIMEOUT,
    suffix: str = "out",
    encoding: str | None = "utf-8",
    errors: str | None = "strict",
    submission_id: str | None = None,
    attempt_number: int = 0,
    filter_ansi_code: bool = False,
) -> Iterator[Any]:
    """Yields what a task, an actor, a worker or a submitted job has printed, in pieces.

    `suffix` is "out" or "err". The pieces are text, or bytes if `encoding` is None. Where
    lines are missing, a warning says so.
    """
    wanted = LogFilter(task_id, actor_id, node_id or node_ip, pid=None if pid is None else int(pid))
    if filename is not None:
        if not (match := _FILE_NAME.fullmatch(filename)):
            raise BadQuery(f"There is no log {filename!r:.100}. list_logs() names them.")
        wanted.worker, suffix = match.groups()
    if suffix not in ("out", "err"):
        raise BadQuery(f"suffix is 'out' or 'err', not {suffix!r}.")
    if not (filename or actor_id or task_id or pid or submission_id):
        raise BadQuery("Give one of task_id, actor_id, pid, filename and submission_id.")
    if attempt_number:
        raise BadQuery("A task's log holds all its attempts, so leave attempt_number out.")
    wanted.is_stderr = suffix == "err"
    with ray_connection_errors(timeout):
        ask = connect_to_follow(address) if follow else connect(address, timeout)
        if submission_id:
            pieces = _of_submission(ask, submission_id, tail, follow)
        else:
            pieces = _of_workers(LogReader(ask, wanted), tail, follow)
    texts = (_ANSI_CODE.sub("", text) if filter_ansi_code else text for text in pieces)
    if encoding is None:
        return (text.encode() for text in texts)
    return (text.encode().decode(encoding, errors or "strict") for text in texts)


def list_logs(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    glob_filter: str | None = None,
    timeout: float = DEFAULT_RPC_TIMEOUT,
) -> dict[str, list[str]]:
    """The names that `get_log` takes as `filename`, for the workers that have printed."""
    with read_cluster(address, timeout, must_be_whole=False) as cluster:
        given = node_id or node_ip
        node = find_node(cluster, given) if given else ""
        cluster.ask(QueryCluster(StateQuery(StatePart.LOGS, node)))  # The head then has them all.
        sources = cluster.ask(ListLogSources(LogQuery(node)))
    stems = [
        f"worker-{worker_id(source.worker)}-{job_of_hex(source.worker)}-{source.pid}"
        for source in sources
    ]
    return {
        f"worker_{suffix}": fnmatch.filter(
            [f"{stem}.{suffix}" for stem in stems], glob_filter or "*"
        )
        for suffix in ("out", "err")
    }


def connect_to_follow(address: str | None) -> Ask:
    """Like `connect`, but a question waits for a head that is restarting."""
    return partial(HeadConnection(address).ask, timeout_s=LONG_TIMEOUT_S)


def _of_workers(reader: LogReader, tail: int, follow: bool) -> Iterator[str]:
    for pieces in reader.read(tail, follow):
        for notice in [*reader.take_notices(), *(each["gap"] for each in pieces if each["gap"])]:
            warnings.warn(notice, stacklevel=2)
        if text := "".join(piece["text"] for piece in pieces):
            yield text


def _of_submission(ask: Ask, submission_id: str, tail: int, follow: bool) -> Iterator[str]:
    """What a submitted job's command has printed."""
    offset = 0
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while True:
        piece = ask(ReadSubmissionLog(submission_id, offset, FOLLOW_INTERVAL_S if offset else 0.0))
        if isinstance(piece, Refusal):
            raise BadQuery(piece.message)
        if tail < 0 and piece.offset > offset:
            warnings.warn(f"{describe_dropped(piece.offset - offset)}.", stacklevel=2)
        lines = decoder.decode(piece.data).splitlines(keepends=True)
        if text := "".join(lines if tail < 0 else lines[max(0, len(lines) - tail) :]):
            yield text
        if not follow or piece.report.progress.outcome is not None:
            return
        offset = piece.offset + len(piece.data)
        tail = -1
        time.sleep(0 if offset else FOLLOW_INTERVAL_S)
