"""Reads a pickled error as text, without importing or running anything of the program's."""

import io
import pickle
import re
import sys
from typing import Any

from shoal._core.protocol.messages import ErrorSummary
from shoal._core.protocol.wrapped_errors import actor_death, argument_error
from shoal._support.pickle_names import ENTRY_POINTS
from shoal._support.redaction import hide_quoted_values
from shoal.exceptions import ActorDiedError, RayError, RayTaskError, WorkerCrashedError, _revive

LONGEST_TEXT = 4096
_LONGEST_HEADLINE = 1000
_DESCRIPTION = re.compile(r"^([\w.<>]*\.)?(?P<exception>\w+)(:|$)(?P<message>.*)", re.M | re.S)


def summarize_error(pickled: bytes) -> ErrorSummary:
    """The error's type and message, shortened in the middle if it is long."""
    try:
        error = _load(pickled)
        quoted = quoted_values_of(error)
        text = hide_quoted_values(str(error), quoted)
        exception, message = _root_cause(error)
        first_line = hide_quoted_values(message, quoted).strip().partition("\n")[0].rstrip()
    except Exception:  # The control service calls this, and no error may end it.
        text = "The error could not be read."
        return ErrorSummary(RayError.__name__, text, RayError.__name__, text)
    if len(text) > LONGEST_TEXT:
        text = f"{text[: LONGEST_TEXT // 4]}\n[...]\n{text[-LONGEST_TEXT * 3 // 4 :]}"
    headline = f"{exception}: {first_line}" if first_line else exception
    return ErrorSummary(
        kind=type(error).__name__,
        text=_encodable(text),
        exception=_encodable(exception[:_LONGEST_HEADLINE]),
        headline=_encodable(headline[:_LONGEST_HEADLINE]),
        raised_by_constructor=isinstance(error, ActorDiedError) and error.actor_init_failed,
    )


def quoted_values_of(error: BaseException) -> dict[str, str]:
    """The values of `env_vars` that are quoted by the task errors which have led to this error."""
    quoted: dict[str, str] = {}
    pending: list[object] = [error]
    seen: set[int] = set()
    while pending:
        each = pending.pop()
        if not isinstance(each, BaseException) or id(each) in seen:
            continue
        seen.add(id(each))
        pending += [each.__cause__, each.__context__]
        if isinstance(each, RayTaskError | ActorDiedError):
            quoted |= vars(each).get("_quoted_values", {})
            pending.append(vars(each).get("cause"))
        if isinstance(each, BaseExceptionGroup):
            pending += each.exceptions
    return quoted


def _root_cause(error: Any) -> tuple[str, str]:
    """The class and the message of what was raised, beneath the runtime's wrappers."""
    while isinstance(error, RayTaskError | ActorDiedError) and error.cause is not None:
        error = error.cause
    if isinstance(error, _Placeholder) and len(error.args) == 2:
        # User code's exception, which travels as its pickle and its text in a traceback. That of
        # a `SyntaxError` begins with indented lines of source.
        if found := _DESCRIPTION.search(str(error.args[1])):
            return found["exception"], found["message"]
    if isinstance(error, _Placeholder):
        return RayTaskError.__name__, ""
    if isinstance(error, ActorDiedError) and error.detail:
        return type(error).__name__, error.detail
    if isinstance(error, WorkerCrashedError):  # Its opening sentence only repeats its class.
        return type(error).__name__, str(error).removeprefix(error._opening) or str(error)
    return type(error).__name__, str(error)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


class _Placeholder:
    """Stands in for every class and function that is not the runtime's."""

    args: tuple[Any, ...] = ()

    def __init__(self, *args: object) -> None:
        self.args = args

    def __setstate__(self, state: object) -> None:
        pass


class _SafeUnpickler(pickle.Unpickler):
    """Loads only Shoal's own errors."""

    def find_class(self, module: str, name: str) -> Any:
        if module == ENTRY_POINTS:
            return _SAFE_ENTRY_POINTS.get(name, _Placeholder)
        if module.startswith("shoal."):
            found = getattr(sys.modules.get(module), name, None)
            if isinstance(found, type) and issubclass(found, RayError):
                return found
        return _Placeholder


def _load(pickled: bytes) -> Any:
    return _SafeUnpickler(io.BytesIO(pickled)).load()


# What stands in for the entry points of errors. None of these loads what user code raised.
_SAFE_ENTRY_POINTS: dict[str, Any] = {
    "restore_error": _revive,
    "restore_task_error": RayTaskError,
    "argument_error": lambda pickled, function_name: argument_error(_load(pickled), function_name),
    "interruption": lambda error, function_name: error,
    "actor_death": lambda pickled, actor_id: actor_death(_load(pickled), actor_id),
}
