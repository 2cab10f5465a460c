"""The observer that `--advise` gives to the client. It passes each event to what measures it."""

from collections.abc import Callable

from shoal._core.owner.records import ObjectRecord
from shoal._core.owner.tasks import Task
from shoal._runtime.client.observer import ClientState
from shoal._runtime.serialization.layout import Pickled
from shoal._tools.advice.run.calls import Submissions, finished_calls
from shoal._tools.advice.run.payloads import Definitions, RepeatedArguments
from shoal._tools.advice.run.waits import LargeGets, WaitTimer


class Advisor:
    """Implements `Observer`, which says when each method is called."""

    _state: ClientState  # Set by `on_connect`, which comes before any event that needs it.

    def __init__(self) -> None:
        self._definitions = Definitions()
        self._arguments = RepeatedArguments()
        self._submissions = Submissions()
        self._waits = WaitTimer()
        self._large_gets = LargeGets()
        self.on_attempt_ended = finished_calls.note  # Not a method, to save every task a call.

    def on_connect(self, state: ClientState) -> None:
        self._state = state
        self._waits.start_over()
        finished_calls.start_over()

    def on_decorate(self, target: object, took_s: float) -> None:
        self._definitions.note_defined(target, took_s)

    def on_register(self, target: object, size: int, took_s: float) -> None:
        self._definitions.note_pickled(target, size, took_s)

    def on_large_arguments(self, name: str, arguments: Pickled) -> None:
        self._arguments.note(name, arguments)

    def on_submit(self, task: Task) -> None:
        self._submissions.note(self._state, task)

    def on_wait(self, task: Task) -> Callable[[], None] | None:
        return self._waits.begin(self._state, task)

    def on_get_many(self, records: list[ObjectRecord]) -> None:
        self._large_gets.note(self._state, records)
