"""The files that a cluster.yaml has copied to its machines: `file_mounts` and its relatives."""

import hashlib
import os
from typing import NamedTuple

from shoal._support.yamlfiles import Entry

MOUNT_KEYS = ("file_mounts", "cluster_synced_files", "rsync_exclude", "rsync_filter")


class Mounts(NamedTuple):
    sources: dict[str, Entry]  # The local path, by the path on the machines.
    from_head: list[str]  # Paths that go from the head to the workers, if they exist there.
    rsync_flags: list[str]

    def for_head(self) -> dict[str, str]:
        """The local paths, by the path on the head. Raises if one is missing."""
        paths = {}
        for target, source in self.sources.items():
            paths[target] = os.path.expanduser(source.text())
            if not os.path.exists(paths[target]):
                raise source.error(f"{source.text()} does not exist on this machine.")
        return paths

    def for_workers(self) -> dict[str, str]:
        """The same, on the head, which passes its own copies on."""
        home = os.path.expanduser("~")
        present = [path for path in self.from_head if os.path.exists(under_home(path, home))]
        return {path: under_home(path, home) for path in (*self.sources, *present)}


def read_mounts(fields: dict[str, Entry]) -> Mounts:
    def listed(key: str) -> list[Entry]:
        return fields[key].list() if key in fields else []

    sources = fields["file_mounts"].mapping() if "file_mounts" in fields else {}
    for target, source in sources.items():
        if source.is_empty or not (_path(target, source) and _path(source.text(), source)):
            raise source.error("Expected PATH_ON_THE_MACHINES: PATH_HERE.")
    excluded = [f"--exclude={each.text()}" for each in listed("rsync_exclude")]
    ignore_files = [f"--filter=dir-merge,- {each.text()}" for each in listed("rsync_filter")]
    from_head = [_path(each.text(), each) for each in listed("cluster_synced_files")]
    return Mounts(sources, from_head, excluded + ignore_files)


def under_home(path: str, home: str) -> str:
    """The absolute form of a path on a machine whose user has that home."""
    return os.path.join(home, "" if path == "~" else path.removeprefix("~/"))


def digest_of(paths: dict[str, str]) -> str:
    """Changes when a file under these local paths does, so that the setup commands run again."""
    digest = hashlib.sha256()
    for target, source in sorted(paths.items()):
        files = [] if os.path.isdir(source) else [os.path.realpath(source)]
        for parent, folders, names in os.walk(source):
            folders[:] = [name for name in folders if name not in (".git", "__pycache__")]
            files += [os.path.join(parent, name) for name in names]
        for path in sorted(files):
            status = os.lstat(path)
            place = target, os.path.relpath(path, source)
            digest.update(ascii((place, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _path(text: str, entry: Entry) -> str:
    if not text.isprintable():
        raise entry.error("Expected a path on one line.")
    return text
