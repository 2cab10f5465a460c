"""How the client pickles remote functions and actor classes for the workers."""

import time
from typing import Any, NamedTuple

from shoal._core.owner.records import ReleaseMessage, Value
from shoal._core.owner.tasks import Function
from shoal._core.protocol.messages import ExpectedImports, FunctionDropped
from shoal._runtime.client import observer
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.serialization import import_path
from shoal._runtime.serialization.expected_imports import expected_imports
from shoal._runtime.serialization.inspection import pickling_error
from shoal._runtime.serialization.pickling import dumps_with_contents
from shoal._support.sizes import format_size

LARGEST_DEFINITION = 95 * 2**20

_MOST_REMEMBERED = 1024


class PickledDefinition(NamedTuple):
    """A function or a class, ready to be sent."""

    data: bytes
    contained: list[Any]  # The records of the references that it captures.
    value: Value  # The same, as a call carries it. A large one is in the object store.
    imports: ExpectedImports


def pickle_definition(shell: OwnerShell, target: object, description: str) -> PickledDefinition:
    began = time.monotonic()
    try:
        data, contained, contents = dumps_with_contents(target)
    except Exception as error:
        raise pickling_error(error, target, description) from None
    if len(data) > LARGEST_DEFINITION:
        raise ValueError(
            f"{description} is too large: {format_size(len(data))} when pickled, and the limit is "
            f"{format_size(LARGEST_DEFINITION)}. It captures a large value: put() that, and pass "
            "the reference as an argument."
        )
    data = import_path.additions() + data
    if observer.current is not None:
        observer.current.on_register(target, len(data), time.monotonic() - began)
    value = shell.values.pack_pickle(data, contained, shell.address)
    return PickledDefinition(data, contained, value, expected_imports(target, contents))


class FunctionRegistry:
    """Numbers remote functions, so that each is sent to a worker only once."""

    def __init__(self, shell: OwnerShell) -> None:
        self._shell = shell
        self._by_code: dict[tuple[bytes, str, int], Function] = {}

    def register(self, target: object, name: str, max_calls: int) -> Function:
        shell = self._shell
        _, _, code, imports = pickle_definition(shell, target, f"the function {name}")
        function = Function(shell.references.next_number(), name, code, max_calls, imports)
        if not isinstance(code, bytes):
            # It is large or holds references, so workers must drop it when the program does.
            dropped = FunctionDropped(function.number)
            function.release_message = ReleaseMessage(
                shell.owner.release_queue, shell.address, dropped
            )
            return function
        if len(self._by_code) >= _MOST_REMEMBERED:
            self._by_code.clear()
        # A function that is made remote again and again keeps its first number.
        return self._by_code.setdefault((code, name, max_calls), function)
