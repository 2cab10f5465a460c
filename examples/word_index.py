"""A map-reduce word index over the source files of Python's standard library.

It is a plain Ray program: run it with `shoal run examples/word_index.py`.
"""

import sys
import sysconfig
import time
import tokenize
import zlib
from collections import defaultdict
from pathlib import Path

import ray

SHARDS = 4
FILES_PER_TASK = 10
SKIPPED = {"site-packages", "dist-packages", "test", "tests"}

Index = dict[str, list[int]]  # For each word, the numbers of the files that have it.


def words_in(path: Path) -> set[str]:
    """The names in a file's code, leaving out its comments and strings."""
    with path.open("rb") as file:
        tokens = tokenize.tokenize(file.readline)
        return {token.string.lower() for token in tokens if token.type == tokenize.NAME}


def index_files(numbered: list[tuple[int, Path]]) -> Index:
    index = defaultdict(list)
    for number, path in numbered:
        for word in words_in(path):
            index[word].append(number)
    return dict(index)


@ray.remote(num_returns=SHARDS)
def map_files(numbered: list[tuple[int, Path]]) -> list[Index]:
    shards: list[Index] = [{} for _ in range(SHARDS)]
    for word, files in index_files(numbered).items():
        shards[zlib.crc32(word.encode()) % SHARDS][word] = files
    return shards


@ray.remote
def reduce_shard(*parts: Index) -> Index:
    merged = defaultdict(list)
    for part in parts:
        for word, files in part.items():
            merged[word] += files
    return dict(merged)


def main() -> int:
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(
        path for path in root.rglob("*.py") if not SKIPPED & set(path.relative_to(root).parts)
    )
    numbered = list(enumerate(paths))

    began = time.perf_counter()
    ray.init()
    print(f"Ready in {time.perf_counter() - began:.2f} s, {ray.cluster_resources()['CPU']:g} CPUs")

    began = time.perf_counter()
    starts = range(0, len(numbered), FILES_PER_TASK)
    mapped = [map_files.remote(numbered[start : start + FILES_PER_TASK]) for start in starts]
    index: Index = {}
    for shard in ray.get([reduce_shard.remote(*parts) for parts in zip(*mapped, strict=True)]):
        index.update(shard)
    took = time.perf_counter() - began
    tasks = len(mapped) + SHARDS
    print(f"Indexed {len(index):,} words of {len(paths):,} files in {took:.2f} s, {tasks} tasks")

    for word in ("semaphore", "heappush", "geohash"):
        names = [str(paths[number].relative_to(root)) for number in index.get(word, [])]
        print(f"  {word}: in {len(names)} of them, such as {', '.join(names[:2]) or 'none'}")

    began = time.perf_counter()
    matches = index == index_files(numbered)
    verdict = "the same index" if matches else "A DIFFERENT INDEX"
    print(f"A serial run took {time.perf_counter() - began:.2f} s and gave {verdict}")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
