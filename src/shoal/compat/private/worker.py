from shoal.api.lifecycle import SCRIPT_MODE, WORKER_MODE, RayContext

LOCAL_MODE = 2  # No process of Shoal's is in it.

__all__ = ["LOCAL_MODE", "SCRIPT_MODE", "WORKER_MODE", "RayContext"]
