"""What /proc says about processes."""

import contextlib
import os
import socket

# Positions in the result of `stat_fields`. See proc_pid_stat(5), where the state is field 3.
_STATE = 0
_PARENT = 1
_START_TIME = 19
_ZOMBIE = b"Z"

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # The inode that the kernel gives it.


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def stat_fields(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat after the command's name, which may hold any character."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].split()


def start_time(pid: int) -> int:
    """When a process began, which tells it from a later one with its id. 0 if it has ended."""
    try:
        fields = stat_fields(pid)
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return 0 if fields[_STATE] == _ZOMBIE else int(fields[_START_TIME])


def is_running(pid: int) -> bool:
    """False for a zombie too, and for a process that this user may not see."""
    try:
        return stat_fields(pid)[_STATE] != _ZOMBIE
    except OSError:
        return False


def is_stopped(pid: int) -> bool:
    """By a signal, or by a native debugger."""
    return stat_fields(pid)[_STATE] in (b"T", b"t")


def thread_ids(pid: int) -> list[int]:
    return [int(name) for name in os.listdir(f"/proc/{pid}/task")]


def children(parent: int) -> list[int]:
    found: list[int] = []
    if os.path.exists("/proc/thread-self/children"):
        with contextlib.suppress(OSError):
            for thread in thread_ids(parent):
                path = f"/proc/{parent}/task/{thread}/children"
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    found += map(int, file.read().split())
        return found
    for pid in all_pids():  # The kernel was built without lists of children.
        with contextlib.suppress(OSError):
            if int(stat_fields(pid)[_PARENT]) == parent:
                found.append(pid)
    return found


def descendants(parent: int | None = None) -> list[int]:
    """Of this process, unless another is given. Parents come before their children."""
    found = children(parent or os.getpid())
    for pid in found:
        found += children(pid)
    return found


def initial_variable(pid: int, name: str) -> str:
    """An environment variable as it was when the process began its program. Empty if unknown."""
    prefix = os.fsencode(f"{name}=")
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        for entry in file.read().split(b"\0"):
            if entry.startswith(prefix):
                return entry.removeprefix(prefix).decode(errors="replace")
    return ""


def command_line(pid: int) -> list[str]:
    """Empty if the process has ended."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read()).split("\0")
    return []


def peer_pid(sock: socket.socket) -> int:
    """Of the process at the other end of a Unix socket. 0 if this one cannot see it."""
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # The first field of three.


def pending_signals(pid: int) -> set[int]:
    """The signals that have been sent to a process that blocks them."""
    with open(f"/proc/{pid}/status", "rb") as status:
        (mask,) = [int(line.split()[1], 16) for line in status if line.startswith(b"ShdPnd")]
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def boot_id() -> str:
    """Differs between machines, and after each restart of one."""
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().decode().strip()


def pid_namespace() -> str:
    """Equal for two processes if a process id means the same to both."""
    return f"{boot_id()}.{os.stat('/proc/self/ns/pid').st_ino}"


def has_machines_pids() -> bool:
    """False in a container whose processes have ids of their own."""
    return os.stat("/proc/self/ns/pid").st_ino == _FIRST_PID_NAMESPACE


def network_namespace() -> str:
    """Equal for two processes if they have the same network interfaces."""
    return f"{boot_id()} {os.readlink('/proc/self/ns/net')}"
