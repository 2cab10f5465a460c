"""Connects the measuring of a node to its agent's loop, processes and folders."""

import functools
import os

from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.utilization import UtilizationCache
from shoal._core.protocol.addresses import name_of
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site, pid_at
from shoal._runtime.node.config import NodeConfig
from shoal._runtime.node.utilization.processes import NodeProcesses
from shoal._runtime.node.utilization.sampler import UtilizationSampler
from shoal._runtime.node.workers.processes import WorkerProcesses

_DRIVERS_REMEMBERED = 4096


def measure_on_demand(
    config: NodeConfig,
    loop: EventLoop,
    site: Site,
    cluster: ClusterView,
    workers: WorkerProcesses,
) -> UtilizationCache:
    folder = site.folder
    driver_pid = functools.lru_cache(_DRIVERS_REMEMBERED)(functools.partial(pid_at, folder))

    def known_processes() -> NodeProcesses:
        worker_pids = workers.pids()
        others = set(map(name_of, cluster.local_processes)) - set(worker_pids.values())
        return NodeProcesses(os.getpid(), worker_pids, {driver_pid(name): name for name in others})

    folders = [os.path.dirname(folder), config.overflow_dir, config.state_dir]
    gpu_count = len(cluster.here.resource_pool.total.gpus)
    sampler = UtilizationSampler(loop, known_processes, list(filter(None, folders)), gpu_count)
    return UtilizationCache(loop.clock, sampler.start)
