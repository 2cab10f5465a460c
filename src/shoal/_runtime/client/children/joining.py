"""Connects a child process to its parent's job, and equips any process to have such children."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import cloudpickle

from shoal._core.ids import ObjectId, new_process_id
from shoal._core.owner import records
from shoal._core.owner.records import ObjectRecord
from shoal._core.owner.wait_reports import Awaited
from shoal._core.protocol.messages import (
    ChildJoined,
    ChildWaiting,
    DescribeJob,
    FollowMembers,
    Job,
    ReferenceReceived,
)
from shoal._runtime.client import current
from shoal._runtime.client.children import parents
from shoal._runtime.client.children.forks import ForkedChildren
from shoal._runtime.client.children.handovers import Handovers
from shoal._runtime.client.children.holders import borrow_all, living_holders
from shoal._runtime.client.children.parents import Inheritance, Parent
from shoal._runtime.client.children.service import ChildService
from shoal._runtime.client.client import Client
from shoal._runtime.client.context import InheritedOptions
from shoal._runtime.client.process_report import ProcessReporter
from shoal._runtime.client.reactor import Condition
from shoal._runtime.client.shell import BRIEF_WAIT_S, OwnerShell
from shoal.exceptions import RayError, RaySystemError

_PARENT_GONE = "The parent of this process has ended or has shut down, and its runtime with it."
_EXIT_TIMEOUT_S = 2.0
_BORROW_CHECK_S = 0.05


class _ChildShell(OwnerShell):
    """The shell of a child. It is connected for as long as the parent is."""

    def __init__(self, parent: Parent, job: Job) -> None:
        super().__init__(parent.site, parent.agent, job, new_process_id(job.job_id).hex())
        self._parent = parent.address

    def block(
        self, ready: Condition, timeout_s: float | None, awaited: Awaited | None = None
    ) -> bool:
        began = time.monotonic()
        is_brief = timeout_s is not None and timeout_s <= BRIEF_WAIT_S
        is_ready = self.reactor.wait_until(ready, timeout_s if is_brief else BRIEF_WAIT_S)
        if is_ready or is_brief:
            return is_ready
        if timeout_s is not None:
            timeout_s = max(0.0, timeout_s - (time.monotonic() - began))
        self.tell(self._parent, ChildWaiting(True))
        try:
            return self.reactor.wait_until(ready, timeout_s)
        finally:
            with contextlib.suppress(RayError):
                self.tell(self._parent, ChildWaiting(False))

    def on_peer_lost(self, peer: str) -> None:
        if peer == self._parent:
            self.reactor.fail(RaySystemError(_PARENT_GONE))
            self.run_in_callback_thread(self._close_as_orphan)
        else:
            super().on_peer_lost(peer)

    def _close_as_orphan(self) -> None:
        """So that the cluster ends this process's work, and frees what it has borrowed."""
        with _lock:
            if _connection is not None and _connection.shell is self:
                _disconnect()


class _Connection(NamedTuple):
    """This process's shell, and the machines that serve its children."""

    shell: OwnerShell
    this_process: Parent
    forks: ForkedChildren
    service: ChildService


_lock = threading.RLock()  # Held while a child joins or leaves.
_connection: _Connection | None = None
_joined: Client | None = None  # Set in a child from `join` to `leave`, even if its parent has gone.
_parents_pipes: list[int] = []  # While these are open, ancestors keep the inherited objects.


# In any process that is connected


def serve_children(shell: OwnerShell, client: Client) -> None:
    global _connection
    this_process = Parent(os.getpid(), shell.address, shell.agent, shell.site)
    forks = ForkedChildren(shell)
    service = ChildService(shell, client)
    handovers = Handovers(shell, this_process, receive_reference)
    shell.endpoint.router.add(service, handovers)
    records.connect_out_of_band(handovers)
    parents.announce(this_process)
    _connection = _Connection(shell, this_process, forks, service)


def stop_serving_children() -> None:
    global _connection
    connection, _connection = _connection, None
    records.disconnect_out_of_band()
    parents.withdraw()
    if connection is not None:
        connection.forks.close()


def receive_reference(
    sender: Parent, handover: int, object_id: ObjectId, owner: str
) -> ObjectRecord:
    """Unpickles a reference that `multiprocessing` has carried.

    If it cannot be borrowed, the error comes when it is used: a pool would lose one raised here.
    """
    with _lock, contextlib.suppress(RayError):
        if _joined is not None and not _joined.is_connected:  # The parent may have started anew.
            leave()
        if current.client is None and (parents.pending or parents.is_multiprocessing_child()):
            _join_for_reference(sender)
        if _connection is not None and _connection.shell.site.cluster_id == sender.site.cluster_id:
            shell = _connection.shell
            receipt = ReferenceReceived(handover)
            borrow = shell.references.borrow_and_tell
            return shell.reactor.step(borrow, object_id, owner, sender.address, receipt)
    return records.make_record(object_id, owner, references=None)


# In a child


def join() -> Client | None:
    """Joins the job of this process's parent, if it has one to join."""
    global _joined
    with _lock:
        if current.client is not None or (inheritance := parents.find()) is None:
            return current.client
        try:
            client = _connect(inheritance)
        except (ConnectionError, FileNotFoundError):
            raise RaySystemError(_PARENT_GONE) from None
        _borrow_inherited(inheritance.references)
        _send_script_by_value()
        with contextlib.suppress(RuntimeError):  # The process is exiting already.
            # Unlike `atexit`, this also runs in the children of `multiprocessing`.
            threading._register_atexit(_finish_calls)  # type: ignore[attr-defined]
        _joined = current.client = client
        parents.pending = None
        return client


def leave() -> None:
    """Ends a child's part in its parent's job, whether it has joined or only could."""
    global _joined
    with _lock:
        _finish_calls()
        if _joined is not None:
            _joined = current.client = None
            _disconnect()
        parents.pending = None
        parents.withdraw()
        _close_parents_pipes()


@contextlib.contextmanager
def replacing_connection() -> Iterator[None]:
    """Around an `init` in a child. If that joins the same cluster, the references stay valid."""
    global _joined
    with _lock:
        _finish_calls()
        old, inheritance = _connection, parents.pending
        if old is not None:
            inheritance = Inheritance(old.this_process, references=old.shell.references)
        _joined = current.client = parents.pending = None
        stop_serving_children()
    try:
        yield
        assert _connection is not None
        if inheritance and inheritance.parent.site.cluster_id == _connection.shell.site.cluster_id:
            _borrow_inherited(inheritance.references)
            _connection.shell.wait_until_borrows_confirmed()
    finally:
        _close_parents_pipes()
        if old is not None:
            old.shell.close()


def _borrow_inherited(earlier_references: object) -> None:
    """Borrows the references of an earlier connection, and those that were unpickled with none."""
    assert _connection is not None
    shell = _connection.shell
    holders = [
        (holder, record)
        for holder, record in living_holders()
        if record.origin.address and record.origin.references in (None, earlier_references)
    ]
    shell.reactor.step(borrow_all, shell.references, holders)
    shell.reactor.step(_close_parents_pipes_once_borrowed, shell)


def _join_for_reference(sender: Parent) -> None:
    """The sender stands in for a parent that was not yet in this cluster when the child began."""
    inheritance = parents.find()
    if inheritance is not None and inheritance.parent.site.cluster_id == sender.site.cluster_id:
        parents.pending = inheritance
        with contextlib.suppress(RayError):
            join()
            return
    parents.pending = Inheritance(sender)
    join()


def _connect(inheritance: Inheritance) -> Client:
    parent, described = inheritance.parent, inheritance.job
    if described is None:
        from shoal._runtime.net.client import ask_local  # Slow to import.

        described = ask_local(parent.site, parent.address, DescribeJob())
    shell = _ChildShell(parent, described.job)
    options = InheritedOptions(
        environment=described.environment,
        priority=described.priority,
        depth=described.depth,
        membership=described.membership,
        priority_ceiling=described.priority_ceiling,
    )
    client = Client(shell, options)
    shell.endpoint.router.add(ProcessReporter(shell))
    serve_children(shell, client)
    try:
        shell.start()
        shell.tell(parent.address, ChildJoined())
        shell.tell(shell.agent, FollowMembers())
        shell.wait_for_nodes()
    except BaseException:
        parents.pending = inheritance  # So that the next call fails too, and starts no runtime.
        _disconnect()
        raise
    return client


def _disconnect() -> None:
    if _connection is not None:
        _connection.shell.close()
        stop_serving_children()


def _send_script_by_value() -> None:
    """A spawned child has the script under a name by which workers cannot import it."""
    script = sys.modules["__main__"]
    if script.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(script)


def _finish_calls() -> None:
    """Gives the actor calls that a child has made a short time to run, before it ends."""
    if _joined is None or _connection is None:
        return
    shell = _connection.shell
    by_actor = shell.owner.actor_connections.by_actor
    with contextlib.suppress(RayError):
        shell.reactor.wait_until(
            lambda: not any(each.pending_calls for each in list(by_actor.values())), _EXIT_TIMEOUT_S
        )
        shell.finish_sending(_EXIT_TIMEOUT_S)


def _close_parents_pipes_once_borrowed(shell: OwnerShell) -> None:
    if shell.references.has_unconfirmed and _parents_pipes:
        shell.loop.clock.after(_BORROW_CHECK_S, _close_parents_pipes_once_borrowed, shell)
    else:
        _close_parents_pipes()


def _close_parents_pipes() -> None:
    while _parents_pipes:
        with contextlib.suppress(OSError):
            os.close(_parents_pipes.pop())


# At a fork


def _before_fork() -> None:
    if (connection := _connection) is not None:
        connection.forks.before_fork()


def _after_fork_in_parent() -> None:
    if (connection := _connection) is not None:
        connection.forks.after_fork_in_parent()


def _after_fork_in_child() -> None:
    global _lock, _connection, _joined
    _lock = threading.RLock()
    connection, _connection, _joined = _connection, None, None
    current.client = None
    if connection is None:
        return
    shell = connection.shell
    if (pipe := connection.forks.after_fork_in_child()) is not None:
        _parents_pipes.append(pipe)
    if shell.reactor.failure is None:
        job = connection.service.describe_job()
        parents.pending = Inheritance(connection.this_process, job, shell.references)
    records.disconnect_out_of_band()
    shell.reactor.abandon(
        RaySystemError(
            "A generator or a future cannot be used in a forked child. Give it the references."
        )
    )


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
