"""One job done with each of the utilities: counting the primes below 80,000.

python examples/count_primes.py
SHOAL_ENGINE=ray python examples/count_primes.py    # The same program, on Ray.
"""

import importlib.util
import math

import shoal
from shoal.dag import InputNode, MultiOutputNode
from shoal.util import ActorPool, Executor, map_unordered
from shoal.util.multiprocessing import Pool
from shoal.util.queue import Queue

SPANS = [range(start, start + 10_000) for start in range(0, 80_000, 10_000)]


def count(span):
    return sum(n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1)) for n in span)


count_task = shoal.remote(count)


@shoal.remote
class Counter:
    def count(self, span):
        return count(span)


@shoal.remote
def consume(queue):
    return sum(count(span) for span in iter(queue.get, None))


def with_executor():
    with Executor() as executor:
        return sum(executor.map(count, SPANS))


def with_pool():
    with Pool() as pool:
        return sum(pool.map(count, SPANS))


def with_actor_pool():
    pool = ActorPool([Counter.remote() for _ in range(2)])
    return sum(pool.map(lambda actor, span: actor.count.remote(span), SPANS))


def with_map_unordered():
    return sum(map_unordered(count_task, SPANS, backpressure_size=4))


def with_queue():
    queue = Queue()
    queue.put_nowait_batch([*SPANS, None, None])
    return sum(shoal.get([consume.remote(queue) for _ in range(2)]))


def with_graph():
    with InputNode() as spans:
        graph = MultiOutputNode([count_task.bind(spans[i]) for i in range(len(SPANS))])
    return sum(shoal.get(graph.execute(SPANS)))


def with_joblib():
    import joblib

    from shoal.util.joblib import register_ray

    register_ray()
    with joblib.parallel_backend("ray"):
        return sum(joblib.Parallel()(joblib.delayed(count)(span) for span in SPANS))


ways = [with_executor, with_pool, with_actor_pool, with_map_unordered, with_queue, with_graph]
if importlib.util.find_spec("joblib"):
    ways.append(with_joblib)
for way in ways:
    print(f"{way.__name__:18} {way()}")
