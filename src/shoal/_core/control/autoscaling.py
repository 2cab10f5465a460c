"""The control service's part in autoscaling: it wakes the autoscaler, and keeps what it reports."""

from msgspec.structs import replace

from shoal._core.control.records import Records
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    AutoscalerState,
    AutoscalerStatus,
    DemandChanged,
    DescribeAutoscaler,
    GetLaunchLabels,
    RequestedBundles,
    RequestResources,
    WatchDemand,
)


class AutoscalerRelay:
    """Stands between the autoscaler's process and the rest of the cluster."""

    def __init__(self, outbox: Outbox, records: Records) -> None:
        self._outbox = outbox
        self._records = records
        self._state = AutoscalerState(
            None, records.restore("floor", list[RequestedBundles]).get("", [])
        )
        self._autoscaler = ""  # Its address.
        self._follower = ""  # The same, while it waits to be woken.

    @property
    def status(self) -> AutoscalerStatus | None:
        """The autoscaler's last report. None if the cluster has no autoscaler."""
        return self._state.status

    def on_watch_demand(self, peer: str, message: WatchDemand) -> None:
        self._follower = peer

    def on_autoscaler_status(self, peer: str, message: AutoscalerStatus) -> None:
        self._autoscaler = peer
        self._state.status = message

    def on_describe_autoscaler(self, peer: str, message: DescribeAutoscaler) -> None:
        self._outbox[peer].append(message.answer(self._state))

    def on_request_resources(self, peer: str, message: RequestResources) -> None:
        self._state.requested = message.requested
        self._records.save("floor", "", message.requested)
        self._outbox[peer].append(message.answer(self._state.status is not None))
        self.wake()

    def on_get_launch_labels(self, peer: str, message: GetLaunchLabels) -> None:
        launching = self._state.status.launching if self._state.status else []
        labels = next((each.labels for each in launching if each.name == message.name), {})
        self._outbox[peer].append(message.answer(labels))

    def peer_lost(self, peer: str) -> None:
        if peer == self._autoscaler and self._state.status is not None:
            problem = "Its process has ended, and no other has taken over yet."
            self._state.status = replace(self._state.status, problem=problem, is_running=False)

    def wake(self) -> None:
        """Tells the autoscaler that there is something to look at, if it has asked to be told."""
        if self._follower:
            self._outbox[self._follower].append(DemandChanged())
            self._follower = ""
