"""The instance of an actor: its construction, its methods, and its end."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from shoal._core.protocol.messages import (
    ActorConstructed,
    ConstructActor,
    ExitReason,
    WorkerExiting,
)
from shoal._core.protocol.wrapped_errors import as_actor_death
from shoal._runtime.client.client import Client
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.worker import cleanup
from shoal._runtime.worker.arguments import load_arguments, load_function
from shoal._runtime.worker.exiting import Exit
from shoal._runtime.worker.printing import Printing
from shoal._runtime.worker.results import Results

_LONGEST_LABEL = 100

_BUILT_IN_METHODS: dict[str, Callable[..., Any]] = {
    "__ray_ready__": lambda instance: True,
    "__ray_call__": lambda instance, fn, /, *args, **kwargs: fn(instance, *args, **kwargs),
}


class ActorInstance:
    """Holds the user's object, if this worker is an actor. Nothing else may keep that alive."""

    def __init__(
        self,
        shell: OwnerShell,
        client: Client,
        results: Results,
        printing: Printing,
        exit: Exit,
        request_exit: Callable[[], None],
    ) -> None:
        self.label = ""  # Its `repr`, if the class defines one, to mark what it prints.
        self.is_constructed = False
        self._instance: Any = None
        self._shell = shell
        self._client = client
        self._results = results
        self._printing = printing
        self._exit = exit
        self._request_exit = request_exit

    @property
    def module(self) -> str:
        return type(self._instance).__module__

    @contextlib.contextmanager
    def constructing(self, creation: ConstructActor) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
        """Gives the actor's class and arguments. The block passes what it makes to `keep`.

        If the block raises, the process ends, and the actor's callers get the error.
        """
        shell, name = self._shell, creation.info.class_name
        code, arguments, inputs = shell.receive_constructor(creation.actor_spec)
        try:
            cls = load_function(shell.values, code, name)
            if creation.actor_spec.imports.starts_cold and cls.__module__.startswith("ray."):
                # A library's controller hands the user's code on to actors, and cannot read it.
                self._client.starts_actors_cold = True
            yield cls, *load_arguments(shell.values, arguments, inputs)
        except BaseException as error:
            if self._exit.is_requested or self._exit.must_leave_for(error):
                self._exit.leave_for(error)
            failure = self._results.pack_error(error, f"{name}.__init__").data
            assert isinstance(failure, bytes)
            death = as_actor_death(failure, creation.info.actor_id.hex())
            self._exit.leave(WorkerExiting(ExitReason.SETUP_RAISED, death))
        self._printing.finish_lines()
        if any("__repr__" in vars(base) for base in type(self._instance).__mro__[:-1]):
            with contextlib.suppress(Exception):
                self.label = repr(self._instance)[:_LONGEST_LABEL]
        # The creator lets go of the arguments when it hears that the actor is up.
        shell.wait_until_borrows_confirmed()
        shell.tell(shell.agent, ActorConstructed(creation.lease))

    def keep(self, instance: object) -> None:
        if self._exit.is_requested or self._exit.was_stopped:  # The constructor has caught that.
            raise SystemExit(0)
        self._instance = instance
        self.is_constructed = True

    def method(self, name: str) -> Callable[..., Any]:
        """The class's method, even if the instance has an attribute of the same name."""
        instance = self._instance
        cls = type(instance)
        for base in cls.__mro__:
            if (member := base.__dict__.get(name)) is not None:
                bind = getattr(type(member), "__get__", None)
                return member if bind is None else bind(member, instance, cls)  # type: ignore[no-any-return]
        if name == "__ray_terminate__":
            return self._terminate
        if name in _BUILT_IN_METHODS:
            return partial(_BUILT_IN_METHODS[name], instance)
        return getattr(instance, name)  # type: ignore[no-any-return]

    def shut_down(self, run_hook: Callable[[Callable[[], object]], object]) -> None:
        """Has `run_hook` call its `__ray_shutdown__`, and then lets go of it."""
        if hasattr(type(self._instance), "__ray_shutdown__"):
            with cleanup.errors_printed():
                run_hook(self.method("__ray_shutdown__"))
        if self._instance is not None:
            holder = [self._instance]
            self._instance = None
            cleanup.drop(holder)

    def _terminate(self) -> NoReturn:
        self._request_exit()
        raise SystemExit(0)
