"""Actors, under Ray's import path."""

from shoal.api.actor_exit import exit_actor
from shoal.api.actors import ActorClass, ActorClassInheritanceException, method
from shoal.api.handles import ActorHandle, ActorMethod

ActorProxy = ActorHandle

__all__ = [
    "ActorClass",
    "ActorClassInheritanceException",
    "ActorHandle",
    "ActorMethod",
    "ActorProxy",
    "exit_actor",
    "method",
]
