"""Starts and kills worker processes for the agent's pool, and reports their output and exits.

A worker's runtime environment is built first, if it has one. The worker is then forked by one of
the node's fork servers.
"""

import contextlib
import errno
import logging
import os
import pickle
import resource
import signal
from functools import cached_property, partial
from typing import TYPE_CHECKING, Protocol

import msgspec
from msgspec.structs import replace

from shoal._core.agent.scheduler.worker_limit import WorkerCap
from shoal._core.ids import NO_TASK, new_process_id
from shoal._core.protocol.messages import (
    NO_IMPORTS,
    DescribeWrittenFiles,
    ExitReason,
    ExpectedImports,
    Job,
    Output,
    Printed,
    SampleStacks,
    WorkerExit,
    WrittenFiles,
)
from shoal._core.protocol.questions import Questions
from shoal._core.protocol.tickets import AgentGate
from shoal._runtime.environments.description import has_setup_hook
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
    WorkerEnded,
    WorkerForked,
    WorkerSetup,
    Workplace,
)
from shoal._runtime.node.launch import Daemon
from shoal._runtime.node.runtime_envs.environment import NO_ENVIRONMENT, BuildFailed, Environment
from shoal._runtime.node.workers.fork_server_client import ForkServerClient, Interpreter, close_all
from shoal._runtime.node.workers.fork_servers import ForkServers
from shoal._runtime.node.workers.output_pipe import OutputPipe
from shoal.exceptions import RuntimeEnvSetupError

if TYPE_CHECKING:  # They are slow to import, and most nodes never need them.
    from shoal._core.agent.stack_sampling import StackSampler
    from shoal._runtime.node.runtime_envs.builder import EnvironmentBuilder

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

    def __init__(self, name: str, job: Job, imports: ExpectedImports, threads: int) -> None:
        self.name = name
        self.job = job
        self.imports = imports
        self.threads = threads
        self.setup: WorkerSetup | None = None  # Known once its environment has been built.
        self.interpreter = Interpreter()
        self.gate_fd = -1
        self.pid = 0
        self.pipes: list[OutputPipe] = []
        self.fork_server: ForkServerClient | None = None
        self.is_cancelled = False  # It was killed before it was forked.
        self.is_output_dropped = False  # Its driver is too far behind, and has been told.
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

    def hosts_library_helper(self, name: str) -> bool:
        """Whether the worker has an actor that a library has detached for its own use."""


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
        *,
        has_cpus: bool,
    ) -> None:
        self._questions = questions
        self._events = events
        self._loop = loop
        self._endpoint = endpoint
        self._processes: dict[str, _Process] = {}
        self._environments: EnvironmentBuilder | None = None
        self.fork_servers = ForkServers(loop, fork_server, setup, self, has_cpus=has_cpus)

    def spawn(
        self, job: Job, environment: str, imports: ExpectedImports, threads: int
    ) -> tuple[str, AgentGate]:
        if has_setup_hook(environment):  # It counts on running before any import.
            imports = NO_IMPORTS
        name = new_process_id(job.job_id).hex()
        process = self._processes[name] = _Process(name, job, imports, threads)
        try:
            process.gate_fd = memfd_create("shoal-gate")
            if environment or job.submission or not can_enter(job.cwd):
                self._prepare(name, job, environment)
            else:
                self._loop.clock.after(0, self._choose_server, name, "", NO_ENVIRONMENT)
        except (OSError, RuntimeError) as error:
            self._loop.clock.after(0, self._fail_start, name, error)
        return name, AgentGate(process.add_to_gate)

    def kill(self, name: str) -> None:
        server = self._processes[name].fork_server
        if server is not None:
            server.send(KillWorker(name))
        else:
            self._processes[name].is_cancelled = True
            self._loop.clock.after(0, self._end, name, WorkerExit(ExitReason.NOT_NEEDED))

    def log_warning(self, text: str) -> None:
        logging.getLogger("shoal").warning("%s", text)

    def pids(self) -> dict[int, str]:
        return {process.pid: name for name, process in self._processes.items() if process.pid}

    def pid_and_gate(self, name: str) -> tuple[int, int] | None:
        process = self._processes.get(name)
        return (process.pid, process.gate_fd) if process and process.pid else None

    def prepare_to_leave(self) -> bool:
        return self._environments is None or self._environments.folders.prepare_to_leave()

    def on_describe_written_files(self, peer: str, message: DescribeWrittenFiles) -> None:
        def answer(written: list[WrittenFiles]) -> None:
            self._endpoint.outbox[peer].append(message.answer(written))

        if self._environments is None:
            answer([])
        else:
            self._environments.folders.describe_written(peer, answer)

    def on_sample_stacks(self, peer: str, message: SampleStacks) -> None:
        with contextlib.suppress(OSError):  # An import found no free descriptor.
            self._stack_sampler.sample(peer, message)

    @cached_property
    def _stack_sampler(self) -> "StackSampler":
        from shoal._core.agent.stack_sampling import StackSampler
        from shoal._runtime.debugging.dumps import MemoryDumper

        dumper = MemoryDumper(self._loop, self, self._endpoint.site.folder)
        return StackSampler(self._endpoint.outbox, self._loop.clock, self._questions, dumper)

    def close(self) -> None:
        if self._environments is not None:
            self._environments.close()
        self.fork_servers.close()

    def _prepare(self, name: str, job: Job, environment: str) -> None:
        if self._environments is None:
            from shoal._runtime.node.runtime_envs.builder import EnvironmentBuilder

            self._environments = EnvironmentBuilder(
                self._loop,
                self._questions,
                self._endpoint.site,
                self._warn,
                self._events.hosts_library_helper,
            )
            self._endpoint.router.add(self._environments.folders)
        self._environments.prepare(
            name, job, environment, partial(self._choose_server, name, environment)
        )

    def _warn(self, driver: str, text: str) -> None:
        self._endpoint.outbox[driver].append(Output(text + "\n", True, "shoal"))

    def _choose_server(
        self, name: str, description: str, environment: Environment | BuildFailed
    ) -> None:
        process = self._processes.get(name)
        if process is None:  # It was killed while its environment was being built.
            return
        if isinstance(environment, BuildFailed):
            self._fail_environment(name, str(environment))
            return
        interpreter = process.interpreter = Interpreter.for_environment(environment)
        workplace = Workplace(
            job=process.job,
            variables=tuple(interpreter.variables_after_fork(environment).items()),
            working_dir=environment.working_dir,
            modules=tuple(environment.modules),
        )
        setup = process.setup = WorkerSetup(name, description, workplace)
        if len(msgspec.msgpack.encode(setup)) > MAX_SETUP_BYTES:
            problem = f"It and the driver's sys.path take more than {MAX_SETUP_BYTES} bytes."
            self._fail_environment(name, problem)
            return
        self.fork_servers.choose_server(setup, interpreter, process.imports, process.threads)

    # From the fork servers: `ForkEvents`.

    def server_chosen(self, name: str, server: int) -> None:
        process = self._processes.get(name)
        if process is None or process.is_cancelled:
            return
        assert process.setup is not None
        fds: list[int] = []  # For the worker: its gate, its stdout and its stderr.
        try:
            fds.append(os.dup(process.gate_fd))
            for is_stderr in False, True:
                reading, writing = os.pipe()
                fds.append(writing)
                forward = partial(self._forward_output, process, is_stderr)
                process.pipes.append(OutputPipe(self._loop, reading, forward))
            process.fork_server = self.fork_servers.fork(
                server, process.interpreter, process.setup, fds
            )
        except OSError as error:
            close_all(fds)
            self._loop.clock.after(0, self._fail_start, name, error)

    def worker_forked(self, event: WorkerForked) -> None:
        self._processes[event.name].pid = event.pid
        self._events.process_started(event.name, event.pid)

    def worker_ended(self, event: WorkerEnded) -> None:
        exit = event.exit
        if exit.status is not None and exit.status.signal == signal.SIGKILL:
            exit = replace(exit, error=self._events.explain_kill(event.name))
        self._end(event.name, exit, event.shortage)

    def worker_orphaned(self, name: str) -> None:
        """Nobody would report its exit, so it is killed."""
        if pid := self._processes[name].pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        self._end(name, WorkerExit(ExitReason.FORK_SERVER_DIED))

    def _fail_environment(self, name: str, problem: str) -> None:
        error = RuntimeEnvSetupError(problem)
        self._end(name, WorkerExit(ExitReason.SPAWN_FAILED, error=pickle.dumps(error)))

    def _fail_start(self, name: str, error: Exception) -> None:
        exit = WorkerExit(ExitReason.SPAWN_FAILED, detail=str(error))
        self._end(name, exit, shortage_in(error))

    def _forward_output(self, process: _Process, is_stderr: bool, text: str) -> None:
        self._events.process_printed(
            process.name, Printed(text, is_stderr, "", process.pid, NO_TASK)
        )
        if not process.job.log_to_driver:
            return
        driver = process.job.driver
        # It resumes only well below the limit, so that there are few gaps and few notices.
        limit = _MAX_OUTPUT_BACKLOG // 2 if process.is_output_dropped else _MAX_OUTPUT_BACKLOG
        if self._endpoint.bytes_kept_for(driver) < limit:
            process.is_output_dropped = False
            self._endpoint.outbox[driver].append(Output(text, is_stderr, f"pid={process.pid}"))
        elif not process.is_output_dropped:
            process.is_output_dropped = True
            self._warn(
                driver,
                f"Output of pid={process.pid} is left out here, because it came faster than this "
                "program could take it. `shoal logs` has the latest of it.",
            )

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
