"""A program's private copy of its folder on one node, and the sending of what it wrote there.

What it wrote is sent as a zip file, which `shoal._formats.job_archives` describes.
"""

import contextlib
import filecmp
import json
import os
import shutil
import stat
import zipfile
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from shoal._core.protocol.messages import (
    ARCHIVE_PIECE_BYTES,
    CloseSubmissionFolder,
    OmittedFiles,
    Question,
    ReplyT,
    ReserveArchive,
    WriteArchive,
)
from shoal._formats.job_archives import make_member
from shoal._support.sizes import format_size

MOST_FILES = 100_000

_EXAMPLES = 5
_LONGEST_EXAMPLE = 200
_VENV_PARTS = frozenset(
    ["bin", "include", "lib", "lib64", "share", "pyvenv.cfg", ".gitignore", ".lock", "CACHEDIR.TAG"]
)


_Versions = dict[str, tuple[int, ...]]  # By the name of the file.


class AskUnlessGone(Protocol):
    """Asks the control service, and waits. The reply is None if the service has gone."""

    def __call__(self, question: Question[ReplyT], /) -> ReplyT | None: ...


class _File(NamedTuple):
    size: int
    name: str
    mode: int
    modified_ns: int = 0


class _Unwanted(Exception):
    """The control service takes no more of the archive."""


class _NotStored(Exception):
    """A piece was refused. The service may have room for a smaller archive."""


class WorkingCopy:
    """A folder that remembers its first content, and so can tell what has been written in it."""

    def __init__(self, path: str, source: str, saved_versions: _Versions | None = None) -> None:
        """Unless the copy is being loaded, fills `path` from `source`, if there is one."""
        self.path = path
        self._source = source
        self._original_versions = self._fill() if saved_versions is None else saved_versions

    @classmethod
    def load(cls, record_path: str) -> "WorkingCopy":
        with open(record_path) as file:
            path, source, versions = json.load(file)
        return cls(path, source, {name: tuple(version) for name, version in versions.items()})

    def save(self, record_path: str) -> None:
        """Lets another process `load` it, and so tell what has been written."""
        with open(record_path, "w") as file:
            json.dump([self.path, self._source, self._original_versions], file)

    def send_changes(self, ask: AskUnlessGone, key: str, folder: str, is_in_use: bool) -> bool:
        """Sends the new and changed files that there is room for. Returns whether they arrived."""
        try:
            result = None
            while result is None:  # Each refusal at least halves the room.
                with contextlib.suppress(_NotStored):
                    result = self._send(ask, key, folder)
            result.was_in_use = is_in_use
            return bool(ask(result))
        except _Unwanted:
            pass
        except Exception as error:
            ask(CloseSubmissionFolder(key, folder, problem=f"reading them failed ({error!r})"))
        return False

    def describe_changes(self) -> OmittedFiles | None:
        files = self._changes([])
        return _omission("", files) if files else None

    def move_changes(self, target: str) -> None:
        """Moves them to a folder on the same disk. Raises OSError, at the end, if any is left."""
        failure: OSError | None = None
        for file in self._changes([]):
            path = os.path.join(target, file.name)
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._move(file, path)
            except OSError as error:
                failure = error
        if failure is not None:
            raise failure

    def _fill(self) -> _Versions:
        if self._source:
            shutil.copytree(self._source, self.path, symlinks=True, dirs_exist_ok=True)
        else:
            os.makedirs(self.path, exist_ok=True)
        return {name: _version(status) for name, status in _walk(self.path, [])}

    def _move(self, file: _File, target: str) -> None:
        path = os.path.join(self.path, file.name)
        if stat.S_ISLNK(file.mode):
            os.symlink(self._link_target(path), target)
            os.unlink(path)
            return
        folder = os.path.dirname(path)
        if not os.access(folder, os.W_OK):
            os.chmod(folder, 0o700)
        os.rename(path, target)

    def _link_target(self, path: str) -> str:
        """One within this copy is made relative, since the copy is about to be deleted."""
        target = os.readlink(path)
        is_inside = target.startswith(self.path + "/")
        return os.path.relpath(target, os.path.dirname(path)) if is_inside else target

    def _changes(self, unreadable: list[_File]) -> list[_File]:
        """The new and changed files, smallest first."""
        return sorted(
            _File(status.st_size, name, status.st_mode, status.st_mtime_ns)
            for name, status in _walk(self.path, unreadable)
            if not self._is_unchanged(name, status)
        )

    def _is_unchanged(self, name: str, status: os.stat_result) -> bool:
        """chmod, touch and a rewrite give a file a new version, but need not change it."""
        if name not in self._original_versions:
            return False
        if self._original_versions[name] == _version(status):
            return True
        ours, original = os.path.join(self.path, name), os.path.join(self._source, name)
        try:
            if os.lstat(original).st_mode != status.st_mode:
                return False
            if stat.S_ISLNK(status.st_mode):
                return os.readlink(original) == os.readlink(ours)
            filecmp.clear_cache()  # It trusts modification times.
            if not filecmp.cmp(original, ours, shallow=False):
                return False
        except OSError:
            return False
        self._original_versions[name] = _version(status)
        return True

    def _send(self, ask: AskUnlessGone, key: str, folder: str) -> CloseSubmissionFolder:
        unreadable: list[_File] = []
        changed = self._changes(unreadable)
        files = changed[:MOST_FILES]
        too_many = changed[MOST_FILES:]
        result = CloseSubmissionFolder(key, folder)
        left_out = {f"past the limit of {MOST_FILES:,} files": too_many}
        if files:
            reservation = ask(ReserveArchive(key, folder, [file.size for file in files]))
            if reservation is None:
                raise _Unwanted
            room, limit = reservation.granted_bytes, reservation.job_limit_bytes
            reason = f"past the limit of {format_size(limit)} (--max-kept-size)"
            if reservation.is_head_full:
                reason = "for lack of room on the head"
            too_large = left_out[reason] = []
            stream = _Stream(lambda offset, data: WriteArchive(key, folder, offset, data), ask)
            with zipfile.ZipFile(stream, "w") as archive:  # type: ignore[call-overload]
                for file in files:
                    if result.size + file.size > room:
                        too_large.append(file)
                    elif self._add(archive, file):
                        result.size += file.size
                        result.file_count += 1
                    else:
                        unreadable.append(file)
            stream.send()
        left_out["since they could not be read"] = unreadable
        result.omissions = [_omission(why, files) for why, files in left_out.items() if files]
        return result

    def _add(self, archive: zipfile.ZipFile, file: _File) -> bool:
        path = os.path.join(self.path, file.name)
        member = make_member(file.name, file.mode, file.size, file.modified_ns)
        try:
            if stat.S_ISLNK(file.mode):
                archive.writestr(member, os.fsencode(self._link_target(path)))
                return True
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with open(fd, "rb") as source, archive.open(member, "w") as destination:
            left = file.size  # A detached actor may still be adding to it.
            while data := source.read(min(left, ARCHIVE_PIECE_BYTES)):
                destination.write(data)
                left -= len(data)
        return True


class _Stream:
    """A file that is written to the control service, a piece at a time."""

    def __init__(
        self, question_for: Callable[[int, bytes], WriteArchive], ask: AskUnlessGone
    ) -> None:
        self._question_for = question_for
        self._ask = ask
        self._unsent = bytearray()
        self._offset = 0
        self._is_refused = False

    def write(self, data: bytes) -> int:
        self._unsent += data
        if len(self._unsent) >= ARCHIVE_PIECE_BYTES:
            self.send()
        return len(data)

    def flush(self) -> None:
        """zipfile calls this."""

    def send(self) -> None:
        if self._is_refused:  # zipfile goes on writing as it closes.
            raise _NotStored
        if not self._ask(self._question_for(self._offset, bytes(self._unsent))):
            self._is_refused = True
            raise _NotStored
        self._offset += len(self._unsent)
        self._unsent.clear()


def _walk(root: str, unreadable: list[_File]) -> Iterator[tuple[str, os.stat_result]]:
    """Files and links, except for bytecode and virtual environments, which can be made again."""
    folders = [""]
    while folders:
        folder = folders.pop()
        try:
            entries = list(os.scandir(os.path.join(root, folder)))
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                unreadable.append(_File(0, folder or ".", 0))
            continue
        if folder and any(entry.name == "pyvenv.cfg" for entry in entries):
            entries = [entry for entry in entries if entry.name not in _VENV_PARTS]
        for entry in entries:
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            except OSError:
                unreadable.append(_File(0, folder + entry.name, 0))
                continue
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield folder + entry.name, status
            elif stat.S_ISDIR(status.st_mode) and entry.name != "__pycache__":
                folders.append(f"{folder}{entry.name}/")


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _omission(reason: str, files: list[_File]) -> OmittedFiles:
    largest = sorted(files, reverse=True)[:_EXAMPLES]
    names = [os.fsencode(file.name).decode(errors="replace")[:_LONGEST_EXAMPLE] for file in largest]
    return OmittedFiles(reason, len(files), sum(file.size for file in files), names)
