"""Decides when to ask the provider for a listing of its instances."""

import math

from shoal._core.autoscaler.alarm import Alarm
from shoal._core.autoscaler.instance_table import InstanceTable
from shoal._core.autoscaler.instances import AsyncProvider, Instance, Phase
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.machine import Clock

_SHORTEST_PAUSE_S = 0.05
_PAUSE_FACTOR = 4  # So that listings take a fifth of the time at most.
_RETRY_S = 2.0
_RECOVERED = "The nodes can be listed again."
_POLLS_PER_AGE = 10  # A launch is polled at a tenth of its age, so a slow one is polled less often.


class ProviderPoller:
    """Keeps one listing at most under way, and passes each to the instance table."""

    def __init__(
        self, provider: AsyncProvider, table: InstanceTable, clock: Clock, recorder: EventRecorder
    ) -> None:
        self.instances: list[Instance] | None = None  # None until a listing has succeeded.
        self.problem = ""  # Why the latest listing failed.
        self._provider = provider
        self._table = table
        self._clock = clock
        self._recorder = recorder
        self._alarm = Alarm(clock, self._list)
        self._is_listing = False
        self._wants_another = False
        self._began_at = -math.inf
        self._not_before = -math.inf

    def list_soon(self) -> None:
        self._alarm.set(max(self._clock.now(), self._not_before))

    def listed(self, instances: list[Instance] | None, problem: str) -> bool:
        """Takes the provider's answer. Returns whether the autoscaler has something to act on."""
        now = self._clock.now()
        has_changed = instances != self.instances or problem != self.problem
        self._is_listing = False
        self._not_before = now + max(_SHORTEST_PAUSE_S, _PAUSE_FACTOR * (now - self._began_at))
        if problem and problem != self.problem:
            self._recorder.record(EventKind.AUTOSCALER_FAILED, f"Cannot list the nodes. {problem}")
        elif self.problem and not problem:
            self._recorder.record(EventKind.AUTOSCALER_RECOVERED, _RECOVERED)
        self.problem = problem
        if instances is not None:
            self.instances = instances
            self._table.listed(instances)
        self._alarm.set(now + self._pause_s())
        if self._wants_another:
            self.list_soon()
        workers = self._table.workers.values()
        return has_changed or any(worker.instance.phase is Phase.ENDED for worker in workers)

    def _pause_s(self) -> float:
        now, workers = self._clock.now(), self._table.workers.values()
        ages = [now - worker.launched_at for worker in workers if not worker.has_joined]
        pause_s = _RETRY_S if self.problem else min(ages, default=math.inf) / _POLLS_PER_AGE
        return min(max(pause_s, self._provider.poll_s), self._provider.idle_poll_s)

    def _list(self) -> None:
        self._wants_another = self._is_listing
        if not self._is_listing:
            self._is_listing = True
            self._began_at = self._clock.now()
            self._provider.list()
