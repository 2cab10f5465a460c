"""An async actor: it answers other calls while one of its methods waits."""

import asyncio

import ray


@ray.remote
class Crawler:
    def __init__(self) -> None:
        self.frontier: asyncio.Queue[str | None] = asyncio.Queue()
        self.visited: list[str] = []

    async def run(self) -> int:
        while (page := await self.frontier.get()) is not None:
            await asyncio.sleep(0.005)  # Stands for the network.
            self.visited.append(page)
        return len(self.visited)

    async def add(self, page: str | None) -> None:
        await self.frontier.put(page)


if __name__ == "__main__":
    crawler = Crawler.remote()
    running = crawler.run.remote()  # In a plain actor, this would block every later call.
    ray.get([crawler.add.remote(f"page-{number}") for number in range(10)])
    crawler.add.remote(None)
    print(f"visited {ray.get(running)} pages that were added while it ran")
