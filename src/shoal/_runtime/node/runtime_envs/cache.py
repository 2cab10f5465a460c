"""Folders that a node makes once and its programs share: uploads, or virtual environments."""

import itertools
import os
import threading
from collections.abc import Callable

from shoal._runtime.net.node_folder import remove_folder


class _Entry:
    def __init__(self, path: str) -> None:
        self.path = path
        self.users: set[object] = set()
        self.making = threading.Lock()


class FolderCache:
    """Keeps the folders that are in use, and the few that were used last. It is thread-safe."""

    def __init__(self, root: str, spare_count: int) -> None:
        self._root = root
        self._spare_count = spare_count
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}  # Least recently used first.
        self._numbers = itertools.count()  # A folder may be made again while it is being removed.

    def acquire(self, name: str, user: object, make: Callable[[str], None]) -> str:
        """The folder's path. If it does not exist yet, `make` fills it, while others wait."""
        with self._lock:
            if name not in self._entries:
                path = os.path.join(self._root, f"{name}-{next(self._numbers)}")
                self._entries[name] = _Entry(path)
            entry = self._entries[name]
            entry.users.add(user)
        with entry.making:
            if not os.path.exists(entry.path):
                os.makedirs(entry.path)
                try:
                    make(entry.path)
                except BaseException:
                    remove_folder(entry.path)
                    raise
        return entry.path

    def release(self, user: object) -> None:
        """Gives up all of this user's folders."""
        with self._lock:
            for name, entry in list(self._entries.items()):
                if user in entry.users:
                    entry.users.remove(user)
                    del self._entries[name]
                    if entry.users or os.path.exists(entry.path):
                        self._entries[name] = entry
            unused = [name for name, entry in self._entries.items() if not entry.users]
            excess = max(0, len(unused) - self._spare_count)
            evicted = [self._entries.pop(name) for name in unused[:excess]]
        for entry in evicted:
            remove_folder(entry.path)
