"""Resizes the thread pools of numerical libraries, which read their variables only when loaded."""

import contextlib
import os
import sys
from typing import NamedTuple

from shoal._runtime.linux.libc import call_in_loaded_library
from shoal._runtime.linux.this_process import loaded_libraries


class _Pool(NamedTuple):
    """The thread pool of a shared library."""

    files: tuple[str, ...]  # How the library's name may begin.
    variable: str  # It has precedence over OMP_NUM_THREADS.
    setters: tuple[str, ...]  # Builds differ in which of these functions they have.
    stops_at_core_count: bool


_OPENBLAS_SETTERS = tuple(
    f"{prefix}openblas_set_num_threads{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_")
)
_POOLS = (
    _Pool(("libopenblas", "libscipy_openblas"), "OPENBLAS_NUM_THREADS", _OPENBLAS_SETTERS, True),
    _Pool(("libmkl_rt",), "MKL_NUM_THREADS", ("MKL_Set_Num_Threads",), True),
    _Pool(("libgomp", "libiomp", "libomp"), "OMP_NUM_THREADS", ("omp_set_num_threads",), False),
)


def resize_thread_pools() -> None:
    """Gives each loaded library the threads that it would take if it were loaded now."""
    cores = len(os.sched_getaffinity(0))
    for path in loaded_libraries():
        for pool in _POOLS:
            if os.path.basename(path).startswith(pool.files) and (count := _wanted(pool.variable)):
                count = min(count, cores) if pool.stops_at_core_count else count
                call_in_loaded_library(path, pool.setters, count)
    # A package that another thread is still importing may lack the function.
    with contextlib.suppress(KeyError, AttributeError):
        if count := _wanted("MKL_NUM_THREADS"):
            sys.modules["torch"].set_num_threads(min(count, cores))
    with contextlib.suppress(KeyError, AttributeError):
        if count := _wanted("OMP_NUM_THREADS"):
            sys.modules["pyarrow"].set_cpu_count(count)


def _wanted(variable: str) -> int:
    """0 if the variables give no plain number."""
    text = os.environ.get(variable) or os.environ.get("OMP_NUM_THREADS", "")
    return int(text) if text.isdecimal() else 0
