"""Finds out whether an import has made a process unfit to fork workers from."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from shoal._runtime.linux.files import open_files
from shoal._runtime.linux.processes import children
from shoal._runtime.linux.this_process import other_threads
from shoal._runtime.node.accelerators import DEVICE_VARIABLES
from shoal._support.module_graph import is_users_file

_HARMLESS_THREAD = "jemalloc_bg_thd"  # Of Arrow's allocator, which does without it after a fork.


class NotPreloadable(BaseException):
    """Says why. It is no `Exception`, since packages catch those around their optional imports."""


class UsersModuleGuard:
    """An import finder that stops the import of a user's module, unless it is `allowed`."""

    def __init__(self, allowed: set[str]) -> None:
        self._allowed = allowed

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if path is None and name not in self._allowed:
            spec: ModuleSpec | None = PathFinder.find_spec(name)
            if spec is not None and spec.origin and is_users_file(spec.origin):
                raise NotPreloadable(f"it imports {spec.origin}, which is not an installed package")


def check_can_fork(files_before: dict[int, str], variables_read: set[str]) -> None:
    """Raises `NotPreloadable` if workers would share something, or lack something, after a fork."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        raise NotPreloadable("it initializes CUDA")
    if variables := variables_read.intersection(DEVICE_VARIABLES):
        raise NotPreloadable(f"it reads {min(variables)}, which differs between workers")
    # This also finds any other library that has begun to use a GPU, by the device's file.
    if opened := open_files().items() - files_before.items():
        raise NotPreloadable(f"it keeps {min(opened)[1]} open")
    if children(os.getpid()):
        raise NotPreloadable("it starts a process")
    if _unaccounted_threads():
        _fork_and_wait()  # OpenBLAS stops its threads for a fork, and starts them when needed.
    if threads := _unaccounted_threads():
        raise NotPreloadable(f"it starts a thread ({threads[0]})")


def _unaccounted_threads() -> list[str]:
    return [name for name in other_threads() if name != _HARMLESS_THREAD]


def _fork_and_wait() -> None:
    pid = os.fork()
    if pid == 0:
        os._exit(0)
    os.waitpid(pid, 0)
