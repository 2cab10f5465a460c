"""What a node needs to know and do in a pod that KubeRay's operator has made."""

import contextlib
import os
import time

from msgspec.structs import replace

from shoal._core.protocol.messages import GetClusterId
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.node_folder import Site
from shoal._runtime.net.tokens import given_token_file
from shoal._support import variables
from shoal.exceptions import AuthenticationError

DRAIN_DEADLINE_S = 15.0
"""Kubernetes kills a pod 30 s after SIGTERM by default, and objects need time to move."""

_DELETION_TIMEOUT_S = 60.0
_HEAD_TIMEOUT_S = 2.0
_LINES_TO_ADD = """\
Add these lines to the RayCluster's spec, or to a RayJob's rayClusterSpec:

  rayVersion: "2.61.0"
  authOptions:
    mode: token
"""


def is_kuberay_pod() -> bool:
    return variables.KUBERAY_VARIABLE in os.environ


def pod_name() -> str | None:
    return os.environ.get("RAY_CLOUD_INSTANCE_ID")


def state_folder() -> str | None:
    """On the volume that the operator mounts for `gcsFaultToleranceOptions.backend: rocksdb`."""
    volume = os.environ.get(variables.STATE_VOLUME_VARIABLE)
    return os.path.join(volume, "shoal") if volume else None


def shared_token_file() -> str:
    """Raises unless the pod was given the token that the cluster's other pods have."""
    if variables.flag("RAY_ENABLE_K8S_TOKEN_AUTH", False):
        raise AuthenticationError(
            "Shoal does not support authOptions.enableK8sTokenAuth: it accepts only the cluster's "
            "own token. Remove that line, and keep `mode: token`."
        )
    if token_file := given_token_file():
        return token_file
    raise AuthenticationError(
        "A Shoal cluster always has a token, and KubeRay has given its pods none to share. "
        + _LINES_TO_ADD
    )


def wait_for_deletion(site: Site) -> None:
    """For a worker's pod whose node has ended.

    If its cluster lives on, the node has left for good, and the autoscaler is about to have the pod
    deleted. Were the container to end first, it would be restarted or replaced.
    """
    site = replace(site, token_file=shared_token_file())  # The node's own copy is gone.
    with contextlib.suppress(OSError):
        if ask_control(site, GetClusterId(), _HEAD_TIMEOUT_S) == site.cluster_id:
            time.sleep(_DELETION_TIMEOUT_S)
