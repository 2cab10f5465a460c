"""A back end for joblib, and so for scikit-learn's `n_jobs`."""

import collections
import concurrent.futures
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import shoal
from shoal._support.extras import require
from shoal._support.writable import Writable
from shoal.util.executor import Executor

require("joblib", "joblib")

from joblib import parallel as joblib_parallel  # noqa: E402

__all__ = ["RayBackend", "register_ray"]

_MIN_SHARED_BYTES = 2**20  # The same threshold as for joblib's own memory maps.
_MAX_SHARED = 32


def register_ray() -> None:
    """After this, `joblib.parallel_backend("ray")` runs `Parallel`'s calls on the cluster."""
    joblib_parallel.register_parallel_backend("ray", RayBackend)


class RayBackend(joblib_parallel.AutoBatchingMixin, joblib_parallel.ParallelBackendBase):  # type: ignore[misc]
    """Each batch of calls is a task, with the options in `ray_remote_args`."""

    supports_retrieve_callback = True  # This enables `return_as="generator"` and `timeout`.

    def __init__(self, ray_remote_args: Mapping[str, Any] | None = None, **others: Any) -> None:
        super().__init__(**others)
        self.ray_remote_args = ray_remote_args
        self._executor: Executor | None = None
        self._shared: collections.OrderedDict[int, tuple[Any, _SharedArgument]] = (
            collections.OrderedDict()
        )

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """-1 is all of the cluster's CPUs, and -2 all but one."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        shoal.init(ignore_reinit_error=True)
        return max(1, int(shoal.cluster_resources().get("CPU", 0)) + 1 + n_jobs)

    def configure(
        self,
        n_jobs: int = 1,
        parallel: Any = None,
        ray_remote_args: Mapping[str, Any] | None = None,
        **for_other_back_ends: Any,
    ) -> int:
        self.parallel = parallel
        self._n_jobs = self.effective_n_jobs(n_jobs)
        self._options = ray_remote_args or self.ray_remote_args or {}
        if self._n_jobs > 1:  # With one job, joblib makes the calls itself.
            self._executor = Executor(self._n_jobs, **self._options)
        return self._n_jobs

    def submit(
        self, func: Any, callback: Callable[[Any], None] | None = None
    ) -> concurrent.futures.Future[Any]:
        assert self._executor is not None
        func.items = _with_arguments(func.items, self._share)
        future = self._executor.submit(joblib_batch, Writable(func))
        if callback is not None:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: concurrent.futures.Future[Any]) -> Any:
        return out.result()

    def stop_call(self) -> None:
        self._shared.clear()  # The arrays may be changed before the next call.

    def terminate(self) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.terminate_workers()
        self._shared.clear()
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.terminate()
        if ensure_ready:
            self.configure(self._n_jobs, self.parallel, self._options)

    def _share(self, argument: Any) -> Any:
        """A large array or data frame is stored once, however many calls it goes to."""
        if _size_of(argument) < _MIN_SHARED_BYTES:
            return argument
        # Holding the argument keeps its id from being used for another.
        entry = self._shared.pop(id(argument), None) or (
            argument,
            _SharedArgument(shoal.put(argument)),
        )
        self._shared[id(argument)] = entry
        if len(self._shared) > _MAX_SHARED:
            self._shared.popitem(last=False)
        return entry[1]


class _SharedArgument(NamedTuple):
    """An argument that has been put in the object store."""

    ref: Any


def _size_of(value: Any) -> int:
    kind = type(value)
    if not (hasattr(kind, "__array__") or hasattr(kind, "toarray")):
        return 0
    size = getattr(value, "nbytes", None)
    if not isinstance(size, int):  # A data frame or a sparse matrix, whose size counts elements.
        count = getattr(value, "size", None)
        size = 8 * count if isinstance(count, int) else 0
    return size


def _with_arguments(calls: list[Any], change: Callable[[Any], Any]) -> list[Any]:
    return [
        (
            function,
            [change(each) for each in args],
            {key: change(each) for key, each in kwargs.items()},
        )
        for function, args, kwargs in calls
    ]


def joblib_batch(batch: Any) -> Writable:
    """The task that runs a batch. Its name is what users see in lists of tasks.

    As with joblib's own processes, only the large arguments that calls share are read-only.
    """
    batch.items = _with_arguments(batch.items, _fetch)
    return Writable(batch())


def _fetch(argument: Any) -> Any:
    """The program's own references become values too, as on Ray."""
    ref = argument.ref if isinstance(argument, _SharedArgument) else argument
    return shoal.get(ref) if isinstance(ref, shoal.ObjectRef) else argument
