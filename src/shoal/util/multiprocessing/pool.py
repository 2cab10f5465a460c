"""A pool whose processes are actors."""

import itertools
import operator
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self

import shoal
from shoal.exceptions import RayActorError
from shoal.util._dispatch import Dispatcher
from shoal.util.multiprocessing._results import AsyncResult, Chunk, Failure, IMapIterator

__all__ = ["AsyncResult", "Pool"]

Function = Callable[..., Any]
Callback = Callable[[Any], object] | None

_CHUNKS_A_PROCESS = 4
_READ_AHEAD_A_PROCESS = 16


class Pool:
    """The standard library's `Pool`. `ray_remote_args` are the options of its actors.

    Without a runtime it starts one, or connects to `ray_address`. As in Ray, the actors reserve no
    CPU unless told to, and there may not be more of them than the cluster has CPUs.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Function | None = None,
        initargs: Iterable[Any] | None = None,
        maxtasksperchild: int | None = None,
        context: Any = None,
        ray_address: str | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
    ) -> None:
        if processes is not None and operator.index(processes) <= 0:
            raise ValueError(f"Processes in the pool must be >0, not {processes!r}")
        if maxtasksperchild not in (None, -1) and operator.index(maxtasksperchild or 0) <= 0:
            raise ValueError(f"maxtasksperchild must be >0 or None, not {maxtasksperchild!r}")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}")
        if context is not None:
            warnings.warn("The 'context' argument has no effect: these are actors.", stacklevel=2)
        self._processes = _count_processes(processes, ray_address)
        options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **(ray_remote_args or {})}
        actor_class = shoal.remote(PoolActor).options(**options)
        arguments = (initializer, *(initargs or ()))
        self._actors = _Actors(lambda: actor_class.remote(*arguments), maxtasksperchild)
        self._actors.start_all(self._processes)
        self._dispatcher = Dispatcher(self._actors, outlasts_program=False)
        self._feeding: dict[IMapIterator, threading.Thread] = {}
        self._closed = False

    def apply(
        self,
        func: Function,
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        kwds: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.apply_async(func, args, kwargs, kwds=kwds).get()

    def apply_async(
        self,
        func: Function,
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        kwds: Mapping[str, Any] | None = None,
    ) -> AsyncResult:
        """`kwargs` is Ray's name for the standard library's `kwds`."""
        self._check_running()
        row = () if args is None else tuple(args)
        future = self._dispatcher.submit((func, [row], {**(kwargs or {}), **(kwds or {})}))
        return AsyncResult([future], callback, error_callback, is_single=True)

    def map(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        return self.starmap_async(func, zip(iterable), chunksize, callback, error_callback)

    def starmap(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Function,
        iterable: Iterable[Iterable[Any]],
        chunksize: int | Callback = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        if callable(chunksize):  # Ray's has no chunksize, so the callbacks come one place sooner.
            chunksize, callback, error_callback = None, chunksize, error_callback or callback
        self._check_running()
        rows = [tuple(row) for row in iterable]
        usual = max(1, -(-len(rows) // (_CHUNKS_A_PROCESS * self._processes)))
        chunks = _chunks(iter(rows), _check_chunksize(chunksize, usual))
        submit = self._submitter(func)
        return AsyncResult([submit(chunk) for chunk in chunks], callback, error_callback)

    def imap(
        self, func: Function, iterable: Iterable[Any], chunksize: int | None = 1
    ) -> IMapIterator:
        """Reads only a little ahead of the results' reader, so the iterable may be endless."""
        return self._imap(func, iterable, chunksize, is_ordered=True)

    def imap_unordered(
        self, func: Function, iterable: Iterable[Any], chunksize: int | None = 1
    ) -> IMapIterator:
        return self._imap(func, iterable, chunksize, is_ordered=False)

    def close(self) -> None:
        """Takes no more work. What it has is still done."""
        self._closed = True
        for results in list(self._feeding):
            results._stop_holding_back()

    def terminate(self) -> None:
        """Kills the processes. Unfinished work fails."""
        self._closed = True
        self._dispatcher.close(ValueError("Pool not running"))
        self._dispatcher.cancel_queued()
        self.close()
        self._feeding.clear()  # One that is stuck in the program's iterable is not waited for.
        self._actors.kill()

    def join(self) -> None:
        """Waits for the work, and then for the processes to end."""
        if not self._closed:
            raise ValueError("Pool is still running")
        for feeder in list(self._feeding.values()):
            feeder.join()
        self._dispatcher.join()
        self._actors.stop()

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def __reduce__(self) -> Any:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    def _check_running(self) -> None:
        if self._closed:
            raise ValueError("Pool not running")

    def _submitter(self, func: Function) -> Callable[[list[Any]], Future[Chunk]]:
        stored = shoal.put(func)  # Once, with all that it has captured.
        return lambda rows: self._dispatcher.submit((stored, rows, {}))

    def _imap(
        self, func: Function, iterable: Iterable[Any], chunksize: int | None, is_ordered: bool
    ) -> IMapIterator:
        self._check_running()
        chunks = _chunks(zip(iterable), _check_chunksize(chunksize, 1))
        futures = map(self._submitter(func), chunks)
        results = IMapIterator(is_ordered, _READ_AHEAD_A_PROCESS * self._processes)

        def feed() -> None:
            results._feed(futures)
            self._feeding.pop(results, None)

        feeder = self._feeding[results] = threading.Thread(target=feed, daemon=True)
        feeder.start()
        return results


def _count_processes(wanted: int | None, address: str | None) -> int:
    if not shoal.is_initialized():
        shoal.init(address)
        named = address or os.environ.get("SHOAL_ADDRESS") or os.environ.get("RAY_ADDRESS")
        if wanted and wanted > _cpus() and named in (None, "", "local"):
            shoal.shutdown()
            shoal.init("local", num_cpus=wanted)
    cpus = _cpus()
    if (wanted or 1) > cpus:
        raise ValueError(
            f"Tried to start a pool with {wanted or 1} processes, but there are only {cpus} CPUs "
            "in the cluster."
        )
    return wanted or cpus


def _cpus() -> int:
    return int(shoal.cluster_resources().get("CPU", 0))


def _check_chunksize(chunksize: int | None, usual: int) -> int:
    if chunksize is not None and operator.index(chunksize) < 1:
        raise ValueError(f"Chunksize must be 1+, not {chunksize!r}")
    return chunksize or usual


def _chunks(rows: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(rows, size)), [])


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


class _Actors:
    """The places of a pool: each actor has one chunk at a time, so none waits behind a slow one."""

    def __init__(self, create: Callable[[], Any], most_chunks: int | None) -> None:
        self._create = create
        self._most_chunks = most_chunks
        self._chunks_done: dict[Any, int] = {}  # For each actor, busy or not.
        self._idle: list[Any] = []
        self._is_over = False

    def start_all(self, count: int) -> None:
        for _ in range(count):
            self._add()
        try:
            shoal.get([actor.__ray_ready__.remote() for actor in self._idle])
        except BaseException:
            self.kill()
            raise

    def has_room(self) -> bool:
        return bool(self._idle)

    def take(self) -> Any:
        return self._idle.pop(0)

    def start(self, place: Any, call: tuple[Any, ...]) -> Any:
        return place.run.remote(*call)

    def give_back(self, place: Any, error: BaseException | None) -> None:
        done = self._chunks_done.get(place, 0) + 1
        if self._is_over:
            self._idle.append(place)  # What is sent to it fails.
        elif isinstance(error, RayActorError) or done == self._most_chunks:
            del self._chunks_done[place]  # It ends with its last handle.
            self._add()
        else:
            self._chunks_done[place] = done
            self._idle.append(place)

    def stop(self) -> None:
        if not self._is_over and shoal.is_initialized():
            self._is_over = True
            ends = [actor.__ray_terminate__.remote() for actor in self._chunks_done]
            shoal.wait(ends, num_returns=len(ends))

    def kill(self) -> None:
        self._is_over = True
        for actor in list(self._chunks_done) if shoal.is_initialized() else ():
            shoal.kill(actor)

    def _add(self) -> None:
        actor = self._create()
        self._chunks_done[actor] = 0
        self._idle.append(actor)
