"""Whole jobs, in which imports, copies and data movement cost more than messages do.

    benchmarks/isolated python benchmarks/real_work.py                    # every case
    python benchmarks/real_work.py --measure shoal alone tensor_argument  # one engine

It is used like `versus.py`, and also needs pandas, PyTorch and scikit-learn. Each case has a fresh
runtime, whose start is not timed.
"""

import asyncio
import sys

import versus
from cases import AsyncEcho, burst
from harness import CASES, case, expect, now, rate


def alone(unit, target, lower=False):
    """Declares a case that is a group of its own."""
    return lambda function: case(function.__name__, unit, target, lower)(function)


@alone("s", 4, lower=True)
def torch_actors(ray):
    """Eight actors that each build a small network. The script has imported torch."""
    import torch

    @ray.remote
    class Model:
        def __init__(self):
            self.net = torch.nn.Linear(8, 1)

        def width(self):
            return self.net.in_features

    start = now()
    expect(ray.get([Model.remote().width.remote() for _ in range(8)]), [8] * 8)
    return now() - start


@alone("s", 6, lower=True)
def fresh_process_tasks(ray):
    """Twelve tasks with a process each, as GPU tasks and Tune's trials have."""
    from sklearn.linear_model import Ridge

    fit = ray.remote(max_calls=1)(lambda k: round(Ridge(1e-9).fit([[0], [1]], [0, k]).coef_[0]))
    start = now()
    expect(ray.get([fit.remote(k) for k in range(12)]), list(range(12)))
    return now() - start


@alone("GiB/s", 5)
def tensor_argument(ray):
    """A state dict of 128 MiB, put once and read by eight tasks."""
    import torch

    weights = {f"layer{i}": torch.full((2**20,), float(i)) for i in range(32)}
    corner = ray.remote(lambda state: float(state["layer31"][-1]))

    def step():
        ref = ray.put(weights)
        expect(ray.get([corner.remote(ref) for _ in range(8)]), [31.0] * 8)

    return rate(step, 1, seconds=3)


@alone("/s", 2.5)
def parameter_server(ray):
    """Steps of two workers that each fetch 8 MiB of weights and send as large a gradient."""
    import numpy as np

    @ray.remote
    class Server:
        def __init__(self):
            self.weights = np.zeros(2**20)

        def apply(self, *gradients):
            if gradients:
                self.weights = self.weights + gradients[0] + gradients[1]
            return self.weights

    gradient = ray.remote(lambda weights: np.ones_like(weights))
    server, steps = Server.remote(), 0

    def step():
        nonlocal steps
        weights = server.apply.remote()
        for _ in range(20):
            weights = server.apply.remote(gradient.remote(weights), gradient.remote(weights))
        steps += 20
        expect(ray.get(weights)[-1], 2 * steps)

    return rate(step, 20, seconds=3)


def shuffle(ray, parts, rows):
    import numpy as np

    @ray.remote(num_returns=parts)
    def split(seed):
        return tuple(np.full(rows // parts, seed + target) for target in range(parts))

    merge = ray.remote(lambda *blocks: int(np.concatenate(blocks).sum()))
    start = now()
    blocks = [split.remote(seed) for seed in range(parts)]
    sums = ray.get([merge.remote(*column) for column in zip(*blocks, strict=True)])
    expect(sum(sums), rows // parts * parts * parts * (parts - 1))
    return now() - start


@alone("s", 5, lower=True)
def shuffle_one_node(ray):
    """1 GiB, all to all, in 4,096 blocks of 256 KiB."""
    shuffle(ray, 2, 2)
    return shuffle(ray, 64, 2**21)


@case("cluster", "s", 5, lower=True)
def shuffle_two_nodes(ray):
    """512 MiB in 2,304 blocks, half of which cross between nodes."""
    shuffle(ray, 2, 2)
    return shuffle(ray, 48, 48 * 29_000)


@alone("s", 2, lower=True)
def frames_with_text(ray):
    """Forty frames of 100,000 rows with a text column, made by one task and summed by another."""
    import numpy as np
    import pandas as pd

    words = np.array([f"customer {i}" for i in range(1000)], dtype=object)
    make = ray.remote(lambda k: pd.DataFrame({"who": np.tile(words, 100), "paid": k}))
    total = ray.remote(lambda frame: int(frame.groupby("who").paid.sum().sum()))
    ray.get([total.remote(make.remote(0)) for _ in range(4)])
    start = now()
    expect(
        ray.get([total.remote(make.remote(k)) for k in range(40)]), [k * 100_000 for k in range(40)]
    )
    return now() - start


@alone("s", 1, lower=True)
def ten_gigabytes_yielded(ray):
    """One generator makes a hundred results of 100 MB, five times what the store holds."""
    import numpy as np

    @ray.remote(num_returns=100)
    def blocks():
        for i in range(100):
            yield np.full(10**8, i, np.uint8)

    start = now()
    refs = blocks.remote()
    ray.wait(refs, num_returns=100, fetch_local=False)
    seconds = now() - start
    for i in 0, 50, 99:
        expect(int(ray.get(refs[i])[-1]), i)
    return seconds


@alone("/s", 15)
def awaited_calls(ray):
    """As in a web server: 32 coroutines each await one call to an async actor after another."""
    actor = ray.remote(AsyncEcho).remote()

    async def client():
        for i in range(50):
            expect(await actor.echo.remote(i), i)

    async def clients():
        await asyncio.gather(*(client() for _ in range(32)))

    return rate(lambda: asyncio.run(clients()), 1600, seconds=2)


@alone("/s", 15)
def printing_tasks(ray):
    """Queued tasks that each print a line."""
    say = ray.remote(lambda i: print("step", i) or i)
    return burst(ray, say.remote, 1000)


if __name__ == "__main__":
    own = [name for name, each in CASES.items() if each.function.__module__ == __name__]
    sys.exit(versus.main(own, __doc__))
