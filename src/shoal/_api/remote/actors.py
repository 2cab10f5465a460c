"""`ActorClass`: what `remote` makes of a class. Also `method` and `exit_actor`."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import msgspec

from shoal._api.language import Language
from shoal._api.lifecycle import require_client
from shoal._api.options.checks import ACTOR, METHOD, Options, option
from shoal._api.options.requests import check_returns, make_request
from shoal._api.remote import library_actors
from shoal._api.remote.handles import ActorHandle, ActorInterface, MethodSpec, make_handle
from shoal._api.remote.signatures import ANY_ARGUMENTS, Signature, is_generator, parameters_of
from shoal._api.remote.submission import pickle_arguments
from shoal._api.remote.super_calls import bind_super_calls
from shoal._core.ids import new_actor_id
from shoal._core.protocol.messages import SYSTEM_CONCURRENCY_GROUP, ActorInfo
from shoal._runtime.client import current
from shoal._runtime.client.actors import NewActor
from shoal._runtime.client.client import Client
from shoal._runtime.client.definitions import PickledDefinition
from shoal._runtime.serialization.pickling import dumps_standalone
from shoal._support.pickle_names import entry_point
from shoal._support.spelling import suggestion, unknown
from shoal.exceptions import ActorAlreadyExistsError

if TYPE_CHECKING:  # Imported when first used, to keep start-up quick.
    from shoal._api.dag.nodes import ClassNode

T_co = TypeVar("T_co", covariant=True)
M = TypeVar("M")

ASYNC_CONCURRENCY = 1000
_OPTIONS_ATTRIBUTE = "__ray_method_options__"
_OPTIONS_OF_ALL_METHODS = (
    "_labels",
    "max_task_retries",
    "enable_task_events",
    "_actor_generator_backpressure_num_objects",
)
_BUILT_IN_METHODS = {
    "__ray_ready__": MethodSpec([]),
    "__ray_terminate__": MethodSpec([]),
    "__ray_call__": MethodSpec(
        [("fn", int(inspect.Parameter.POSITIONAL_OR_KEYWORD), False), *ANY_ARGUMENTS]
    ),
}
# `copy` and `pickle` look for these, and must not find those of the user's class.
_NEVER_FORWARDED = ("__deepcopy__", "__copy__", "__getnewargs__", "__getnewargs_ex__")


class ActorClassInheritanceException(TypeError):
    """A class tried to inherit from an actor class."""


def exit_actor() -> NoReturn:
    """Ends the calling actor for good. If the call catches the `SystemExit`, it ends afterwards.

    Other calls that are running get a limited time to finish, and no new one begins.
    """
    worker = current.client.worker if current.client is not None else None
    if worker is None or worker.info is None:
        raise TypeError("exit_actor API is called on a non-actor worker: use it inside an actor")
    worker.request_exit()
    raise SystemExit(0)


def method(*args: Any, **options: Any) -> Callable[[M], M]:
    """Sets the default options of an actor's method."""
    checked = METHOD.check(options)

    def annotate(function: M) -> M:
        inner: Any = getattr(function, "__func__", function)
        check_returns(inner.__name__, checked, is_generator(inner))
        given = {name: value for name, value in checked.items() if value is not None}
        setattr(inner, _OPTIONS_ATTRIBUTE, given)
        return function

    if len(args) == 1 and callable(args[0]) and not options:
        return annotate(args[0])  # type: ignore[no-any-return]
    if args:
        raise TypeError("method() takes only options by keyword, as in method(num_returns=2)")
    return annotate


def _is_method(name: str, member: Any) -> bool:
    if inspect.isfunction(member) or (callable(member) and hasattr(member, "__wrapped__")):
        return True
    if isinstance(member, functools.partialmethod | functools.singledispatchmethod):
        return True
    is_compiled = callable(member) and inspect.isroutine(member)  # Such as `set.add`.
    return is_compiled and name not in vars(object)


@entry_point("ActorDefinition")
class _ActorDefinition:
    """A class, shared by all of its variants with other options. It is pickled at first use."""

    def __init__(self, cls: type[Any], given: dict[str, Any]) -> None:
        bind_super_calls(cls)
        self.cls = cls
        self.given = given  # The options of `remote`, as written.
        self.methods = dict(_BUILT_IN_METHODS)
        self.is_async = False
        for name in dir(cls):
            raw = inspect.getattr_static(cls, name, None)
            function = raw.__func__ if isinstance(raw, staticmethod | classmethod) else raw
            if _is_method(name, function):
                is_bound = inspect.isbuiltin(raw) or inspect.ismethod(raw)
                has_self = not (is_bound or isinstance(raw, staticmethod))
                self._add_method(name, function, has_self)
        constructor = self.methods.pop("__init__", None)
        parameters = constructor.parameters if constructor else parameters_of(cls)
        self.signature = Signature(cls.__name__, parameters)
        self._registered: tuple[Client, PickledDefinition] | None = None

    def register(self, client: Client) -> PickledDefinition:
        """The pickled class. It is made once for each client."""
        if self._registered is None or self._registered[0] is not client:
            self._registered = (client, client.register_class(self.cls))
        return self._registered[1]

    def _add_method(self, name: str, function: Any, has_self: bool) -> None:
        options = getattr(function, _OPTIONS_ATTRIBUTE, {})
        parameters = parameters_of(function, has_self)
        spec = self.methods[name] = MethodSpec(parameters, is_generator(function), options)
        if decorator := getattr(function, "__ray_invocation_decorator__", None):
            spec.invocation_decorator = dumps_standalone(decorator)[0]
        # A plain wrapper may run a coroutine to its end, so under a wrapper only generators count.
        is_async_generator = any(
            map(inspect.isasyncgenfunction, (function, inspect.unwrap(function)))
        )
        if inspect.iscoroutinefunction(function) or is_async_generator:
            self.is_async = True

    def __getstate__(self) -> dict[str, Any]:
        return {  # The keys are stored.
            "cls": self.cls,
            "given": self.given,
            "methods": self.methods,
            "is_async": self.is_async,
            "signature": self.signature,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A class that refers to itself is still incomplete here, so it cannot be inspected again.
        self.cls = state["cls"]
        self.given = state.get("given", {})  # Format 1 lacks it.
        self.methods = state["methods"]
        self.is_async = state["is_async"]
        self.signature = state["signature"]
        self._registered = None


class ActorClass(Generic[T_co]):
    """A class whose instances are actors. It forwards other attributes to the plain class."""

    # So that `__dict__` holds only the docstring and module, and what the program adds.
    __slots__ = ("_definition", "_options", "__dict__", "__weakref__")

    def __init__(self, definition: _ActorDefinition, options: Options) -> None:
        self._definition = definition
        self._options = options
        if options.get("allow_out_of_order_execution") is False and self._is_concurrent():
            raise ValueError(
                "allow_out_of_order_execution cannot be False: async actors and multi-threaded "
                "actors can't execute actor tasks in order"
            )

    @classmethod
    def _wrap(cls, wrapped: type[Any], given: dict[str, Any]) -> "ActorClass[Any]":
        wrapper: ActorClass[Any] = ActorClass(_ActorDefinition(wrapped, given), ACTOR.check(given))
        wrapper.__doc__ = wrapped.__doc__
        wrapper.__module__ = wrapped.__module__
        return wrapper

    @property
    def __ray_actor_class__(self) -> type[T_co]:
        return self._definition.cls

    @property
    def __ray_metadata__(self) -> Any:
        """Where Ray keeps the plain class, and the options that `remote` was given."""
        cls = self._definition.cls
        written = dict.fromkeys(ACTOR.checks) | {"max_restarts": 0, "max_task_retries": 0}
        return types.SimpleNamespace(
            modified_class=cls,
            class_name=cls.__name__,
            language=Language.PYTHON,
            is_cross_language=False,
            **written | self._definition.given,
        )

    @property
    def _default_options(self) -> dict[str, Any]:
        return dict(self._definition.given)

    def options(self, **options: Any) -> "ActorClass[T_co]":
        """The same class with some options changed."""
        return ActorClass(self._definition, self._options | ACTOR.check(options))

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle[T_co]:
        """Starts an actor, and returns its handle at once."""
        definition, options = self._definition, self._options
        definition.signature.check(args, kwargs)
        if options.get("get_if_exists") and not options.get("name"):
            raise ValueError("The actor name must be specified to use `get_if_exists`.")
        client = require_client()
        interface = self._make_interface(client)
        encoded_interface = msgspec.msgpack.encode(interface)
        info = self._make_info(client, encoded_interface)
        request = make_request(client, options, info.class_name, for_actor=True)
        arguments, inputs = pickle_arguments(info.class_name, args, kwargs)
        actor = client.create_actor(
            NewActor(
                info=info,
                request=request,
                code=definition.register(client),
                arguments=arguments,
                inputs=inputs,
                interface=encoded_interface,
                is_async=definition.is_async,
                is_ordered=interface.is_ordered,
                concurrency_limits=self._concurrency_limits(),
                schedule_timeout_s=options.get("schedule_timeout_s"),
                announces_restarts=library_actors.must_announce_restarts(definition.cls),
            )
        )
        if actor.actor_id != info.actor_id and not options.get("get_if_exists"):
            raise ActorAlreadyExistsError(
                f"The name {info.name} (namespace={info.namespace}) is already taken. Choose "
                "another, or use get_actor() or get_if_exists=True."
            )
        return make_handle(actor.actor_id, actor.creator, actor.interface, actor.keepalive)

    def bind(self, /, *args: Any, **kwargs: Any) -> "ClassNode":
        """The actor as a node of a graph, which `execute` starts."""
        from shoal._api.dag.nodes import ClassNode

        self._definition.signature.check(args, kwargs)
        return ClassNode(self, args, kwargs)

    def _remote(self, args: Any = None, kwargs: Any = None, **options: Any) -> ActorHandle[T_co]:
        return self.options(**options).remote(*(args or ()), **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name == "_definition" or name in _NEVER_FORWARDED:
            raise AttributeError(name)
        cls = self._definition.cls
        try:
            return getattr(cls, name)
        except AttributeError:
            known = ["remote", "options", *dir(cls)]
            hint = "" if name.startswith("_") else suggestion(name, known)
            message = f"The actor class {cls.__name__} has no attribute {name!r}.{hint}"
            raise AttributeError(message) from None

    def __dir__(self) -> list[str]:
        inherited = set(dir(self._definition.cls)).difference(_NEVER_FORWARDED)
        return sorted({*super().__dir__(), *inherited})

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._definition.cls.__name__
        raise TypeError(
            f"Actors cannot be instantiated directly. Instead of '{name}()', use '{name}.remote()'."
        )

    def __or__(self, other: Any) -> Any:
        """For annotations such as `Counter | None`."""
        return self._definition.cls | other

    def __ror__(self, other: Any) -> Any:
        return other | self._definition.cls

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._definition.cls)

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise ActorClassInheritanceException(
            "Inheriting from actor classes is not currently supported, and "
            f"{self._definition.cls.__name__} is one. Inherit from a plain class, and make the "
            "subclass remote."
        )

    def __getstate__(self) -> dict[str, Any]:
        # The keys are stored.
        return {**vars(self), "_definition": self._definition, "_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._definition = state.pop("_definition")
        self._options = state.pop("_options")
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"ActorClass({self._definition.cls.__name__})"

    def _concurrency_limits(self) -> dict[str, int]:
        """How many calls may run at once, by concurrency group. "" is the default group."""
        usual = ASYNC_CONCURRENCY if self._definition.is_async else 1
        limit = option(self._options, "max_concurrency", usual)
        return {"": limit, **option(self._options, "concurrency_groups", {})}

    def _is_concurrent(self) -> bool:
        return self._definition.is_async or self._concurrency_limits() != {"": 1}

    def _make_interface(self, client: Client) -> ActorInterface:
        definition, options = self._definition, self._options
        groups = list(option(options, "concurrency_groups", ()))
        for name, spec in definition.methods.items():
            group = spec.options.get("concurrency_group")
            if group and group not in (*groups, SYSTEM_CONCURRENCY_GROUP):
                kind = f"concurrency group for {definition.cls.__name__}.{name}"
                raise ValueError(unknown(kind, group, groups))
        return ActorInterface(
            class_name=definition.cls.__name__,
            methods=definition.methods,
            concurrency_groups=groups,
            is_ordered=not option(options, "allow_out_of_order_execution", self._is_concurrent()),
            max_pending_calls=option(options, "max_pending_calls", -1),
            defaults={key: options.get(key) for key in _OPTIONS_OF_ALL_METHODS},
            cluster_id=client.site.cluster_id,
            is_internal=library_actors.is_internal(definition.cls),
        )

    def _make_info(self, client: Client, interface: bytes) -> ActorInfo:
        job, options = client.job, self._options
        name = option(options, "name", "")
        lifetime = options.get("lifetime")
        return ActorInfo(
            actor_id=new_actor_id(job.job_id),
            class_name=self._definition.cls.__name__,
            name=name,
            namespace=option(options, "namespace", job.namespace),
            detached=job.detach_actors if lifetime is None else lifetime == "detached",
            max_restarts=option(options, "max_restarts", 0),
            interface=interface if name else b"",  # Only `get_actor` needs it from there.
            is_library_helper=lifetime == "detached"
            and library_actors.is_helper(self._definition.cls),
            is_internal=library_actors.is_internal(self._definition.cls),
        )
