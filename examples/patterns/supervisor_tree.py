"""A supervisor tree: an actor owns its workers, replaces one that dies, and takes them with it."""

import os

import ray


@ray.remote
class Worker:
    def square(self, number: int) -> int:
        return number * number

    def crash(self) -> None:
        os._exit(1)


@ray.remote
class Supervisor:
    def __init__(self, size: int) -> None:
        self.workers = [Worker.remote() for _ in range(size)]

    def sabotage(self) -> None:
        self.workers[0].crash.remote()

    def sum_of_squares(self) -> int:
        calls = [worker.square.remote(number) for number, worker in enumerate(self.workers)]
        ray.wait(calls, num_returns=len(calls))
        for number, call in enumerate(calls):
            try:
                ray.get(call)
            except ray.exceptions.RayActorError:
                self.workers[number] = Worker.remote()
                calls[number] = self.workers[number].square.remote(number)
        return sum(ray.get(calls))


if __name__ == "__main__":
    supervisors = [Supervisor.remote(size) for size in (2, 3)]
    supervisors[1].sabotage.remote()
    sums = ray.get([supervisor.sum_of_squares.remote() for supervisor in supervisors])
    print(f"sums of squares {sums}, although a worker died")
