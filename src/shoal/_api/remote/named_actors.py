"""Finds actors by their names.

The control service is asked each time, so the answer is never out of date. Ray instead remembers a
name until it hears of the actor's death, and Serve counts on that: its replicas look up a proxy for
each request, also while the control service is down. So Serve's own names are remembered here too.
"""

from typing import Any

from shoal._api.lifecycle import require_client
from shoal._api.options.checks import ACTOR
from shoal._api.remote.handles import ActorHandle, make_handle
from shoal._core.protocol.messages import ActorState, FindActor, ListActors
from shoal._runtime.client.client import Client
from shoal._support.spelling import suggestion

_SERVE_NAMESPACE = "serve"
_MOST_REMEMBERED = 4096

_serve_actors: dict[str, ActorHandle[Any]] = {}


def get_actor(name: str, namespace: str | None = None) -> ActorHandle[Any]:
    """A handle to a named actor. It does not keep the actor alive."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"Please supply a non-empty value to get_actor, not {name!r}")
    client = require_client()
    namespace = ACTOR.check({"namespace": namespace})["namespace"] or client.job.namespace
    if namespace == _SERVE_NAMESPACE and (handle := _remembered(client, name)) is not None:
        return handle
    found = client.ask(FindActor(name, namespace))
    if found is not None:
        handle = make_handle(found.actor_id, found.creator, found.interface)
        if namespace == _SERVE_NAMESPACE:
            _remember(name, handle)
        return handle
    named = client.ask(ListActors())
    if elsewhere := [space for space, other in named if other == name]:
        hint = f" There is one in the namespace {elsewhere[0]!r}."
    else:
        hint = suggestion(name, [other for space, other in named if space == namespace])
    raise ValueError(
        f"Failed to look up actor with name {name!r} in the namespace {namespace!r}: it was never "
        f"created, or has died.{hint}"
    )


def list_named_actors(all_namespaces: bool = False) -> list[str] | list[dict[str, str]]:
    """The names of the live actors in this namespace, or the name and namespace of each."""
    client = require_client()
    named = client.ask(ListActors())
    if all_namespaces:
        return [{"name": name, "namespace": namespace} for namespace, name in named]
    return [name for namespace, name in named if namespace == client.job.namespace]


def _remembered(client: Client, name: str) -> ActorHandle[Any] | None:
    """The actor that last had this name in Serve's namespace, if it is known to be alive."""
    handle = _serve_actors.get(name)
    if handle is None:
        return None
    target = handle._shoal_target
    if target.interface.cluster_id != client.site.cluster_id:
        return None
    return handle if client.actor_state(target) is ActorState.ALIVE else None


def _remember(name: str, handle: ActorHandle[Any]) -> None:
    if len(_serve_actors) >= _MOST_REMEMBERED:
        _serve_actors.clear()
    _serve_actors[name] = handle
