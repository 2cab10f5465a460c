"""How a simulated driver reads a generator."""

from shoal._core.owner.records import ObjectRecord
from shoal._core.protocol.messages import StreamDropped
from shoal.sim.processes.owner import UserCode
from shoal.sim.programs.driver import Driver, ExpectedResult


class StreamReader:
    """The caller's end of a generator."""

    def __init__(self, driver: Driver, whole: ExpectedResult) -> None:
        self.whole = whole  # For the object that marks the end.
        self._driver = driver
        self._work = driver.work_of(whole)
        assert whole.stream is not None
        self._stream = whole.stream

    def peek(self, count: int) -> list[ExpectedResult]:
        records = self._driver.owner.tasks.peek(self._stream, self.whole.record, count)
        return list(map(self._expected_of, records))

    def drop(self) -> None:
        self._work.items_taken = self._work.script.items
        driver = self._driver
        driver.owner.tasks.on_stream_dropped(driver.address, StreamDropped(self._work.number))

    def read_all(self) -> UserCode:
        """Returns an `ExpectedResult` for each item. After a failure, the last is its error."""
        stream, work = self._stream, self._work
        items = []
        while stream.items or not stream.ended:
            yield stream.has_news
            while stream.items:
                stream.taken += 1
                work.items_taken += 1
                items.append(self._expected_of(stream.items.popleft()))
                assert items[-1].record.index == len(items), "items are out of order"
                self._driver.owner.tasks.report_taken(work.number)
        if (yield from self._driver.verify(self.whole)):
            assert len(items) == work.script.items, "a generator came up short"
        return items

    def _expected_of(self, item: ObjectRecord) -> ExpectedResult:
        return self.whole._replace(
            record=item, answer=self.whole.answer + item.index - 1, stream=None
        )
