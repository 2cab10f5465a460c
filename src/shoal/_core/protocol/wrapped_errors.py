"""Wraps one pickled error in another, without unpickling it, which could run user code.

The wrapping happens later, in the process that finally loads the pickle.
"""

import pickle

from shoal._support.pickle_names import DeferredCall, entry_point
from shoal.exceptions import ActorDiedError, RayTaskError, TaskCancelledError, cause_of


def as_argument_error(pickled: bytes, function_name: str) -> bytes:
    """The error of a task whose argument was lost, cancelled or crashed."""
    return pickle.dumps(DeferredCall(_load_argument_error, pickled, function_name))


def as_actor_death(pickled: bytes, actor_id: str) -> bytes:
    """The error of an actor whose constructor, or an argument of it, failed."""
    return pickle.dumps(DeferredCall(_load_actor_death, pickled, actor_id))


def as_interruption(error: TaskCancelledError, function_name: str) -> bytes:
    """The error of a call that was cancelled after it had begun. It is a `RayTaskError` too."""
    return pickle.dumps(DeferredCall(_load_interruption, error, function_name))


@entry_point("interruption")
def _load_interruption(error: TaskCancelledError, function_name: str) -> RayTaskError:
    text = f"{type(error).__name__}: {error}"
    return RayTaskError(function_name, text, error).as_instanceof_cause()


@entry_point("argument_error")
def _load_argument_error(pickled: bytes, function_name: str) -> RayTaskError:
    return argument_error(cause_of(pickle.loads(pickled)), function_name).as_instanceof_cause()


def argument_error(cause: BaseException, function_name: str) -> RayTaskError:
    """The error of a task whose argument failed with `cause`."""
    text = (
        "At least one of the input arguments for this task could not be computed:\n"
        f"{type(cause).__name__}: {cause}"
    )
    return RayTaskError(function_name, text, cause)


@entry_point("actor_death")
def _load_actor_death(pickled: bytes, actor_id: str) -> ActorDiedError:
    return actor_death(pickle.loads(pickled), actor_id)


def actor_death(cause: BaseException, actor_id: str) -> ActorDiedError:
    """The error of an actor whose constructor, or an argument of it, failed with `cause`."""
    reason = f"An argument of its constructor could not be computed: {cause}"
    return ActorDiedError(cause if isinstance(cause, RayTaskError) else reason, actor_id)
