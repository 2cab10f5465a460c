"""What `shoal debug` does: it lists what is paused, and joins the terminal to a worker's pdb."""

import contextlib
import importlib
import json
import os
import sys
import time

import click

from shoal._core.ids import short_id
from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.messages import (
    DebugAction,
    DebugCommand,
    DebugOutput,
    DebugStatus,
    Pause,
    StatePart,
    StateQuery,
)
from shoal._core.protocol.questions import Ask
from shoal._state.reader import StateReader, connect
from shoal._state.stack_targets import class_names, function_names, means_id, means_task
from shoal._support.durations import format_duration
from shoal._tools.cli.columns import columns, escape_controls
from shoal._tools.cli.prompt import InterruptedPromptError, read_line
from shoal.exceptions import RayError

_NOTHING_PAUSED = "Nothing is paused at a breakpoint."
_SILENT = (
    "Its process does not answer: it may hold the GIL, or be frozen or cut off. "
    "Waiting. Ctrl-C twice detaches."
)
_NOT_AT_PROMPT = "It is still running an earlier command. Waiting. Ctrl-C twice detaches."
_NEXT_BREAKPOINT_S = 1.0  # After `continue`: for how long to watch for the call to pause again.
_POLL_S = 0.1
_ENDINGS = {
    DebugStatus.CONTINUED: "It is no longer paused.",
    DebugStatus.ABORTED: "It has been ended with BdbQuit.",
    DebugStatus.CANCELLED: "It has been cancelled, or its worker is ending.",
    DebugStatus.TAKEN_OVER: "Another debugger has taken over.",
    DebugStatus.WORKER_ENDED: "Its process has ended.",
}


def show_pauses(address: str | None, subject: str | None, as_json: bool) -> None:
    cluster = StateReader(connect(address))
    pauses = _find_pauses(cluster, subject)
    if as_json:
        click.echo(json.dumps([_record(cluster, pause) for pause in pauses], indent=2))
    else:
        click.echo(_table(pauses) if pauses else _NOTHING_PAUSED)


def debug(address: str | None, subject: str | None) -> None:
    ask = connect(address)
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` a history and line editing.
    pause = _choose(ask, subject)
    if pause is not None:
        click.echo(
            f"Attached to {pause.title} (pid {pause.pid}). `continue` lets it go on, `quit` makes "
            "it fail, and Ctrl-D leaves it paused."
        )
    while pause is not None:
        status = _Debugger(ask, pause).run()
        pause = _next_pause(ask, pause) if status is DebugStatus.CONTINUED else None
        if pause is None:
            click.echo(_ENDINGS.get(status, "Detached. `shoal debug` attaches again."))


class _Debugger:
    """One attachment to a session."""

    def __init__(self, ask: Ask, pause: Pause) -> None:
        self._ask = ask
        self._pause = pause
        self._name = os.urandom(8).hex()
        self._received = 0
        self._is_silent = False

    def run(self) -> DebugStatus:
        """Returns the session's last status, which is not one of its ends if the user detached."""
        action, line = DebugAction.ATTACH, ""
        has_interrupted = False
        while True:
            try:
                output = self._send(action, line)
            except KeyboardInterrupt:
                if has_interrupted:
                    return self._detach()
                click.echo("\nIt stops at its next line of Python. Ctrl-C again detaches.")
                action, has_interrupted = DebugAction.INTERRUPT, True
                continue
            if output.status is not DebugStatus.PROMPTING:
                click.echo(output.text, nl=False)
                if output.status is not DebugStatus.RUNNING:
                    return output.status
                action = DebugAction.WAIT
                continue
            lines, newline, prompt = output.text.rpartition("\n")
            click.echo(lines + newline, nl=False)
            try:
                line = read_line(prompt, unless=self._has_ended)
            except EOFError:
                return self._detach()
            except InterruptedPromptError:
                click.echo()
                action = DebugAction.WAIT
                continue
            action, has_interrupted = DebugAction.INPUT, False

    def _send(self, action: DebugAction, line: str = "") -> DebugOutput:
        worker, session = self._pause.worker, self._pause.session
        output = self._ask(DebugCommand(worker, session, self._name, action, self._received, line))
        self._received = output.end
        if action is not DebugAction.DETACH and output.is_silent and not self._is_silent:
            click.echo(_SILENT, err=True)
        elif action is DebugAction.ATTACH and output.status is DebugStatus.RUNNING:
            click.echo(_NOT_AT_PROMPT, err=True)
        self._is_silent = output.is_silent
        return output

    def _has_ended(self) -> bool:
        """Asked by another thread, while the user is at the prompt."""
        worker, session = self._pause.worker, self._pause.session
        question = DebugCommand(worker, session, self._name, DebugAction.WAIT, self._received)
        try:
            return self._ask(question).status in _ENDINGS
        except (OSError, RayError):  # The session outlasts a restart of the head.
            return False

    def _detach(self) -> DebugStatus:
        click.echo()
        return self._send(DebugAction.DETACH).status


def _choose(ask: Ask, subject: str | None) -> Pause | None:
    pauses = _find_pauses(StateReader(ask), subject)
    if not pauses and subject is not None:
        raise ValueError(f"{subject!r:.100} is not paused. `shoal debug --list` shows what is.")
    if len(pauses) == 1 and subject is not None:
        return pauses[0]
    while True:
        click.echo(_table(pauses) if pauses else _NOTHING_PAUSED)
        if not pauses and not sys.stdin.isatty():
            return None
        if len(pauses) == 1 and sys.stdin.isatty():
            return pauses[0]
        try:
            choice = input("Index to attach to, or Enter to refresh: ").strip()
        except (EOFError, KeyboardInterrupt):
            click.echo()
            return None
        if choice.isdecimal() and int(choice) < len(pauses):
            return pauses[int(choice)]
        if choice:
            click.echo(f"{choice!r:.40} is not an index of this list.")
        pauses = _find_pauses(StateReader(ask), subject)


def _find_pauses(cluster: StateReader, subject: str | None) -> list[Pause]:
    """The oldest first."""
    cluster.query(StateQuery(StatePart.WORKERS))
    for gap in cluster.gaps:
        click.echo(gap, err=True)
    pauses = sorted(cluster.pauses, key=lambda pause: pause.since)
    return [each for each in pauses if subject is None or _means(cluster, subject.strip(), each)]


def _means(cluster: StateReader, text: str, pause: Pause) -> bool:
    names = [pause.title, pause.title.rpartition(".")[2], str(pause.pid)]
    names += function_names(pause.frame)
    if actor := cluster.actors.get(pause.actor_id):
        names += filter(None, [actor.info.name, *class_names(actor)])
    return text in names or means_task(text, pause.task) or means_id(text, pause.actor_id.hex())


def _next_pause(ask: Ask, last: Pause) -> Pause | None:
    """So that a breakpoint in a loop needs no new command for each round."""
    deadline = time.monotonic() + _NEXT_BREAKPOINT_S
    while time.monotonic() < deadline:
        cluster = StateReader(ask)
        if (node_id := cluster.node_id_of(last.worker)) is None:
            break
        cluster.query(StateQuery(StatePart.WORKERS, node_id))
        for pause in cluster.pauses:
            if (pause.worker, pause.task) == (last.worker, last.task) and pause.since > last.since:
                return pause
        time.sleep(_POLL_S)
    return None


def _table(pauses: list[Pause]) -> str:
    rows = [["INDEX", "NAME", "WHERE", "PAUSED", "ERROR", "NODE_ID", "PID", "ID"]]
    for index, pause in enumerate(pauses):
        rows.append(
            [
                str(index),
                escape_controls(pause.title),
                f"{pause.frame.path}:{pause.frame.line}",
                format_duration(max(0, round(time.time() - pause.since))),
                pause.error,
                short_id(node_key_of(pause.worker)),
                str(pause.pid),
                (pause.task or pause.actor_id).hex(),
            ]
        )
    return columns(rows)


def _record(cluster: StateReader, pause: Pause) -> dict[str, object]:
    return {
        "name": pause.title,
        "task_id": pause.task.hex() or None,
        "actor_id": pause.actor_id.hex() or None,
        "node_id": cluster.node_id_of(pause.worker),
        "pid": pause.pid,
        "path": pause.frame.path,
        "line": pause.frame.line,
        "function": pause.frame.function,
        "error": pause.error or None,
        "paused_at": pause.since,
    }
