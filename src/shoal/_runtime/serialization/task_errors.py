"""Pickles what user code raised, even if the exception does not pickle or unpickle by itself."""

import os
import pickle
import traceback
import types
from collections.abc import Mapping
from typing import Any

from shoal._core.protocol.error_summaries import quoted_values_of
from shoal._runtime.serialization.pickling import dumps_standalone
from shoal._support.exception_copies import builtin_base
from shoal._support.location import PACKAGE_FOLDER
from shoal._support.pickle_names import DeferredCall, entry_point
from shoal._support.redaction import find_quoted_values
from shoal.exceptions import (
    RayTaskError,
    UnserializableException,
    UserCodeException,
    _unpickle_cause,
    cause_of,
)

_LONGEST_TRACEBACK = 2**20
_LARGEST_CAUSE = 2**26
_DATA_FOLDER = "/ray/data/_internal/"


def pickle_task_error(
    error: BaseException,
    function_name: str,
    ip: str,
    actor_id: str | None = None,
    variables: Mapping[str, str] | None = None,
) -> tuple[bytes, list[Any]]:
    """A pickled `RayTaskError` around what user code raised, and the references within it.

    `variables` are those from the worker's runtime environment.
    """
    text = _format_traceback(error)
    cause = cause_of(error)
    pickled, contained = _pickle_cause(cause)
    description = "".join(traceback.format_exception_only(cause)).strip()[:_LONGEST_TRACEBACK]
    # If the cause cannot be loaded at the receiver, the error around it still can.
    stand_in: Any = DeferredCall(_unpickle_cause, pickled, description)
    quoted = find_quoted_values(text + description, variables or {})
    quoted |= quoted_values_of(error)
    wrapper = RayTaskError(
        function_name,
        text,
        stand_in,
        pid=os.getpid(),
        ip=ip,
        actor_id=actor_id,
        _quoted_values=quoted,
    )
    return pickle.dumps(wrapper), contained


def _format_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    # The runtime's own frames tell the reader nothing, nor do those of the import system.
    hidden = (PACKAGE_FOLDER, "<frozen importlib.")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    if isinstance(error, UserCodeException):  # Nor do Ray Data's, around a user's function.
        for part in filter(None, (report, report.__cause__)):
            part.stack[:] = [frame for frame in part.stack if _DATA_FOLDER not in frame.filename]
    text = "".join(report.format())
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[...]\n{text[-half:]}"
    return text


def _pickle_cause(cause: BaseException) -> tuple[bytes, list[Any]]:
    """The first way of pickling the exception that gives one of the same class back."""
    for attempt in (_by_its_own_reduction, _without_its_constructor):
        try:
            pickled, contained = dumps_standalone(attempt(cause))
            if len(pickled) <= _LARGEST_CAUSE and type(pickle.loads(pickled)) is type(cause):
                return pickled, contained
        except Exception:
            continue
    return pickle.dumps(UnserializableException(f"{type(cause).__name__} does not pickle")), []


def _by_its_own_reduction(cause: BaseException) -> object:
    """The exception itself, unless unpickling it would call its constructor wrongly."""
    kind = type(cause)
    has_own_constructor = isinstance(kind.__init__, types.FunctionType)
    has_own_reduce = any(
        isinstance(method, types.FunctionType) for method in (kind.__reduce__, kind.__reduce_ex__)
    )
    # By default pickle calls the constructor with `args`, which seldom are its arguments.
    if has_own_constructor and not has_own_reduce:
        return _without_its_constructor(cause)
    return cause


def _without_its_constructor(cause: BaseException) -> object:
    """Unpickles as a copy of the exception, with those of its attributes that can be pickled."""
    slots = [
        name
        for base in type(cause).__mro__
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__")
    ]
    state = {name: value for name in slots if (value := getattr(cause, name, None)) is not None}
    state.update(vars(cause))
    args = tuple(arg if _can_pickle(arg) else repr(arg) for arg in cause.args)
    kept = {name: value for name, value in state.items() if _can_pickle(value)}
    return DeferredCall(_rebuild_exception, type(cause), args, kept)


def _can_pickle(value: object) -> bool:
    try:
        pickle.loads(dumps_standalone(value)[0])
    except Exception:
        return False
    return True


@entry_point("rebuild_exception")
def _rebuild_exception(cls: type[Any], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    if issubclass(cls, BaseExceptionGroup):
        error = BaseExceptionGroup.__new__(cls, state.pop("message"), state.pop("exceptions"))
    else:
        error = builtin_base(cls).__new__(cls)
    BaseException.__init__(error, *args)
    for name, value in state.items():
        object.__setattr__(error, name, value)
    return error
