"""Paths to open files, and locks on parts of them.

The locks are open file description (OFD) locks. Unlike POSIX locks, they belong to an open file and
not to a process, so closing another descriptor of the same file does not release them.
"""

import fcntl
import io
import os
import struct

# Some builds of Python lack these names.
_F_OFD_GETLK = 36
_F_OFD_SETLK = 37
_FLOCK = struct.Struct("hhqqi0q")  # struct flock: type, whence, start, length, pid.
_STATFS_WORDS = 32  # More than a struct statfs has. The first is the file system's type.
_LOCAL_FILE_SYSTEMS = {
    0xEF53,  # ext2 to ext4
    0x58465342,  # XFS
    0x9123683E,  # Btrfs
    0x2FC12FC1,  # ZFS
    0xF2F52010,  # F2FS
    0x01021994,  # tmpfs
    0x794C7630,  # OverlayFS
}


def open_descriptors() -> list[int]:
    """Of this process. The list includes the one that was used to read it, which is closed."""
    return [int(name) for name in os.listdir("/proc/self/fd")]


def open_files() -> dict[int, str]:
    """What each of this process's descriptors leads to."""
    paths = {fd: descriptor_path(fd) for fd in open_descriptors()}
    return {fd: os.readlink(path) for fd, path in paths.items() if os.path.lexists(path)}


def descriptor_path(fd: int, pid: int | str = "self") -> str:
    """A path to what a process has open, whether or not that has a name."""
    return f"/proc/{pid}/fd/{fd}"


def reopen(fd: int) -> io.FileIO:
    """Unlike `dup`, this gives an open file that shares no locks with the first."""
    return io.FileIO(descriptor_path(fd))


def is_on_local_file_system(path: str) -> bool:
    """Whether all that use the path share this kernel's locks. False if that is not known."""
    import ctypes  # Slow to import, and a driver has no use for it.

    from shoal._runtime.linux.libc import LIBC

    fields = (ctypes.c_ulong * _STATFS_WORDS)()
    return not LIBC.statfs(os.fsencode(path), fields) and fields[0] in _LOCAL_FILE_SYSTEMS


def lock_range(file: io.FileIO, offset: int, size: int, *, exclusive: bool) -> None:
    """Does not wait: if another has the lock, it raises BlockingIOError or PermissionError."""
    kind = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
    fcntl.fcntl(file, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, offset, size, 0))


def unlock_range(file: io.FileIO, offset: int, size: int) -> None:
    fcntl.fcntl(file, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, offset, size, 0))


def is_locked(fd: int, offset: int, size: int) -> bool:
    """Whether another open file holds a lock on any of these bytes."""
    answer = fcntl.fcntl(fd, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, size, 0))
    kind: int = _FLOCK.unpack(answer)[0]
    return kind != fcntl.F_UNLCK
