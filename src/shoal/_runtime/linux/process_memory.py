"""How much memory a set of processes holds, with what they share counted once."""

import contextlib
import os
import re
from collections.abc import Iterable

from shoal._runtime.linux.processes import stat_fields

# Positions in the result of `stat_fields`.
_PARENT = 1
_VIRTUAL_SIZE = 20
_RESIDENT_PAGES = 21

_KIB = 1024
_MAPPING = re.compile(
    rb"^\w+-\w+ (?:\S+ ){4} *(?P<name>[^\n]*)\n"
    rb"(?:[^\n]*\n)*?Pss: +(?P<share>\d+) kB\n"
    rb"(?:[^\n]*\n)*?Anonymous: +(?P<anonymous>\d+) kB\n",
    re.MULTILINE,
)
_ROLLUP_FIELD = re.compile(rb"^(Pss\w*): +(\d+) kB$", re.MULTILINE)
_SHARED_MEMORY = (b"/dev/shm/", b"/dev/zero", b"/memfd:", b"/SYSV", b"[anon_shmem:")
_ARENA = b"/memfd:shoal-store"


def resident_bytes(pids: Iterable[int]) -> dict[int, int]:
    """Quick, and never too little: it counts mapped files, and shared pages for each process."""
    stats = {}
    for pid in pids:
        with contextlib.suppress(OSError):  # It has ended.
            stats[pid] = stat_fields(pid)
    sizes = {pid: (stat[_VIRTUAL_SIZE], stat[_RESIDENT_PAGES]) for pid, stat in stats.items()}
    page_size = os.sysconf("SC_PAGE_SIZE")
    return {
        pid: int(stat[_RESIDENT_PAGES]) * page_size
        for pid, stat in stats.items()
        # Between vfork and exec, a child shows its parent's memory as its own.
        if sizes[pid] != sizes.get(int(stat[_PARENT]))
    }


def memory_shares(pid: int) -> tuple[int, int] | None:
    """Its `held_bytes`, and its share of all its resident pages (PSS).

    None if the process has ended, or is another user's.
    """
    try:
        with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
            sizes = {name: int(size) * _KIB for name, size in _ROLLUP_FIELD.findall(file.read())}
    except OSError:
        return None
    if b"Pss" not in sizes:
        return None
    # The slower way is needed only to tell the object store from other shared memory.
    if b"Pss_Anon" not in sizes or (sizes[b"Pss_Shmem"] and _maps_other_shared_memory(pid)):
        held = held_bytes(pid)
    else:
        held = sizes[b"Pss_Anon"]
    return held, max(held, sizes[b"Pss"])


def _maps_other_shared_memory(pid: int) -> bool:
    """Whether it maps any besides the object store."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as file:
            mappings = file.read().replace(_ARENA, b"")
    except OSError:
        return False
    return any(name in mappings for name in _SHARED_MEMORY)


def held_bytes(pid: int) -> int:
    """A process's share of the pages that the kernel cannot drop. It is slow for a large process.

    Mapped files do not count, nor does the object store, which is the node's.
    """
    try:
        with open(f"/proc/{pid}/smaps", "rb") as file:
            mappings = _MAPPING.findall(file.read())
    except OSError:  # It has ended, or is another user's.
        return 0
    total = 0
    for name, share, anonymous in mappings:
        if name.startswith(_SHARED_MEMORY) and not name.startswith(_ARENA):
            total += int(share)
        else:
            total += min(int(share), int(anonymous))
    return total * _KIB
