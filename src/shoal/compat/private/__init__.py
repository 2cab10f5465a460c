"""The few names under `ray._private` that libraries rely on."""

from shoal.compat.private import ray_constants, services, state, worker

__all__ = ["ray_constants", "services", "state", "worker"]
