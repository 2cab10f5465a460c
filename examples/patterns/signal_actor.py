"""An actor as a signal: tasks anywhere in the cluster wait for one event, without polling."""

import asyncio

import ray


@ray.remote
class Signal:
    def __init__(self) -> None:
        self.event = asyncio.Event()

    async def send(self) -> None:
        self.event.set()

    async def wait(self) -> None:
        await self.event.wait()


@ray.remote
def runner(number: int, go: ray.actor.ActorHandle) -> int:
    ray.get(go.wait.remote())
    return number


if __name__ == "__main__":
    go = Signal.remote()
    runners = [runner.remote(number, go) for number in range(4)]
    early, _ = ray.wait(runners, timeout=0.1)
    go.send.remote()
    print(f"{len(early)} finished before the signal, {len(ray.get(runners))} after it")
