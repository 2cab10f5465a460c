"""Starts and kills worker processes for the agent's pool, and reports their output and exits.

A worker's runtime environment is built first, if it has one. The worker is then forked by the fork
server for its interpreter, which is started on demand and ends with its last worker.
"""

import contextlib
import errno
import logging
import os
import pickle
import resource
import signal
from functools import partial
from typing import TYPE_CHECKING, Protocol

import msgspec
from msgspec.structs import replace

from shoal._core.agent.scheduler.worker_limit import WorkerCap
from shoal._core.ids import NO_TASK, new_process_id
from shoal._core.protocol.messages import (
    DescribeWrittenFiles,
    ExitReason,
    Job,
    Output,
    Printed,
    WorkerExit,
    WrittenFiles,
)
from shoal._core.protocol.questions import Questions
from shoal._core.protocol.tickets import AgentGate
from shoal._runtime.limits import describe_limit, shortage_in
from shoal._runtime.linux.portable import memfd_create
from shoal._runtime.linux.shared_word import shared_word
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import can_enter
from shoal._runtime.node.config import (
    MAX_SETUP_BYTES,
    ForkServerSetup,
    KillWorker,
    WorkerEvent,
    WorkerForked,
    WorkerSetup,
)
from shoal._runtime.node.launch import Daemon
from shoal._runtime.node.runtime_envs.environment import NO_ENVIRONMENT, BuildFailed, Environment
from shoal._runtime.node.workers.fork_server_client import ForkServerClient, Interpreter, close_all
from shoal._runtime.node.workers.output_pipe import OutputPipe
from shoal.exceptions import RuntimeEnvSetupError

if TYPE_CHECKING:  # It is slow to import, and most nodes never need it.
    from shoal._runtime.node.runtime_envs.builder import EnvironmentBuilder

_NODE_INTERPRETER = Interpreter()
_MAX_OUTPUT_BACKLOG = 16 * 2**20  # Bytes waiting for a driver. Beyond it, output is not sent.
_FILES_PER_WORKER = 5  # Its gate, two pipes, and connections to the agent and the control service.
_SPARE_FILES = 64  # At least: for the agent itself, other nodes, drivers and commands.


def max_workers_for_file_limit() -> WorkerCap:
    """How many workers this process has descriptors for, and the limit that says so."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    spare = max(_SPARE_FILES, files // 8)
    return WorkerCap(max(1, (files - spare) // _FILES_PER_WORKER), describe_limit(errno.EMFILE))


class _Process:
    """A worker from when it is asked for until it has ended."""

    def __init__(self, name: str, job: Job) -> None:
        self.name = name
        self.job = job
        self.gate_fd = -1
        self.pid = 0
        self.pipes: list[OutputPipe] = []
        self.fork_server: ForkServerClient | None = None
        self._final_gate_value = 0

    def add_to_gate(self, amount: int) -> int:
        """A lease may outlast the gate's descriptor, as when the node is stopping."""
        if self.gate_fd >= 0:
            return shared_word(self.gate_fd)(amount)
        self._final_gate_value += amount
        return self._final_gate_value

    def close_gate(self) -> None:
        if self.gate_fd >= 0:
            self._final_gate_value = self.add_to_gate(0)
            os.close(self.gate_fd)
            self.gate_fd = -1


class ProcessEvents(Protocol):
    """What the node is told of its workers' processes."""

    def process_started(self, name: str, pid: int) -> None: ...

    def process_printed(self, name: str, printed: Printed) -> None: ...

    def process_ended(self, name: str, exit: WorkerExit, limit_reached: str) -> None: ...

    def explain_kill(self, name: str) -> bytes:
        """A pickled error for a worker that got SIGKILL, if the cause is known."""


class WorkerProcesses:
    """The `WorkerHost` of a real node. `fork_server` is the one for the node's own Python."""

    def __init__(
        self,
        loop: EventLoop,
        endpoint: Endpoint,
        fork_server: Daemon,
        setup: ForkServerSetup,
        questions: Questions,
        events: ProcessEvents,
    ) -> None:
        self._questions = questions
        self._events = events
        self._loop = loop
        self._endpoint = endpoint
        self._processes: dict[str, _Process] = {}
        self._environments: EnvironmentBuilder | None = None
        base = ForkServerClient(loop, fork_server, self._on_event)
        base.send(setup)
        self._base_setup = setup
        self._fork_servers = {_NODE_INTERPRETER: base}

    def spawn(self, job: Job, environment: str) -> tuple[str, AgentGate]:
        name = new_process_id(job.job_id).hex()
        process = self._processes[name] = _Process(name, job)
        try:
            process.gate_fd = memfd_create("shoal-gate")
            if environment or job.submission or not can_enter(job.cwd):
                self._prepare(name, job, environment)
            else:
                self._loop.clock.after(0, self._fork, name, "", NO_ENVIRONMENT)
        except (OSError, RuntimeError) as error:
            self._loop.clock.after(0, self._fail_start, name, error)
        return name, AgentGate(process.add_to_gate)

    def kill(self, name: str) -> None:
        server = self._processes[name].fork_server
        if server is not None:
            server.send(KillWorker(name))
        else:
            self._loop.clock.after(0, self._end, name, WorkerExit(ExitReason.NOT_NEEDED))

    def log_warning(self, text: str) -> None:
        logging.getLogger("shoal").warning("%s", text)

    def pids(self) -> dict[int, str]:
        return {process.pid: name for name, process in self._processes.items() if process.pid}

    def prepare_to_leave(self) -> bool:
        return self._environments is None or self._environments.folders.prepare_to_leave()

    def on_describe_written_files(self, peer: str, message: DescribeWrittenFiles) -> None:
        def answer(written: list[WrittenFiles]) -> None:
            self._endpoint.outbox[peer].append(message.answer(written))

        if self._environments is None:
            answer([])
        else:
            self._environments.folders.describe_written(peer, answer)

    def close(self) -> None:
        if self._environments is not None:
            self._environments.close()
        for server in reversed(self._fork_servers.values()):
            server.close()

    def _prepare(self, name: str, job: Job, environment: str) -> None:
        if self._environments is None:
            from shoal._runtime.node.runtime_envs.builder import EnvironmentBuilder

            self._environments = EnvironmentBuilder(
                self._loop, self._questions, self._endpoint.site, self._warn
            )
            self._endpoint.router.add(self._environments.folders)
        self._environments.prepare(name, job, environment, partial(self._fork, name, environment))

    def _warn(self, driver: str, text: str) -> None:
        self._endpoint.outbox[driver].append(Output(text + "\n", True, "shoal"))

    def _fork(self, name: str, description: str, environment: Environment | BuildFailed) -> None:
        process = self._processes.get(name)
        if process is None:  # It was killed while its environment was being built.
            return
        if isinstance(environment, BuildFailed):
            self._fail_environment(name, str(environment))
            return
        interpreter = Interpreter.for_environment(environment)
        setup = WorkerSetup(
            name=name,
            job=process.job,
            environment=description,
            variables=interpreter.variables_after_fork(environment),
            working_dir=environment.working_dir,
            modules=environment.modules,
        )
        if len(msgspec.msgpack.encode(setup)) > MAX_SETUP_BYTES:
            problem = f"It and the driver's sys.path take more than {MAX_SETUP_BYTES} bytes."
            self._fail_environment(name, problem)
            return
        fds: list[int] = []  # For the worker: its gate, its stdout and its stderr.
        try:
            fds.append(os.dup(process.gate_fd))
            for is_stderr in False, True:
                reading, writing = os.pipe()
                fds.append(writing)
                forward = partial(self._forward_output, process, is_stderr)
                process.pipes.append(OutputPipe(self._loop, reading, forward))
            process.fork_server = self._fork_server_for(interpreter)
        except OSError as error:
            close_all(fds)
            self._fail_start(name, error)
            return
        process.fork_server.workers.add(name)
        process.fork_server.send(setup, fds)

    def _fail_environment(self, name: str, problem: str) -> None:
        error = RuntimeEnvSetupError(problem)
        self._end(name, WorkerExit(ExitReason.SPAWN_FAILED, error=pickle.dumps(error)))

    def _fail_start(self, name: str, error: Exception) -> None:
        exit = WorkerExit(ExitReason.SPAWN_FAILED, detail=str(error))
        self._end(name, exit, shortage_in(error))

    def _fork_server_for(self, interpreter: Interpreter) -> ForkServerClient:
        if interpreter not in self._fork_servers:
            server = ForkServerClient(self._loop, interpreter.start_fork_server(), self._on_event)
            self._fork_servers[interpreter] = server
            if interpreter == _NODE_INTERPRETER:  # The first one has died.
                server.send(self._base_setup)
            else:
                setup = ForkServerSetup(
                    self._endpoint.site,
                    self._endpoint.address,
                    is_isolated=bool(interpreter.command),
                    sees_drivers_packages=not interpreter.shoal_folder,
                )
                server.send(setup)
        return self._fork_servers[interpreter]

    def _on_event(self, server: ForkServerClient, event: WorkerEvent | None) -> None:
        if isinstance(event, WorkerForked):
            self._processes[event.name].pid = event.pid
            self._events.process_started(event.name, event.pid)
            return
        if event is None:
            self._on_fork_server_died(server)
        else:
            server.workers.remove(event.name)
            exit = event.exit
            if exit.status is not None and exit.status.signal == signal.SIGKILL:
                exit = replace(exit, error=self._events.explain_kill(event.name))
            self._end(event.name, exit, event.shortage)
        is_needed = server.workers or server is self._fork_servers.get(_NODE_INTERPRETER)
        if event is None or not is_needed:
            self._fork_servers = {
                interpreter: other
                for interpreter, other in self._fork_servers.items()
                if other is not server
            }
            server.close()

    def _on_fork_server_died(self, server: ForkServerClient) -> None:
        """Nobody would report the exits of its workers, so they are killed."""
        for name in list(server.workers):
            server.workers.remove(name)
            if pid := self._processes[name].pid:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
            self._end(name, WorkerExit(ExitReason.FORK_SERVER_DIED))

    def _forward_output(self, process: _Process, is_stderr: bool, text: str) -> None:
        driver = process.job.driver
        self._events.process_printed(
            process.name, Printed(text, is_stderr, "", process.pid, NO_TASK)
        )
        if process.job.log_to_driver and self._endpoint.backlog(driver) < _MAX_OUTPUT_BACKLOG:
            self._endpoint.outbox[driver].append(Output(text, is_stderr, f"pid={process.pid}"))

    def _end(self, name: str, exit: WorkerExit, shortage: int = 0) -> None:
        process = self._processes.pop(name, None)
        if process is None:
            return
        for pipe in process.pipes:
            pipe.finish()
        self._endpoint.hang_up_named(name)  # This first handles what it sent before it ended.
        self._events.process_ended(name, exit, describe_limit(shortage) if shortage else "")
        if self._environments is not None:
            self._environments.folders.remove_worker(name)
        process.close_gate()
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._endpoint.site.folder, name))
