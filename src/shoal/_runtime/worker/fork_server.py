"""The process that workers are forked from, in a millisecond and with the runtime imported.

It has one thread, has imported nothing of the user's and holds no connection but the one to its
agent, so a fork inherits no lock, socket or device. As their parent it reaps the workers, and ends
whatever they started. When the agent goes, however it goes, this process ends them all.

To preload packages it forks another server, which has its own connection and workers. Servers stay
in the first one's process group, which tells them from what workers have started.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from typing import TYPE_CHECKING, NoReturn

import msgspec

from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import ExitReason, ExitStatus, WorkerExit
from shoal._runtime.files.tmpfiles import keep_folder
from shoal._runtime.limits import SHORTAGES, shortage_in
from shoal._runtime.linux.processes import children, initial_variable
from shoal._runtime.linux.this_process import (
    adopt_orphans,
    die_with_parent,
    dying_on_input,
    volunteer_for_oom_kill,
)
from shoal._runtime.net.node_folder import log_to
from shoal._runtime.node.config import (
    MAX_SETUP_BYTES,
    SHORTAGE_STATUS,
    WORKER_VARIABLE,
    ForkServerEvent,
    ForkServerSetup,
    ImportFailed,
    ImportModules,
    KillWorker,
    ModulesImported,
    WorkerEnded,
    WorkerForked,
    WorkerSetup,
)
from shoal._runtime.node.left_files import clear_node_folder
from shoal._runtime.worker.killing import groups_with_cleaners, is_cleaner, kill
from shoal._runtime.worker.main import run_worker
from shoal._runtime.worker.workplace import enter_workplace

if TYPE_CHECKING:  # Many nodes never need it.
    from shoal._runtime.worker.preloading.importing import Preloaded

_LONGEST_REASON = 1000
# A worker that uses the API would spend longer on importing it than on starting. A small runtime
# starts sooner without it, so the server imports it only once it has forked some workers.
_API_MODULES = ("shoal.actor", "shoal.remote_function", "shoal._api.objects.operations")
_FORKS_WITHOUT_API = 3
_CLEANING_S = 5.0  # For an orphaned cleaner. PyTorch's first waits for 2 s.
_CLEANER_POLL_S = 0.01


class ForkServer:
    """Forks and kills workers at its agent's request, and reports how each one ended."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._names: dict[int, str] = {}  # Of the living workers, by pid.
        self._cleaning_until: dict[int, float] = {}  # For the orphaned cleaners, by pid.
        self._decode = msgspec.msgpack.Decoder(WorkerSetup | KillWorker | ImportModules).decode
        self._preloaded: Preloaded | None = None
        self._forks = 0

    def serve(self) -> NoReturn:
        first = self._channel.recv(MAX_SETUP_BYTES)
        if not first:
            os._exit(0)
        self._setup = msgspec.msgpack.decode(first, type=ForkServerSetup)
        if self._setup.log_file:
            log_to(self._setup.log_file)
        if self._setup.site.networked:  # Or each worker would import it for itself.
            importlib.import_module("shoal._runtime.net.tcp")
        self._watch_children()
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

    def _watch_children(self) -> None:
        # A signal writes to this pipe, so that `select` returns when a child has ended.
        self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        adopt_orphans()

    def _leave_parents_role(self) -> None:
        """In a new fork."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._channel.close()
        os.close(self._wakeup_reader)
        os.close(self._wakeup_writer)
        self._names = {}
        self._cleaning_until = {}

    def _handle_events(self) -> bool:
        """Waits for a request or for a child's end. Returns False once the agent has gone."""
        sources = [self._channel.fileno(), self._wakeup_reader]
        readable, _, _ = select.select(sources, [], [], 1.0 if self._cleaning_until else None)
        if not readable:
            self._kill_orphans()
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
            elif isinstance(request, ImportModules):
                self._fork_server(request, socket.socket(fileno=fds[0]))
            else:
                for pid in [pid for pid, name in self._names.items() if name == request.name]:
                    kill(pid, with_group=pid not in groups_with_cleaners([pid]))
        return True

    def _fork(self, setup: WorkerSetup, fds: list[int]) -> None:
        parent = os.getpid()
        if setup.workplace.job.driver == CONTROL:
            # Once here, and not in the supervisor of each job.
            importlib.import_module("shoal._core.worker.supervisor")
            importlib.import_module("shoal._runtime.worker.command_host")
        if self._forks == _FORKS_WITHOUT_API:
            for module in _API_MODULES:
                importlib.import_module(module)
            gc.freeze()
        self._forks += 1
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
            os.environ[WORKER_VARIABLE] = setup.name
            volunteer_for_oom_kill()  # A worker is the cheapest loss.
            self._leave_parents_role()
            gate, stdout, stderr = fds
            os.set_inheritable(gate, False)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            for fd in stdout, stderr:
                os.close(fd)
            # A .pth file may have imported it. Then all workers would draw the same numbers.
            if "numpy.random" in sys.modules:
                sys.modules["numpy.random"].seed()
            run_worker(self._setup, setup, gate, self._preloaded)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)

    def _fork_server(self, request: ImportModules, channel: socket.socket) -> None:
        """In the new server too this returns, when that is ready to serve."""
        with contextlib.suppress(OSError):  # The agent learns of that when the socket closes.
            if self._preloaded is not None and all(map(self._preloaded.has, request.modules)):
                reply = ModulesImported(is_new=False, packages=self._preloaded.heavy_packages())
                channel.send(msgspec.msgpack.encode(reply))
            elif os.fork() == 0:
                self._become_preloading_server(request, channel)
                return
        channel.close()

    def _become_preloading_server(self, request: ImportModules, channel: socket.socket) -> None:
        try:
            self._leave_parents_role()
            self._channel = channel
            channel.set_inheritable(False)
            with dying_on_input(channel.fileno()):  # The agent may give up, or go.
                from shoal._runtime.worker.preloading.importing import Preloaded

                if self._preloaded is None:
                    devices = enter_workplace(request.workplace, self._setup)
                    self._preloaded = Preloaded(devices, request.threads)
                self._preloaded.add(request.modules)
            self._watch_children()
            packages, times = self._preloaded.heavy_packages(), self._preloaded.modification_times()
            self._tell(ModulesImported(True, packages, times))
        except BaseException as error:
            try:
                self._tell(ImportFailed(repr(error)[:_LONGEST_REASON]))
            finally:
                os._exit(1)

    def _reap(self) -> None:
        may_have_orphans = False
        with contextlib.suppress(ChildProcessError):
            # Until it is reaped, its id cannot pass to another process or group.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid = ended.si_pid
                if pid in self._names:
                    kill(pid, with_group=pid not in groups_with_cleaners(self._orphans()))
                self._cleaning_until.pop(pid, None)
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

    def _orphans(self) -> list[int]:
        """What workers have started becomes a child of this process when its parent ends."""
        pids = children(os.getpid())
        return [pid for pid in pids if pid not in self._names and not self._is_server(pid)]

    def _kill_orphans(self) -> None:
        """Kills what dead workers had started, even outside their process groups."""
        orphans = [
            pid
            for pid in self._orphans()
            if initial_variable(pid, WORKER_VARIABLE) not in self._names.values()
            and os.getpgid(pid) not in self._names
        ]
        spared = groups_with_cleaners(orphans)
        for pid in orphans:
            if not self._may_go_on_cleaning(pid):
                kill(pid, with_group=pid not in spared)

    def _may_go_on_cleaning(self, orphan: int) -> bool:
        if not is_cleaner(orphan):
            return False
        now = time.monotonic()
        return now < self._cleaning_until.setdefault(orphan, now + _CLEANING_S)

    def _tell(self, event: ForkServerEvent) -> None:
        self._channel.send(msgspec.msgpack.encode(event))

    def _end_all(self) -> None:
        """A server that has preloaded packages is outlived by those that it has forked."""
        is_first = self._preloaded is None
        with contextlib.suppress(OSError):  # So that no other node clears it at the same time.
            keep_folder(self._setup.site.folder)
        while left := [
            pid for pid in children(os.getpid()) if is_first or not self._is_server(pid)
        ]:
            if ending := {pid for pid in left if not self._may_go_on_cleaning(pid)}:
                self._kill_and_reap(ending)
            else:
                time.sleep(_CLEANER_POLL_S)
        if is_first:
            for folder in self._setup.folders_to_remove:
                clear_node_folder(folder)

    def _kill_and_reap(self, pids: set[int]) -> None:
        for pid in pids:
            kill(pid, with_group=False)
        for pid in pids:  # After this their cleaners are orphans.
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        spared = groups_with_cleaners(set(self._orphans()) - pids)
        for pid in pids:
            kill(pid, with_group=pid not in spared)
            os.waitpid(pid, 0)

    def _is_server(self, child: int) -> bool:
        return child not in self._names and os.getpgid(child) == os.getpgrp()


def _keep_freed_pages() -> None:
    """Spares workers a page fault for each page of each temporary array.

    glibc hands large blocks back to the kernel at once until it has seen one freed; from then on it
    reuses blocks of that size, and keeps twice as much free. Its limit for that is 32 MiB. This
    block is never touched, so it costs nothing, and MALLOC_ variables still have the last word.
    """
    bytes(2**25 - 2**16)
