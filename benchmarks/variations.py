"""Ways of calling that a runtime fitted to the headline cases would be slow at."""

import dataclasses
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from cases import burst, echo
from harness import case, expect, now, rate


@dataclasses.dataclass
class Point:
    x: int
    y: int

    def flipped(self):
        return Point(self.y, self.x)


@case("general", "/s", 10)
def many_functions(ray):
    functions = [ray.remote(lambda x, n=n: x + n - n) for n in range(500)]
    return burst(ray, lambda i: functions[i % 500].remote(i), 2000)


@case("general", "/s", 10)
def options_each_call(ray):
    f = ray.remote(echo)
    return burst(ray, lambda i: f.options(num_cpus=1, name=f"task {i}").remote(i), 2000)


@case("general", "/s", 5)
def remote_each_call(ray):
    return burst(ray, lambda i: ray.remote(echo).remote(i), 500)


@case("general", "/s", 10)
def own_classes(ray):
    flip = ray.remote(lambda point: point.flipped())

    def step():
        points = ray.get([flip.remote(Point(i, 0)) for i in range(1000)])
        expect([point.y for point in points], list(range(1000)))

    return rate(step, 1000)


@case("general", "/s", 5)
def nested_references(ray):
    first = ray.remote(lambda refs: ray.get(refs[0]))
    return burst(ray, lambda i: first.remote([ray.put(i)]), 500)


@case("general", "/s", 10)
def threads_burst(ray):
    f = ray.remote(echo)

    def batch(_):
        expect(ray.get([f.remote(i) for i in range(500)]), list(range(500)))

    with ThreadPoolExecutor(4) as pool:
        return rate(lambda: list(pool.map(batch, range(4))), 2000)


@case("general", "/s", 5)
def threads_rtt(ray):
    f = ray.remote(echo)

    def batch(_):
        expect([ray.get(f.remote(i)) for i in range(100)], list(range(100)))

    with ThreadPoolExecutor(4) as pool:
        return rate(lambda: list(pool.map(batch, range(4))), 400)


@case("general", "ms", 5, lower=True)
def call_after_pause(ray):
    f, times = ray.remote(echo), []
    for i in range(25):
        time.sleep(0.2)
        start = now()
        expect(ray.get(f.remote(i)), i)
        times.append(now() - start)
    return statistics.median(times) * 1000


@case("spilling", "GiB/s", 1)
def ten_times_store(ray):
    """2 GiB of live objects go into a store of 200 MiB, and are all read back."""
    import numpy as np

    start = now()
    refs = [ray.put(np.full(2**24, i, np.uint8)) for i in range(128)]
    for i, ref in enumerate(refs):
        expect(int(ray.get(ref)[::4096].sum()), i * 4096)
    return 2 / (now() - start)
