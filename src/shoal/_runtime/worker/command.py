"""One run of a submitted job's command, from its start until all of its processes have ended.

The process that runs it must have adopted its orphans, and must have no other children.
"""

import contextlib
import errno
import os
import shlex
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shoal._core.protocol.messages import (
    ExitStatus,
    RunAssignment,
    SubmissionError,
    SubmissionOutcome,
    SubmissionSpec,
    SubmissionStatus,
)
from shoal._core.scheduling.commands import STOP_GRACE_S
from shoal._core.scheduling.resources import UNIT, amount_in
from shoal._runtime.environments.description import own_variables
from shoal._runtime.linux.processes import descendants
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site
from shoal._runtime.submitted_job import variables_for
from shoal._runtime.worker.devices import variables_that_hide_devices
from shoal._runtime.worker.gang_variables import torch_variables
from shoal._runtime.worker.job_output import OutputFile, RankLabels, output_path
from shoal._runtime.worker.stop_policy import StopPolicy, read_stop_policy
from shoal._support.redaction import redact_values

if TYPE_CHECKING:
    from shoal._runtime.worker.job_memory import MemoryLimit

_KILL_INTERVAL_S = 0.02
_KILL_TIMEOUT_S = 20.0  # For what is stuck in the kernel, or runs as another user.
_LONGEST_TIMER_S = 5.0  # A timer cannot be cancelled, and keeps a run that has ended in memory.
_PIPE_BYTES = 2**20
_TAIL_BYTES = 2**16  # So that a secret in the last line is whole, and can be recognized.
_LONGEST_LAST_LINE = 300


class Command:
    """Starts when it is made. It calls `printed` and, once, `ended`, both from the loop."""

    def __init__(
        self,
        loop: EventLoop,
        site: Site,
        spec: SubmissionSpec,
        run: RunAssignment,
        printed: Callable[[bytes], None],
        ended: Callable[[SubmissionOutcome], None],
    ) -> None:
        self.has_survivors = False  # Of SIGKILL. If so, this process can run no other command.
        self._loop = loop
        self._spec = spec
        self._printed = printed
        self._ended = ended
        self._labels: RankLabels | None = None
        self._file: OutputFile | None = None
        self._memory: MemoryLimit | None = None
        self._pipe: int | None = None
        self._tail = b""  # The end of the output, for the message of a failure.
        self._exit_code: int | None = None
        self._cut_short: SubmissionOutcome | None = None  # Why it was ended early, if it was.
        self._stop_policy = StopPolicy()
        self._is_ending = False
        self._is_over = False
        if run.rank is not None and len(run.peers) > 1:
            self._labels = RankLabels(run.rank, loop.clock, printed)
        if failure := self._open_output_file(run) or self._start(site, run):
            self._cut_short = failure
            self._exit_code = failure.exit_code
            loop.clock.after(0, self._finish)
        elif spec.time_limit_s is not None:
            self._watch_time(loop.clock.now() + spec.time_limit_s)

    def stop(self, outcome: SubmissionOutcome, grace_s: float = STOP_GRACE_S) -> None:
        """Sends SIGTERM, and SIGKILL after the grace. Asking again can only shorten that.

        When a user stops the job, its own policy applies instead.
        """
        if self._exit_code is None and self._cut_short is None:
            self._cut_short = outcome
        is_by_user = outcome.status is SubmissionStatus.STOPPED
        self._end_processes(self._stop_policy if is_by_user else StopPolicy(grace_s=grace_s))

    def pause(self) -> None:
        stopped: set[int] = set()
        while not self._is_over and (running := set(descendants()) - stopped):  # They may fork.
            stopped |= running
            self._signal_all(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal_all(signal.SIGCONT)

    def kill(self) -> None:
        """Sends SIGKILL now."""
        if not self._is_over:
            self._is_ending = True
            self._kill_until_gone(self._loop.clock.now() + _KILL_TIMEOUT_S)

    def _open_output_file(self, run: RunAssignment) -> SubmissionOutcome | None:
        """Returns the run's outcome if that fails."""
        if not self._spec.output:
            return None
        path, remark = output_path(self._spec, run)
        try:
            self._file = OutputFile(path, run.attempt, remark)
        except OSError as error:
            text = f"It cannot write {path} on {os.uname().nodename}: {error.strerror}."
            return _failure(f"{text} Its command was not run.", SubmissionError.OUTPUT_FAILED)
        return None

    def _start(self, site: Site, run: RunAssignment) -> SubmissionOutcome | None:
        """Returns the run's outcome if that fails."""
        spec = self._spec
        try:
            self._stop_policy = read_stop_policy()
        except ValueError as error:
            return _failure(str(error), SubmissionError.COMMAND_NOT_STARTED)
        variables = {
            "PYTHONUNBUFFERED": "1",
            **variables_for(spec, run, site),
            **torch_variables(spec, run),
            **variables_that_hide_devices(spec.shape),
        }
        if asked_bytes := amount_in(spec.shape, "memory") // UNIT:
            # Late, since each job has a new supervisor, and these would add a tenth to its cost.
            from shoal._runtime.linux.delegated_cgroups import find_delegated
            from shoal._runtime.worker.job_memory import MemoryLimit

            self._memory = MemoryLimit(asked_bytes, find_delegated(), self._loop.clock, self.kill)
        before_exec = self._memory.before_exec if self._memory else None
        self._pipe, writing = os.pipe()
        os.set_blocking(self._pipe, False)
        self._loop.watch(self._pipe, lambda _: self._read())
        try:
            pid = _spawn(spec.command, variables, writing, before_exec)
        except OSError as error:
            text = f"Cannot run {os.fsdecode(spec.command[0])!r} in {os.getcwd()!r}"
            code = 127 if error.errno == errno.ENOENT else 126  # As a shell has it.
            return _failure(f"{text}: {error.strerror}.", SubmissionError.COMMAND_NOT_STARTED, code)
        finally:
            os.close(writing)
        threading.Thread(target=self._reap, args=[pid], name="reaper", daemon=True).start()
        return None

    def _reap(self, command_pid: int) -> None:
        """In a thread: waits for the command, and for its orphans, which become children too."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == command_pid:
                    self._exit_code = os.waitstatus_to_exitcode(status)
                    os.waitpid(-1, os.WNOHANG)  # Raises if it has left nothing running.
                    self._loop.post(self._end_leftovers)
        self._loop.post(self._finish)

    def _end_leftovers(self) -> None:
        if not self._is_ending:  # A shell may die of SIGTERM while its program is saving.
            self._end_processes(StopPolicy())

    def _end_processes(self, policy: StopPolicy) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._signal_all(policy.first_signal)
        self._loop.clock.after(policy.grace_s, self.kill)

    def _kill_until_gone(self, deadline: float) -> None:
        if self._is_over:
            return
        if self._loop.clock.now() > deadline:
            self.has_survivors = True
            self._finish()
        else:
            self._signal_all(signal.SIGKILL)
            self._loop.clock.after(_KILL_INTERVAL_S, self._kill_until_gone, deadline)

    def _signal_all(self, number: int) -> None:
        if not self._is_over:  # After that, the descendants are the next run's.
            for pid in descendants():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)

    def _watch_time(self, deadline: float) -> None:
        if self._is_over:
            return
        if (left_s := deadline - self._loop.clock.now()) > 0:
            self._loop.clock.after(min(left_s, _LONGEST_TIMER_S), self._watch_time, deadline)
        else:
            text = f"It reached its time limit of {self._spec.time_limit_s:g} s."
            self.stop(_failure(text, SubmissionError.TIME_LIMIT))

    def _read(self) -> None:
        if self._pipe is None:
            return
        try:
            data = os.read(self._pipe, _PIPE_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._close_pipe()
            return
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if self._file is not None:
            self._file.write(data)
        if self._labels is not None:
            self._labels.write(data)
        else:
            self._printed(data)

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            self._loop.unwatch(self._pipe)
            os.close(self._pipe)
            self._pipe = None

    def _finish(self) -> None:
        if self._is_over:
            return
        self._is_over = True
        self._read()
        self._close_pipe()
        if self._labels is not None:
            self._labels.flush()
        outcome = self._outcome()
        self._ended(outcome if self._file is None else self._file.close(outcome))

    def _outcome(self) -> SubmissionOutcome:
        code = self._exit_code
        shortage = self._memory.close() if self._memory else ""
        if self._cut_short is not None:
            return replace(self._cut_short, exit_code=code)
        if shortage:
            return _failure(shortage, SubmissionError.OUT_OF_MEMORY, code)
        if code is None:
            return _failure("Its command did not end on SIGKILL.", SubmissionError.COMMAND_FAILED)
        text = f"Its command {ExitStatus.from_returncode(code).describe()}."
        if code == 0:
            return SubmissionOutcome(SubmissionStatus.SUCCEEDED, text, exit_code=0)
        if line := self._last_line():
            text += f" Its last line was: {line}"
        return _failure(text, SubmissionError.COMMAND_FAILED, code)

    def _last_line(self) -> str:
        variables = own_variables(self._spec.environment)
        printed = redact_values(self._tail.decode(errors="replace"), variables)
        lines = printed.strip()[-_LONGEST_LAST_LINE:].splitlines()
        return lines[-1] if lines else ""


def _failure(text: str, kind: SubmissionError, exit_code: int | None = None) -> SubmissionOutcome:
    return SubmissionOutcome(SubmissionStatus.FAILED, text, kind, exit_code)


def _spawn(
    command: list[bytes],
    variables: dict[str, str],
    output_fd: int,
    before_exec: Callable[[], None] | None,
) -> int:
    """Returns the process id. One word is a line for the shell, unless it names a program."""

    def start(arguments: list[str]) -> int:
        process = subprocess.Popen(
            arguments,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output_fd,
            stderr=output_fd,
            preexec_fn=before_exec,
        )
        process.returncode = 0  # Or Popen would try to reap it too.
        return process.pid

    words = [os.fsdecode(word) for word in command]
    if len(words) > 1:
        return start(words)
    line = words[0]
    if shutil.which(line, path=variables["PATH"]):
        with contextlib.suppress(OSError):  # It may be a script without "#!", which a shell runs.
            return start(words)
        line = shlex.quote(line)
    return start([shutil.which("bash") or "/bin/sh", "-c", line])
