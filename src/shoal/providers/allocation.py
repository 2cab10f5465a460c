"""A cluster that spans the Slurm allocation in which it is started, for as long as a command runs.

The head offers nothing, because under salloc it is not on an allocated machine. `srun` starts a
node on each that is, and hands it the token on its standard input.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

import msgspec

from shoal.api import discovery
from shoal.api.node_options import node_config
from shoal.compat import _python_path
from shoal.node.launch import NodeProcess
from shoal.providers.base import ProviderError, with_memory
from shoal.providers.slurm import own_address
from shoal.scheduling.resources import UNIT
from shoal.wire.client import ask_control
from shoal.wire.folder import Site
from shoal.wire.messages import ListNodes, NodeRecord
from shoal.wire.tokens import TOKEN_FILE_VARIABLE, read_token, write_token

_JOIN_PATIENCE_S = 300.0
_STOP_PATIENCE_S = 15.0


def run(command: Sequence[str], ip: str | None) -> int:
    """Returns the command's exit status."""
    count = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if not count.isdecimal():
        raise ValueError(
            "This is not a Slurm allocation. Run it in an sbatch script, or in salloc."
        )
    config = node_config(
        "cluster", num_cpus=0, num_gpus=0, memory=0, node_ip_address=ip or own_address()
    )
    config.port, config.tls = 0, discovery.tls_from_environment()
    with contextlib.ExitStack() as cleanup:
        head = NodeProcess(config)
        site = head.wait_until_started().site
        try:
            nodes = _start_nodes(site, count)
            cleanup.callback(_end, nodes)
            _wait_for(nodes, site, int(count))
            variables = {"SHOAL_ADDRESS": site.control, TOKEN_FILE_VARIABLE: site.token_file}
            variables["PYTHONPATH"] = _python_path()
            program = subprocess.Popen(command, env=os.environ | variables)
            signal.signal(signal.SIGTERM, lambda number, _: program.send_signal(number))
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the program too.
            status = program.wait()
        finally:
            head.stop()  # The nodes end with it.
    return status if status >= 0 else 128 - status


def serve(address: str) -> int:
    """One machine's node, with what Slurm has given the job there."""
    cpus = float(os.environ["SLURM_CPUS_ON_NODE"])
    config = node_config(
        "cluster",
        num_cpus=cpus,
        # Without gres, any GPUs that the machine has belong to other jobs.
        num_gpus=None if os.environ.get("CUDA_VISIBLE_DEVICES") else 0,
        node_name=os.environ.get("SLURMD_NODENAME"),
    )
    per_node, per_cpu = (float(os.environ.get(f"SLURM_MEM_PER_{x}") or 0) for x in ("NODE", "CPU"))
    if mebibytes := per_node or per_cpu * cpus:
        store, config.resources["memory"] = with_memory({}, int(mebibytes * 2**20)).values()
        config.store_bytes = store // UNIT
    config.head, config.tls = address, discovery.tls_from_environment()
    with tempfile.TemporaryDirectory() as folder:
        config.token_file = os.path.join(folder, "token")
        write_token(config.token_file, sys.stdin.buffer.readline().strip())
        node = NodeProcess(config)
        node.wait_until_started()
    return node.wait()


def _start_nodes(site: Site, count: str) -> "subprocess.Popen[bytes]":
    step = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--job-name=shoal"]
    step += ["--whole", "--overlap", "--cpu-bind=none", "--input=all", "--export=ALL"]
    command = ["srun", *step, sys.executable, "-m", "shoal", "slurm", f"--join={site.control}"]
    # Either would confine the step to the CPUs of one task.
    variables = {k: v for k, v in os.environ.items() if not k.endswith("_CPUS_PER_TASK")}
    nodes = subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, start_new_session=True)
    assert nodes.stdin is not None
    with contextlib.suppress(BrokenPipeError), nodes.stdin:
        nodes.stdin.write(read_token(site.token_file) + b"\n")
    return nodes


def _wait_for(nodes: "subprocess.Popen[bytes]", site: Site, count: int) -> None:
    deadline = time.monotonic() + _JOIN_PATIENCE_S
    while True:
        records = msgspec.convert(ask_control(site, ListNodes(0)), list[NodeRecord])
        joined = sum(not record.death for record in records) - 1
        if joined >= count:
            return
        if nodes.poll() is not None or time.monotonic() > deadline:
            raise ProviderError(f"Only {joined} of {count} nodes have joined {site.control}.")
        time.sleep(0.1)


def _end(nodes: "subprocess.Popen[bytes]") -> None:
    try:
        nodes.wait(_STOP_PATIENCE_S)
    except subprocess.TimeoutExpired:
        nodes.terminate()
        nodes.wait()
