"""Where the head keeps the files that submitted jobs wrote, and how much of them."""

import json
from collections.abc import Iterable
from typing import Protocol

from shoal._core.protocol.messages import (
    SubmissionFolder,
    SubmissionProgress,
    SubmissionSpec,
)
from shoal._support.package_uris import package_name

KEPT_BYTES_PER_JOB = 2**30
KEPT_BYTES_IN_ALL = 10 * 2**30
LIMIT_VARIABLE = "SHOAL_KEPT_FILES_LIMIT"


class FileStore(Protocol):
    """Holds the archives, which are too large for the records. Its methods may raise `OSError`."""

    capacity: int

    def free_bytes(self) -> int:
        """What the disk can spare, whatever the capacity."""

    def write(self, name: str, offset: int, data: bytes) -> None: ...

    def read(self, name: str, offset: int, size: int) -> bytes: ...

    def remove(self, name: str) -> None: ...


class MemoryFileStore:
    """A `FileStore` for a service that is simulated."""

    def __init__(self, capacity: int = KEPT_BYTES_IN_ALL) -> None:
        self.capacity = capacity
        self.files: dict[str, bytearray] = {}

    def free_bytes(self) -> int:
        return self.capacity

    def write(self, name: str, offset: int, data: bytes) -> None:
        self.files.setdefault(name, bytearray())[offset : offset + len(data)] = data

    def read(self, name: str, offset: int, size: int) -> bytes:
        return bytes(self.files[name][offset : offset + size])

    def remove(self, name: str) -> None:
        self.files.pop(name, None)


def archive_name(spec: SubmissionSpec, folder: SubmissionFolder) -> str:
    """The archive's name in the store. This is part of the stored format."""
    return f"{spec.key}-{folder.name}.zip"


def uploads_of(spec: SubmissionSpec) -> list[str]:
    """The package name of its working_dir, which may be empty, and then those of its py_modules."""
    environment = json.loads(spec.environment or "{}")
    uris = [environment.get("working_dir", ""), *environment.get("py_modules", ())]
    return [package_name(uri) for uri in uris]


def bytes_held(folders: Iterable[SubmissionFolder]) -> int:
    return sum(folder.size for folder in folders if folder.state.takes_room)


def is_main(spec: SubmissionSpec, progress: SubmissionProgress, folder: SubmissionFolder) -> bool:
    """Whether it is the copy in which the job's command runs."""
    return folder.node_id == progress.node_id and folder.upload == uploads_of(spec)[0]


def room_for(progress: SubmissionProgress, folder: SubmissionFolder, limit: int) -> int:
    """How many bytes of a copy may be kept, under a job's limit.

    The command's copy has the limit to itself, so that no task's files can crowd it out. All the
    other copies share the limit once more.
    """
    if folder.is_main:
        return limit
    others = [other for other in progress.folders if not other.is_main and other is not folder]
    return max(0, limit - bytes_held(others))
