"""The head's starts and stops: whether its last end was clean, and how long it was away.

A head that is killed cannot say so. So one with a state folder saves the time every few seconds,
and the next finds there when it was last up.
"""

from shoal._core.control.records import Records, SavedCluster, SavedHead
from shoal._core.control.settings import ControlSettings
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.machine import Clock
from shoal._support.durations import format_duration

_SAVE_INTERVAL_S = 10.0


class HeadTracker:
    """Records the events of the head itself."""

    def __init__(
        self,
        cluster: SavedCluster,
        settings: ControlSettings,
        clock: Clock,
        records: Records,
        recorder: EventRecorder,
    ) -> None:
        self.earlier = records.restore("head", SavedHead).get("")
        self._is_new_cluster = cluster.incarnation == 1
        self._settings = settings
        self._clock = clock
        self._records = records
        self._recorder = recorder
        # The service may be restarted while its head is stopping.
        same_head = self.earlier if self._is_same_head() else None
        self._is_stopped = same_head is not None and same_head.is_stopped

    def started(self) -> None:
        kind, text = self._describe_start()
        self._recorder.record(kind, text, node_id=self._settings.head_id)
        self._keep_saving()

    def stopped(self) -> None:
        self._is_stopped = True
        text = "The head was stopped."
        self._recorder.record(EventKind.HEAD_STOPPED, text, node_id=self._settings.head_id)
        self._save()

    def _is_same_head(self) -> bool:
        return self.earlier is not None and self.earlier.node_id == self._settings.head_id

    def _describe_start(self) -> tuple[EventKind, str]:
        if self._is_new_cluster:
            return EventKind.HEAD_STARTED, "The head has started a new cluster."
        if self.earlier is None:
            return EventKind.HEAD_RESTARTED, (
                "The head has started again. The earlier version that it ran kept no events, so it "
                "is not known how or when that ended."
            )
        if self._is_same_head():
            return EventKind.CONTROL_RESTARTED, (
                "The control service's process crashed or was killed, and has been started again "
                "with its state. The rest of the head kept running."
            )
        away = format_duration(self._clock.date() - self.earlier.seen_at)
        if self.earlier.is_stopped:
            text = f"The head has started again after a clean stop. It was away for {away}."
            return EventKind.HEAD_RESTARTED, text
        return EventKind.HEAD_RECOVERED, (
            "The head has started again after an end that was not clean: it was killed, or its "
            f"machine went down. It was away for at most {away}."
        )

    def _keep_saving(self) -> None:
        self._save()
        if self._settings.is_durable:
            self._clock.after(_SAVE_INTERVAL_S, self._keep_saving)

    def _save(self) -> None:
        head = SavedHead(self._settings.head_id, self._clock.date(), self._is_stopped)
        self._records.save("head", "", head)
