"""`put`, `get`, `wait`, `cancel` and `free`."""

from collections.abc import Sequence
from typing import Any, TypeVar, overload

from shoal._api.lifecycle import require_client
from shoal._api.objects.generators import ObjectRefGenerator
from shoal._api.objects.refs import ObjectRef, make_ref
from shoal._api.remote.handles import ActorHandle
from shoal._core.owner.records import ObjectRecord
from shoal._core.protocol.messages import SYSTEM_CONCURRENCY_GROUP
from shoal._runtime.serialization.inspection import pickling_error
from shoal._runtime.serialization.layout import Pickled
from shoal._runtime.serialization.pickling import dumps

T = TypeVar("T")
W = TypeVar("W", bound=ObjectRef[Any] | ObjectRefGenerator[Any])

_WAIT_EXPECTED = "wait() expected a list of ray.ObjectRef or ray.ObjectRefGenerator"


def put(value: T, *, _owner: ActorHandle[Any] | None = None) -> ObjectRef[T]:
    """Stores a copy of a value, so that many tasks can share it.

    The object dies with this process or, if an actor is given as its `_owner`, with that actor.
    """
    if isinstance(value, ObjectRef):
        raise TypeError(
            "Calling 'put' on an ray.ObjectRef is not allowed: it refers to a stored value. "
            "To store the reference itself, wrap it in a list."
        )
    client = require_client()
    try:
        pickled = dumps(value)
    except Exception as error:
        raise pickling_error(error, value, "the put value") from None
    if _owner is not None:
        return _put_at(_owner, pickled)
    return make_ref(client.put(pickled))


def _put_at(owner: ActorHandle[Any], pickled: bytes | Pickled) -> ObjectRef[Any]:
    """Has an actor store the pickle. A plain actor does that even in the middle of a call."""
    if not isinstance(owner, ActorHandle):
        raise TypeError(f"_owner must be an actor's handle, not {type(owner).__name__}")
    client = require_client()
    info = client.worker.info if client.worker is not None else None
    if info is not None and info.actor_id == owner._shoal_target.actor_id:
        return make_ref(client.put(pickled))
    data = pickled if isinstance(pickled, bytes) else pickled.to_bytes()
    contained = [] if isinstance(pickled, bytes) else pickled.contained
    call = owner.__ray_call__.options(concurrency_group=SYSTEM_CONCURRENCY_GROUP)
    refs: list[ObjectRef[Any]] = get(call.remote(_put_pickle, data, contained))
    return refs[0]


def _put_pickle(actor: object, data: bytes, contained: list[ObjectRecord]) -> list[ObjectRef[Any]]:
    return [make_ref(require_client().put(Pickled([data], [], contained)))]


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """The value of a reference, or the values of a list of them, once they exist.

    Raises the error of a failed task as soon as there is one, and `GetTimeoutError` when the
    timeout, in seconds, has passed.
    """
    if timeout is not None:
        timeout = _check_get_timeout(timeout)
    if isinstance(object_refs, ObjectRef):
        return require_client().get(object_refs._record, timeout)
    if isinstance(object_refs, list | tuple):
        _check_refs(object_refs)
        return require_client().get_many([ref._record for ref in object_refs], timeout)
    if isinstance(object_refs, ObjectRefGenerator):
        return object_refs
    raise ValueError(
        f"Invalid type of object refs: get() takes an ObjectRef or a list of them, "
        f"not {type(object_refs).__name__}."
    )


def wait(
    ray_waitables: Sequence[W],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[W], list[W]]:
    """Splits a list into `num_returns` that are ready (fewer after a timeout) and the rest.

    A generator is ready when it has an item or has ended. With `fetch_local`, a large value counts
    only once it has been copied to this node.
    """
    client = require_client()
    if type(ray_waitables) is not list:
        _check_is_list(ray_waitables)
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"The 'timeout' argument must be nonnegative. Received {timeout}")
    if not ray_waitables:
        return [], []
    if type(num_returns) is not int or not 0 < num_returns <= len(ray_waitables):
        num_returns = _check_wait_count(num_returns, len(ray_waitables))
    return client.wait(ray_waitables, num_returns, timeout, fetch_local, _check_waitables)


def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any],
    *,
    force: bool = False,
    recursive: bool = True,
) -> None:
    """Cancels the task behind a reference. A running one is interrupted or, by force, killed."""
    if not isinstance(ray_waitable, ObjectRef | ObjectRefGenerator):
        raise TypeError(
            f"ray.cancel() only supported for object refs, not {type(ray_waitable).__name__}. "
            "For actors, try ray.kill()."
        )
    require_client().cancel(ray_waitable._record, bool(force), bool(recursive))


def free(object_refs: ObjectRef[Any] | Sequence[ObjectRef[Any]]) -> None:
    """Drops the values of objects now, and not when their last references go.

    Getting one then raises `ObjectFreedError`. What a process has already read stays valid.
    """
    refs = [object_refs] if isinstance(object_refs, ObjectRef) else object_refs
    require_client().free(records_of(refs, "free"))


def records_of(refs: Sequence[ObjectRef[Any]], function_name: str) -> list[ObjectRecord]:
    if not isinstance(refs, Sequence) or not all(isinstance(ref, ObjectRef) for ref in refs):
        raise TypeError(f"{function_name}() takes a list of ObjectRefs, not {refs!r:.200}")
    return [ref._record for ref in refs]


def _check_get_timeout(timeout: float) -> float | None:
    if isinstance(timeout, bool) or not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if timeout == -1:  # Ray's way of writing "no limit".
        return None
    if not timeout >= 0:
        raise ValueError(f"timeout must be a non-negative number of seconds, not {timeout!r}")
    return float(timeout)


def _check_refs(refs: Sequence[Any]) -> None:
    for kind in set(map(type, refs)):  # By type, because the list may be long.
        if not issubclass(kind, ObjectRef):
            culprit = next(ref for ref in refs if type(ref) is kind)
            raise TypeError(
                f"Attempting to call `get` on the value {culprit!r:.200}, "
                "which is not an ray.ObjectRef."
            )


def _check_is_list(waitables: object) -> None:
    if isinstance(waitables, ObjectRef | ObjectRefGenerator):
        raise TypeError(f"{_WAIT_EXPECTED}, got a single one. Write wait([ref]).")
    if not isinstance(waitables, list | tuple):
        raise TypeError(f"{_WAIT_EXPECTED}, got {type(waitables)}")


def _check_waitables(waitables: Sequence[Any]) -> None:
    for kind in set(map(type, waitables)):
        if not issubclass(kind, ObjectRef | ObjectRefGenerator):
            raise TypeError(f"{_WAIT_EXPECTED}, got list containing {kind}")
    # Records are quicker to compare, but a generator shares its record with its `completed()`.
    records = {waitable._record for waitable in waitables}
    if len(records) < len(waitables) and len(set(waitables)) < len(waitables):
        raise ValueError("Wait requires a list of unique ray_waitables, and one is there twice.")


def _check_wait_count(wanted: Any, available: int) -> int:
    if not hasattr(wanted, "__index__"):
        raise TypeError(f"num_returns must be an integer, not {wanted!r}")
    if wanted <= 0:
        raise ValueError(f"Invalid number of objects to return {wanted}: it must be at least 1.")
    if wanted > available:
        raise ValueError(
            f"num_returns cannot be greater than the number of ray_waitables: "
            f"{wanted} > {available}"
        )
    return int(wanted)
