"""Puts what a job wrote into a folder of the user's. `_formats.job_archives` has the format."""

import contextlib
import logging
import os
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

from shoal._core.control.submissions.status_text import describe_losses
from shoal._core.protocol.messages import (
    FolderState,
    ReadArchive,
    SubmissionFolder,
    SubmissionReport,
)
from shoal._formats.job_archives import member_mode, member_modified_ns, member_name
from shoal.job_submission._head import LONG_TIMEOUT_S, HeadConnection, JobError, unless_refused

_NAMES_SHOWN = 10
_PIECE_BYTES = 2**20

_log = logging.getLogger("shoal")


class _Member(NamedTuple):
    """One file or link in an archive."""

    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    @property
    def mode(self) -> int:
        return member_mode(self.info)

    @property
    def modified_ns(self) -> int:
        """0 if it is not known."""
        return member_modified_ns(self.info)

    @property
    def fingerprint(self) -> tuple[int, int, int]:
        return self.mode, self.info.file_size, self.info.CRC


def fetch_job(
    head: HeadConnection,
    job: SubmissionReport,
    runs: Iterable[SubmissionReport],
    target: str,
    overwrite: bool,
) -> list[str]:
    """Fetches the job's own files, and each run's into a folder of its own. Returns their names."""
    sources = [("", job), *((str(run.index), run) for run in runs if run.progress.folders)]
    losses = [
        f"{report.spec.submission_id}: {line}" if folder else line
        for folder, report in sources
        for line in describe_losses(report.progress.folders)
    ]
    if losses and not any(_kept_copies(report) for _, report in sources):
        nothing = f"The job {job.spec.submission_id!r} has no files to fetch."
        raise JobError(" ".join([nothing, *losses[:_NAMES_SHOWN]]))
    names = []
    for folder, report in sources:
        if (copies := _kept_copies(report)) or not folder:
            read = partial(_read_archive, head, report.spec.key)
            written = _fetch(
                copies, read, os.path.join(target, folder) if folder else target, overwrite
            )
            names += [os.path.join(folder, name) for name in written]
    for line in losses:
        _log.warning("%s", line)
    return names


def _kept_copies(report: SubmissionReport) -> list[SubmissionFolder]:
    copies = report.progress.folders
    return [copy for copy in copies if copy.state is FolderState.KEPT and copy.file_count]


def _read_archive(head: HeadConnection, key: str, copy: SubmissionFolder, offset: int) -> bytes:
    return unless_refused(head.ask(ReadArchive(key, copy.name, offset), LONG_TIMEOUT_S))


def _fetch(
    folders: list[SubmissionFolder],
    read: Callable[[SubmissionFolder, int], bytes],
    target: str,
    overwrite: bool,
) -> list[str]:
    """Returns the files' names. Nothing is written if anything is in the way."""
    if os.path.lexists(target) and not os.path.isdir(target):
        raise NotADirectoryError(f"{target} is not a folder.")
    os.makedirs(target, exist_ok=True)
    with contextlib.ExitStack() as stack:
        archives = {}
        for folder in sorted(folders, key=lambda folder: not folder.is_main):
            file = stack.enter_context(tempfile.TemporaryFile(dir=target))
            while data := read(folder, file.tell()):
                file.write(data)
            try:
                archives[folder.name] = archive = stack.enter_context(zipfile.ZipFile(file))
                if name := archive.testzip():
                    raise zipfile.BadZipFile(f"{name} does not match its checksum")
            except zipfile.BadZipFile as error:
                raise OSError(f"The head's copy of the job's files is damaged: {error}") from None
        members, conflicts = _merge(archives)
        new = {
            name: member
            for name, member in members.items()
            if not _is_there(member, os.path.join(target, name))
        }
        _check_nothing_in_way(list(new), target, overwrite)
        for name, member in new.items():
            _write(member, os.path.join(target, name))
    if conflicts:
        _log.warning(
            "Nodes wrote different files of one name. The newest has the name, and the others "
            "are %s.",
            _listed(conflicts),
        )
    return sorted(members)


def _merge(archives: dict[str, zipfile.ZipFile]) -> tuple[dict[str, _Member], list[str]]:
    """The files of all the job's copies by name, and the names of those that had to be renamed.

    Where the copies disagree, the newest file keeps the name, or else that of the first copy. The
    others go in a folder for each copy.
    """
    members: dict[str, _Member] = {}
    parents: set[str] = set()
    conflicts = []
    found = [
        (copy, _Member(archive, info))
        for copy, archive in archives.items()
        for info in archive.infolist()
    ]
    for copy, member in sorted(found, key=lambda each: -each[1].modified_ns):
        name = member_name(member.info)
        if not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise OSError(f"The head's copy of the job's files has the bad name {name!r}.")
        if name in members and members[name].fingerprint == member.fingerprint:
            continue
        if name in parents or any(each in members for each in (name, *_parents(name))):
            name = f"from-node-{copy}/{name}"
            conflicts.append(name)
        members[name] = member
        parents.update(_parents(name))
    return members, conflicts


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more


def _parents(name: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(name).parents[:-1]]


def _is_there(member: _Member, path: str) -> bool:
    """Whether the path has this content already."""
    if stat.S_ISLNK(member.mode):
        target = member.archive.read(member.info)
        return os.path.islink(path) and os.fsencode(os.readlink(path)) == target
    if not os.path.isfile(path) or os.path.getsize(path) != member.info.file_size:
        return False
    with member.archive.open(member.info) as theirs, open(path, "rb") as ours:
        while data := theirs.read(_PIECE_BYTES):
            if data != ours.read(len(data)):
                return False
    return True


def _check_nothing_in_way(names: list[str], target: str, overwrite: bool) -> None:
    differing = []
    for name in names:
        path = os.path.join(target, name)
        if os.path.isdir(path) and not os.path.islink(path):
            raise IsADirectoryError(f"Nothing was fetched: the job's file {path} is a folder here.")
        for parent in (os.path.join(target, each) for each in _parents(name)):
            if os.path.lexists(parent) and not os.path.isdir(parent):
                text = f"Nothing was fetched: the job's folder {parent} is a file here."
                raise NotADirectoryError(text)
        if os.path.lexists(path):
            differing.append(name)
    if differing and not overwrite:
        raise FileExistsError(
            f"Nothing was fetched, because these files in {target} differ from the job's: "
            f"{_listed(differing)}. Name another folder, or pass --overwrite (overwrite=True)."
        )


def _write(member: _Member, path: str) -> None:
    """The file appears whole or not at all."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = os.path.join(os.path.dirname(path), f".shoal-{os.urandom(6).hex()}")
    try:
        if stat.S_ISLNK(member.mode):
            os.symlink(os.fsdecode(member.archive.read(member.info)), partial)
        else:
            fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777)
            with open(fd, "wb") as file, member.archive.open(member.info) as source:
                shutil.copyfileobj(source, file)
        if member.modified_ns:
            os.utime(partial, ns=(member.modified_ns, member.modified_ns), follow_symlinks=False)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
