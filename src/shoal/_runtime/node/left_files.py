"""What stays of a node's folder when the node has stopped, and for how long.

Files that programs wrote stay, with the logs of Ray's libraries beside them. All else is removed,
and a folder without such files is removed whole. Each node that leaves something also deletes what
is due of that which earlier nodes left beside it. A node that was killed with all its
processes cannot do that, so its folder is cleared by the next one.
"""

import contextlib
import os
import time
from collections.abc import Iterator

from shoal._runtime.net.folder_claims import lock_if_abandoned
from shoal._runtime.net.node_folder import NODE_FILE, is_folder_name, remove_folder, temp_root

COPIES = "work"  # It has a folder for each program, with that program's copies of uploads.
RECORD_SUFFIX = ".json"  # A copy has this file beside it while its new files are nowhere else.
_PROGRAMS_FILES = "files"  # It has a folder for each copy that was written in.
LIBRARY_LOGS = "logs"
_TRIALS_FILES = "artifacts"  # Ray's Tune and Train put their workers' working folders there.
_STAGING = "driver_artifacts"  # Within that, Tune's own copy of what it puts in `storage_path`.
_STAYING = {_PROGRAMS_FILES, _TRIALS_FILES, LIBRARY_LOGS}

_DAY_S = 24 * 3600
_ALWAYS_KEPT_S = _DAY_S
_LONGEST_KEPT_S = 30 * _DAY_S
_MOST_OLD_BYTES = 10 * 2**30  # Of all that is older than `_ALWAYS_KEPT_S`.


def clear_node_folder(folder: str) -> None:
    """Removes a stopped node's folder, except for what is to stay."""
    _rescue_copies(folder)
    if not has_files_of_programs(folder):
        remove_folder(folder)
        return
    staying = [name for name in _STAYING if _has_files(folder, name)]
    for entry in _entries(folder):
        if entry.name not in staying:
            _remove(entry)
    delete_old_files(os.path.dirname(folder))


def clear_abandoned_folders(*other_roots: str | None) -> list[str]:
    """Clears what killed nodes have left in the temporary folder, and in some others.

    Returns the folders that stay, because programs wrote files in them.
    """
    staying = []
    for root in {temp_root(), *filter(None, other_roots)}:
        for folder in _node_folders(root):
            with lock_if_abandoned(folder) as is_abandoned:
                if is_abandoned:
                    clear_node_folder(folder)
                    staying += [folder] if has_files_of_programs(folder) else []
    return staying


def left_path(folder: str, copy_path: str) -> str:
    """Where a node leaves what was written in a copy."""
    return os.path.join(folder, _PROGRAMS_FILES, "-".join(copy_path.split(os.sep)[-2:]))


def has_files_of_programs(folder: str) -> bool:
    """Whether a node's folder has files that programs wrote, and that are nowhere else."""
    trials_files = _files_in(os.path.join(folder, _TRIALS_FILES), except_in=_STAGING)
    return _has_files(folder, _PROGRAMS_FILES) or any(trials_files)


def delete_old_files(root: str) -> None:
    """Deletes what is due of all that this user's nodes have left in a temporary folder."""
    with_files: list[str] = []
    for folder in _node_folders(root):
        names = {entry.name for entry in _entries(folder)}
        if NODE_FILE in names:  # It runs, and may do so for months.
            with_files += [entry.path for entry in _entries(os.path.join(folder, _PROGRAMS_FILES))]
        elif names and names <= _STAYING:
            with_files.append(folder)

    old_bytes = 0
    for age_s, path in _youngest_first(with_files):
        if age_s > _ALWAYS_KEPT_S:
            size = sum(status.st_size for status in _files_in(path))
            if age_s > _LONGEST_KEPT_S or old_bytes + size > _MOST_OLD_BYTES:
                remove_folder(path)
            else:
                old_bytes += size


def _rescue_copies(folder: str) -> None:
    """Does for an agent that was killed what it would have done as it stopped."""
    for program in _entries(os.path.join(folder, COPIES)):
        for entry in _entries(program.path):
            if entry.name.endswith(RECORD_SUFFIX):
                # Slow to import, and rarely needed.
                from shoal._runtime.node.runtime_envs.working_copy import WorkingCopy

                # A record that is incomplete is that of a copy in which nothing has run.
                with contextlib.suppress(OSError, ValueError):
                    copy = WorkingCopy.load(entry.path)
                    copy.move_changes(left_path(folder, copy.path))


def _node_folders(root: str) -> Iterator[str]:
    for entry in _entries(root):
        if is_folder_name(entry.name) and entry.is_dir(follow_symlinks=False):
            with contextlib.suppress(OSError):
                if entry.stat().st_uid == os.geteuid():
                    yield entry.path


def _youngest_first(paths: list[str]) -> list[tuple[float, str]]:
    """Each with its age in seconds."""
    aged = []
    for path in paths:
        with contextlib.suppress(OSError):  # Another node may be deleting it.
            aged.append((time.time() - os.lstat(path).st_mtime, path))
    return sorted(aged)


def _has_files(folder: str, name: str) -> bool:
    return any(_files_in(os.path.join(folder, name)))


def _files_in(folder: str, except_in: str = "") -> Iterator[os.stat_result]:
    for entry in _entries(folder):
        if not entry.is_dir(follow_symlinks=False):
            with contextlib.suppress(OSError):
                yield entry.stat(follow_symlinks=False)
        elif entry.name != except_in:
            yield from _files_in(entry.path, except_in)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _remove(entry: os.DirEntry[str]) -> None:
    if entry.is_dir(follow_symlinks=False):
        remove_folder(entry.path)
    else:
        with contextlib.suppress(OSError):
            os.unlink(entry.path)
