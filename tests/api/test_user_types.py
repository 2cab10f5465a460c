"""A program's types survive `.remote()`, `get` and `wait`."""

import subprocess
import sys

# The program uses none of them, and they are most of what mypy would read.
SKIP_LARGE_PACKAGES = """
[mypy]
[mypy-torch.*,numpy.*,gymnasium.*,optuna.*,kubernetes.*,rich.*,starlette.*,uvicorn.*]
follow_imports = skip
follow_imports_for_stubs = true
"""

# Under --strict an ignore that is not needed is an error, so those lines must be refused.
PROGRAM = """
from collections.abc import Iterator
from typing import assert_type

import shoal as ray
from shoal import ObjectRef
from shoal.actor import ActorHandle


@ray.remote
def scale(x: int, factor: float = 2) -> float:
    return x * factor


@ray.remote(num_cpus=2)
def name(x: int) -> str:
    return str(x)


@ray.remote
def count(n: int) -> Iterator[int]:
    yield from range(n)


@ray.remote(num_returns=2)
def pair() -> tuple[int, int]:
    return 1, 2


@ray.remote(max_restarts=1)
class Counter:
    def __init__(self, value: int) -> None:
        self.value = value

    @ray.method(num_returns=1)
    def add(self) -> int:
        return self.value


assert_type(name.remote(ray.put(1)), ObjectRef[str])
assert_type(scale.remote(ray.put(1), factor=3), ObjectRef[float])
assert_type(ray.put(1), ObjectRef[int])
assert_type(scale.remote(1), ObjectRef[float])
assert_type(scale.remote(1, factor=3), ObjectRef[float])
assert_type(scale.remote(ray.put(1)), ObjectRef[float])
assert_type(scale.remote(1, scale.remote(1)), ObjectRef[float])
assert_type(ray.get(name.options(num_cpus=1).remote(1)), str)
assert_type(ray.get([name.remote(1)], timeout=1), list[str])
assert_type(ray.wait([name.remote(1)])[0], list[ObjectRef[str]])
assert_type(ray.get(next(count.remote(1))), int)
assert_type(ray.remote(len).remote([1]), ObjectRef[int])
first, second = pair.remote()
counter: ActorHandle[Counter] = Counter.remote(1)  # type: ignore[attr-defined]
ray.get(counter.add.remote())


async def wait() -> None:
    assert_type(await name.remote(1), str)


name.remote("one")  # type: ignore[call-overload]
name.remote()  # type: ignore[call-overload]
name.remote(name.remote(1))  # type: ignore[arg-type]
ray.get(1)  # type: ignore[call-overload]
"""


def test_mypy_follows_the_types(tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(SKIP_LARGE_PACKAGES)
    command = [sys.executable, "-m", "mypy", "--strict", "app.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
