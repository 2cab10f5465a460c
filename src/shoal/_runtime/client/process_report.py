"""A driver's or a worker's answers to a state query, and to questions about where its code is."""

import contextlib
import linecache
import os
import threading
from collections.abc import Callable

import msgspec

from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import (
    Ping,
    ProcessReport,
    ProcessStacks,
    QueryProcess,
    Question,
    ReadSource,
    ReplyT,
    SampleProcess,
    StatePart,
    StateQuery,
)
from shoal._runtime.client.metrics import metric_buffer
from shoal._runtime.client.shell import OwnerShell


class ProcessReporter:
    """Fills in the parts of a `ProcessReport` that a query asks for."""

    def __init__(self, shell: OwnerShell) -> None:
        self._shell = shell

    def on_query_process(self, peer: str, message: QueryProcess) -> None:
        shell, owner = self._shell, self._shell.owner
        try:
            report = self._report(message.query)
        except OSError:  # An import found no free descriptor. The asker lists us as silent.
            return
        answer = message.answer(msgspec.msgpack.encode(report))
        outbox = shell.endpoint.outbox
        if message.query.parts != StatePart.WAITS:
            # A task that is no longer pending must be in the history before the answer is read.
            shell.flush_reports()
            if owner.task_events.unconfirmed_bytes or metric_buffer.is_used:
                owner.questions.ask(CONTROL, Ping(), lambda _: outbox[peer].append(answer))
                return
        outbox[peer].append(answer)

    def on_sample_process(self, peer: str, message: SampleProcess) -> None:
        def sample() -> ProcessStacks:
            from shoal._runtime.debugging.sampling import sample_process  # Not needed at start-up.

            return sample_process(self._shell.address, self._shell.role, message.until)

        self._answer_in_thread(peer, message, sample)

    def on_read_source(self, peer: str, message: ReadSource) -> None:
        def read() -> list[str]:
            lines = linecache.getlines(message.path)
            return [line.encode(errors="replace").decode() for line in lines]

        self._answer_in_thread(peer, message, read)

    def _answer_in_thread(
        self, peer: str, question: Question[ReplyT], reply: Callable[[], ReplyT]
    ) -> None:
        """If that fails, for lack of a thread, say, the program must not notice."""

        def answer() -> None:
            with contextlib.suppress(Exception):
                self._shell.tell(peer, question.answer(reply()))

        with contextlib.suppress(RuntimeError):
            threading.Thread(target=answer, name="shoal-stacks", daemon=True).start()

    def _report(self, query: StateQuery) -> ProcessReport:
        owner, role = self._shell.owner, self._shell.role
        report = ProcessReport(pid=os.getpid(), pending_count=len(owner.tasks.pending))
        if role is not None:
            report.running = role.calls_under_way()
        if (waits := query.waits.get(owner.references.address)) is not None:
            report.waits = (role or owner.wait_reporter).describe_waits(waits)
        if query.parts & (StatePart.TASKS | StatePart.TASK_COUNTS | StatePart.OBJECTS):
            from shoal._runtime.client import inventory  # Not needed at start-up.

            if StatePart.TASKS in query.parts:
                inventory.add_tasks(report, owner, query.task)
            if StatePart.TASK_COUNTS in query.parts:
                inventory.add_task_counts(report, owner)
            if StatePart.OBJECTS in query.parts:
                inventory.add_objects(report, owner)
        return report
