"""A worker's main loop, and the one place where the parts that run user code are wired together.

The main thread takes tasks and a plain actor's calls from the machine's queue, and runs them. The
calls of a threaded actor run in a pool (`threads.py`). An async actor hands the main thread over to
an event loop (`coroutines.py`).
"""

import operator
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import ConstructActor
from shoal._core.protocol.tickets import WorkerGate
from shoal._core.worker.invocations import Invocation
from shoal._core.worker.machine import WorkerMachine
from shoal._core.worker.states import ServingState
from shoal._runtime.client.client import Client
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.debugging.call_table import CallTable
from shoal._runtime.linux.this_process import set_title
from shoal._runtime.worker.actor import ActorInstance
from shoal._runtime.worker.breakpoints import Breakpoints
from shoal._runtime.worker.context import CleanContext
from shoal._runtime.worker.devices import VisibleDevices
from shoal._runtime.worker.exiting import Exit
from shoal._runtime.worker.interrupts import Interrupts
from shoal._runtime.worker.printing import Printing
from shoal._runtime.worker.results import Outcome, Results
from shoal._runtime.worker.role import Role
from shoal._runtime.worker.threads import ThreadRunner
from shoal.exceptions import RayError

if TYPE_CHECKING:  # It imports asyncio, which is slow, so only an async actor imports it.
    from shoal._runtime.worker.coroutines import CoroutineRunner

# The main thread reads this whenever it wakes, and a global is faster than an enum's member.
_SERVING = ServingState.SERVING


class MainRunner:
    """The `Runner` of a real worker."""

    def __init__(
        self,
        shell: OwnerShell,
        client: Client,
        gate: WorkerGate,
        call_table: CallTable,
        devices: VisibleDevices,
        check_function: Callable[[object], None] | None,
    ) -> None:
        endpoint = shell.endpoint
        self._shell = shell
        self._call_table = call_table
        self._worker = worker = WorkerMachine(
            owner=shell.owner,
            outbox=endpoint.outbox,
            router=endpoint.router,
            gate=gate,
            runner=self,
        )
        printing = Printing(shell, self._label)
        self.exit = Exit(shell, printing, self._shut_down_actor)
        self._interrupts = Interrupts(shell, worker, self.exit)
        self.breakpoints = Breakpoints(shell, worker)
        self._results = Results(
            shell, worker, printing, self.exit, self.breakpoints, client.inherited.environment
        )
        self._actor = ActorInstance(
            shell, client, self._results, printing, self.exit, self._request_exit
        )
        self.role = Role(shell, client, worker, self._actor, self.exit, devices)
        self._clean_context = CleanContext()
        self._threads = ThreadRunner(
            shell=shell,
            worker=worker,
            role=self.role,
            actor=self._actor,
            results=self._results,
            interrupts=self._interrupts,
            clean_context=self._clean_context,
            call_table=call_table,
            check_function=check_function,
        )
        self._coroutines: CoroutineRunner | None = None  # Made if it becomes an async actor.
        if shell.job.driver == CONTROL:
            self._become_supervisor(gate)  # First, so that it hears of the agent's end in time.
        endpoint.router.add(self)

    def serve(self) -> NoReturn:
        self._clean_context.start()  # Only now, since the setup hook may have set variables.
        try:
            self._run_main_loop()
        except SystemExit as error:  # From a signal's handler.
            self.exit.leave_for(error)
        except RayError:
            if self._shell.reactor.failure is None:
                raise
            self.exit.leave(status=1)

    @property
    def has_finished_a_call(self) -> bool:
        """A task, or its actor's constructor."""
        return self._actor.is_constructed or self._worker.has_finished_a_task

    def abandon_task(self, error: bytes, has_begun: bool) -> None:
        self._shell.reactor.step(self._worker.abandon_task, error, has_begun)

    def start(self, call: Invocation) -> None:
        (self._coroutines or self._threads).start(call)

    def interrupt(self, call: Invocation) -> None:
        self._interrupts.interrupt(call)

    def on_retiring(self) -> None:
        if self._coroutines is not None:
            self._coroutines.retire()
        if self._worker.state is ServingState.STOPPING:
            self._interrupts.stop_process()

    def on_peer_lost(self, peer: str) -> None:
        if peer == self._shell.agent:
            os._exit(1)

    def _run_main_loop(self) -> NoReturn:
        # Every task passes through this loop, so what it uses is looked up only once.
        worker, role = self._worker, self.role
        run = self._threads.run
        reactor, endpoint = self._shell.reactor, self._shell.endpoint
        garbage = worker.callers.garbage

        def has_work() -> object:
            if worker.state is _SERVING:
                if worker.queue and not worker.is_draining:
                    return True
            elif worker.may_exit:
                return True
            return garbage or (worker.creation is not None and role.info is None)

        while True:
            reactor.wait_until(has_work)
            garbage.clear()
            if worker.state is not _SERVING and worker.may_exit:
                self.exit.leave()
            if worker.creation is not None and role.info is None:
                self._become_actor(worker.creation)
                if worker.running.groups:
                    run = self._threads.run_listed
            call = reactor.step(worker.next_call) if worker.queue else None
            while call is not None:
                caller = call.caller
                if call.ticket:
                    outcome = self._clean_context.copy().run(run, call, True)
                else:  # Like any object's methods, a plain actor's share their context variables.
                    outcome = run(call, True)
                call = reactor.step(self._finish_and_begin_next, call, outcome)
                del outcome  # It keeps the objects in the result alive.
                if call is None and role.info is None and endpoint.backlog(caller):
                    self._threads.wait_until_sent(caller)

    def _finish_and_begin_next(self, call: Invocation, outcome: Outcome) -> Invocation | None:
        worker, endpoint = self._worker, self._shell.endpoint
        worker.finish(call, *outcome)
        endpoint.flush()
        # A result must be out before the next task begins, or that task's crash would lose it.
        if call.ticket and worker.queue and endpoint.backlog(call.caller):
            return None
        return worker.next_call()

    def _become_actor(self, creation: ConstructActor) -> None:
        """For an async actor, this never returns."""
        self.role.become_actor(creation)
        set_title(creation.info.class_name)
        if self._worker.running.groups:  # One more call may run in the system's group.
            self._call_table.open(sum(creation.actor_spec.concurrency_limits.values()) + 1)
        if creation.actor_spec.is_async:
            from shoal._runtime.worker.coroutines import CoroutineRunner

            self._coroutines = CoroutineRunner(
                shell=self._shell,
                worker=self._worker,
                actor=self._actor,
                results=self._results,
                exit=self.exit,
                clean_context=self._clean_context,
                call_table=self._call_table,
            )
            self._coroutines.serve(creation)
        with self._actor.constructing(creation) as (cls, args, kwargs):
            self._actor.keep(cls(*args, **kwargs))

    def _become_supervisor(self, gate: WorkerGate) -> None:
        # Late: only the workers of submitted jobs' commands need these.
        from shoal._core.worker.supervisor import Supervisor
        from shoal._runtime.worker.command_host import ProcessCommandHost

        shell = self._shell
        host = ProcessCommandHost(shell, self.role)
        supervisor = Supervisor(shell.agent, shell.loop.clock, self._worker.questions, gate, host)
        shell.endpoint.router.add(supervisor)

    def _request_exit(self) -> None:
        self.role.request_exit()

    def _shut_down_actor(self) -> None:
        self._actor.shut_down(self._coroutines.run_hook if self._coroutines else operator.call)

    def _label(self) -> str:
        """What the lines that this worker prints are marked with."""
        if self.role.info is not None:
            return self._actor.label or self.role.info.class_name
        call = self._worker.running.main
        return self._worker.running.title(call) if call is not None else ""
