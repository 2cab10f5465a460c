"""The attempts that are kept after their batch has been dropped, and across a restart.

Those are the attempts that did not succeed, and the retries that followed them. When there are too
many, the function that has the most loses its oldest. Within a function, so does whichever job and
class of error has the most. So no storm of failures pushes out a failure of another kind.
"""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from shoal._core.control.records import Records
from shoal._core.ids import ActorId, ProcessId, job_of
from shoal._core.protocol.messages import KeptAttempt, TaskEventBatch, TaskKind, TaskOutcome
from shoal._support.redaction import redact_environment, redact_error

K = TypeVar("K")

MOST_KEPT = 10_000
MOST_PER_FUNCTION = 1000


class _Cause(NamedTuple):
    """What makes two failures of one function alike."""

    job_id: str
    outcome: TaskOutcome
    exception: str


class FailureStore:
    """Keeps failures within bounds. They are trimmed and written only when `save` is called."""

    def __init__(self, records: Records, first_serial: int) -> None:
        self._records = records
        self._serials = itertools.count(first_serial)
        self._attempts: dict[int, KeptAttempt] = {}  # By serial number, in order.
        self._by_function: dict[str, dict[_Cause, deque[int]]] = {}  # The latest to fail is last.
        self._unsaved: dict[int, None] = {}
        restored = records.restore("task failure", KeptAttempt).values()
        for attempt in sorted(restored, key=lambda each: each.serial):
            self._index(attempt)

    def add_from(self, owner: ProcessId, encoded: bytes, batch_serial: int) -> list[KeptAttempt]:
        """Returns those that it has taken from the batch."""
        added = []
        batch = msgspec.msgpack.decode(encoded, type=TaskEventBatch)
        for detail in batch.details:
            if detail.outcome is TaskOutcome.FINISHED and not detail.attempt:
                continue
            position, error = detail.position, detail.error_summary
            attempt = KeptAttempt(
                serial=next(self._serials),
                batch=batch_serial,
                owner=owner,
                number=batch.numbers[position],
                kind=batch.all_kinds[batch.kinds[position]],
                actor_id=ActorId(batch.all_actors[batch.actors[position]]),
                worker=batch.all_workers[batch.workers[position]],
                began=batch.began[position],
                took_s=batch.took_s[position],
                is_estimate=detail.is_estimate,
                outcome=detail.outcome,
                attempt=detail.attempt,
                parent=detail.parent,
                error=batch.error_summaries[error] if error >= 0 else None,
            )
            self._index(attempt)
            self._unsaved[attempt.serial] = None
            added.append(attempt)
        return added

    def before(self, batch_serial: int) -> Iterator[KeptAttempt]:
        """Those that came in earlier batches than this one, the oldest first."""
        return itertools.takewhile(lambda each: each.batch < batch_serial, self._attempts.values())

    def save(self) -> None:
        """Drops those that are too many, and saves the new ones that are left."""
        if not self._unsaved:
            return
        self._trim()
        for serial in self._unsaved:
            self._records.save("task failure", str(serial), _redacted(self._attempts[serial]))
        self._unsaved.clear()

    def check(self) -> None:
        indexed = [
            serial
            for causes in self._by_function.values()
            for serials in causes.values()
            for serial in serials
        ]
        assert sorted(indexed) == list(self._attempts)
        assert len(self._attempts) - len(self._unsaved) <= MOST_KEPT

    def _index(self, attempt: KeptAttempt) -> None:
        self._attempts[attempt.serial] = attempt
        function = _function_of(attempt.kind)
        causes = self._by_function[function] = self._by_function.pop(function, {})
        exception = attempt.error.exception if attempt.error else ""
        cause = _Cause(job_of(attempt.owner), attempt.outcome, exception)
        serials = causes[cause] = causes.pop(cause) if cause in causes else deque()
        serials.append(attempt.serial)

    def _trim(self) -> None:
        sizes = {name: sum(map(len, causes.values())) for name, causes in self._by_function.items()}
        allowed = {name: min(size, MOST_PER_FUNCTION) for name, size in sizes.items()}
        cuts = _cuts_from_the_largest(allowed, sum(allowed.values()) - MOST_KEPT)
        for function, size in sizes.items():
            if excess := size - allowed[function] + cuts[function]:
                self._drop(function, excess)

    def _drop(self, function: str, excess: int) -> None:
        causes = self._by_function[function]
        sizes = {cause: len(serials) for cause, serials in causes.items()}
        for cause, count in _cuts_from_the_largest(sizes, excess).items():
            for _ in range(count):
                serial = causes[cause].popleft()
                del self._attempts[serial]
                if serial in self._unsaved:
                    del self._unsaved[serial]
                else:
                    self._records.erase("task failure", str(serial))
            if not causes[cause]:
                del causes[cause]
        if not causes:
            del self._by_function[function]


def _function_of(kind: TaskKind) -> str:
    """A task's `name` option is ignored, since a program may give each task its own."""
    return kind.function if kind.request else kind.name


def _cuts_from_the_largest(sizes: Mapping[K, int], excess: int) -> Counter[K]:
    """How many each must give up, for `excess` in all. Of equals, the first gives up first."""
    cuts: Counter[K] = Counter()
    if excess > 0:
        heap = [(-size, order, key) for order, (key, size) in enumerate(sizes.items())]
        heapq.heapify(heap)
        for _ in range(excess):
            negated_size, order, key = heap[0]
            heapq.heapreplace(heap, (negated_size + 1, order, key))
            cuts[key] += 1
    return cuts


def _redacted(attempt: KeptAttempt) -> KeptAttempt:
    """Without the secrets of its runtime environment, which no list shows."""
    request, error = attempt.kind.request, attempt.error
    if request is None or not request.environment:
        return attempt
    if error is not None:
        text = redact_error(error.text, request.environment)
        headline = redact_error(error.headline, request.environment)
        error = replace(error, text=text, headline=headline)
    request = replace(request, environment=redact_environment(request.environment))
    return replace(attempt, kind=replace(attempt.kind, request=request), error=error)
