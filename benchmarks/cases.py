"""The headline workloads. Each takes the engine's module, and checks its answers."""

import os
import subprocess
import sys
import time

from harness import case, expect, now, rate


def echo(x):
    return x


def add(a, b):
    return a + b


class Echo:
    def echo(self, x):
        return x


class AsyncEcho:
    async def echo(self, x):
        return x


def round_trips(ray, submit):
    def step():
        for i in range(100):
            expect(ray.get(submit(i)), i)

    return rate(step, 100)


def burst(ray, submit, n=5000):
    return rate(lambda: expect(ray.get([submit(i) for i in range(n)]), list(range(n))), n)


@case("start", "s", 16, lower=True)
def cold_start(engine):
    """A whole process: import, init, one task, exit."""
    program = (
        f"import {engine} as ray; ray.init(num_cpus=2, include_dashboard=False);"
        "assert ray.get(ray.remote(lambda: 7).remote()) == 7"
    )
    start = now()
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    return now() - start


@case("idle", "MiB", 8, lower=True)
def idle_memory(ray):
    """Proportional set size of the driver and everything it started."""
    import psutil

    f = ray.remote(echo)
    ray.get([f.remote(i) for i in range(100)])
    time.sleep(2)
    me = psutil.Process()
    processes = [me, *me.children(recursive=True)]
    live = [p for p in processes if p.status() != psutil.STATUS_ZOMBIE]
    if len(live) < 3:
        raise AssertionError("the engine's processes are not descendants of the driver")
    return sum(p.memory_full_info().pss for p in live) / 2**20


@case("local", "/s", 17)
def task_rtt(ray):
    expect(ray.get(ray.remote(lambda: os.getpid()).remote()) == os.getpid(), False)
    return round_trips(ray, ray.remote(echo).remote)


@case("local", "/s", 35)
def task_burst(ray):
    return burst(ray, ray.remote(echo).remote)


@case("local", "/s", 12)
def task_chain(ray):
    f = ray.remote(add)

    def step():
        ref = ray.put(0)
        for _ in range(500):
            ref = f.remote(ref, 1)
        expect(ray.get(ref), 500)

    return rate(step, 500)


@case("local", "/s", 25)
def task_tree(ray):
    f = ray.remote(add)

    def step():
        level = list(range(2048))
        while len(level) > 1:
            level = [f.remote(a, b) for a, b in zip(level[::2], level[1::2], strict=True)]
        expect(ray.get(level[0]), sum(range(2048)))

    return rate(step, 2047)


@case("local", "% busy", 5)
def task_200us(ray):
    """Share of two cores spent on the work when each task burns 200 us. 60% meets the target."""

    @ray.remote
    def spin(i):
        end = time.thread_time() + 200e-6
        while time.thread_time() < end:
            pass
        return i

    return burst(ray, spin.remote, 2000) * 200e-6 / 2 * 100


@case("local", "s", 0.95, lower=True)
def task_skew(ray):
    """Two slow calls, back to back, hidden among fast ones: batching must not serialise them."""

    @ray.remote
    def nap(seconds):
        if seconds:
            time.sleep(seconds)
        return seconds

    ray.get([nap.remote(0) for _ in range(2000)])
    naps = [0] * 100 + [1, 1] + [0] * 100
    start = now()
    expect(ray.get([nap.remote(s) for s in naps]), naps)
    return now() - start


@case("local", "/s", 30)
def wait_loop(ray):
    f = ray.remote(echo)

    def step():
        pending, total = [f.remote(i) for i in range(1000)], 0
        while pending:
            (ready,), pending = ray.wait(pending)
            total += ray.get(ready)
        expect(total, sum(range(1000)))

    return rate(step, 1000)


@case("local", "/s", 18)
def stream_items(ray):
    @ray.remote
    def count(n):
        for item in range(n):  # noqa: UP028 (Ray sends into its generators)
            yield item

    return rate(lambda: expect([ray.get(r) for r in count.remote(2000)], list(range(2000))), 2000)


@case("local", "/s", 14)
def actor_rtt(ray):
    actor = ray.remote(Echo).remote()
    return round_trips(ray, actor.echo.remote)


@case("local", "/s", 28)
def actor_burst(ray):
    actor = ray.remote(Echo).remote()
    return burst(ray, actor.echo.remote)


@case("local", "/s", 21)
def async_actor_burst(ray):
    actor = ray.remote(AsyncEcho).remote()
    return burst(ray, actor.echo.remote, 2000)


@case("local", "/s", 150)
def put_get_small(ray):
    def step():
        for i in range(200):
            expect(ray.get(ray.put({"i": i})), {"i": i})

    return rate(step, 200)


@case("local", "GiB/s", 1)
def put_get_256mib(ray):
    """Bound by memcpy on both engines."""
    import numpy as np

    array = np.arange(2**25)

    def step():
        array[:: 2**15] += 1
        expect(ray.get(ray.put(array))[:: 2**15].sum(), array[:: 2**15].sum())

    for _ in range(12):  # go once round the store, so that its pages are warm
        step()
    return rate(step, 0.25)


@case("local", "/s", 7)
def pass_1mib(ray):
    import numpy as np

    make = ray.remote(lambda i: np.full(2**17, i))
    last = ray.remote(lambda array: int(array[-1]))
    return burst(ray, lambda i: last.remote(make.remote(i)), 200)


@case("local", "/s", 8)
def placement_groups(ray):
    def step():
        groups = [ray.util.placement_group([{"CPU": 0.01}] * 2) for _ in range(20)]
        for group in groups:
            expect(group.wait(30), True)
        for group in groups:
            ray.util.remove_placement_group(group)

    return rate(step, 20)


@case("processes", "/s", 50)
def actor_create(ray):
    cls = ray.remote(Echo)
    start = now()
    actors = [cls.remote() for _ in range(20)]
    expect(ray.get([a.echo.remote(i) for i, a in enumerate(actors)]), list(range(20)))
    return 20 / (now() - start)


@case("processes", "s", 33, lower=True)
def nested_fib(ray):
    @ray.remote
    def fib(n):
        return n if n < 2 else sum(ray.get([fib.remote(n - 1), fib.remote(n - 2)]))

    start = now()
    expect(ray.get(fib.remote(8)), 21)
    return now() - start


@case("cluster", "/s", 35)
def remote_burst(ray):
    """The driver's node has no CPU, so every task spills to one of two other nodes."""
    return burst(ray, ray.remote(echo).remote)


@case("cluster", "/s", 28)
def labelled_burst(ray):
    f = ray.remote(echo)
    zones = [f.options(label_selector={"zone": zone}) for zone in "ab"]
    return burst(ray, lambda i: zones[i % 2].remote(i))


@case("cluster", "GiB/s", 2.5)
def transfer_128mib(ray):
    import numpy as np

    sample = ray.remote(label_selector={"zone": "b"})(lambda array: array[:: 2**15].sum())
    array = np.arange(2**24)

    def step():
        array[:: 2**15] += 1
        expect(ray.get(sample.remote(ray.put(array))), array[:: 2**15].sum())

    for _ in range(10):
        step()
    return rate(step, 0.125, seconds=2)
