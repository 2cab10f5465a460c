"""Suspends or deletes a RayCluster that nobody uses, as its `idleTerminationOptions` ask."""

import logging
import time

from shoal._core.autoscaler.idle_cluster import IdleTimer
from shoal._core.protocol.messages import (
    ListJobs,
    ListSubmissions,
    SubmissionFilter,
    SubmissionStatus,
)
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.node_folder import Site
from shoal._runtime.providers.kuberay.provider import RayClusterProvider

_log = logging.getLogger("shoal")
_UNFINISHED = SubmissionFilter([SubmissionStatus.PENDING, SubmissionStatus.RUNNING])


class IdleTermination:
    """`check` is to be called every few seconds."""

    def __init__(self, provider: RayClusterProvider, head: Site) -> None:
        self._provider = provider
        self._head = head
        self._timer = IdleTimer()

    def check(self) -> None:
        spec, metadata = self._provider.cluster["spec"], self._provider.cluster["metadata"]
        options = spec.get("idleTerminationOptions", {})
        timeout_s = options.get("timeoutSeconds")
        if timeout_s is None or spec.get("idleSuspend") or "deletionTimestamp" in metadata:
            self._timer = IdleTimer()
            return
        try:
            if self._idle_s() > timeout_s:
                self._terminate(options.get("policy", "Suspend"), timeout_s)
        except OSError as error:
            self._timer = IdleTimer()  # What has happened meanwhile is not known.
            _log.warning("Could not apply idleTerminationOptions. %s", error)

    def _idle_s(self) -> float:
        unfinished = ask_control(self._head, ListSubmissions(_UNFINISHED, limit=1))
        jobs = ask_control(self._head, ListJobs())
        return self._timer.idle_s(time.monotonic(), jobs, bool(unfinished))

    def _terminate(self, policy: str, timeout_s: float) -> None:
        self._timer = IdleTimer()
        _log.warning("No program or job has run for %g s. The policy is %s.", timeout_s, policy)
        if policy == "Delete":
            self._provider.delete_cluster()
        else:
            self._provider.suspend_cluster()
