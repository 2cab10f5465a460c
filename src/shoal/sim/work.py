"""What simulated tasks do, the answers that they must give, and the worker that runs them."""

import pickle
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal.exceptions import RayError
from shoal.owner.records import Record, Value, failure_of
from shoal.owner.streams import Stream
from shoal.owner.tasks import Function, Parent, Plan, Route, Task
from shoal.scheduling.request import Membership, Request
from shoal.scheduling.resources import Shape
from shoal.sim.nodes import Node
from shoal.sim.programs import ArgumentLost, Code, Interrupt, Program
from shoal.wire.gate import FetchAndAdd, WorkerGate
from shoal.wire.messages import STREAMING, Assignment, Constructed, Job, Terms, WorkerReady
from shoal.worker.machine import STALL_S, Invocation, Worker, cancelled


class Chore(NamedTuple):
    name: int
    shape: Shape = ()
    seconds: float = 0.0
    size: int = 0  # Of its result in the store; 0 for a small one.
    retries: int = -1
    items: int = 0  # It is a generator, if not 0.
    boxes: bool = False  # It returns a reference to its answer, which it then owns.
    keeps: bool = False  # Its worker holds on to what it mentions for a while, without a look.
    max_calls: int = 0
    child: "Chore | None" = None  # Which it submits, mentions its own references to, and awaits.
    priority: int = 0
    grace_s: float | None = None
    timeout_s: float = 0.0


def answer_of(chore: Chore, inputs: list[int], mentioned: list[int]) -> int:
    below = answer_of(chore.child, [], mentioned) if chore.child else 0
    return _mix(chore.name, *inputs, *(() if chore.keeps else mentioned), below)


def _mix(*numbers: int) -> int:
    return zlib.crc32(repr(numbers).encode())


def submit(
    program: Program,
    chore: Chore,
    inputs: list[Record],
    mentioned: list[Record],
    route: Route | None = None,
    membership: Membership | None = None,
    depth: int = 0,
    parent: Parent | None = None,
) -> Code:
    """Returns the `Task`. A route is the link to an actor."""
    terms = Terms(STREAMING, backpressure=2 * (chore.name % 2)) if chore.items else None
    terms = Terms(timeout_s=chore.timeout_s) if chore.timeout_s and not terms else terms
    plan = Plan(f"chore {chore.name}", terms, chore.retries, True)
    plan.method, plan.function = "do", Function(1 + chore.max_calls, "do", b".", chore.max_calls)
    plan.request = Request(
        chore.shape,
        membership=membership,
        depth=depth,
        priority=chore.priority,
        grace_s=chore.grace_s,
    )
    arguments = yield from program.pack(chore, mentioned, 0, program.address)
    references, owner = program.references, program.owner
    number = references.next_number()
    slots: list[tuple[int | str, Record]] = list(enumerate(inputs))
    returns = [Record(references.origin, number, 0)]
    task = Task(number, plan, route or owner.leases, arguments, slots or None, returns, parent)
    task.stream = Stream() if chore.items else None
    getattr(route, "submit", owner.tasks.submit)(task)
    return task


def open_box(program: Program, record: Record) -> Code:
    """The number behind a reference, also if it is a reference to a reference."""
    content = yield from program.get(record)
    return (
        (yield from open_box(program, content.mentioned[0])) if content.mentioned else content.value
    )


class WorkerProcess(Program):
    def __init__(
        self, node: Node, name: str, job: Job, word: FetchAndAdd, runs: Counter[int]
    ) -> None:
        super().__init__(node, name, job)
        self.worker = Worker(node.address, self.outbox, self.owner, WorkerGate(word), self)
        self.exchange.router.add(self.worker)
        self.using: Assignment | None = None  # What its code is using at this moment.
        self.has_blocked = False  # In this task, which may then overdraw its CPU.
        self.in_hand: list[Record] = []
        self._kept: list[Record] = []
        self._runs = runs
        self._last_call: dict[str, int] = {}
        self._is_interruptible = False
        self.outbox[node.address].append(WorkerReady())
        self.begin(self._serve())

    def start(self, call: Invocation) -> None:
        raise AssertionError("simulated actors have no lanes")

    def interrupt(self, call: Invocation) -> None:
        if self._is_interruptible:
            self.interrupt_code()

    def check(self) -> None:
        super().check()
        self.worker.check()

    def block(self, condition: Callable[[], object], awaited: Record | None = None) -> Code:
        if condition():
            yield condition
            return
        call = self.worker.block() if self.worker.order is None else None
        self.has_blocked, stalls_at = True, self.world.now + STALL_S
        self.clock.after(STALL_S, bool)
        try:
            yield lambda: condition() or self.world.now >= stalls_at
            if awaited is not None and not condition():
                self.worker.stall([awaited])
            yield condition
        finally:
            if self.owner.reports.awaited and self.is_alive:
                self.worker.stall(None)
            if call is not None and self.is_alive:
                self.worker.unblock(call)

    def _serve(self) -> Code:
        worker, is_actor = self.worker, False
        while True:
            yield (
                lambda: (
                    (worker.queue and not worker.is_retiring)
                    or worker.may_exit
                    or (worker.order and not is_actor)  # noqa: B023
                )
            )
            worker.litter.clear()
            if worker.may_exit:
                self.exchange.flush()
                self.exchange.ask_for_acknowledgements()
                yield lambda: not self.exchange.has_unacknowledged()
                self.exit()
                return
            if worker.order is not None and not is_actor:
                is_actor, self.using = True, worker.order.assignment
                yield self.world.network.delay(True)
                self.outbox[self.node.address].append(Constructed(worker.order.lease))
            while (call := worker.next_call()) is not None:
                yield from self._run(call)
                self.exchange.flush()

    def _run(self, call: Invocation) -> Code:
        values: list[Value] = []
        if call.ticket:
            self.using, self.has_blocked = call.assignment, False
        try:
            self._is_interruptible = bool(call.ticket)
            values = [(yield from self._do(call))]
        except ArgumentLost as lost:
            call.stranded_by = lost.stored
        except RayError as error:
            values = [failure_of(error)]
        except Interrupt:
            values = cancelled(call)
        self._is_interruptible = self._interrupt = False
        self.in_hand = list(self._kept)
        if call.ticket:
            self.using = None
        self.worker.finish(call, values, self.world.now, 1e-4, False)

    def _do(self, call: Invocation) -> Code:
        chore, mentioned = yield from self.unpack(call.arguments)
        self.in_hand = [*self._kept, *mentioned]
        inputs = []
        for _, value in call.inputs or ():
            content = yield from self.unpack(value)
            box = content.mentioned
            inputs.append((yield from open_box(self, box[0])) if box else content.value)
        self._note_run(call, chore)
        if call.terms.timeout_s:
            self.worker.start_clock(call)
        yield chore.seconds
        opened = []
        for record in () if chore.keeps else mentioned:
            opened.append((yield from open_box(self, record)))
        if chore.keeps:
            self._kept += mentioned
            self.clock.after(0.5, self._let_go)
        below = 0
        if chore.child is not None:
            depth = call.assignment.request.depth + 1 if call.assignment else 0
            task = yield from submit(self, chore.child, [], mentioned, depth=depth, parent=call)
            below = yield from open_box(self, task.returns[0])
        answer = _mix(chore.name, *inputs, *opened, below)
        for index in range(chore.items):
            item = yield from self.pack(answer + index, [], chore.size, call.caller)
            self.worker.send_item(call, index, item)
            if call.terms.backpressure:
                yield from self.block(lambda made=index + 1: made - call.consumed < 2)  # type: ignore[misc]
        if chore.items:
            return pickle.dumps(answer)
        if chore.boxes:
            inner = yield from self.put(answer, chore.size)
            return (yield from self.pack(None, [inner], 0, call.caller))
        return (yield from self.pack(answer, [], chore.size, call.caller))

    def _let_go(self) -> None:
        self._kept.clear()
        self.in_hand = []

    def _note_run(self, call: Invocation, chore: Any) -> None:
        if chore.retries == 0 and chore.grace_s is None:
            self._runs[chore.name] += 1
            assert self._runs[chore.name] == 1, f"chore {chore.name} has no retries, and ran twice"
            if not call.ticket:
                assert call.number > self._last_call.get(call.caller, 0), "calls are out of order"
                self._last_call[call.caller] = call.number
