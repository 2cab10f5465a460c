"""The errors of Ray's API, under Ray's names and with the phrases that programs look for."""

import contextlib
import pickle
import types
from collections.abc import Mapping
from typing import Any

from shoal._support.exception_copies import copy_as
from shoal._support.pickle_names import entry_point


@entry_point("restore_error")
def _revive(cls: type["RayError"], args: tuple[Any, ...], state: dict[str, Any]) -> "RayError":
    error = cls.__new__(cls)
    error.args = args
    error.__dict__.update(state)
    return error


class RayError(Exception):
    """The base of every error that the runtime raises."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Subclasses take other arguments than they pass on, so their constructors are skipped.
        return _revive, (type(self), self.args, self.__dict__)


# In the order of the constructor's arguments.
_TASK_ERROR_FIELDS = (
    "function_name",
    "traceback_str",
    "cause",
    "proctitle",
    "pid",
    "ip",
    "actor_repr",
    "_actor_id",
    "_quoted_values",
)


class RayTaskError(RayError):
    """A task raised an exception. The error from `get` is also an instance of that one's class.

    If the original has an attribute of the same name as one here, such as `pid` or `cause`, the
    original's value is shown.
    """

    # This class's values of the attributes that the original exception has too.
    _hidden_fields: Mapping[str, Any] = types.MappingProxyType({})

    def __init__(
        self,
        function_name: str,
        traceback_str: str,
        cause: BaseException,
        proctitle: str | None = None,
        pid: int | None = None,
        ip: str | None = None,
        actor_repr: str | None = None,
        actor_id: str | None = None,
        _quoted_values: Mapping[str, str] | None = None,
    ) -> None:
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause
        self.proctitle = proctitle
        self.pid = pid
        self.ip = ip
        self.actor_repr = actor_repr
        self._actor_id = actor_id
        # The values of `env_vars` in its text, with their names. Listings hide them, also where
        # the error is passed on by a task that does not have those variables.
        self._quoted_values = dict(_quoted_values or {})
        self.args = (cause,)

    def as_instanceof_cause(self) -> "RayTaskError":
        """This error as an instance of its cause's class too, where Python allows it."""
        cause = cause_of(self)
        if isinstance(self, type(cause)) or not isinstance(cause, Exception):
            return self
        try:
            dual = copy_as(_dual_class(type(cause)), cause)
            own = _own_fields(cause)
            dual.__dict__.update({**cause.__dict__, **self.__dict__, **own})
            dual.__dict__["_hidden_fields"] = {name: self._field(name) for name in own}
            BaseException.__init__(dual, cause)
        except (TypeError, AttributeError):  # A final class, or one with its own layout.
            return self
        assert isinstance(dual, RayTaskError)
        return dual

    def __str__(self) -> str:
        field = self._field
        place = {"pid": field("pid"), "ip": field("ip"), "actor_id": field("_actor_id")}
        details = ", ".join(f"{key}={value}" for key, value in place.items() if value)
        where = f" ({details})" if details else ""
        call = f"ray::{field('function_name')}(){where}"
        text = field("traceback_str").rstrip()
        if isinstance(cause_of(self), ImportError) and "Traceback" not in text:
            return f"{text}\nThe call was {call}."  # It failed before the function could begin.
        return f"{call}\n{text}"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return _revive_task_error, tuple(map(self._field, _TASK_ERROR_FIELDS))

    def _field(self, name: str) -> Any:
        return self._hidden_fields[name] if name in self._hidden_fields else getattr(self, name)


def cause_of(error: BaseException) -> BaseException:
    """What user code raised, even if that has a `cause` of its own. Any other error is itself."""
    cause: BaseException = error._field("cause") if isinstance(error, RayTaskError) else error
    return cause


def _own_fields(cause: BaseException) -> dict[str, Any]:
    """A user's exception's attributes that have the names of `RayTaskError`'s."""
    fields = {}
    if type(cause).__module__ != __name__:
        for name in _TASK_ERROR_FIELDS:
            if name in vars(cause) or hasattr(type(cause), name):
                with contextlib.suppress(Exception):  # An empty slot, or a property that fails.
                    fields[name] = getattr(cause, name)
    return fields


@entry_point("restore_task_error")
def _revive_task_error(*fields: Any) -> RayTaskError:
    return RayTaskError(*fields).as_instanceof_cause()


_dual_classes: dict[type, type[Any]] = {}


def _dual_class(cause_class: type) -> type[Any]:
    """A subclass of both `RayTaskError` and the class of what a task raised."""
    if cause_class not in _dual_classes:
        name = f"RayTaskError({cause_class.__name__})"
        body: dict[str, Any] = {"__module__": __name__}
        # The cause's own properties would hide the fields of the wrapper.
        body.update(dict.fromkeys(_TASK_ERROR_FIELDS))
        _dual_classes[cause_class] = type(name, (RayTaskError, cause_class), body)
    return _dual_classes[cause_class]


class _WithMessage(RayError):
    """An error whose only argument is an optional message."""

    _opening = ""  # Ray's phrase for this error. It is put first, unless the message has it.

    def __init__(self, error_message: str | None = None) -> None:
        text = str(error_message or ("" if self._opening else type(self).__doc__))
        if self._opening.rstrip(".:") not in text:
            text = f"{self._opening} {text}".rstrip(": ")
        super().__init__(text)
        self.error_message = error_message
        self.message = text


class TaskCancelledError(RayError):
    """The task was cancelled."""

    def __init__(self, task_id: Any = None, error_message: str | None = None) -> None:
        subject = f"Task: {task_id!r}" if task_id else "The task"
        super().__init__(f"{subject} was cancelled. {error_message or ''}".rstrip())
        self.task_id = task_id
        self.error_message = error_message


class WorkerCrashedError(_WithMessage):
    """The process that ran the task died."""

    _opening = "The worker died unexpectedly while executing this task."


class RayActorError(RayError):
    """The base of the errors about an actor's process."""

    def __init__(
        self,
        actor_id: str | None = None,
        error_msg: str = "The actor experienced an error before finishing this task.",
        actor_init_failed: bool = False,
        preempted: bool = False,
    ) -> None:
        super().__init__(error_msg)
        self.actor_id = actor_id
        self.error_msg = error_msg
        self.actor_init_failed = actor_init_failed
        self.preempted = preempted


class ActorDiedError(RayActorError):
    """The actor is dead and will not be restarted.

    `preempted` says whether it was lost with a node that was being drained.
    """

    detail = ""  # Why it died, without the opening sentence. Empty if its constructor raised.

    def __init__(
        self,
        cause: RayTaskError | str | None = None,
        actor_id: str | None = None,
        preempted: bool = False,
    ) -> None:
        if isinstance(cause, RayTaskError):
            text = f"The actor died because of an error raised in its creation task, {cause}"
        else:
            text = f"The actor died unexpectedly before finishing this task. {cause or ''}".rstrip()
            self.detail = cause or ""
        super().__init__(actor_id, text, isinstance(cause, RayTaskError), preempted)
        self.cause = cause if isinstance(cause, RayTaskError) else None

    @staticmethod
    def from_task_error(task_error: RayTaskError) -> "ActorDiedError":
        return ActorDiedError(task_error, task_error._field("_actor_id"))


class ActorUnavailableError(RayActorError):
    """The actor cannot be reached now, and may come back."""

    def __init__(self, error_message: str, actor_id: bytes | None = None) -> None:
        name = actor_id.hex() if actor_id else None
        text = f"The actor {name} is unavailable: {error_message}"
        super().__init__(name, f"{text} The actor is temporarily unavailable, and may come back.")


class ActorUnschedulableError(_WithMessage):
    """The actor can never be placed, or was not within its `schedule_timeout_s`."""

    _opening = "The actor is not schedulable:"
    explanation: Any = None
    """The `shoal.Explanation` of why it was waiting, or None."""


class TaskUnschedulableError(_WithMessage):
    """The task can never be placed, or was not within its `schedule_timeout_s`."""

    _opening = "The task is not schedulable:"
    explanation: Any = None
    """The `shoal.Explanation` of why it was waiting, or None."""


class TaskTimeoutError(_WithMessage):
    """The task ran for longer than its `timeout_s`."""


class TaskPlacementGroupRemoved(_WithMessage):
    """The task's placement group was removed."""

    _opening = "The placement group corresponding to this task has been removed."


class ActorPlacementGroupRemoved(_WithMessage):
    """The actor's placement group was removed."""

    _opening = "The placement group corresponding to this Actor has been removed."


class RuntimeEnvSetupError(_WithMessage):
    """The runtime environment could not be set up."""

    _opening = "Failed to set up runtime environment."


class ActorAlreadyExistsError(ValueError, _WithMessage):
    """The actor's name is taken."""


class ActorHandleNotFoundError(ValueError, _WithMessage):
    """The handle belongs to a runtime that has been shut down."""


class PendingCallsLimitExceeded(RayError):
    """The handle already has `max_pending_calls` calls that have not finished."""


class GetTimeoutError(RayError, TimeoutError):
    """`get` waited for as long as it was allowed to."""


class RaySystemError(RayError):
    """The runtime itself failed, or is gone."""

    def __init__(self, client_exc: object, traceback_str: str | None = None) -> None:
        super().__init__(f"System error: {client_exc}\n{traceback_str or ''}".rstrip())
        self.client_exc = client_exc
        self.traceback_str = traceback_str


class AuthenticationError(RayError, ConnectionError):
    """The cluster's token is missing or wrong."""


class LocalRayletDiedError(_WithMessage):
    """The agent of this process's node died."""

    _opening = "The local raylet died (Shoal calls it the agent)."


class NodeDiedError(_WithMessage):
    """The node that ran the task died."""

    _opening = "The worker died with its node, which is dead or unavailable."


class OutOfMemoryError(_WithMessage):
    """The task was ended because its node ran out of memory."""


class ObjectStoreFullError(_WithMessage):
    """The object store has no room."""

    _opening = "The local object store is full."


class OutOfDiskError(ObjectStoreFullError):
    """The object store is full, and so is the disk that it overflows to."""

    _opening = "Local disk is full, and the local object store is full."


class ObjectLostError(RayError):
    """The object's only copy is gone."""

    _cause = "All copies of {} have been lost."

    def __init__(
        self,
        object_ref_hex: str,
        owner_address: object = None,
        call_site: str = "",
        *,
        detail: str = "",
    ) -> None:
        cause = self._cause.format(object_ref_hex)
        super().__init__(f"Failed to retrieve object {object_ref_hex}. {cause} {detail}".rstrip())
        self.object_ref_hex = object_ref_hex
        self.owner_address = owner_address
        self.call_site = call_site


class OwnerDiedError(ObjectLostError):
    """The object's owner, the process that called put() or .remote(), has exited."""

    _cause = "The object's owner has exited: that is the process that called put() or .remote()."


class ObjectFreedError(ObjectLostError):
    """The object's owner no longer has it."""

    _cause = "The object was freed: its owner no longer has it."


class ObjectFetchTimedOutError(ObjectLostError):
    """The node that has the object did not send it in time."""

    _cause = "Fetch for object {} timed out."


class ObjectReconstructionFailedError(ObjectLostError):
    """The object was lost, and could not be made again from its lineage."""

    _cause = "The object cannot be reconstructed."


class ReferenceCountingAssertionError(ObjectLostError, AssertionError):
    """The object was freed although a reference to it existed."""

    _cause = "The object has already been deleted, although a reference to it existed."


class UnserializableException(RayError):
    """Stands in for an exception whose class does not exist where it was received."""


class ObjectRefStreamEndOfStreamError(RayError):
    """The generator has no more items."""


class AsyncioActorExit(RayError):
    """Never raised: `exit_actor` raises `SystemExit` in every kind of actor."""


class UserCodeException(RayError):
    """A library raises this from an error of its user's code, which `retry_exceptions` sees."""


class RpcError(RayError):
    """A `GcsClient` got no answer. For other calls, a lost connection is a `RaySystemError`."""

    def __init__(self, message: str, rpc_code: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.rpc_code = rpc_code


class PlasmaObjectNotAvailable(RayError):
    """Never raised, but Ray programs may name it."""


class OufOfBandObjectRefSerializationException(RayError):
    """Never raised, but Ray programs may name it, in this spelling of Ray's."""


class CrossLanguageError(RayError):
    """Never raised, but Ray programs may name it. Shoal runs only Python."""


class RayChannelError(RaySystemError):
    """Never raised, but Ray programs may name it. Shoal has no compiled graphs."""


class RayChannelTimeoutError(RayChannelError, TimeoutError):
    """Never raised, but Ray programs may name it. Shoal has no compiled graphs."""


@entry_point("unpickle_cause")
def _unpickle_cause(pickled: bytes, description: str) -> BaseException:
    try:
        cause: BaseException = pickle.loads(pickled)
    except Exception as error:
        return UnserializableException(
            f"Failed to deserialize exception ({error!r}). Original exception:\n{description}"
        )
    return cause
