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
        self._unreported: dict[str, WorkerRecord] = {}  # The control service has yet to hear these.
        self._pauses: dict[str, list[Pause]] = {}  # By the name of the worker.

    def note_start(self, name: str, pid: int) -> None:
        self._live[name] = self._unreported[name] = WorkerRecord(name, pid, self._clock.date())

    def pid_of(self, name: str) -> int:
        """0 for a worker that has not been forked, or has ended."""
        return self._live[name].pid if name in self._live else 0

    def note_end(self, name: str, exit: WorkerExit) -> None:
        self._pauses.pop(name, None)
        if name in self._live:
            record = self._ended[name] = self._unreported[name] = self._live.pop(name)
            record.ended_at = self._clock.date()
            record.exit = replace(exit, error=b"")  # No list shows the error, which may be large.
        if len(self._ended) > _ENDED_WORKERS_KEPT:
            oldest = next(iter(self._ended))
            del self._ended[oldest]
            self._unreported.pop(oldest, None)

    def take_unreported(self) -> list[WorkerRecord]:
        records = [replace(record) for record in self._unreported.values()]
        self._unreported.clear()
        return records

    def report_all_again(self) -> None:
        """For a restarted control service, which has missed what was sent while it was down."""
        self._unreported = self._ended | self._live

    def on_pauses_changed(self, peer: str, message: PausesChanged) -> None:
        self._pauses[name_of(peer)] = message.pauses

    def pauses(self) -> list[Pause]:
        return [pause for pauses in self._pauses.values() for pause in pauses]

    def records(self) -> list[WorkerRecord]:
        return [*self._ended.values(), *self._live.values()]
