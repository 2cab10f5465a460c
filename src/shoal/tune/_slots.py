"""The driver's view of the tasks that run trials.

A slot is such a task, with its resources. It gets a trial only once it is running, so the scheduler
chooses at the last moment. The runtime places slots; but it would also put one on a CPU that a
trial has only lent out, so a slot that arrives on a node full of trials is turned away.
"""

import enum
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import shoal
from shoal.exceptions import RayError
from shoal.tune._mailbox import Event, Letter, Mailbox, Order
from shoal.tune._resources import PlacementGroupFactory
from shoal.tune._runner import run_trials
from shoal.tune.experiment.trial import Trial

_log = logging.getLogger("shoal.tune")

_BACK_OFF_S = 5.0
_WARN_AFTER_S = 10.0
_GRACE_S = 5.0  # For a trial that has been interrupted.
_CLEANUP_S = 600.0  # For one that has been told to leave.
_ROUNDING = 1e-6


class State(enum.Enum):
    REQUESTED = enum.auto()
    LOADING = enum.auto()
    IDLE = enum.auto()
    BUSY = enum.auto()
    LEAVING = enum.auto()
    EXITING = enum.auto()


@dataclass(eq=False)
class Slot:
    number: int
    shape: PlacementGroupFactory
    group: Any
    task: Any
    state: State = State.REQUESTED
    node_id: str | None = None
    trial: Trial | None = None  # Kept while it leaves.
    after_save: Callable[[], None] | None = None
    awaits_order: bool = False
    since: float = field(default_factory=time.monotonic)


class Slots:
    def __init__(self, trainable: Any, reuse: bool, most: float) -> None:
        self._boxed_trainable = [shoal.put(trainable)]
        self._reuse = reuse
        self._most = most
        self._task = shoal.remote(max_calls=1, max_retries=0)(run_trials)
        self._name = trainable.__name__
        self.home = shoal.get_runtime_context().get_node_id()
        self._slots: dict[int, Slot] = {}
        self._numbers = itertools.count()
        self._orders: list[tuple[int, Order, Any]] = []
        self._backing_off: dict[PlacementGroupFactory, float] = {}
        self._warned: set[PlacementGroupFactory] = set()
        self._nodes: dict[str, dict[str, float]] = {}
        self._open_mailbox()
        self.look_at_nodes()

    def having(self, *states: State) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.state in states]

    def look_at_nodes(self) -> None:
        self._nodes = {node["NodeID"]: node["Resources"] for node in shoal.nodes() if node["Alive"]}

    def provide(self, demand: Counter[PlacementGroupFactory]) -> None:
        """Asks for a slot for each trial that fits, and one more, which an autoscaler can see."""
        for slot in self.having(State.REQUESTED):
            if slot.shape not in demand:
                self._cancel(slot)
        present = [slot for slot in self._slots.values() if slot.state is not State.EXITING]
        coming = (State.REQUESTED, State.LOADING, *[State.LEAVING] * self._reuse)
        for shape, waiting in demand.items():
            if time.monotonic() < self._backing_off.get(shape, 0):
                continue
            alike = [slot for slot in present if slot.shape == shape]
            wanted = waiting - sum(slot.state in coming for slot in alike)
            fitting = self._count_fitting(shape)
            for _ in range(int(min(wanted, fitting + 1 - len(alike), self._most - len(present)))):
                present.append(self._request(shape))
            self._warn_if_stuck(shape, alike, fitting)

    def tell(self, slot: Slot, order: Order, body: Any = None) -> None:
        """The order is sent by `flush`, once what led to it has been stored."""
        self._orders.append((slot.number, order, body))
        slot.awaits_order = False
        if order in _STATE_AFTER:
            slot.state = _STATE_AFTER[order]

    def flush(self) -> None:
        if self._orders:
            self._mailbox.answer.remote(self._orders)
            self._orders = []

    def poll(self, timeout_s: float) -> Iterator[tuple[Slot, Letter | RayError | None]]:
        """What slots have sent, and for one that has ended, its error or None."""
        tasks = {slot.task: slot for slot in self._slots.values()}
        ready, _ = shoal.wait([*tasks, self._letters], timeout=timeout_s)
        if ready and ready[0] in tasks:
            yield tasks[ready[0]], self._bury(tasks[ready[0]])
        elif ready:
            yield from self._read_letters()

    def close(self, on_files: Callable[[Slot, Letter], None]) -> None:
        """Ends every slot, and gives trainables time to clean up."""
        unsent = {number for number, *_ in self._orders}  # What led to them may not be stored.
        self._orders = []
        deadlines = {}
        try:
            for slot in self._slots.values():
                deadlines[slot] = time.monotonic() + _CLEANUP_S
                if slot.awaits_order or slot.number in unsent:
                    self.tell(slot, Order.EXIT)
                elif slot.state not in (State.LEAVING, State.EXITING):
                    deadlines[slot] = time.monotonic() + _GRACE_S
                    self._cancel(slot)
            while any(time.monotonic() < deadlines[slot] for slot in self._slots.values()):
                self.flush()
                for slot, news in self.poll(0.2):
                    if isinstance(news, Letter):
                        if news.event is Event.FILES:
                            on_files(slot, news)
                        self.tell(slot, Order.EXIT)
        finally:
            for slot in list(self._slots.values()):
                shoal.cancel(slot.task, force=True)
                self._forget(slot)
            shoal.kill(self._mailbox)

    def _open_mailbox(self) -> None:
        here = shoal.util.scheduling_strategies.NodeAffinitySchedulingStrategy(self.home, soft=True)
        actor: Any = shoal.remote(num_cpus=0, max_concurrency=10**6)(Mailbox)
        self._mailbox = actor.options(scheduling_strategy=here).remote()
        self._letters = self._mailbox.collect.remote()
        self._has_heard = False

    def _read_letters(self) -> Iterator[tuple[Slot, Letter | RayError]]:
        try:
            letters: list[Letter] = shoal.get(self._letters)
        except RayError as error:
            if not self._has_heard:
                raise
            self._open_mailbox()
            for lost in list(self._slots.values()):
                shoal.cancel(lost.task, force=True)
                self._forget(lost)
                yield lost, error
            return
        self._letters, self._has_heard = self._mailbox.collect.remote(), True
        for letter in letters:
            if (slot := self._slots.get(letter.slot)) is not None:
                slot.awaits_order = True
        for letter in letters:
            if (slot := self._slots.get(letter.slot)) is None:
                continue
            if letter.event is Event.ARRIVED:
                self._admit(slot, letter.body)
            else:
                yield slot, letter

    def _request(self, shape: PlacementGroupFactory) -> Slot:
        number = next(self._numbers)
        group, options = shape._reserve()
        task = self._task.options(name=self._name, **options).remote(
            self._mailbox, number, self._boxed_trainable, self._reuse
        )
        slot = self._slots[number] = Slot(number, shape, group, task)
        return slot

    def _admit(self, slot: Slot, node_id: str) -> None:
        if slot.state is State.EXITING:
            self.tell(slot, Order.EXIT)
        elif slot.group is None and not self._has_room(node_id, slot.shape.head_cpus):
            self.tell(slot, Order.EXIT)
            self._backing_off[slot.shape] = time.monotonic() + _BACK_OFF_S
            for other in self.having(State.REQUESTED):
                if other.shape == slot.shape and not other.awaits_order:
                    self._cancel(other)
        else:
            slot.state, slot.node_id = State.LOADING, node_id
            self.tell(slot, Order.CONTINUE)

    def _has_room(self, node_id: str, cpus: float) -> bool:
        if node_id not in self._nodes:
            self.look_at_nodes()
        neighbours = self.having(State.LOADING, State.IDLE, State.BUSY, State.LEAVING)
        used = sum(slot.shape.head_cpus for slot in neighbours if slot.node_id == node_id)
        return used + cpus <= self._nodes.get(node_id, {}).get("CPU", math.inf) + _ROUNDING

    def _count_fitting(self, shape: PlacementGroupFactory) -> int:
        """At most this many fit the cluster."""
        return min(
            int(sum(node.get(name, 0) for node in self._nodes.values()) / amount + _ROUNDING)
            for name, amount in shape.required_resources.items()
        )

    def _warn_if_stuck(self, shape: PlacementGroupFactory, alike: list[Slot], fitting: int) -> None:
        if shape in self._warned:
            return
        is_stalled = all(slot.state is State.REQUESTED for slot in self._slots.values())
        waited = max((time.monotonic() - slot.since for slot in alike), default=0)
        if fitting == 0 or (is_stalled and waited > _WARN_AFTER_S):
            self._warned.add(shape)
            why = "more than the cluster has" if fitting == 0 else "which no node has free"
            names = sorted(shape.required_resources)
            has = {name: sum(node.get(name, 0) for node in self._nodes.values()) for name in names}
            _log.warning("Trials wait for %s, %s. In all, it has %s.", shape, why, has)

    def _cancel(self, slot: Slot) -> None:
        shoal.cancel(slot.task)
        slot.state = State.EXITING

    def _bury(self, slot: Slot) -> RayError | None:
        self._forget(slot)
        if slot.node_id is not None:
            self._backing_off.clear()
        try:
            shoal.get(slot.task)
        except RayError as error:
            return error
        return None

    def _forget(self, slot: Slot) -> None:
        del self._slots[slot.number]
        if slot.group is not None:
            shoal.util.remove_placement_group(slot.group)


_STATE_AFTER = {Order.BEGIN: State.BUSY, Order.LEAVE: State.LEAVING, Order.EXIT: State.EXITING}
