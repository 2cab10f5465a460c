"""Collects the files that submitted jobs write.

A job has a copy of its folder on each node where it runs. The node's agent reports the copy before
anything runs in it, and it is then OPEN. When the job ends, or the node leaves, the agent reserves
room and sends the new and changed files as one archive. The job ends only when each copy is KEPT
or known to be LOST. The archives go to a `FileStore`, and the job's progress says what is in it.
"""

import contextlib
import errno
import itertools
from collections.abc import Callable

from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.submissions.files import (
    KEPT_BYTES_PER_JOB,
    FileStore,
    archive_name,
    bytes_held,
    is_main,
    room_for,
)
from shoal._core.control.submissions.states import RERUN_MARK, SubmissionState, SubmittedJob
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    ARCHIVE_PIECE_BYTES,
    ArchiveReservation,
    AwaitSubmissionEnd,
    CloseSubmissionFolder,
    FolderState,
    OpenSubmissionFolder,
    ReadArchive,
    Refusal,
    RefusalReason,
    ReserveArchive,
    SubmissionFolder,
    WriteArchive,
    name_in_rerun,
)

_SILENCE_S = 300.0
_NODE_DIED = "the node died, was cut off or was stopped before it could send them"

TRANSITIONS = {
    FolderState.OPEN: {FolderState.SENDING, FolderState.KEPT, FolderState.LOST},
    # If the head's disk fills up, the node reserves less room and begins again.
    FolderState.SENDING: {FolderState.SENDING, FolderState.KEPT, FolderState.LOST},
    FolderState.KEPT: {FolderState.DROPPED},
    FolderState.LOST: set(),
    FolderState.DROPPED: set(),
}


class SubmissionFolders:
    """Handles the messages about the copies of jobs' folders. It alone writes their states."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        store: FileStore,
        nodes: NodeTable,
        changed: Callable[[SubmittedJob], None],
    ) -> None:
        """`changed` is called whenever a job's copies have changed, so that it is saved."""
        self.capacity = store.capacity
        self._outbox = outbox
        self._clock = clock
        self._store = store
        self._nodes = nodes
        self._changed = changed
        self._jobs: dict[str, SubmittedJob] = {}  # By key.
        self._holders: dict[str, SubmittedJob] = {}  # Those that may take room in the store.
        self._with_copies: dict[str, SubmittedJob] = {}  # Those whose files may be awaited.
        # The open question of each agent, by the job's key.
        self._awaiting_end: dict[str, dict[str, AwaitSubmissionEnd]] = {}
        self._heard_at: dict[str, float] = {}  # By key, of jobs that wait for their files.
        # The room that is left for an archive that has filled the disk, by its name.
        self._reduced_room: dict[str, int] = {}

    def add(self, job: SubmittedJob) -> None:
        self._jobs[job.spec.key] = job
        if bytes_held(job.progress.folders):
            self._holders[job.spec.key] = job
        if self.is_awaited(job):
            self._with_copies[job.spec.key] = job

    def begin(self, job: SubmittedJob) -> None:
        """Notes which copy the command runs in, and drops those lost before anything ran."""
        progress = job.progress
        if not progress.folders:
            return
        if progress.attempts == 1:
            progress.folders = [each for each in progress.folders if each.state.is_awaited]
        for folder in progress.folders:
            if folder.state is FolderState.OPEN:
                folder.is_main = is_main(job.spec, progress, folder)
        self._changed(job)

    def collect(self, job: SubmittedJob) -> None:
        """Tells the nodes that the job's command has ended."""
        key = job.spec.key
        if not job.progress.attempts:  # Nothing has run in them.
            job.progress.folders = []
        for agent, question in self._awaiting_end.pop(key, {}).items():
            self._outbox[agent].append(question.answer(None))
        if self.is_awaited(job):
            self._heard_at[key] = self._clock.now()
            self._clock.after(_SILENCE_S, self._check_silence, key)

    def is_awaited(self, job: SubmittedJob) -> bool:
        return any(folder.state.is_awaited for folder in job.progress.folders)

    def write_off_dead_nodes(self) -> None:
        self._with_copies = {
            key: job for key, job in self._with_copies.items() if self.is_awaited(job)
        }
        for job in self._with_copies.values():
            for folder in job.progress.folders:
                if folder.state.is_awaited and folder.node_id not in self._nodes.alive:
                    self._lose(job, folder, _NODE_DIED)

    def forget(self, job: SubmittedJob) -> None:
        for table in self._jobs, self._holders, self._with_copies, self._heard_at:
            table.pop(job.spec.key, None)
        for folder in job.progress.folders:
            self._store.remove(archive_name(job.spec, folder))

    def on_await_submission_end(self, peer: str, message: AwaitSubmissionEnd) -> None:
        job = self._job_of_agent(message.key)
        if job is None or job.state.is_over:
            self._outbox[peer].append(message.answer(None))
        else:
            self._awaiting_end.setdefault(job.spec.key, {})[peer] = message

    def on_open_submission_folder(self, peer: str, message: OpenSubmissionFolder) -> None:
        job, known = self._find_for_agent(message.key, message.folder.name)
        is_wanted = job is not None and job.state is not SubmissionState.ENDED
        if job is not None and is_wanted and known is None:
            folder = message.folder
            folder.rerun = job.progress.reruns
            folder.is_main = is_main(job.spec, job.progress, folder)
            job.progress.folders.append(folder)
            self._with_copies[job.spec.key] = job
            self._changed(job)
        self._outbox[peer].append(message.answer(is_wanted))

    def on_reserve_archive(self, peer: str, message: ReserveArchive) -> None:
        job, folder = self._find_awaited(message)
        if job is None or folder is None:
            self._outbox[peer].append(message.answer(None))
            return
        limit = job.spec.max_kept_bytes
        if limit is None:
            limit = min(KEPT_BYTES_PER_JOB, self.capacity)
        allowed = room_for(job.progress, folder, limit)
        wanted = _most_within(message.sizes, allowed)
        on_disk = self._reduced_room.pop(archive_name(job.spec, folder), wanted)
        with contextlib.suppress(OSError):
            on_disk = min(on_disk, self._store.free_bytes())
        _transition(folder, FolderState.SENDING)
        folder.size = 0  # What it had reserved before is free again.
        folder.size = self._make_room(_most_within(message.sizes, min(wanted, on_disk)))
        self._holders[job.spec.key] = job
        self._changed(job)
        self._outbox[peer].append(
            message.answer(ArchiveReservation(folder.size, limit, folder.size < wanted))
        )

    def on_write_archive(self, peer: str, message: WriteArchive) -> None:
        job, folder = self._find_awaited(message)
        is_stored = False
        if job is not None and folder is not None:
            name = archive_name(job.spec, folder)
            try:
                self._store.write(name, message.offset, message.data)
                is_stored = True
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT) and folder.size:
                    # The node reserves again, and sends fewer files.
                    self._reduced_room[name] = (
                        min(folder.size, message.offset + len(message.data)) // 2
                    )
                    self._store.remove(name)
                else:
                    self._lose(job, folder, f"the head could not store them ({error.strerror})")
        self._outbox[peer].append(message.answer(is_stored))

    def on_close_submission_folder(self, peer: str, message: CloseSubmissionFolder) -> None:
        job, folder = self._find_awaited(message)
        if job is not None and folder is not None and message.problem:
            self._lose(job, folder, message.problem)
        elif job is not None and folder is not None:
            _transition(folder, FolderState.KEPT)
            folder.size = message.size
            folder.file_count = message.file_count
            folder.omissions = message.omissions
            folder.was_in_use = message.was_in_use
            self._changed(job)
        _, folder = self._find_for_agent(message.key, message.folder)
        self._outbox[peer].append(
            message.answer(folder is not None and folder.state is FolderState.KEPT)
        )

    def on_read_archive(self, peer: str, message: ReadArchive) -> None:
        job, folder = self._find(message.key, message.folder)
        answer: bytes | Refusal
        answer = Refusal(RefusalReason.FILES_DELETED, "The job's files have been deleted.")
        if job is not None and folder is not None and folder.state is FolderState.KEPT:
            name = archive_name(job.spec, folder)
            try:
                answer = self._store.read(name, message.offset, ARCHIVE_PIECE_BYTES)
            except OSError as error:
                text = f"The head cannot read the job's files: {error}"
                answer = Refusal(RefusalReason.FILES_UNREADABLE, text)
        self._outbox[peer].append(message.answer(answer))

    def _find(self, key: str, name: str) -> tuple[SubmittedJob | None, SubmissionFolder | None]:
        job = self._jobs.get(key)
        folders = job.progress.folders if job else []
        return job, next((folder for folder in folders if folder.name == name), None)

    def _job_of_agent(self, key: str) -> SubmittedJob | None:
        """None too if the agent means the job as it was before a rerun."""
        job = self._jobs.get(key.partition(RERUN_MARK)[0])
        return job if job is not None and job.key == key else None

    def _find_for_agent(
        self, key: str, name: str
    ) -> tuple[SubmittedJob | None, SubmissionFolder | None]:
        job = self._job_of_agent(key)
        if job is None:
            return None, None
        return self._find(job.spec.key, name_in_rerun(name, job.progress.reruns))

    def _find_awaited(
        self, message: ReserveArchive | WriteArchive | CloseSubmissionFolder
    ) -> tuple[SubmittedJob | None, SubmissionFolder | None]:
        job, folder = self._find_for_agent(message.key, message.folder)
        if job is not None and job.spec.key in self._heard_at:
            self._heard_at[job.spec.key] = self._clock.now()
        return job, folder if folder and folder.state.is_awaited else None

    def _make_room(self, wanted: int) -> int:
        """Drops the files of the jobs that ended first. Returns how much of `wanted` now fits."""
        holders = list(self._holders.values())
        free = self.capacity - sum(bytes_held(job.progress.folders) for job in holders)
        ended = [job for job in holders if job.state is SubmissionState.ENDED]
        for job in sorted(ended, key=lambda job: job.progress.ended_at or 0):
            if free >= wanted:
                break
            free += bytes_held(job.progress.folders)
            del self._holders[job.spec.key]
            for folder in job.progress.folders:
                if folder.state is FolderState.KEPT:
                    _transition(folder, FolderState.DROPPED)
                    self._store.remove(archive_name(job.spec, folder))
            self._changed(job)
        return max(0, min(wanted, free))

    def _check_silence(self, key: str) -> None:
        job = self._jobs.get(key)
        if job is None or not self.is_awaited(job):
            self._heard_at.pop(key, None)
        elif (left_s := self._heard_at[key] + _SILENCE_S - self._clock.now()) > 1:
            self._clock.after(left_s, self._check_silence, key)
        else:
            del self._heard_at[key]
            for folder in job.progress.folders:
                if folder.state.is_awaited:
                    self._lose(job, folder, f"the node sent nothing for {_SILENCE_S:g} s")

    def _lose(self, job: SubmittedJob, folder: SubmissionFolder, problem: str) -> None:
        _transition(folder, FolderState.LOST)
        folder.problem = problem
        self._reduced_room.pop(archive_name(job.spec, folder), None)
        self._store.remove(archive_name(job.spec, folder))
        self._changed(job)


def _transition(folder: SubmissionFolder, state: FolderState) -> None:
    old = folder.state
    assert state in TRANSITIONS[old], f"a folder cannot go from {old.name} to {state.name}"
    folder.state = state


def _most_within(sizes: list[int], room: int) -> int:
    """The size of as many of the first files as fit."""
    return max((total for total in itertools.accumulate(sizes) if total <= room), default=0)
