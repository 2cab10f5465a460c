"""Generators: a task yields its results one by one, so neither side holds all of them."""

from collections.abc import Iterator

import ray


@ray.remote(_generator_backpressure_num_objects=2)  # It runs at most two blocks ahead.
def read_blocks(count: int) -> Iterator[bytes]:
    for number in range(count):
        yield bytes([number]) * 2**20


if __name__ == "__main__":
    size = 0
    for block in read_blocks.remote(20):
        size += len(ray.get(block))
    print(f"read {size >> 20} MiB, one MiB at a time")
