"""Runs a shuffle and a parameter server, with known answers, until a file appears."""

import sys
import threading
import time
from pathlib import Path

import numpy as np

import shoal as ray

PARTS, ROWS, STEPS = 4, 80_000, 10
PATIENCE_S = 40


def keys_of(round, part):
    return np.random.default_rng([round, part]).integers(0, 10**9, ROWS)


@ray.remote(max_retries=-1, num_returns=PARTS)
def scatter(round, part):
    keys = keys_of(round, part)
    time.sleep(0.02)
    return [keys[keys % PARTS == target] for target in range(PARTS)]


@ray.remote(max_retries=-1)
def gather(*pieces):
    return np.sort(np.concatenate(pieces))


def shuffle(round):
    scattered = [scatter.remote(round, part) for part in range(PARTS)]
    gathered = [gather.remote(*pieces) for pieces in zip(*scattered, strict=True)]
    del scattered
    keys = np.sort(np.concatenate([keys_of(round, part) for part in range(PARTS)]))
    for target, result in enumerate(ray.get(gathered, timeout=PATIENCE_S)):
        assert np.array_equal(result, keys[keys % PARTS == target]), "the shuffle is wrong"


@ray.remote(num_cpus=0.1, max_restarts=-1, max_task_retries=-1)
class ParameterServer:
    """Keeps each step's weights in a file, so that a restart or a repeated call changes nothing."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def weights(self, step):
        return np.load(self.folder / f"{step}.npy") if step else np.zeros(20_000, np.int64)

    def update(self, step, *gradients):
        weights = self.weights(step) + sum(gradients)
        draft = self.folder / f"{ray.get_runtime_context().get_worker_id()}.npy"
        np.save(draft, weights)
        draft.replace(self.folder / f"{step + 1}.npy")
        return weights


def gradient_of(weights, shard):
    return (weights + np.arange(len(weights)) * (shard + 1)) % 7


gradient = ray.remote(max_retries=-1)(gradient_of)


def train(round, folder):
    server = ParameterServer.options(name=f"server {round}").remote(folder)
    weights, expected = server.weights.remote(0), np.zeros(20_000, np.int64)
    for step in range(STEPS):
        weights = server.update.remote(step, *(gradient.remote(weights, s) for s in range(3)))
        expected = expected + sum(gradient_of(expected, shard) for shard in range(3))
        assert ray.wait([weights], timeout=PATIENCE_S, fetch_local=False)[0], "a step hangs"
    assert np.array_equal(ray.get(weights, timeout=PATIENCE_S), expected), "the weights are wrong"


def main(folder):
    ray.init("auto")
    rounds, errors = {}, []

    def repeat(name, work):
        rounds[name] = 0
        try:
            while not errors and not (rounds[name] and (folder / "stop").exists()):
                work(rounds[name])
                rounds[name] += 1
        except BaseException as error:
            errors.append(error)

    jobs = {"shuffles": shuffle, "trainings": lambda round: train(round, folder)}
    threads = [threading.Thread(target=repeat, args=job) for job in jobs.items()]
    for thread in threads:
        thread.start()
    (folder / "began").touch()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    deadline = time.monotonic() + PATIENCE_S
    while (free := ray.available_resources()) != ray.cluster_resources():
        assert time.monotonic() < deadline, f"something has leaked: only {free} is free"
        time.sleep(0.05)
    print(rounds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
