"""Another process's address space: what is mapped where, and its contents."""

from io import FileIO
from typing import NamedTuple


class Region(NamedTuple):
    """One mapping."""

    start: int
    end: int
    file: tuple[bytes, bytes]  # Its device and inode.


def regions(pid: int) -> list[Region]:
    found = []
    with open(f"/proc/{pid}/maps", "rb") as file:
        for line in file:
            addresses, _, _, device, inode = line.split()[:5]
            start, end = addresses.split(b"-")
            found.append(Region(int(start, 16), int(end, 16), (device, inode)))
    return found


def open_memory(pid: int) -> FileIO:
    """For reading. An offset in this file is an address."""
    return FileIO(f"/proc/{pid}/mem")
