"""Nested tasks: a task splits its work among tasks of its own, and lends its CPU while it waits."""

import heapq
import random

import ray

SMALL = 20_000  # Below this, another task would cost more than it gains.


@ray.remote
def merge_sort(numbers: list[float]) -> list[float]:
    if len(numbers) <= SMALL:
        return sorted(numbers)
    middle = len(numbers) // 2
    halves = [merge_sort.remote(numbers[:middle]), merge_sort.remote(numbers[middle:])]
    return list(heapq.merge(*ray.get(halves)))


if __name__ == "__main__":
    numbers = [random.random() for _ in range(80_000)]
    result = ray.get(merge_sort.remote(numbers))
    print(f"sorted {len(result)} numbers, correctly: {result == sorted(numbers)}")
