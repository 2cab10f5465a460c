"""Ray Client, as the libraries see it. Its references and handles are Shoal's usual ones."""

from shoal._runtime.client import current

__all__ = ["ClientActorHandle", "ClientObjectRef", "ray"]


class _Connection:
    def is_connected(self) -> bool:
        """Whether this is a driver outside the cluster, whose files no node can see."""
        return current.client is not None and current.client.site.is_guest


class ClientObjectRef:
    """For `isinstance`. No reference is one."""


class ClientActorHandle:
    """For `isinstance`. No handle is one."""


ray = _Connection()
