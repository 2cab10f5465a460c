"""The autoscaler as a container of the head's pod, which shares only the network with the head.

The operator may never restart this container. So it waits for the head for as long as that takes,
and executes itself again when the head has come back as a new cluster.
"""

import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from shoal._core.ids import NODE_ID_SIZE
from shoal._core.protocol.addresses import join_host_port
from shoal._core.protocol.messages import GetClusterId
from shoal._core.scheduling.node_type import Limits
from shoal._runtime.linux.routes import own_main_address
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.discovery import tls_from_environment
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import PortRanges, Site, temp_root
from shoal._runtime.node.node_log import event_line
from shoal._runtime.providers.base import Deployment
from shoal._runtime.providers.kuberay.idle_termination import IdleTermination
from shoal._runtime.providers.kuberay.pod import shared_token_file
from shoal._runtime.providers.kuberay.provider import RayClusterProvider
from shoal._runtime.providers.kuberay.spec import head_port, settings_without_effect
from shoal._runtime.providers.kubernetes.api import Api
from shoal._runtime.providers.threaded import ThreadedProvider
from shoal._support import variables

T = TypeVar("T")

_log = logging.getLogger("shoal")
_RETRY_S = 1.0
_HEAD_CHECK_S = 2.0
_TIMEOUT_VARIABLE = "SHOAL_LAUNCH_TIMEOUT_S"


def run_sidecar(namespace: str, name: str, ports: PortRanges) -> NoReturn:
    token_file, tls = shared_token_file(), tls_from_environment()
    timeout_s = variables.number(_TIMEOUT_VARIABLE, Deployment.launch_timeout_s, 1.0, 1e7)
    provider = RayClusterProvider(Api("", "", is_in_pod=True), namespace, name)
    port = head_port(_until_it_works(provider.read))
    with tempfile.TemporaryDirectory(prefix="autoscaler-", dir=temp_root()) as folder:
        site = Site(
            folder,
            node_id=os.urandom(NODE_ID_SIZE).hex(),
            control=join_host_port("127.0.0.1", port),
            ip=own_main_address(),
            networked=True,
            token_file=token_file,
            tls=tls,
            ports=ports,
        )
        site = replace(site, cluster_id=_cluster_id(site))
        print(f"Scaling the RayCluster {name} in {namespace}.", flush=True)
        loop = EventLoop()
        endpoint = Endpoint(loop, site, "autoscaler")
        # The names of launches begin with the second argument. No pod's name may, or its node
        # would be taken for one whose pod is gone until the next listing.
        ThreadedProvider(
            provider,
            f"for-{name}",
            Limits([], 0),
            timeout_s,
            loop,
            endpoint,
            log_event=lambda event: print(event_line(event), flush=True),
        )
        is_over = threading.Event()
        threading.Thread(target=_watch, args=[provider, site, loop, is_over], daemon=True).start()
        while not is_over.is_set():
            endpoint.flush()
            loop.dispatch(loop.epoll.poll(loop.idle_s()))
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _watch(
    provider: RayClusterProvider, site: Site, loop: EventLoop, is_over: threading.Event
) -> None:
    """Does what is not about scaling, until the head has started a new cluster."""
    idle_termination = IdleTermination(provider, site)
    noted: list[str] = []
    while _cluster_id(site) == site.cluster_id:
        earlier, noted = noted, settings_without_effect(provider.cluster)
        for note in noted:
            if note not in earlier:
                _log.warning("%s", note)
        idle_termination.check()
        time.sleep(_HEAD_CHECK_S)
    _log.warning("The head has started a new cluster. The autoscaler starts afresh.")
    loop.post(is_over.set)


def _cluster_id(site: Site) -> str:
    return _until_it_works(lambda: ask_control(site, GetClusterId()))


def _until_it_works(action: Callable[[], T]) -> T:
    last_problem = ""
    while True:
        try:
            return action()
        except OSError as error:
            if str(error) != last_problem:
                last_problem = str(error)
                _log.warning("The autoscaler is waiting for the head or for Kubernetes. %s", error)
        time.sleep(_RETRY_S)
