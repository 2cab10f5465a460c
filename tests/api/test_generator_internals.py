"""What Ray's libraries use of generators: peeking, statistics, groups, and an actor's limit."""

import asyncio

import numpy as np
import pytest
from stock import Gate, echo, tally, visits
from support import eventually

import shoal as ray
from shoal.exceptions import ObjectRefStreamEndOfStreamError

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
def gated(gate, items, error=None):
    ray.get(gate.wait.remote())
    yield from items
    if error:
        raise error


@pytest.fixture
def gate():
    return Gate.remote()


def test_a_reference_to_an_item_exists_before_the_item(gate):
    stream = gated.remote(gate, [1, np.arange(100_000), 3])
    first, second = stream._get_next_ref_n(2)
    dependent = echo.remote(second)
    assert stream._get_next_ref_n(1) == [first]
    with pytest.raises(ValueError, match="cannot be consumed yet"):
        stream._consume_next_ref_n(1)
    gate.open.remote()
    assert ray.get(dependent)[-1] == 99_999
    assert next(stream) == first
    stream._consume_next_ref_n(1)
    ray.get(stream._generator_ref)
    assert not stream._stream_exhausted()
    assert ray.get(stream._next_sync(timeout_s=-1)) == 3
    assert stream._stream_exhausted()


def test_a_peeked_item_arrives_although_its_generator_was_dropped(gate):
    [item] = gated.remote(gate, ["kept"])._get_next_ref_n(1)
    gate.open.remote()
    assert ray.get(item) == "kept"


def test_items_past_the_end_are_errors(gate):
    stream = gated.remote(gate, [1], KeyError("last"))
    good, failed, never = stream._get_next_ref_n(3)
    gate.open.remote()
    assert ray.get(good) == 1
    with pytest.raises(KeyError):
        ray.get(failed)
    for ref in never, stream._get_next_ref_n(4)[-1]:
        with pytest.raises(ObjectRefStreamEndOfStreamError):
            ray.get(ref)
    stream._consume_next_ref_n(3)
    assert stream.is_finished()


def test_cancelling_a_peeked_item_fails_all_that_were_not_made(gate):
    refs = gated.remote(gate, [1, 2])._get_next_ref_n(3)
    ray.cancel(refs[0])
    for ref in refs:
        with pytest.raises(ray.exceptions.TaskCancelledError):
            ray.get(ref)


def timed():
    stats = yield np.zeros(100_000)
    yield from [stats.object_creation_dur_s, "a list takes no statistics"]


def logged(log, count):
    for number in range(count):
        tally(log)
        yield number


class Threaded:
    def timed(self):
        yield from timed()

    def logged(self, log, count):
        yield from logged(log, count)

    @ray.method(_num_objects_per_yield=2)
    def pairs(self):
        yield "a", 1
        yield ["b", 2]
        yield "alone"


class Async(Threaded):
    async def timed_async(self):
        stats = yield 0
        yield stats.object_creation_dur_s

    async def logged(self, log, count):
        for number in logged(log, count):
            await asyncio.sleep(0)
            yield number


@pytest.fixture(params=[Threaded, Async])
def limited(request):
    options = {"max_concurrency": 4, "_actor_generator_backpressure_num_objects": 3}
    return ray.remote(request.param).options(**options).remote()


def test_a_yield_gives_the_time_that_storing_its_item_took():
    actor = ray.remote(Async).remote()
    for stream in ray.remote(timed).remote(), actor.timed.remote(), actor.timed_async.remote():
        assert ray.get(list(stream))[1] > 0


def test_one_yield_can_make_several_items(limited):
    *items, last = limited.pairs.remote()
    assert ray.get(items) == ["a", 1, "b", 2]
    with pytest.raises(ValueError, match="must yield tuples or lists of 2"):
        ray.get(last)


def test_only_a_generator_can_make_several_items_per_yield():
    with pytest.raises(ValueError, match="needs a streaming generator"):
        echo.options(_num_objects_per_yield=2).remote(1)


def test_an_actor_limits_the_unread_items_of_all_its_generators(limited, tmp_path):
    log = tmp_path / "log"
    ended = limited.logged.remote(log, 2)
    ray.get(ended.completed())
    streams = [limited.logged.remote(log, 5) for _ in range(2)]
    eventually(lambda: visits(log) == 3)
    ray.get(limited.__ray_ready__.remote())
    assert visits(log) == 3
    next(ended)
    eventually(lambda: visits(log) == 4)
    del ended
    eventually(lambda: visits(log) == 5)
    read = 0
    while streams:
        [stream], others = ray.wait(streams)
        if next(stream, None) is None:
            streams = others
        else:
            read += 1
        assert visits(log) <= 2 + read + 3
    assert read == 10


def test_a_dead_reader_gives_back_its_share_of_the_limit(limited, tmp_path):
    @ray.remote
    class Reader:
        def hoard(self, actor, log):
            self.stream = actor.logged.remote(log, 3)

    log = tmp_path / "log"
    reader = Reader.remote()
    reader.hoard.remote(limited, log)
    eventually(lambda: visits(log) == 3)
    stream = limited.logged.remote(log, 2)
    ray.kill(reader)
    assert ray.get(list(stream)) == [0, 1]


def test_a_retry_does_not_queue_behind_a_generator_that_waits_for_its_reader():
    @ray.remote(num_cpus=0)
    class Flaky:
        has_failed = False

        @ray.method(retry_exceptions=True, max_task_retries=1)
        def prepare(self, gate):
            ray.get(gate[0].wait.remote())
            if not self.has_failed:
                self.has_failed = True
                raise OSError
            return "ready"

        @ray.method(_generator_backpressure_num_objects=1)
        def count(self):
            yield from range(3)

    flaky, gate = Flaky.remote(), Gate.remote()
    ready, stream = flaky.prepare.remote([gate]), flaky.count.remote()
    gate.open.remote()
    assert ray.get(ready, timeout=30) == "ready"
    assert ray.get(list(stream)) == [0, 1, 2]
