"""The variables by which torchrun and torch.distributed find the other ranks of a gang."""

import json
import os

from shoal._core.protocol.messages import RunAssignment, SubmissionSpec
from shoal._runtime.linux.routes import interface_with


def torch_variables(spec: SubmissionSpec, run: RunAssignment) -> dict[str, str]:
    """Those that the job's `env_vars` do not set. Call it in the process of its supervisor."""
    if run.rank is None:
        return {}
    chosen = json.loads(spec.environment or "{}").get("env_vars", {})
    address = os.environ["MASTER_ADDR"] if "MASTER_ADDR" in chosen else run.peers[0]
    port = os.environ["MASTER_PORT"] if "MASTER_PORT" in chosen else str(run.port)
    variables = {
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        # torchrun takes the defaults of its flags from these.
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
        "PET_NNODES": str(len(run.peers)),
        "PET_NODE_RANK": str(run.rank),
    }
    # Gloo would otherwise offer the address of the host's name, which is often a loopback address.
    if interface := os.environ.get("GLOO_SOCKET_IFNAME") or interface_with(run.peers[run.rank]):
        variables["GLOO_SOCKET_IFNAME"] = interface
    return {name: value for name, value in variables.items() if name not in chosen}
