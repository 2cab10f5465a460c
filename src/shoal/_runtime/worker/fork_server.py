"""The process that workers are forked from, in a millisecond and with the runtime imported.

It has one thread, has imported nothing of the user's and holds no connection but the one to its
agent, so a fork inherits no lock, socket or device. As their parent it reaps the workers, and ends
whatever they started. When the agent goes, however it goes, this process ends them all.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

import msgspec

from shoal._core.protocol.messages import ExitReason, ExitStatus, WorkerExit
from shoal._runtime.limits import SHORTAGES, shortage_in
from shoal._runtime.linux.processes import children, initial_variable
from shoal._runtime.linux.this_process import adopt_orphans, die_with_parent, volunteer_for_oom_kill
from shoal._runtime.net.node_folder import log_to
from shoal._runtime.node.config import (
    MAX_SETUP_BYTES,
    SHORTAGE_STATUS,
    ForkServerSetup,
    KillWorker,
    WorkerEnded,
    WorkerEvent,
    WorkerForked,
    WorkerSetup,
)
from shoal._runtime.node.left_files import clear_node_folder
from shoal._runtime.worker.main import run_worker

_WORKER_VARIABLE = "SHOAL_WORKER"  # Tells whose a process is after it has left its group.


class ForkServer:
    """Forks and kills workers at its agent's request, and reports how each one ended."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._names: dict[int, str] = {}  # Of the living workers, by pid.
        self._decode = msgspec.msgpack.Decoder(WorkerSetup | KillWorker).decode
        # A signal writes to this pipe, so that `select` returns when a child has ended.
        self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> NoReturn:
        first = self._channel.recv(MAX_SETUP_BYTES)
        if not first:
            os._exit(0)
        self._setup = msgspec.msgpack.decode(first, type=ForkServerSetup)
        if self._setup.log_file:
            log_to(self._setup.log_file)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        adopt_orphans()
        _keep_freed_pages()
        gc.freeze()  # Or each worker's first collection would copy every page.
        try:
            while self._handle_events():
                pass
        except ConnectionError:
            pass
        finally:
            self._end_all()
        os._exit(0)

    def _handle_events(self) -> bool:
        """Waits for a request or for a child's end. Returns False once the agent has gone."""
        readable, _, _ = select.select([self._channel.fileno(), self._wakeup_reader], [], [])
        if self._wakeup_reader in readable:
            os.read(self._wakeup_reader, 4096)
            self._reap()
        if self._channel.fileno() in readable:
            data, fds, _, _ = socket.recv_fds(self._channel, MAX_SETUP_BYTES, 3)
            if not data:
                return False
            request = self._decode(data)
            if isinstance(request, WorkerSetup):
                self._fork(request, fds)
            else:
                for pid in [pid for pid, name in self._names.items() if name == request.name]:
                    _kill_with_group(pid)
        return True

    def _fork(self, setup: WorkerSetup, fds: list[int]) -> None:
        parent = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            exit = WorkerExit(ExitReason.SPAWN_FAILED, detail=error.strerror or "")
            self._tell(WorkerEnded(setup.name, exit, shortage_in(error)))
        else:
            if pid == 0:
                self._become_worker(setup, fds, parent)
            self._names[pid] = setup.name
            self._tell(WorkerForked(setup.name, pid))
        for fd in fds:
            os.close(fd)

    def _become_worker(self, setup: WorkerSetup, fds: list[int], parent: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            die_with_parent()
            if os.getppid() != parent:
                os._exit(1)
            os.environ[_WORKER_VARIABLE] = setup.name
            volunteer_for_oom_kill()  # A worker is the cheapest loss.
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._channel.close()
            gate, stdout, stderr = fds
            os.set_inheritable(gate, False)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            for fd in stdout, stderr, self._wakeup_reader, self._wakeup_writer:
                os.close(fd)
            # A .pth file may have imported it. Then all workers would draw the same numbers.
            if "numpy.random" in sys.modules:
                sys.modules["numpy.random"].seed()
            run_worker(self._setup, setup, gate)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)

    def _reap(self) -> None:
        may_have_orphans = False
        with contextlib.suppress(ChildProcessError):
            # Until it is reaped, its id cannot pass to another process or group.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid = ended.si_pid
                if pid in self._names:
                    _kill_with_group(pid)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if pid in self._names:
                    code = status - SHORTAGE_STATUS
                    shortage = code if code in SHORTAGES else 0
                    exit = WorkerExit(status=ExitStatus.from_returncode(status))
                    self._tell(WorkerEnded(self._names.pop(pid), exit, shortage))
                    may_have_orphans = True
                elif status == -signal.SIGKILL:  # An orphan that was killed may have had children.
                    may_have_orphans = True
        if may_have_orphans:
            self._kill_orphans()

    def _kill_orphans(self) -> None:
        """Kills what dead workers had started, even outside their process groups.

        Such processes have become children of this one.
        """
        for pid in children(os.getpid()):
            if pid in self._names:
                continue
            if initial_variable(pid, _WORKER_VARIABLE) in self._names.values():
                continue  # The worker that started it is still alive.
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(pid) not in self._names:
                    _kill_with_group(pid)

    def _tell(self, event: WorkerEvent) -> None:
        self._channel.send(msgspec.msgpack.encode(event))

    def _end_all(self) -> None:
        while left := children(os.getpid()):
            for pid in left:
                _kill_with_group(pid)
            for pid in left:
                os.waitpid(pid, 0)
        for folder in self._setup.folders_to_remove:
            clear_node_folder(folder)


def _keep_freed_pages() -> None:
    """Spares workers a page fault for each page of each temporary array.

    glibc hands large blocks back to the kernel at once until it has seen one freed; from then on it
    reuses blocks of that size, and keeps twice as much free. Its limit for that is 32 MiB. This
    block is never touched, so it costs nothing, and MALLOC_ variables still have the last word.
    """
    bytes(2**25 - 2**16)


def _kill_with_group(pid: int) -> None:
    for kill in os.kill, os.killpg:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
