"""The C library, for the calls that Python does not offer."""

import contextlib
import ctypes
import itertools
import os

LIBC = ctypes.CDLL(None, use_errno=True)


def last_error(path: str | None = None) -> OSError:
    """The error of the call that has just failed in this thread."""
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code), path)


def flush_c_streams() -> None:
    """Writes out what C code has buffered with `printf` or `fwrite`."""
    LIBC.fflush(None)


def c_variables() -> set[bytes]:
    """The environment as C code sees it, which `os.putenv` changes too. Each is `NAME=value`."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(LIBC, "environ")
    return set(itertools.takewhile(bool, map(entries.__getitem__, itertools.count())))


def call_in_loaded_library(path: str, functions: tuple[str, ...], argument: int) -> None:
    """Calls each of these functions that a shared library has. It loads nothing."""
    with contextlib.suppress(OSError):  # Its file may have been replaced.
        library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
        for name in functions:
            if hasattr(library, name):
                library[name](argument)
