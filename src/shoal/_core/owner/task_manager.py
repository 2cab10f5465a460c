"""The life of a task or an actor call at its owner: submission, results, retries and cancellation.

A task is *pending* from `submit` until it ends, when its results are settled. First it waits for
its inputs (`dependencies.py`). Then its route gets it to a worker (`leases.py` for a task,
`actor_connection.py` for an actor call). The worker's answer comes back here. An attempt that
fails, or never begins, sends the task to its route again.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice

from shoal._core.ids import make_task_id
from shoal._core.owner.dependencies import Dependencies
from shoal._core.owner.lineage import Lineage
from shoal._core.owner.objects import Objects
from shoal._core.owner.records import (
    ObjectRecord,
    PackedValue,
    Value,
    failure_in,
    failure_of,
    system_failure,
)
from shoal._core.owner.references import References
from shoal._core.owner.streams import Stream
from shoal._core.owner.task_events import TaskEventBuffer
from shoal._core.owner.tasks import Task, WorkerConnection, pending_task_of
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    ALL_ITEMS,
    BlobLocation,
    CancelProducer,
    CancelTask,
    FailureKind,
    InputLost,
    ItemsConsumed,
    ItemYielded,
    SerializedValue,
    StreamDropped,
    TaskDone,
    TaskNeedsColdWorker,
    TaskPreempted,
)
from shoal._core.protocol.public_ids import TaskID
from shoal.exceptions import ObjectRefStreamEndOfStreamError, TaskCancelledError

_MOST_RECORDED_AT_EXIT = 10_000
_END_OF_STREAM = failure_of(ObjectRefStreamEndOfStreamError("The generator has no such item."))


class TaskManager:
    """The pending tasks and actor calls of this process."""

    def __init__(
        self,
        pending: dict[int, Task],
        outbox: Outbox,
        references: References,
        objects: Objects,
        task_events: TaskEventBuffer,
        lineage: Lineage,
        on_item_repeated: Callable[[ObjectRecord], None],
        on_stream_ended: Callable[[Task], None],
    ) -> None:
        self.pending = pending  # By number.
        self._outbox = outbox
        self._references = references
        self._objects = objects
        self._task_events = task_events
        self._lineage = lineage
        self._on_item_repeated = on_item_repeated
        self._on_stream_ended = on_stream_ended
        self._dependencies = Dependencies(objects, self.fail)
        # Streams whose unread items count against their actor's limit, even after the call's end.
        self._limited_streams: dict[int, Stream] = {}

    def submit(self, task: Task) -> None:
        self.pending[task.number] = task
        if not self._task_events.has_timer and task.spec.is_recorded:
            self._task_events.start_timer()
        for record in task.returns:
            record.task = task
        if task.inputs is None:
            task.route.enqueue(task)
        else:
            self._dependencies.wait_for(task, [record for _, record in task.inputs])

    def submit_behind(self, task: Task, earlier: list[Task]) -> None:
        """Submits a task that is not to be sent until some others have ended."""
        self.pending[task.number] = task
        for record in task.returns:
            record.task = task
        self._dependencies.wait_behind(task, earlier)

    # What workers answer

    def on_task_done(self, peer: str, message: TaskDone) -> None:
        # Every task passes here, so this calls as few functions as it can.
        values: list[Value] = message.values  # type: ignore[assignment]
        are_plain = True
        error = b""
        for index, wire_value in enumerate(message.values):
            if type(wire_value) is SerializedValue:
                values[index] = self._references.receive_result(peer, wire_value)
                are_plain = False
                error = error or _error_in(wire_value)
        task = self.pending.get(message.task)
        connection = task.sent_to if task is not None else None
        if task is None or connection is None or connection.worker != peer:
            _mark_seen(values)
            return
        task.sent_to = None
        spec = task.spec
        began, took_s = message.began, message.took_s
        if not began:  # It was cancelled in the worker's queue.
            self._task_events.add_unanswered(task, error)
        elif spec.is_recorded:
            if error or task.attempts or task.parent is not None:
                self._task_events.annotate_next(task, error, message.retriable and task.may_retry)
            kind = spec.kind or spec.make_kind()
            self._task_events.add((task.number, kind, peer, began, took_s, task.route.actor_id))
        connection.busy_since = began + took_s or connection.busy_since
        connection.on_answered(task, took_s)
        if message.retriable and task.may_retry:
            _mark_seen(values)
            task.attempts += 1
            _send_again(task)
            return
        if not are_plain and task.stream is None:
            for record, value in zip(task.returns, values, strict=True):
                self._note_if_stored(task, record, value)
        self._end(task, values, connection.runs_on)

    def on_input_lost(self, peer: str, message: InputLost) -> None:
        task = self.pending.get(message.task)
        if task is None or task.worker != peer:
            return
        task.missing_inputs = 1  # So that it is not sent again just yet.
        _take_back(task, message.drops_later)
        if task.ended:
            return
        if task.cancelled:
            self.requeue(task)
            return
        recovered = [self._objects.recover(record, message.lost) for _, record in task.inputs or ()]
        self._dependencies.wait_for(task, recovered)

    def on_task_preempted(self, peer: str, message: TaskPreempted) -> None:
        task = self.pending.get(message.task)
        if task is not None and task.sent_to is not None and task.worker == peer:
            self.note_interruption(task.sent_to)
            self._task_events.add_preempted(task)
            _take_back(task, drops_later=False)
            self.requeue(task)

    def on_task_needs_cold_worker(self, peer: str, message: TaskNeedsColdWorker) -> None:
        task = self.pending.get(message.task)
        if task is None or task.worker != peer:
            return
        connection = task.sent_to
        assert connection is not None
        connection.on_handed_back(task, drops_later=False)
        task.spec = task.spec.starting_cold()
        if message.has_begun:
            self.retry_or_fail(task, lambda _: system_failure(message.error))
        else:
            self.requeue(task)

    # Generators

    def on_item_yielded(self, peer: str, message: ItemYielded) -> None:
        references = self._references
        wire_value = message.value
        value: Value
        if isinstance(wire_value, SerializedValue):
            value = references.receive_result(peer, wire_value)
        else:
            value = wire_value
        task = self.pending.get(message.task)
        if task is None or task.stream is None or task.sent_to is None:
            return
        stream = task.stream
        stream.position = (peer, message.index + 1)
        # The record with index 0 marks the end of the stream, so items count from 1.
        item = ObjectRecord(references.origin, task.number, message.index + 1, value)
        item.made_on = task.sent_to.runs_on
        if message.index < stream.received:
            self._on_item_repeated(item)  # A retry yields the earlier items again.
        elif message.index == stream.received:
            self._add_item(task, stream, item)
        if message.index == 0:
            self._on_first_item(task, stream)

    def peek(self, stream: Stream, end: ObjectRecord, count: int) -> list[ObjectRecord]:
        """The records of a stream's next items, which need not have been made yet.

        `end` is the record that marks the stream's end. An item that is never made is an error.
        """
        records = list(islice(stream.items, count))
        first_missing = stream.received + 1
        for index in range(first_missing, first_missing + count - len(records)):
            record = stream.peeked.get(index)
            if record is None:
                record = ObjectRecord(end.origin, end.number, index, stream.past_end)
                record.task = None if stream.ended else self.pending[end.number]
                stream.peeked[index] = record
            records.append(record)
        return records

    def report_taken(self, number: int) -> None:
        """Tells a generator's worker how many items have been taken, so that it may make more."""
        task = self.pending.get(number)
        if task is not None and task.stream is not None and task.sent_to is not None:
            stream, worker = task.stream, task.sent_to.worker
        elif number in self._limited_streams:
            stream = self._limited_streams[number]
            worker, _ = stream.position
        else:
            return
        count = ALL_ITEMS if stream.dropped else stream.taken
        self._outbox[worker].append(ItemsConsumed(number, count))

    def on_stream_dropped(self, peer: str, message: StreamDropped) -> None:
        task = self.pending.get(message.task)
        stream = task.stream if task is not None else self._limited_streams.get(message.task)
        if stream is not None:
            stream.dropped = True
            stream.items.clear()
            self.report_taken(message.task)
            self._limited_streams.pop(message.task, None)

    # Cancellation

    def cancel(self, record: ObjectRecord, force: bool, recursive: bool) -> None:
        """Cancels the task that makes an object, or asks the object's owner to."""
        if record.origin is not self._references.origin:
            message = CancelProducer(record.object_id, force, recursive)
            self._outbox[record.origin.address].append(message)
        elif (task := pending_task_of(record)) is not None:
            self._cancel(task, force, recursive)

    def on_cancel_producer(self, peer: str, message: CancelProducer) -> None:
        record = self._references.find_own(message.object_id)
        if record is not None:
            self.cancel(record, message.force, message.recursive)

    def cancel_children(self, parent: object) -> None:
        children = [task for task in self.pending.values() if task.parent is parent]
        for task in children:
            self._cancel(task, force=False, recursive=True)

    # Attempts that get no answer

    def note_interruption(self, connection: WorkerConnection) -> None:
        """Call this before taking a worker's running tasks from it, so that they get a duration."""
        self._task_events.note_interruption(connection)

    def requeue_preempted(self, task: Task) -> None:
        self._task_events.add_preempted(task)
        self.requeue(task)

    def retry_or_fail(self, task: Task, error: Callable[[Task], PackedValue]) -> None:
        """For an attempt that began and will never answer."""
        if task.may_retry:
            self._task_events.add_unanswered(task, _error_in(error(task)), is_retried=True)
            task.sent_to = None
            task.attempts += 1
            _send_again(task)
        else:
            self.fail(task, self._cancellation(task) if task.cancelled else error(task))

    def requeue(self, task: Task) -> None:
        """For an attempt that never began or was preempted, which costs no retry."""
        task.sent_to = None
        if task.cancelled:
            self.fail(task, self._cancellation(task))
        else:
            _send_again(task)

    def fail(self, task: Task, failure: PackedValue, is_intended: bool = False) -> None:
        """Ends a task with an error. If it asked for that, the history lists it as finished."""
        if not task.ended:
            self._task_events.add_unanswered(task, b"" if is_intended else _error_in(failure))
            task.sent_to = None
            self._end(task, [failure] * len(task.returns), made_on="")
            task.route.withdraw(task)

    def close_history(self) -> None:
        """Records the tasks that end with this process. Actors finish the calls that they have."""
        tasks = [task for task in self.pending.values() if not task.route.actor_id]
        if tasks:
            text = "The process that submitted it ended first."
            error = _error_in(failure_of(TaskCancelledError(error_message=text)))
            for task in tasks[:_MOST_RECORDED_AT_EXIT]:
                self._task_events.add_unanswered(task, error)
        self._task_events.close(cancelled=tasks[_MOST_RECORDED_AT_EXIT:])

    def close(self, failure: PackedValue) -> None:
        while self.pending:
            task = next(reversed(self.pending.values()))
            self._end(task, [failure] * len(task.returns), made_on="")

    def check(self) -> None:
        for number, task in self.pending.items():
            assert task.number == number and not task.ended
            assert all(record.value is None for record in task.returns)
            assert not (task.missing_inputs and task.sent_to), "sent before its inputs were ready"

    def _note_if_stored(self, task: Task, record: ObjectRecord, value: Value) -> None:
        if isinstance(value, PackedValue) and isinstance(value.data, BlobLocation):
            self._lineage.add(task, record)

    def _on_first_item(self, task: Task, stream: Stream) -> None:
        options = task.spec.call_options
        if options is not None and options.actor_backpressure and not stream.dropped:
            self._limited_streams[task.number] = stream
        if stream.taken or stream.dropped:
            self.report_taken(task.number)  # This is a retry, whose worker does not know that.

    def _add_item(self, task: Task, stream: Stream, item: ObjectRecord) -> None:
        """If the program has a record for the item already, that one gets the value."""
        value = item.value
        assert value is not None
        if stream.peeked and (peeked := stream.peeked.pop(item.index, None)):
            peeked.value = value  # Before anyone can take it from the stream.
            peeked.made_on = item.made_on
            item = peeked
        if type(value) is not bytes:
            self._note_if_stored(task, item, value)
        stream.add(item)
        self._objects.settle(item, value)

    def _cancel(self, task: Task, force: bool, recursive: bool) -> None:
        task.cancelled = True
        task.cancels_children |= recursive
        if task.deposit is not None:  # The agent may have started it.
            task.deposit.reclaim_then(partial(self._cancel, task, force, recursive))
        elif task.sent_to is None:
            inputs = dict.fromkeys(record for _, record in task.inputs or ())
            self.fail(task, self._cancellation(task))
            for record in inputs:
                self._dependencies.note_cancelled_waiter(record)
        else:
            self._outbox[task.sent_to.worker].append(CancelTask(task.number, recursive))
            task.sent_to.interrupt(task, force)

    def _cancellation(self, task: Task) -> PackedValue:
        task_id = TaskID(make_task_id(task.number, self._references.origin.process_id))
        return failure_of(TaskCancelledError(task_id, f"It was a call of {task.spec.name}."))

    def _end(self, task: Task, values: list[Value], made_on: str) -> None:
        del self.pending[task.number]
        task.ended = True
        task.arguments = b""
        task.inputs = None
        task.keeps_alive = None
        if task.stream is not None:
            values = [self._end_stream(task, task.stream, values[0], has_run=bool(made_on))]
        index = 0  # Counted by hand, which is faster than `enumerate` or `zip` for one result.
        for record in task.returns:
            record.made_on = made_on
            self._objects.settle(record, values[index])
            index += 1

    def _end_stream(self, task: Task, stream: Stream, last: Value, has_run: bool) -> Value:
        """Returns the value for the record that marks the stream's end."""
        failure = failure_in(last)
        if failure:  # The reader gets the error as a last item.
            origin = self._references.origin
            item = ObjectRecord(origin, task.number, stream.received + 1, last)
            self._add_item(task, stream, item)
        if stream.pack is not None and has_run and failure is not FailureKind.SYSTEM:
            last = stream.pack(list(stream.items))
        task.returns[0].value = last  # Before anyone can see that the stream has ended.
        was_cut_short = failure is FailureKind.SYSTEM or not has_run
        stream.past_end = last if was_cut_short else _END_OF_STREAM
        stream.end()
        for record in stream.peeked.values():
            self._objects.settle(record, stream.past_end)
        self._on_stream_ended(task)
        return last


def _take_back(task: Task, drops_later: bool) -> None:
    connection, task.sent_to = task.sent_to, None
    assert connection is not None
    connection.on_handed_back(task, drops_later)


def _send_again(task: Task) -> None:
    if task.stream is not None and task.stream.pack is not None:  # Nobody has seen its items.
        task.stream = Stream(task.stream.pack)
    task.route.enqueue(task)


def _error_in(value: PackedValue | SerializedValue) -> bytes:
    return value.data if value.failure and isinstance(value.data, bytes) else b""


def _mark_seen(values: list[Value]) -> None:
    for value in values:
        if isinstance(value, PackedValue):
            value.mark_seen()
