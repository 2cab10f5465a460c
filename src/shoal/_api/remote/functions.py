"""`RemoteFunction`: what `remote` makes of a function."""

import functools
import inspect
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from msgspec.structs import replace

from shoal._api.lifecycle import require_client
from shoal._api.objects.refs import ObjectRef
from shoal._api.options.checks import TASK, Options, option, written_num_returns
from shoal._api.options.requests import check_returns, make_request, make_task_spec
from shoal._api.remote.signatures import Signature, is_generator, parameters_of
from shoal._api.remote.submission import submit_call
from shoal._core.owner.tasks import Function, TaskSpec
from shoal._core.protocol.messages import DYNAMIC, STREAMING
from shoal._core.scheduling.accelerators import NUMBERED_ACCELERATORS
from shoal._runtime.client.client import Client
from shoal._runtime.client.context import InheritedOptions
from shoal._support import variables
from shoal._support.pickle_names import entry_point
from shoal._support.spelling import suggestion

if TYPE_CHECKING:  # Imported when first used, to keep start-up quick.
    from shoal._api.dag.nodes import FunctionNode

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
F = TypeVar("F", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
X = TypeVar("X")

_DEFAULT_RETRIES = 3
_MOST_RETRIES = 2**62


@entry_point("FunctionDefinition")
class _FunctionDefinition:
    """A function, shared by all of its variants with other options. It is pickled at first use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        body = inner if inspect.isroutine(inner) else type(inner).__call__
        if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
            raise ValueError(
                f"'async def' should not be used for remote tasks, as {self.name} is. Call it "
                "through asyncio.run() in a plain function, or make it a method of an actor."
            )
        self.is_generator = inspect.isgeneratorfunction(body)
        self.decorates_generator = is_generator(body)
        self.signature = Signature(self.name, parameters_of(function))
        self._registered: tuple[Client | None, dict[int, Function]] = (None, {})

    def is_generator_with(self, options: Options) -> bool:
        """A decorator may collect what a generator yields, so one streams only if asked to."""
        is_asked = options.get("num_returns") in (STREAMING, DYNAMIC)
        return self.is_generator or (self.decorates_generator and is_asked)

    def register(self, client: Client, max_calls: int) -> Function:
        """The pickled function. It is made once for each client and value of `max_calls`."""
        if self._registered[0] is not client:
            self._registered = (client, {})
        variants = self._registered[1]
        if max_calls not in variants:
            variants[max_calls] = client.register_function(self.function, self.name, max_calls)
        return variants[max_calls]

    def __getstate__(self) -> dict[str, Any]:
        return {  # The keys are stored.
            "function": self.function,
            "name": self.name,
            "is_generator": self.is_generator,
            "decorates_generator": self.decorates_generator,
            "signature": self.signature,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A function that calls itself is still incomplete here, so it cannot be inspected again.
        self.function = state["function"]
        self.name = state["name"]
        self.is_generator = state["is_generator"]
        self.decorates_generator = state.get("decorates_generator", False)  # Format 1 lacks it.
        self.signature = state["signature"]
        self._registered = (None, {})


class _Takes(Protocol[F, R]):
    """A remote function seen as a callable, whose first parameters a type checker can split off."""

    @property
    def _function(self) -> F: ...

    def _remote(self) -> R: ...


class RemoteFunction(Generic[P, R]):
    """A function that runs as a task.

    `P` is what the function takes, and `R` what `.remote()` returns.
    """

    # So that `__dict__` holds only the docstring, and what the program adds.
    __slots__ = ("_definition", "_options", "_cached_spec", "__dict__", "__weakref__")

    def __init__(self, definition: _FunctionDefinition, options: Options) -> None:
        check_returns(definition.name, options, definition.is_generator_with(options))
        self._definition = definition
        self._options = options
        # The spec of its tasks, after the inherited options that went into it.
        self._cached_spec: tuple[InheritedOptions, TaskSpec] | None = None

    @classmethod
    def _wrap(
        cls, function: Callable[..., Any], given: dict[str, Any]
    ) -> "RemoteFunction[..., Any]":
        is_intercepted = hasattr(function, "__ray_invocation_decorator__")
        kind = _InterceptedFunction if is_intercepted else RemoteFunction
        options = TASK.check(given)
        # GPU libraries seldom give memory back. As in Ray, `.options()` has no say in this.
        if options.get("max_calls") is None and (
            options.get("num_gpus") or options.get("gpu_memory")
        ):
            options["max_calls"] = 1
        wrapper: RemoteFunction[..., Any] = kind(_FunctionDefinition(function), options)
        wrapper.__doc__ = function.__doc__
        return wrapper

    def options(self, **options: Any) -> "RemoteFunction[P, R]":
        """The same function with some options changed."""
        if "max_calls" in options:
            raise ValueError(
                "Setting 'max_calls' is not supported in '.options()'. Give it to remote()."
            )
        return type(self)(self._definition, self._options | TASK.check(options))

    # Any argument may be given as a reference. Python's types can say so only position by position.
    @overload
    def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def remote(
        self: "_Takes[Callable[Concatenate[A, Q], Any], X]",
        a: A | ObjectRef[A],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> X: ...
    @overload
    def remote(
        self: "_Takes[Callable[Concatenate[A, B, Q], Any], X]",
        a: A | ObjectRef[A],
        b: B | ObjectRef[B],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> X: ...
    @overload
    def remote(
        self: "_Takes[Callable[Concatenate[A, B, C, Q], Any], X]",
        a: A | ObjectRef[A],
        b: B | ObjectRef[B],
        c: C | ObjectRef[C],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> X: ...
    @overload
    def remote(
        self: "_Takes[Callable[Concatenate[A, B, C, D, Q], Any], X]",
        a: A | ObjectRef[A],
        b: B | ObjectRef[B],
        c: C | ObjectRef[C],
        d: D | ObjectRef[D],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> X: ...
    @overload
    def remote(self, a: Any, b: Any, c: Any, d: Any, e: Any, /, *args: Any, **kwargs: Any) -> R: ...
    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submits a call, and returns at once."""
        client = require_client()
        signature = self._definition.signature
        if kwargs or len(args) not in signature.valid_counts:  # The usual case skips a call.
            signature.check(args, kwargs)
        cached = self._cached_spec
        if cached is None or cached[0] is not client.inherited:
            cached = self._cached_spec = (client.inherited, self._make_spec(client))
        return submit_call(client, cached[1], None, args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> "FunctionNode":
        """The call as a node of a graph, which `execute` submits."""
        from shoal._api.dag.nodes import FunctionNode

        self._definition.signature.check(args, kwargs)
        return FunctionNode(self, args, kwargs)

    # Ray's libraries use the next four private names.

    def _remote(self, args: Any = None, kwargs: Any = None, **options: Any) -> R:
        return self.options(**options).remote(*(args or ()), **(kwargs or {}))

    @property
    def _function(self) -> Callable[P, Any]:
        return self._definition.function

    @property
    def _num_returns(self) -> int | str | None:
        return written_num_returns(self._options)

    @property
    def _function_name(self) -> str:
        return f"{self._definition.function.__module__}.{self._definition.name}"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._definition.name
        raise TypeError(
            f"Remote functions cannot be called directly. Write '{name}.remote()', not '{name}()'."
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in ("__name__", "__qualname__"):
                return self._definition.name
            hint = "" if name.startswith("_") else suggestion(name, ("remote", "options", "bind"))
            raise AttributeError(f"A remote function has no attribute {name!r}.{hint}")

    def __getstate__(self) -> dict[str, Any]:
        # The keys are stored.
        return {**vars(self), "_definition": self._definition, "_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._definition = state.pop("_definition")
        self._options = state.pop("_options")
        self._cached_spec = None
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"RemoteFunction({self._definition.name})"

    def _make_spec(self, client: Client) -> TaskSpec:
        definition, options = self._definition, self._options
        retries = options.get("max_retries")
        if retries is None:
            retries = variables.number("RAY_TASK_MAX_RETRIES", _DEFAULT_RETRIES, -1, _MOST_RETRIES)
        yields = definition.is_generator_with(options)
        spec = make_task_spec(definition.name, options, yields, retries)
        spec.request = make_request(client, options, definition.name, for_actor=False)
        # A process keeps such a device to itself for as long as it lives.
        has_devices = any(name in NUMBERED_ACCELERATORS for name, _ in spec.request.shape)
        max_calls = option(options, "max_calls", 1 if has_devices else 0)
        spec.function = definition.register(client, max_calls)
        if spec.function.imports.starts_cold:
            spec.request = replace(spec.request, starts_cold=True)
        return spec


@entry_point("InterceptedFunction")
class _InterceptedFunction(RemoteFunction[..., Any]):
    """Its function has a `__ray_invocation_decorator__`, which wraps each call at the caller."""

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        submit = super().remote
        decorate = self._definition.function.__ray_invocation_decorator__  # type: ignore[attr-defined]
        return decorate(lambda args, kwargs: submit(*args, **kwargs))(args, kwargs)
