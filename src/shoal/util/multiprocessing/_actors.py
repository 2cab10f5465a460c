"""The actors of a pool. Each has one chunk at a time, so that none waits behind a slow one."""

import collections
import threading
import traceback
from collections.abc import Callable
from typing import Any

import shoal
from shoal.exceptions import RayActorError
from shoal.util.multiprocessing._results import Chunk, Failure

Function = Callable[..., Any]


class PoolActor:
    def __init__(self, initializer: Function | None, *initargs: Any) -> None:
        if initializer is not None:
            initializer(*initargs)

    def run(self, func: Function, rows: list[tuple[Any, ...]], kwargs: dict[str, Any]) -> Chunk:
        results = []
        for row in rows:
            try:
                results.append(func(*row, **kwargs))
            except Exception as error:
                results.append(Failure(error, traceback.format_exc()))
        return results


class _Seat:
    def __init__(self, actor: Any) -> None:
        self.actor = actor  # None from when one has died or retired until the next chunk.
        self.chunks_done = 0


class Actors:
    def __init__(self, create: Callable[[], Any], count: int, most_chunks: int | None) -> None:
        self._create = create
        self._most_chunks = most_chunks
        self._seats = [_Seat(create()) for _ in range(count)]
        self._free = collections.deque(self._seats)
        self._lock = threading.Lock()
        self._is_over = False
        self._ends: list[Any] = []
        try:
            shoal.get([seat.actor.__ray_ready__.remote() for seat in self._seats])
        except BaseException:
            self.kill()
            raise

    def has_room(self) -> bool:
        return bool(self._free)

    def take(self) -> _Seat:
        return self._free.popleft()

    def start(self, place: _Seat, call: tuple[Any, ...]) -> Any:
        with self._lock:
            if self._is_over:
                raise ValueError("The pool was terminated before this call began")
            actor = place.actor = place.actor or self._create()
        return actor.run.remote(*call)

    def give_back(self, place: _Seat, error: BaseException | None) -> None:
        place.chunks_done += 1
        if isinstance(error, RayActorError) or place.chunks_done == self._most_chunks:
            place.actor, place.chunks_done = None, 0  # It ends with its last handle.
        self._free.append(place)

    def stop(self) -> None:
        with self._lock:
            self._ends += [actor.__ray_terminate__.remote() for actor in self._dismiss()]

    def join(self) -> None:
        self.stop()
        if self._ends and shoal.is_initialized():
            shoal.wait(self._ends, num_returns=len(self._ends))

    def kill(self) -> None:
        with self._lock:
            for actor in self._dismiss():
                shoal.kill(actor)

    def _dismiss(self) -> list[Any]:
        was_over, self._is_over = self._is_over, True
        if was_over or not shoal.is_initialized():
            return []
        return [actor for seat in self._seats if (actor := seat.actor) is not None]
