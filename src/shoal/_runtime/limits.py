"""Recognises that a process has reached one of the system's limits, and says which.

Such a failure is no fault of the work at hand, and may pass. So callers wait and try again, or
fail only what could not start.
"""

import contextlib
import errno
import resource
from collections.abc import Iterator

RETRY_S = 0.1
_MANY_FILES = 65_536

SHORTAGES = (
    errno.EMFILE,
    errno.ENFILE,
    errno.ETOOMANYREFS,
    errno.ENOMEM,
    errno.EAGAIN,
    errno.EADDRINUSE,
)


def shortage_in(error: BaseException) -> int:
    """The errno of the limit that the error stands for, or 0. Not for a socket's EAGAIN."""
    if isinstance(error, OSError):
        code = errno.ENOMEM if error.errno == errno.ENOBUFS else error.errno
        return code if code is not None and code in SHORTAGES else 0
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return errno.EAGAIN  # Python gives it no type of its own.
    return errno.ENOMEM if isinstance(error, MemoryError) else 0


def describe_limit(code: int) -> str:
    """Names the limit behind one of `SHORTAGES`, with the setting that raises it."""
    if code == errno.EADDRINUSE:
        return "the limit on ports (all from --min-worker-port to --max-worker-port are in use)"
    if code == errno.ENFILE:
        return "the machine's limit on open files (sysctl fs.file-max)"
    if code == errno.ENOMEM:
        return f"the limit on memory ({_ulimit('v', resource.RLIMIT_AS, 1024)}, or the machine's)"
    if code == errno.EAGAIN:
        own = _ulimit("u", resource.RLIMIT_NPROC)
        return f"the limit on processes and threads ({own}, or the cgroup's pids.max)"
    return f"the limit on open files ({_ulimit('n', resource.RLIMIT_NOFILE)})"


@contextlib.contextmanager
def naming_limits(action: str) -> Iterator[None]:
    """Rewords an error that is due to a limit as "Cannot <action>: ...", naming the limit."""
    try:
        yield
    except OSError as error:
        if code := shortage_in(error):
            text = f"Cannot {action}: this process has reached {describe_limit(code)}"
            raise OSError(code, text) from None
        raise


def allow_many_files() -> None:
    """Raises the soft limit, since each worker costs its callers and its agent a few files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MANY_FILES if hard == resource.RLIM_INFINITY else min(hard, _MANY_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _ulimit(flag: str, kind: int, unit: int = 1) -> str:
    limit = resource.getrlimit(kind)[0]
    return f"ulimit -{flag} is {'unlimited' if limit == resource.RLIM_INFINITY else limit // unit}"
