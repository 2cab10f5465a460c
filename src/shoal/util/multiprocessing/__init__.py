"""`multiprocessing.Pool`, on the cluster."""

from multiprocessing import JoinableQueue, TimeoutError

from shoal.util.multiprocessing.pool import Pool

__all__ = ["JoinableQueue", "Pool", "TimeoutError"]
