"""Handles to actors, and the function that kills an actor."""

import functools
import pickle
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import msgspec

from shoal._api.lifecycle import require_client
from shoal._api.options.checks import METHOD, Options, option, written_num_returns
from shoal._api.options.requests import make_task_spec
from shoal._api.remote.signatures import Parameters, Signature
from shoal._api.remote.submission import submit_call
from shoal._core.ids import ActorId
from shoal._core.owner.records import ObjectRecord
from shoal._core.owner.tasks import TaskSpec
from shoal._core.protocol.messages import (
    STREAMING,
    SYSTEM_CONCURRENCY_GROUP,
    ActorState,
    KillActor,
)
from shoal._core.protocol.public_ids import ActorID
from shoal._runtime.client.client import Client
from shoal._runtime.client.holders import ActorHolder, ActorTarget
from shoal._support.pickle_names import entry_point
from shoal._support.spelling import suggestion, unknown
from shoal.exceptions import ActorHandleNotFoundError

T_co = TypeVar("T_co", covariant=True)

# The values of Ray's `ActorTableData.ActorState`.
_RAY_STATE_NUMBERS = {ActorState.ALIVE: 2, ActorState.RESTARTING: 3, ActorState.DEAD: 4}


@entry_point("MethodSpec")
class MethodSpec(msgspec.Struct, array_like=True):
    """What a caller must know of one method. It is stored, so add fields only at the end."""

    parameters: Parameters
    is_generator: bool = False
    options: dict[str, Any] = {}
    invocation_decorator: bytes = b""  # Pickled.


class ActorInterface(msgspec.Struct, array_like=True, dict=True):
    """What a caller must know of an actor, without importing its class.

    It is stored with a detached actor, so add fields only at the end.
    """

    class_name: str
    methods: dict[str, MethodSpec]
    concurrency_groups: list[str]
    is_ordered: bool
    max_pending_calls: int
    defaults: dict[str, Any]  # Options of all its methods.
    cluster_id: str
    is_internal: bool = False

    @functools.cached_property
    def prepared(self) -> dict[str, tuple[Signature, TaskSpec]]:
        """The signature and the default spec of each method that has been used."""
        return {}

    def make_spec(self, name: str, given: Options) -> TaskSpec:
        """The spec for calls of a method with these options."""
        method = self.methods[name]
        given = {key: value for key, value in given.items() if value is not None}
        options = self.defaults | method.options | given
        group = options.get("concurrency_group")
        if group and group not in (*self.concurrency_groups, SYSTEM_CONCURRENCY_GROUP):
            kind = f"concurrency group of {self.class_name}"
            raise ValueError(unknown(kind, group, self.concurrency_groups))
        retries = option(options, "max_task_retries", 0)
        spec = make_task_spec(f"{self.class_name}.{name}", options, method.is_generator, retries)
        spec.method = name
        spec.is_internal = self.is_internal
        spec.labels = option(self.defaults, "_labels", {}) | spec.labels  # A call adds to them.
        return spec


@functools.lru_cache(maxsize=256)
def _decode_interface(interface: bytes) -> ActorInterface:
    return msgspec.msgpack.decode(interface, type=ActorInterface)


@entry_point("ActorTarget")
class _HandleTarget(ActorTarget):
    """What a handle and its methods share.

    The methods refer to this and not to the handle, because a cycle would keep the actor alive
    until the next garbage collection.
    """

    __slots__ = ("encoded", "interface")

    def __init__(
        self, actor_id: ActorId, creator: str, encoded: bytes, keepalive: ObjectRecord | None
    ) -> None:
        self.actor_id = actor_id
        self.creator = creator
        self.encoded = encoded
        self.interface = _decode_interface(encoded)
        self.is_ordered = self.interface.is_ordered
        self.max_pending_calls = self.interface.max_pending_calls
        self.keepalive = keepalive

    def __reduce__(self) -> tuple[Any, ...]:
        return _HandleTarget, (self.actor_id, self.creator, self.encoded, self.keepalive)

    def __deepcopy__(self, memo: object) -> "_HandleTarget":
        return self

    def client(self) -> Client:
        """This process's client, provided that it is connected to the actor's cluster."""
        client = require_client()
        if self.interface.cluster_id != client.site.cluster_id:
            raise ActorHandleNotFoundError(
                "ActorHandle objects are not valid across Ray sessions: this one, to a "
                f"{self.interface.class_name}, is from a runtime that has been shut down. Create "
                "the actor again."
            )
        return client


class ActorMethod:
    """A method of one actor. `.remote()` calls it."""

    def __init__(self, target: _HandleTarget, name: str, options: Options | None = None) -> None:
        interface = target.interface
        if name not in interface.prepared:
            title = f"{interface.class_name}.{name}"
            signature = Signature(title, interface.methods[name].parameters)
            interface.prepared[name] = (signature, interface.make_spec(name, {}))
        self._target = target
        self._method_name = name
        self._options = options or {}
        self._signature, self._spec = interface.prepared[name]
        if options:
            self._spec = interface.make_spec(name, options)

    def options(self, **options: Any) -> "ActorMethod":
        merged = self._options | METHOD.check(options)
        return type(self)(self._target, self._method_name, merged)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submits a call, and returns at once."""
        target = self._target
        client = target.client()
        if kwargs or len(args) not in self._signature.valid_counts:  # The usual case skips a call.
            self._signature.check(args, kwargs)
        return submit_call(client, self._spec, target, args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """The call as a node of a graph; with `num_returns`, a node for each result."""
        from shoal._api.dag.nodes import ClassMethodNode, OneResultNode  # Not needed at start-up.

        self._signature.check(args, kwargs)
        node = ClassMethodNode(self, args, kwargs)
        count = self._num_returns
        if isinstance(count, int) and count > 1:
            return tuple(OneResultNode(node, index) for index in range(count))
        return node

    def _remote(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        return self.options(**options).remote(*(args or ()), **(kwargs or {}))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._method_name
        raise TypeError(
            f"Actor methods cannot be called directly. Write 'object.{name}.remote()', "
            f"not 'object.{name}()'."
        )

    @property
    def _num_returns(self) -> int | str | None:
        spec = self._target.interface.methods[self._method_name]
        usual = {"num_returns": STREAMING if spec.is_generator else 1}
        return written_num_returns(usual | spec.options | self._options)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            hint = "" if name.startswith("_") else suggestion(name, ("remote", "options", "bind"))
            raise AttributeError(f"An actor's method has no attribute {name!r}.{hint}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._target, self._method_name, self._options)


@entry_point("InterceptedMethod")
class _InterceptedMethod(ActorMethod):
    """Its method has a `__ray_invocation_decorator__`, which wraps each call at the caller."""

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        submit = super().remote
        spec = self._target.interface.methods[self._method_name]
        decorate = pickle.loads(spec.invocation_decorator)
        return decorate(lambda args, kwargs: submit(*args, **kwargs))(args, kwargs)


class ActorHandle(ActorHolder, Generic[T_co]):
    """A reference to an actor. It has an `ActorMethod` for each method of the actor's class."""

    _shoal_target: _HandleTarget

    def __init__(self, target: _HandleTarget) -> None:
        self._shoal_target = target
        for name in "__repr__", "__str__":  # These would never reach `__getattr__`.
            if name in target.interface.methods:
                self.__dict__[name] = ActorMethod(target, name)

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._shoal_target.actor_id)

    _ray_actor_id = _actor_id

    def _get_local_state(self) -> int | None:
        """Ray's number for the state that this process last heard of. It does not wait.

        It is None until the actor is known to have started or died.
        """
        target = self._shoal_target
        return _RAY_STATE_NUMBERS.get(target.client().actor_state(target))

    def __getattr__(self, name: str) -> ActorMethod:
        target = self._shoal_target
        methods = target.interface.methods
        if name not in methods or name in _NEVER_REMOTE:
            hint = "" if name.startswith("_") else suggestion(name, methods)
            raise AttributeError(
                f"'ActorHandle' object has no attribute {name!r}: {target.interface.class_name} "
                f"has no such method.{hint}"
            )
        kind = _InterceptedMethod if methods[name].invocation_decorator else ActorMethod
        method = self.__dict__[name] = kind(target, name)
        return method

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._shoal_target.interface.methods})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and other._actor_id == self._actor_id

    def __hash__(self) -> int:
        return hash(self._shoal_target.actor_id)

    def __repr__(self) -> str:
        return f"Actor({self._shoal_target.interface.class_name}, {self._actor_id.hex()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._shoal_target,)


_NEVER_REMOTE = ("__deepcopy__", "__copy__", "__setstate__")  # `copy` looks for these on instances.


def make_handle(
    actor_id: ActorId, creator: str, interface: bytes, keepalive: ObjectRecord | None = None
) -> ActorHandle[Any]:
    return ActorHandle(_HandleTarget(actor_id, creator, interface, keepalive))


def kill(actor: ActorHandle[Any], *, no_restart: bool = True) -> None:
    """Kills an actor's process at once. Its pending calls fail."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(
            f"ray.kill() only supported for actors, not {type(actor).__name__}. For tasks, try "
            "ray.cancel()."
        )
    target = actor._shoal_target
    reason = "The actor is dead because it was killed by `ray.kill`."
    order = KillActor(target.actor_id, reason, may_restart=not no_restart, creator=target.creator)
    target.client().ask(order)
