"""`util.queue.Queue`."""

import asyncio
import queue

import pytest

import shoal
from shoal.util.queue import Empty, Full, Queue

pytestmark = pytest.mark.usefixtures("runtime")


def test_order_size_and_limits():
    shared = Queue(maxsize=2)
    assert shared.empty() and not shared.full()
    for get in (shared.get_nowait, lambda: shared.get(timeout=0), lambda: shared.get(timeout=0.01)):
        with pytest.raises(queue.Empty):
            get()
    shared.put(None)
    shared.put(shoal.put("value"), timeout=0)
    assert shared.full() and len(shared) == shared.qsize() == shared.size() == 2
    for put in (shared.put_nowait, lambda item: shared.put(item, timeout=0.01)):
        with pytest.raises(queue.Full):
            put("lost")
    assert [shared.get(timeout=0), shared.get(), shared.size()] == [None, "value", 0]


def test_a_batch_is_all_or_nothing():
    shared = Queue(3)
    shared.put_nowait_batch(n for n in (1, 2))
    with pytest.raises(Full):
        shared.put_nowait_batch([3, 4])
    with pytest.raises(Empty):
        shared.get_nowait_batch(3)
    assert shared.get_nowait_batch(0) == [] and shared.get_nowait_batch(2) == [1, 2]


def test_more_producers_and_consumers_than_cpus():
    shared = Queue(1)
    produce = shoal.remote(lambda start: [shared.put(n) for n in range(start, start + 30)])
    consume = shoal.remote(lambda: [shared.get() for _ in range(20)])
    consumers = [consume.remote() for _ in range(3)]
    shoal.get([produce.remote(0), produce.remote(30)])
    assert sorted(n for taken in shoal.get(consumers) for n in taken) == list(range(60))


def test_many_waiting_getters_are_served_in_order():
    async def main(shared):
        getters = [asyncio.create_task(shared.get_async()) for _ in range(1500)]
        await asyncio.sleep(0)
        for n in range(1500):
            await shared.put_async(n)
        return await asyncio.gather(*getters)

    assert asyncio.run(main(Queue())) == list(range(1500))


@pytest.mark.parametrize("answered", [False, True])
def test_an_abandoned_get_loses_no_item(answered):
    async def main(shared):
        getter = asyncio.create_task(shared.get_async())
        await asyncio.sleep(0)
        if answered:
            shared.put("item")
        getter.cancel()
        await asyncio.wait([getter])
        if not answered:
            shared.put("item")
        return await shared.get_async(timeout=30)

    assert asyncio.run(main(Queue())) == "item"


def test_options_and_shutdown():
    shared = Queue(actor_options={"name": "work"})
    assert shoal.get_actor("work") == shared.actor
    shared.shutdown()
    shared.shutdown(force=True)
    assert shared.actor is None and shoal.util.list_named_actors() == []
    with pytest.raises(ValueError, match="shut down"):
        shared.get()


def test_bad_arguments_are_refused():
    shared = Queue()
    for mistake, words in [
        (lambda: shared.get(timeout=-1), "non-negative"),
        (lambda: shared.put(1, timeout=float("nan")), "non-negative"),
        (lambda: shared.put_nowait_batch(1), "Iterable"),
        (lambda: shared.get_nowait_batch(1.0), "int"),
        (lambda: shared.get_nowait_batch(-1), "nonnegative"),
        (lambda: Queue("3"), "integer"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            mistake()


def test_its_actor_has_rays_methods_which_tune_calls():
    shared = Queue(2)
    actor = shared.actor
    waiting = actor.get.remote()
    shared.put("first")
    assert shoal.get(waiting) == "first"
    shoal.get([actor.put.remote(None), actor.put_nowait.remote("last")])
    assert shoal.get([actor.full.remote(), actor.empty.remote()]) == [True, False]
    for refused in actor.put.remote(1, timeout=0.01), actor.put_nowait_batch.remote([1]):
        with pytest.raises(Full):
            shoal.get(refused)
    assert shoal.get(actor.get_nowait.remote()) is None
    assert shoal.get(actor.get_nowait_batch.remote(1)) == ["last"]
    for refused in actor.get.remote(0.01), actor.get_nowait_batch.remote(1):
        with pytest.raises(Empty):
            shoal.get(refused)
