"""An agent's record of its workers, live and recently ended."""

from msgspec.structs import replace

from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import Pause, PausesChanged, WorkerExit, WorkerRecord

_ENDED_WORKERS_KEPT = 2000


class WorkerRegistry:
    """Serves `shoal list workers` and `shoal debug`. No decision depends on it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._live: dict[str, WorkerRecord] = {}
        self._ended: dict[str, WorkerRecord] = {}
        self._pauses: dict[str, list[Pause]] = {}  # By the name of the worker.

    def note_start(self, name: str, pid: int) -> None:
        self._live[name] = WorkerRecord(name, pid, self._clock.date())

    def pid_of(self, name: str) -> int:
        """0 for a worker that has not been forked, or has ended."""
        return self._live[name].pid if name in self._live else 0

    def note_end(self, name: str, exit: WorkerExit) -> None:
        self._pauses.pop(name, None)
        if name in self._live:
            record = self._ended[name] = self._live.pop(name)
            record.ended_at = self._clock.date()
            record.exit = replace(exit, error=b"")  # No list shows the error, which may be large.
        if len(self._ended) > _ENDED_WORKERS_KEPT:
            del self._ended[next(iter(self._ended))]

    def on_pauses_changed(self, peer: str, message: PausesChanged) -> None:
        self._pauses[name_of(peer)] = message.pauses

    def pauses(self) -> list[Pause]:
        return [pause for pauses in self._pauses.values() for pause in pauses]

    def records(self) -> list[WorkerRecord]:
        return [*self._ended.values(), *self._live.values()]
