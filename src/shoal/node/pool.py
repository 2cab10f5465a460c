"""The agent's workers, from their start to their end.

A worker serves one job in one environment, and one set of GPUs, because CUDA reads its device list
only once. An actor always gets a new process.
"""

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from shoal.exceptions import RaySystemError, RuntimeEnvSetupError
from shoal.scheduling.resources import Devices
from shoal.wire.addresses import name_of
from shoal.wire.gate import AgentGate
from shoal.wire.machine import Clock, Outbox
from shoal.wire.messages import AskFate, Fate, Job, Ping, Retire, WorkerExiting, WorkerReady

if TYPE_CHECKING:
    from shoal.node.leases import Lease

PoolKey = tuple[Job, str, Devices]

_SPARE_IDLE_S = 2.0  # How long a worker beyond the warm ones may idle.
_EXIT_GRACE_S = 30.0
_SILENT_GRACE_S = 1.0
_FATES_KEPT = 10_000
_MOST_FAILED_STARTS = 5


class Host(Protocol):
    def spawn(self, job: Job, environment: str) -> tuple[str, AgentGate]:
        """Starts a worker and returns its name. Whatever happens, `Pool.on_exit` follows."""

    def kill(self, name: str) -> None: ...


class Seat:
    """One worker."""

    def __init__(self, name: str, key: PoolKey, gate: AgentGate) -> None:
        self.name = name
        self.key = key
        self.job = key[0]
        self.gate = gate
        self.address = ""  # Until it is ready.
        self.lease: Lease | None = None
        self.is_leaving = False
        self.idle_since = 0.0
        self.fate: Fate | None = None  # Once it is known better than its exit status would say.
        self.enquirers: list[str] = []


class Pool:
    def __init__(self, outbox: Outbox, clock: Clock, host: Host, warm_count: int) -> None:
        self.seats: dict[str, Seat] = {}
        self.when_ready: Callable[[Seat], None] = self.put_back
        self.when_gone: Callable[[Seat, Fate], None] = lambda seat, fate: None
        self._outbox = outbox
        self._clock = clock
        self._host = host
        self._warm_count = warm_count
        self._idle: dict[PoolKey, list[Seat]] = {}
        self._drivers: set[str] = set()
        self._fates: dict[str, Fate] = {}
        self._will_trim = False
        self._failed_starts = 0

    def has_idle(self, key: PoolKey) -> bool:
        return key in self._idle

    def take(self, key: PoolKey, fresh: bool) -> Seat:
        if not fresh and key in self._idle:
            seat = self._idle[key][-1]
            self._leave_idle(seat)
            return seat
        job, environment, _ = key
        name, gate = self._host.spawn(job, environment)
        self.seats[name] = Seat(name, key, gate)
        if job.driver not in self._drivers:
            self._drivers.add(job.driver)
            self._outbox[job.driver].append(Ping(0))  # A connection is how its end is noticed.
        return self.seats[name]

    def put_back(self, seat: Seat) -> None:
        seat.lease = None
        if seat.address and not seat.is_leaving and seat.name in self.seats:
            seat.idle_since = self._clock.now()
            self._idle.setdefault(seat.key, []).append(seat)
            self._trim_later()

    def retire(self, seat: Seat, is_urgent: bool = False) -> None:
        """Asks a worker to exit. Unless it is urgent, it may linger for objects that it owns."""
        self.write_off(seat)
        self._outbox[seat.address].append(Retire())
        if is_urgent:
            self._clock.after(_EXIT_GRACE_S, self.kill, seat)

    def preempt(self, seat: Seat, grace_s: float) -> None:
        """Has an actor finish its call and exit, to be started again."""
        seat.fate = seat.fate or Fate(seat.address, "was preempted", is_preempted=True)
        self.retire(seat)
        self._clock.after(grace_s, self.kill, seat)

    def retire_idle(self) -> bool:
        idle = [seat for seats in self._idle.values() for seat in seats]
        for seat in idle:
            self.retire(seat)
        return bool(idle)

    def write_off(self, seat: Seat) -> None:
        seat.is_leaving = True
        self._leave_idle(seat)

    def kill(
        self, seat: Seat, reason: str = "", error: bytes = b"", is_final: bool = False
    ) -> None:
        """The reason follows "it". If it is final, an actor is not restarted."""
        if seat.name in self.seats:
            self.write_off(seat)
            if seat.fate is None and reason:
                seat.fate = Fate(seat.address, reason, is_final, error)
            self._host.kill(seat.name)

    def seat_of(self, address: str) -> Seat | None:
        return self.seats.get(name_of(address))

    def on_worker_ready(self, peer: str, message: WorkerReady) -> None:
        seat = self.seat_of(peer)
        if seat is not None:
            seat.address = peer
            self._failed_starts = 0
            self.when_ready(seat)

    def on_worker_exiting(self, peer: str, message: WorkerExiting) -> None:
        seat = self.seat_of(peer)
        if seat is not None:
            seat.fate = seat.fate or Fate(peer, message.reason, True, message.error)
            self.write_off(seat)
            self._clock.after(_EXIT_GRACE_S, self.kill, seat)

    def on_ask_fate(self, peer: str, message: AskFate) -> None:
        seat = self.seat_of(message.worker)
        if seat is None:
            fate = self._fates.get(message.worker) or Fate(message.worker, "ended")
            self._outbox[peer].append(fate)
        else:
            # If it lives on without its caller, its task would run twice at once.
            seat.enquirers.append(peer)
            self._clock.after(_SILENT_GRACE_S, self.kill, seat, "lost its caller's connection")

    def on_exit(self, name: str, ending: str, error: bytes = b"") -> None:
        seat = self.seats.pop(name, None)
        if seat is None:
            return
        self.write_off(seat)
        fate = seat.fate or Fate(seat.address, ending, False, error)
        if not seat.address and not fate.error:
            self._failed_starts += 1
            if self._failed_starts >= _MOST_FAILED_STARTS:
                text = f"New workers keep failing. The last one {fate.reason}."
                kind = RuntimeEnvSetupError if seat.key[1] else RaySystemError
                fate.error = pickle.dumps(kind(text))
        self.when_gone(seat, fate)
        for enquirer in seat.enquirers:
            self._outbox[enquirer].append(fate)
        self._fates[seat.address] = fate
        if len(self._fates) > _FATES_KEPT:
            del self._fates[next(iter(self._fates))]

    def on_peer_lost(self, peer: str) -> None:
        seat = self.seat_of(peer)
        if seat is not None:
            self.write_off(seat)
            self._clock.after(_SILENT_GRACE_S, self.kill, seat, "lost its agent's connection")
        elif peer in self._drivers:
            self._drivers.remove(peer)
            self._clock.after(0, self._trim, True)

    def check(self) -> None:
        for key, seats in self._idle.items():
            assert seats and all(s.key == key and not s.lease and not s.is_leaving for s in seats)

    def _leave_idle(self, seat: Seat) -> None:
        seats = self._idle.get(seat.key)
        if seats and seat in seats:
            seats.remove(seat)
            if not seats:
                del self._idle[seat.key]

    def _trim_later(self) -> None:
        if not self._will_trim:
            self._will_trim = True
            self._clock.after(_SPARE_IDLE_S, self._trim, False)

    def _trim(self, orphans_only: bool) -> None:
        idle = [seat for seats in self._idle.values() for seat in seats]
        idle.sort(key=lambda seat: seat.idle_since, reverse=True)
        long_ago = self._clock.now() - _SPARE_IDLE_S
        self._will_trim = self._will_trim and orphans_only
        warm = 0
        for seat in idle:
            is_orphan = seat.job.driver not in self._drivers
            if is_orphan or (warm >= self._warm_count and seat.idle_since <= long_ago):
                self.retire(seat)
            elif warm < self._warm_count:
                warm += 1
            else:
                self._trim_later()
