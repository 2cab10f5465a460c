"""`await ref` and `ref.future()`."""

import asyncio
import concurrent.futures
import gc
import os
import weakref

import pytest
from stock import Gate, echo
from support import PATIENCE_S, eventually

import shoal as ray

pytestmark = pytest.mark.usefixtures("runtime")
every_cpu = ray.remote(num_cpus=2)


@ray.remote
def stream(gate=None):
    yield ray.get(gate.wait.remote()) if gate else 1


async def awaited(awaitable):
    return await awaitable()


async def first_item():
    return await (await anext(stream.remote()))


WAYS = {
    "await": lambda: asyncio.run(awaited(lambda: echo.remote(1))),
    "gather": lambda: asyncio.run(awaited(lambda: asyncio.gather(echo.remote(1))))[0],
    "as_future": lambda: asyncio.run(awaited(lambda: echo.remote(1).as_future())),
    "wrap_future": lambda: asyncio.run(
        awaited(lambda: asyncio.wrap_future(echo.remote(1).future()))
    ),
    "generator": lambda: asyncio.run(first_item()),
    "result": lambda: echo.remote(1).future().result(),
    "exception": lambda: echo.remote(1).future().exception() or 1,
    "wait": lambda: concurrent.futures.wait([echo.remote(1).future()]).done.pop().result(),
    "as_completed": lambda: next(
        concurrent.futures.as_completed([echo.remote(1).future()])
    ).result(),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_task_lends_its_cpus_while_it_waits_and_takes_them_back(way):
    @every_cpu
    def parent():
        value = WAYS[way]()
        eventually(lambda: "CPU" not in ray.available_resources())
        return value

    assert ray.get(parent.remote(), timeout=PATIENCE_S) == 1


def test_a_task_that_only_holds_a_future_keeps_its_cpus():
    @every_cpu
    def parent():
        future = echo.remote(1).future()
        eventually(lambda: ray.explain(future.object_ref).reason == "busy")
        return future.done(), ray.available_resources().get("CPU")

    assert ray.get(parent.remote(), timeout=PATIENCE_S) == (False, None)


@pytest.mark.parametrize("kind", ["reference", "as_future", "generator"])
def test_a_wait_that_is_given_up_leaves_nothing_behind(kind):
    gate = Gate.remote()
    ref, items = gate.wait.remote(), stream.remote(gate)
    begin = {"reference": lambda: ref, "as_future": ref.as_future, "generator": items.__anext__}

    async def give_up():
        waiter = asyncio.ensure_future(begin[kind]())
        await asyncio.sleep(0)
        waiter.cancel()
        await asyncio.wait([waiter])
        return weakref.ref(asyncio.get_running_loop())

    loop = asyncio.run(give_up())
    gc.collect()
    assert loop() is None
    gate.open.remote()
    assert ray.get([ref, next(items)]) == ["through", "through"]


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


@ray.remote
def unreadable(*_):
    return Unreadable()


def test_waiting_until_an_object_is_ready_does_not_read_it():
    gate = Gate.remote()
    ref = unreadable.remote(gate.wait.remote())
    calls = []
    cancel = ref._on_ready(lambda error: calls.append("cancelled"))
    ref._on_ready(calls.append)
    cancel()

    async def open_and_wait():
        waiting = asyncio.ensure_future(ref._ready())
        await asyncio.sleep(0)
        assert not waiting.done() and calls == []
        gate.open.remote()
        return await waiting

    assert asyncio.run(open_and_wait()) is ref
    ref._on_ready(calls.append)
    eventually(lambda: calls == [None, None])


def test_a_loop_that_has_awaited_and_is_now_blocked_holds_up_no_result():
    gate = Gate.remote()

    async def block_the_loop():
        waiting = asyncio.ensure_future(gate.wait.remote())
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        future = echo.remote(echo.remote(1)).future()
        eventually(future.done)
        gate.open.remote()
        await waiting

    asyncio.run(block_the_loop())


def test_loops_in_several_threads_and_a_blocking_get_share_the_sockets():
    async def add_up():
        return sum([await echo.remote(number) for number in range(200)])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        sums = [pool.submit(asyncio.run, add_up()) for _ in range(3)]
        assert sum(ray.get(echo.remote(number)) for number in range(200)) == 19900
        assert [future.result(PATIENCE_S) for future in sums] == [19900] * 3


def test_loops_that_have_ended_leave_no_descriptor_open():
    def count_pollers():
        links = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
        return sum("eventpoll" in link for link in links)

    before = count_pollers()
    for _ in range(5):
        assert WAYS["await"]() == 1
    gc.collect()
    assert count_pollers() <= before
