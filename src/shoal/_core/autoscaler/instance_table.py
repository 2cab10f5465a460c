"""The autoscaler's instances: what the provider says of each, matched with the cluster's nodes.

Nothing here is saved. An instance and its node share a name, so a new autoscaler learns it all from
one listing and one cluster snapshot.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from shoal._core.autoscaler.instances import AsyncProvider, Instance, Phase, slug
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import LaunchFailure, NodeRecord, PendingLaunch
from shoal._core.scheduling import phrases
from shoal._core.scheduling.node_type import NODE_GROUP, NodeType
from shoal._core.scheduling.node_view import NodeView

_JOIN_TIMEOUT_S = 300.0  # Counted from when the instance begins to run.
_FIRST_BACKOFF_S = 2.0
_LONGEST_BACKOFF_S = 300.0
_TERMINATE_AGAIN_S = 30.0
_LONGEST_NAME_PART = 24


class ManagedInstance:
    """A worker node that the autoscaler has launched or adopted."""

    def __init__(self, name: str, type_name: str, now: float) -> None:
        self.name = name
        self.type_name = type_name
        self.instance = Instance(name, type_name, Phase.PENDING)  # As last listed.
        self.is_accepted = False  # By the provider. From then on, every listing must have it.
        self.node: NodeView | None = None
        self.is_leaving = False
        self.launched_at = now
        self.last_pending_at = now
        self.last_needed_at = now
        self.idle_check_at = now  # When to ask it next. Infinite while it is being asked.
        self.would_leave = False  # What it replied to the last dry run.

    @property
    def is_cordoned(self) -> bool:
        return self.node is not None and self.node.is_cordoned

    @property
    def has_joined(self) -> bool:
        return self.node is not None


class _Backoff:
    """The recent failed launches of one node type."""

    def __init__(self) -> None:
        self.reason = ""
        self.count = 0
        self.failed_at = -math.inf
        self.until = -math.inf


class InstanceTable:
    """Launches and terminates instances, and follows each until it has joined or failed."""

    def __init__(
        self,
        cluster: str,
        provider: AsyncProvider,
        clock: Clock,
        recorder: EventRecorder,
        backoff_ended: Callable[[], None],
    ) -> None:
        self.workers: dict[str, ManagedInstance] = {}
        self._cluster = cluster
        self._provider = provider
        self._clock = clock
        self._recorder = recorder
        self._backoff_ended = backoff_ended
        self._terminated_at: dict[str, float] = {}  # For those that are still listed.
        self._backoffs: dict[str, _Backoff] = {}

    def launching(self) -> list[PendingLaunch]:
        return [
            PendingLaunch(
                each.name, each.type_name, each.instance.detail, each.instance.labels or {}
            )
            for each in self.workers.values()
            if not each.has_joined
        ]

    def count_by_type(self) -> dict[str, int]:
        return dict(Counter(each.type_name for each in self.workers.values()))

    def cordoned_by_type(self) -> dict[str, int]:
        staying = (each for each in self.workers.values() if not each.is_leaving)
        return dict(Counter(each.type_name for each in staying if each.is_cordoned))

    def leaving_by_type(self) -> dict[str, int]:
        return dict(Counter(each.type_name for each in self.workers.values() if each.is_leaving))

    def room_to_double(self, type_name: str) -> int:
        """How many more may be launched before as many are launching as have joined, or one."""
        joined = [each.has_joined for each in self.workers.values() if each.type_name == type_name]
        return max(0, max(1, joined.count(True)) - joined.count(False))

    def failures(self) -> dict[str, LaunchFailure]:
        now = self._clock.now()
        return {
            type_name: LaunchFailure(each.reason, each.count, is_backing_off=now < each.until)
            for type_name, each in self._backoffs.items()
        }

    def launch(self, node_type: NodeType, count: int, cause: str) -> None:
        prefix = self._name_prefix(node_type.name)
        names = [prefix + self._provider.new_suffix() for _ in range(count)]
        for name in names:
            self.workers[name] = ManagedInstance(name, node_type.name, self._clock.now())
        text = f"Launching {count} of type {node_type.name}: {phrases.listing(names)}. {cause}"
        self._recorder.record(EventKind.INSTANCE_LAUNCHED, text)
        self._provider.launch(node_type, names)

    def launched(self, name: str, problem: str) -> None:
        """An instance that was made although its launch seemed to fail is adopted later."""
        if name in self.workers and problem:
            self._back_off(self.workers.pop(name), problem)
        elif name in self.workers:
            self.workers[name].is_accepted = True

    def listed(self, instances: Iterable[Instance]) -> None:
        now = self._clock.now()
        found = {instance.name: instance for instance in instances if instance.type_name}
        self._terminated_at = {
            name: at for name, at in self._terminated_at.items() if name in found
        }
        for name, instance in found.items():
            if name not in self._terminated_at:
                if instance.launched_as in self.workers and name not in self.workers:
                    self.workers[name] = self.workers.pop(instance.launched_as)
                    self.workers[name].name = name
                worker = self.workers.get(name) or self._adopt(instance)
                if worker.instance.phase is Phase.PENDING:
                    worker.last_pending_at = now
                worker.instance = instance
            elif instance.phase is not Phase.ENDING:
                if now >= self._terminated_at[name] + _TERMINATE_AGAIN_S:
                    self._terminate(name)
        for worker in self.workers.values():
            if worker.is_accepted and worker.name not in found:
                detail = "It was removed before it had joined."
                worker.instance = Instance(worker.name, worker.type_name, Phase.ENDED, detail)

    def reconcile(self, records: Iterable[NodeRecord]) -> None:
        """Matches instances with nodes, and removes those that have died or will never join.

        Live records must come first, because a node that has rejoined has a dead one too.
        """
        by_name: dict[str, NodeRecord] = {}
        for each in records:
            by_name.setdefault(each.info.name, each)
        for worker in list(self.workers.values()):
            record = by_name.get(worker.name)
            if record is not None and record.is_alive:
                self._note_node(worker, record.view)
            elif record is not None:
                self.remove(worker, record.death)
            elif worker.has_joined:
                self.remove(worker, "Its node is gone.")
            elif problem := self._why_launch_failed(worker):
                self._back_off(worker, problem)
                self.remove(worker, problem)

    def has_lost_machine(self, record: NodeRecord) -> bool:
        """Whether a node was launched for this cluster, and the provider no longer runs it."""
        if worker := self.workers.get(record.info.name):
            return worker.instance.phase is Phase.ENDED
        type_name = record.view.labels.get(NODE_GROUP)
        return type_name is not None and record.info.name.startswith(self._name_prefix(type_name))

    def remove(self, worker: ManagedInstance, why: str) -> None:
        node_id = worker.node.node_id if worker.node else ""
        text = f"Removing {worker.name}. {why}"
        self._recorder.record(EventKind.INSTANCE_REMOVED, text, node_id=node_id)
        del self.workers[worker.name]
        self._terminate(worker.name)

    def note_drain(self, worker: ManagedInstance, why: str) -> None:
        self._recorder.record(EventKind.INSTANCE_DRAINING, f"Draining {worker.name}. {why}")
        worker.is_leaving = True

    def join_deadline(self, worker: ManagedInstance) -> float:
        if worker.instance.phase is Phase.PENDING:
            return worker.launched_at + self._provider.launch_timeout_s
        return worker.last_pending_at + _JOIN_TIMEOUT_S

    def check(self) -> None:
        assert not self.workers.keys() & self._terminated_at.keys()

    def _name_prefix(self, type_name: str) -> str:
        return f"{slug(self._cluster, _LONGEST_NAME_PART)}-{slug(type_name, _LONGEST_NAME_PART)}-"

    def _adopt(self, instance: Instance) -> ManagedInstance:
        worker = ManagedInstance(instance.name, instance.type_name, self._clock.now())
        worker.is_accepted = True
        # One that is already on its way out is not counted as a failed launch.
        worker.is_leaving = instance.phase in (Phase.ENDING, Phase.ENDED)
        self.workers[instance.name] = worker
        return worker

    def _note_node(self, worker: ManagedInstance, node: NodeView) -> None:
        if not worker.has_joined:
            backoff = self._backoffs.get(worker.type_name)
            if backoff is not None and worker.launched_at > backoff.failed_at:
                del self._backoffs[worker.type_name]
        worker.node = node
        worker.is_leaving = worker.is_leaving or node.is_draining

    def _why_launch_failed(self, worker: ManagedInstance) -> str | None:
        phase, detail = worker.instance.phase, worker.instance.detail
        if phase in (Phase.ENDING, Phase.ENDED):
            return detail or "It ended before it had joined."
        if self._clock.now() < self.join_deadline(worker):
            return None
        if phase is Phase.PENDING:
            return f"It was pending for {self._provider.launch_timeout_s:g} s. {detail}".strip()
        return f"It ran for {_JOIN_TIMEOUT_S:g} s without joining. Can it reach the head?"

    def _back_off(self, worker: ManagedInstance, reason: str) -> None:
        if worker.is_leaving:
            return
        backoff = self._backoffs.setdefault(worker.type_name, _Backoff())
        if worker.launched_at > backoff.failed_at:  # Launches of one batch count as one failure.
            backoff.count += 1
            text = f"A launch of type {worker.type_name} has failed. {reason}"
            self._recorder.record(EventKind.INSTANCE_LAUNCH_FAILED, text)
        pause_s = min(_FIRST_BACKOFF_S * 2 ** min(backoff.count - 1, 20), _LONGEST_BACKOFF_S)
        backoff.reason = reason
        backoff.failed_at = self._clock.now()
        backoff.until = backoff.failed_at + pause_s
        self._clock.after(pause_s, self._backoff_ended)

    def _terminate(self, name: str) -> None:
        self._terminated_at[name] = self._clock.now()
        self._provider.terminate(name)
