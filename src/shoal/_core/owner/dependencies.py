"""Holds a task back until its inputs have values, and fails it if one of them has failed."""

from collections.abc import Callable
from functools import partial

from shoal._core.owner.objects import Objects, WhenSettled
from shoal._core.owner.records import ObjectRecord, PackedValue
from shoal._core.owner.tasks import Task
from shoal._core.protocol.messages import FailureKind
from shoal._core.protocol.wrapped_errors import as_argument_error


class Dependencies:
    """The waits of this process's tasks for their inputs."""

    def __init__(self, objects: Objects, fail: Callable[[Task, PackedValue], None]) -> None:
        self._objects = objects
        self._fail = fail
        self._cancelled_waiters: dict[ObjectRecord, int] = {}  # How many each record has.

    def wait_for(self, task: Task, records: list[ObjectRecord]) -> None:
        """Gives the task to its route once all these records are settled."""
        task.missing_inputs = len(records)
        waiter = partial(self._on_input, task)
        for record in records:
            self._objects.when_settled(record, waiter)

    def wait_behind(self, task: Task, earlier: list[Task]) -> None:
        """Waits for the task's inputs, and for other tasks to end in whatever way."""
        inputs = [record for _, record in task.inputs or ()]
        task.missing_inputs = len(earlier) + len(inputs)
        for each in earlier:
            self._objects.when_settled(each.returns[-1], partial(self._on_earlier_task, task))
        for record in inputs:
            self._objects.when_settled(record, partial(self._on_input, task))

    def note_cancelled_waiter(self, record: ObjectRecord) -> None:
        """Drops cancelled tasks from a record's waiters, once they are half of them.

        Dropping each at once would take quadratic time, and never doing so would leak them.
        """
        if not record.waiters:
            return
        count = self._cancelled_waiters.pop(record, 0) + 1
        if 2 * count < len(record.waiters):
            self._cancelled_waiters[record] = count
        else:
            record.waiters = [each for each in record.waiters if not self._is_of_ended_task(each)]

    def _on_input(self, task: Task, record: ObjectRecord) -> None:
        if task.ended:
            self._cancelled_waiters.pop(record, None)
            return
        value = record.value
        if isinstance(value, PackedValue) and value.failure:
            value.mark_seen()
            if value.failure is FailureKind.SYSTEM and isinstance(value.data, bytes):
                value = PackedValue(
                    as_argument_error(value.data, task.spec.name), [], FailureKind.USER
                )
            self._fail(task, value)
            return
        task.missing_inputs -= 1
        if not task.missing_inputs:
            task.route.enqueue(task)

    def _on_earlier_task(self, task: Task, record: ObjectRecord) -> None:
        task.missing_inputs -= 1
        if not (task.missing_inputs or task.ended):
            task.route.enqueue(task)

    def _is_of_ended_task(self, waiter: WhenSettled) -> bool:
        if not isinstance(waiter, partial) or waiter.func != self._on_input:
            return False
        task: Task = waiter.args[0]
        return task.ended
