"""The programs that have folders on this node, from their first worker to the folders' removal.

A program is a submitted job with all its drivers, or a driver that connected by itself. Its folders
last until it has ended and its last worker here has exited. Before that, and before the node
leaves, what a submitted job wrote in them is sent to the control service. What cannot be sent, and
what a lone driver wrote, is left on the disk, as `node.left_files` describes.
"""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from shoal._core.ids import short_id
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import (
    AwaitSubmissionEnd,
    Job,
    OpenSubmissionFolder,
    Question,
    ReplyT,
    SubmissionFolder,
    WrittenFiles,
)
from shoal._core.protocol.questions import Questions
from shoal._runtime.environments.description import COPY_PREFIX
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site, remove_folder
from shoal._runtime.node.left_files import COPIES, RECORD_SUFFIX, delete_old_files, left_path
from shoal._runtime.node.runtime_envs.working_copy import WorkingCopy

_EXIT_TIMEOUT_S = 5.0  # For the workers of a job that has ended. Detached actors never exit.
_RESTART_WAIT_S = 10.0  # For a detached actor to restart, and find its files again.
_RETRY_S = 1.0

_log = logging.getLogger("shoal")

Warn = Callable[[str, str], None]
"""Takes a driver's address, and a line for its user."""


class ProgramOnNode:
    """One program's workers and folders on this node."""

    def __init__(self, job: Job, folder: str) -> None:
        self.key = job.submission.key if job.submission else ""  # Empty for a lone driver.
        self.driver = job.driver
        self.folder = folder
        self.workers: set[str] = set()
        self.supervisors: set[str] = set()
        self.threads = 0  # How many are building its environments or sending its files.
        self.copies: dict[str, WorkingCopy] = {}  # By the package's name, if there is one.
        self.copying = threading.Lock()
        self.unsent: dict[str, WorkingCopy] = {}  # By the name that the control service knows.
        self.ended_at: float | None = None
        self.keep_until = 0.0  # Its folders stay at least until then.
        self.was_warned_of_missing_folder = False


class ProgramFolders:
    """Follows each program's life, and sends and removes its folders when that is due."""

    def __init__(
        self,
        loop: EventLoop,
        questions: Questions,
        site: Site,
        release: Callable[[ProgramOnNode], None],
        warn: Warn,
        hosts_library_helper: Callable[[str], bool],
    ) -> None:
        """`release` is called in another thread, for a program that needs nothing here any more."""
        self._loop = loop
        self._questions = questions
        self._site = site
        self._release = release
        self._warn = warn
        self._hosts_library_helper = hosts_library_helper
        self._programs: dict[str, ProgramOnNode] = {}
        self._by_worker: dict[str, ProgramOnNode] = {}
        self._numbers = itertools.count()
        self._is_leaving = False
        self._at_risk: set[WorkingCopy] = set()  # The copies whose files are nowhere else.
        self._leaving_files = threading.Lock()

    def add_worker(self, name: str, job: Job) -> ProgramOnNode:
        owner = job.submission.key if job.submission else job.driver
        if owner not in self._programs:
            folder = f"{job.job_id}-{next(self._numbers)}"
            new = ProgramOnNode(
                job, os.path.join(os.path.realpath(self._site.folder), COPIES, folder)
            )
            self._programs[owner] = new
            if new.key:
                self._questions.ask(CONTROL, AwaitSubmissionEnd(new.key), lambda _: self._end(new))
        program = self._by_worker[name] = self._programs[owner]
        (program.supervisors if job.driver == CONTROL else program.workers).add(name)
        return program

    def remove_worker(self, name: str) -> None:
        program = self._by_worker.pop(name, None)
        if program is None:
            return
        if name in program.workers and (not program.key or self._is_overdue(program)):
            program.keep_until = self._loop.clock.now() + _RESTART_WAIT_S
        program.workers.discard(name)
        program.supervisors.discard(name)
        self._advance(program)

    def on_peer_lost(self, peer: str) -> None:
        if peer in self._programs:
            self._end(self._programs[peer])

    def prepare_to_leave(self) -> bool:
        """Starts sending what jobs wrote here. Call it until it returns True: all is sent."""
        if not self._is_leaving:
            self._is_leaving = True
            for program in self._programs.values():
                if not program.key and program.ended_at is None:
                    self._leave_drivers_files(program)
        jobs = [program for program in self._programs.values() if program.key]
        for program in jobs:
            self._advance(program)
        return not any(job.supervisors or job.unsent or job.threads for job in jobs)

    def close(self) -> None:
        """Rescues what has not been sent, since the copies are about to be deleted."""
        self._leave_files(list(self._at_risk))

    def describe_written(self, driver: str, then: Callable[[list[WrittenFiles]], None]) -> None:
        program = self._programs.get(driver)
        if program is None:
            then([])
            return
        copies = list(program.copies.values())

        def describe() -> None:
            self._loop.post(then, list(filter(None, map(self._written_in, copies))))

        try:
            self.in_thread(program, describe)
        except RuntimeError:  # No thread can be started just now.
            describe()

    def in_thread(self, program: ProgramOnNode, work: Callable[[], None]) -> None:
        """Runs `work` in a new thread. The program's folders stay until it has finished."""

        def run() -> None:
            try:
                work()
            finally:
                self._loop.post(finish)

        def finish() -> None:
            program.threads -= 1
            self._advance(program)

        threading.Thread(target=run, daemon=True).start()
        program.threads += 1

    def copy_for(self, program: ProgramOnNode, upload: str, source: str) -> str:
        """The program's own copy of an upload, or its empty folder. Call it `in_thread`."""
        with program.copying:
            if upload not in program.copies:
                path = os.path.join(program.folder, f"{COPY_PREFIX}{upload[:12] or 'empty'}")
                copy = program.copies[upload] = WorkingCopy(path, source)
                folder = SubmissionFolder(
                    self._site.node_id, upload, unsent_path=left_path(self._site.folder, copy.path)
                )
                is_wanted = (
                    self.ask(OpenSubmissionFolder(program.key, folder)) if program.key else False
                )
                if is_wanted or not program.key:
                    copy.save(path + RECORD_SUFFIX)
                    self._at_risk.add(copy)
                if is_wanted:
                    self._loop.post(program.unsent.__setitem__, folder.name, copy)
            return program.copies[upload].path

    def warn_of_missing_folder(self, program: ProgramOnNode, folder: str) -> None:
        """Tells a driver once. For a submitted job, its status says so instead."""
        if not (program.key or program.was_warned_of_missing_folder) and program.ended_at is None:
            program.was_warned_of_missing_folder = True
            self._warn(
                program.driver,
                f"Node {short_id(self._site.node_id)} at {self._site.ip} lacks {folder}, so this "
                "program's workers there run in an empty folder. "
                "runtime_env={'working_dir': '.'} uploads a folder.",
            )

    def ask(self, question: Question[ReplyT]) -> ReplyT | None:
        """Asks the control service, and waits. For `in_thread`. None if the service has gone."""
        reply: Future[ReplyT | None] = Future()
        self._loop.post(
            self._questions.ask, CONTROL, question, lambda i: reply.set_result(i.reply_or_none())
        )
        return reply.result()

    def _end(self, program: ProgramOnNode) -> None:
        if program.ended_at is None:
            program.ended_at = self._loop.clock.now()
            self._loop.clock.after(_EXIT_TIMEOUT_S, self._advance, program)
            self._advance(program)

    def _is_overdue(self, program: ProgramOnNode) -> bool:
        now = self._loop.clock.now()
        return program.ended_at is not None and now >= program.ended_at + _EXIT_TIMEOUT_S

    def _advance(self, program: ProgramOnNode) -> None:
        """Takes whichever step is due for the program. It is called after every change."""
        try:
            self._send_or_remove(program)
        except RuntimeError:  # No thread can be started just now.
            self._loop.clock.after(_RETRY_S, self._advance, program)

    def _send_or_remove(self, program: ProgramOnNode) -> None:
        has_ended = program.ended_at is not None
        # A library's helpers outlive the first job that needs them, but write none of its files.
        is_in_use = not all(map(self._hosts_library_helper, program.workers))
        if self._is_leaving:
            may_send = has_ended or not program.supervisors
        else:
            may_send = has_ended and (not is_in_use or self._is_overdue(program))
        if program.unsent and may_send:
            send = partial(self._send, program.key, program.unsent, is_in_use)
            self.in_thread(program, send)
            program.unsent = {}
        if not has_ended or program.workers or program.supervisors or program.threads:
            return
        owner = program.key or program.driver
        if (wait_s := program.keep_until - self._loop.clock.now()) > 0:
            self._loop.clock.after(wait_s, self._advance, program)
        elif self._programs.get(owner) is program:
            threading.Thread(target=self._remove, args=(program,), daemon=True).start()
            del self._programs[owner]

    def _send(self, key: str, copies: dict[str, WorkingCopy], is_in_use: bool) -> None:
        for name, copy in copies.items():
            if copy.send_changes(self.ask, key, name, is_in_use):
                self._mark_safe(copy)

    def _mark_safe(self, copy: WorkingCopy) -> None:
        self._at_risk.discard(copy)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(copy.path + RECORD_SUFFIX)

    def _written_in(self, copy: WorkingCopy) -> WrittenFiles | None:
        changes = copy.describe_changes()
        if changes is None:
            return None
        return WrittenFiles(changes.names, left_path(self._site.folder, copy.path))

    def _leave_files(self, copies: list[WorkingCopy]) -> None:
        """Moves the files that are nowhere else out of the copies. It is thread-safe."""
        with self._leaving_files:
            for copy in copies:
                if copy in self._at_risk:
                    self._leave_on_disk(copy)
                self._mark_safe(copy)

    def _leave_drivers_files(self, program: ProgramOnNode) -> None:
        with self._leaving_files:
            for line in filter(None, map(self._leave_on_disk, list(program.copies.values()))):
                node = f"Node {short_id(self._site.node_id)} at {self._site.ip}"
                self._warn(program.driver, f"{node} is leaving. This program wrote there: {line}")

    def _leave_on_disk(self, copy: WorkingCopy) -> str:
        """Returns the files' names and where they are now, if there are any."""
        written = self._written_in(copy)
        if written is None:
            return ""
        delete_old_files(os.path.dirname(self._site.folder))
        try:
            copy.move_changes(written.folder)
        except OSError as error:
            _log.warning("Files that a program wrote are lost: %s", error)
            return f"{written.names}. Some are lost ({error}). Any others are in {written.folder}."
        return f"{written.names}. They are left in {written.folder}."

    def _remove(self, program: ProgramOnNode) -> None:
        self._leave_files(list(program.copies.values()))
        self._release(program)
        remove_folder(program.folder)
