"""What a process does for the children that join its job."""

from collections.abc import Callable

from shoal._core.protocol.messages import (
    ChildJoined,
    ChildWaiting,
    DescribeJob,
    ParentsJob,
)
from shoal._runtime.client.client import Client
from shoal._runtime.client.shell import OwnerShell


class ChildService:
    """Tells children of the job, and lends out a task's CPU while its child waits for work."""

    def __init__(self, shell: OwnerShell, client: Client) -> None:
        self._shell = shell
        self._client = client
        self._waits: dict[str, list[Callable[[], None]]] = {}  # By child: what ends each wait.

    def describe_job(self) -> ParentsJob:
        return ParentsJob(self._shell.job, *self._client.inherited)

    def on_describe_job(self, peer: str, message: DescribeJob) -> None:
        self._shell.endpoint.outbox[peer].append(message.answer(self.describe_job()))

    def on_child_joined(self, peer: str, message: ChildJoined) -> None:
        self._waits[peer] = []
        self._shell.references.note_child(peer)

    def on_child_waiting(self, peer: str, message: ChildWaiting) -> None:
        role = self._shell.role
        if role is None:
            return
        if message.is_waiting:
            self._waits[peer].append(role.suspend(None, lambda: False, lambda error: None))
        elif self._waits[peer]:
            self._waits[peer].pop()()

    def on_peer_lost(self, peer: str) -> None:
        for end_wait in self._waits.pop(peer, ()):
            end_wait()
