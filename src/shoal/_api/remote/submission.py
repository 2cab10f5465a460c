"""Pickles the arguments of a call, submits it, and wraps its results in references."""

import pickle
from typing import Any

from shoal._api.objects.generators import ObjectRefGenerator, pack_items
from shoal._api.objects.refs import ObjectRef, make_ref
from shoal._core.owner.records import ObjectRecord
from shoal._core.owner.tasks import TaskSpec
from shoal._runtime.client.client import Client
from shoal._runtime.client.holders import ActorTarget
from shoal._runtime.client.streams import ResultStream
from shoal._runtime.serialization import import_path
from shoal._runtime.serialization.inspection import pickling_error
from shoal._runtime.serialization.layout import Pickled
from shoal._runtime.serialization.pickling import ATOMS, INLINE_LIMIT, dumps

Inputs = list[tuple[int | str, ObjectRecord]]
"""The arguments that are references, each with its position or keyword."""

_all_atoms = ATOMS.issuperset
_new = object.__new__


def submit_call(
    client: Client,
    spec: TaskSpec,
    actor: ActorTarget | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Submits a task, or a call to `actor`, and returns what `.remote()` returns for it."""
    pickled: bytes | Pickled
    inputs = None
    # For speed, a few numbers and strings are given straight to `pickle`.
    if (
        kwargs
        or not _all_atoms(map(type, args))
        or import_path.additions()
        or len(pickled := pickle.dumps(args, 5)) > INLINE_LIMIT
    ):
        pickled, inputs = pickle_arguments(spec.name, args, kwargs)
    results = client.submit(spec, actor, pickled, inputs, pack_items)
    if spec.call_options is not None:
        return _wrap_results(results, spec.call_options.num_returns)
    # The usual case, with `make_ref` written out to save a call.
    ref: ObjectRef[Any] = _new(ObjectRef)
    ref._record = results[0]  # type: ignore[index]
    return ref


def _wrap_results(results: list[ObjectRecord] | ResultStream, num_returns: int) -> Any:
    if isinstance(results, ResultStream):
        return ObjectRefGenerator(results)
    if num_returns == 0:
        return None
    return list(map(make_ref, results)) if num_returns > 1 else make_ref(results[0])


def pickle_arguments(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[bytes | Pickled, Inputs | None]:
    """Pickles the arguments, with None in place of each reference. This changes `kwargs`."""
    inputs: Inputs = []
    for position, argument in enumerate(args):
        if type(argument) is ObjectRef:
            inputs.append((position, argument._record))
    if inputs:
        args = tuple([None if type(argument) is ObjectRef else argument for argument in args])
    for keyword, argument in kwargs.items():
        if type(argument) is ObjectRef:
            inputs.append((keyword, argument._record))
            kwargs[keyword] = None
    try:
        return dumps([args, kwargs] if kwargs else args, import_path.additions()), inputs or None
    except Exception as error:
        named = {f"argument {number}": argument for number, argument in enumerate(args, 1)}
        raise pickling_error(
            error, _Arguments(named | kwargs), f"the arguments of {name}"
        ) from None


class _Arguments:
    """Has the arguments as attributes, so that a pickling error can name the one at fault."""

    def __init__(self, by_name: dict[str, Any]) -> None:
        self.__dict__ = by_name
