"""The `ray start` of a cluster.yaml's start commands: the user's flags, with the cluster's own."""

import contextlib
import io
import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import click
import msgspec

from shoal._core.protocol.addresses import is_loopback, split_host_port
from shoal._core.scheduling.labels import NODE_ID
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.resources import CPU, GPU, STORE, to_floats
from shoal._runtime.linux.processes import boot_id, start_time, stat_fields
from shoal._runtime.linux.routes import is_own_host, own_address_towards, own_main_address
from shoal._runtime.net.discovery import local_nodes
from shoal._runtime.net.node_folder import Site, log_to, temp_root
from shoal._runtime.net.ports import listen
from shoal._runtime.net.tokens import TOKEN_FILE_VARIABLE
from shoal._runtime.node.config import CLUSTER_FILE
from shoal._runtime.node.launcher_variables import apply_node_variables
from shoal._runtime.node.options import node_config
from shoal._runtime.node.resources import describe_node
from shoal._runtime.providers.ssh import records
from shoal._runtime.providers.ssh.records import Description, Order
from shoal._tools.cli.parsing import parse_labels, parse_resources, read_labels_file
from shoal._tools.cli.ray.addresses import HEAD_PORT
from shoal._tools.cli.ray.nodes import start_command

_FLAG_OF = {CPU: "num_cpus", GPU: "num_gpus", "memory": "memory", STORE: "object_store_memory"}
_REFUSED = {
    "block": "the command must return",
    "no_monitor": "the autoscaler is what starts the workers",
    "state_dir": "the head's state is kept in the cluster's folder",
    "node_name": "the autoscaler names the nodes",
}
_PARENT = 1  # In `stat_fields`.


def start_as_ordered(folder: str, arguments: list[str]) -> None:
    order = msgspec.json.decode(Path(folder, records.ORDER_FILE).read_bytes(), type=Order)
    if Path(folder, records.DESCRIPTION_FILE).exists() and not order.only_describe:
        raise ValueError("`ray start` has run already, and a machine has one node of a cluster.")
    with contextlib.redirect_stderr(io.StringIO()) as complaints:
        flags = start_command.make_context("ray start", arguments).params
    warnings = complaints.getvalue().splitlines()
    for name, reason in _REFUSED.items():
        if flags[name]:
            raise ValueError(f"Remove --{name.replace('_', '-')} from `ray start`: {reason}.")
    _add_stated(flags, order.node_type)
    (_make_worker if order.head else _make_head)(flags, order, folder, warnings)
    description = _describe(flags, warnings)
    if not order.only_describe:
        description.site = _start(flags, folder)
    Path(folder, records.DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))


def _add_stated(flags: dict[str, Any], stated: NodeType) -> None:
    amounts = to_floats(stated.resources)
    flags |= {flag: amounts.pop(name) for name, flag in _FLAG_OF.items() if name in amounts}
    flags["gpu_memory"] = stated.gpu_sizes or flags["gpu_memory"]
    resources = parse_resources("--resources", flags["resources"] or "{}")
    labels = read_labels_file(flags["labels_file"]) if flags["labels_file"] else {}
    labels |= parse_labels(flags["labels"] or "")
    flags["resources"] = json.dumps(resources | amounts)
    flags["labels"] = json.dumps(labels | stated.node_labels)


def _make_worker(flags: dict[str, Any], order: Order, folder: str, warnings: list[str]) -> None:
    if flags["address"] not in (None, order.head):
        warnings.append(f"--address={flags['address']} has no effect. The head is {order.head}.")
    flags |= {"address": order.head, "node_name": order.name}
    os.environ[TOKEN_FILE_VARIABLE] = os.path.join(folder, records.TOKEN_FILE)


def _make_head(flags: dict[str, Any], order: Order, folder: str, warnings: list[str]) -> None:
    given = flags["autoscaling_config"]
    if given and os.path.basename(given) != "ray_bootstrap_config.yaml":  # Ray's copy of the file.
        warnings.append(f"--autoscaling-config={given} has no effect. `shoal up`'s file is used.")
    ip = flags["node_ip_address"]
    ip = _address_of_head(order) if ip in (None, "", "0.0.0.0", "::") else ip
    port = flags["port"] if order.port is None else order.port
    flags |= {
        "head": True,
        "node_ip_address": ip,
        "port": _usual_port_if_free(ip) if port is None else port,
        "state_dir": os.path.join(folder, records.STATE_FOLDER),
        "autoscaling_config": os.path.join(folder, CLUSTER_FILE),
    }


def _address_of_head(order: Order) -> str:
    """`head_ip` may be an alias of ssh's, or a name that means loopback on the machine itself."""
    if is_own_host(order.head_ip):
        ip = str(socket.getaddrinfo(order.head_ip, 0)[0][4][0])
        if not order.worker_ips or not is_loopback(ip):
            return ip
    for worker in order.worker_ips:
        with contextlib.suppress(OSError):
            return own_address_towards(worker, 1)
    return own_main_address()


def _usual_port_if_free(ip: str) -> int:
    try:
        listen(ip, HEAD_PORT).close()
    except OSError:
        return 0
    return HEAD_PORT


def _describe(flags: dict[str, Any], warnings: list[str]) -> Description:
    """Works out the node's resources and labels as it will itself."""
    config = node_config(
        "start",
        resources=json.loads(flags["resources"]),
        labels=json.loads(flags["labels"]),
        **{name: flags[name] for name in (*_FLAG_OF.values(), "gpu_memory")},
    )
    config.head = flags["address"] or ""
    apply_node_variables(config)
    ip = flags["node_ip_address"] or own_address_towards(*split_host_port(config.head))
    node = describe_node(config, Site("", "", "", ip=ip), "")
    labels = {key: value for key, value in node.labels.items() if value and key != NODE_ID}
    total = node.resource_pool.total
    return Description(dict(total.amounts), labels, tuple(total.gpu_sizes), warnings)


def _start(flags: dict[str, Any], folder: str) -> Site:
    log = Path(folder, "launcher.log")
    log.write_bytes(b"")
    Path(folder, records.PYTHON_FILE).write_text(sys.executable)
    config = node_config(
        "start",
        temp_dir=flags["temp_dir"],
        object_spilling_directory=flags["object_spilling_directory"],
    )
    roots = [temp_root(), config.temp_dir, config.overflow_dir]
    Path(folder, records.ROOTS_FILE).write_text(json.dumps(list(filter(None, roots))))
    if (launcher := os.fork()) == 0:
        _be_launcher(flags, folder, str(log))
    while os.waitpid(launcher, os.WNOHANG) == (0, 0):
        for node in local_nodes():
            with contextlib.suppress(OSError):  # It is another cluster's, and has just ended.
                if int(stat_fields(node.pid)[_PARENT]) == launcher:
                    return node.site
        time.sleep(0.02)
    raise ValueError(log.read_text(errors="replace").strip())


def _be_launcher(flags: dict[str, Any], folder: str, log: str) -> NoReturn:
    """The node ends with this process, which is recorded first. So no node is ever unrecorded."""
    try:
        log_to(log)
        record = f"{boot_id()} {os.getpid()} {start_time(os.getpid())}\n"
        Path(folder, records.PROCESS_FILE).write_text(record)
        os.setsid()
        flags |= {"block": True, "keeps_log": True}
        click.get_current_context().invoke(start_command, **flags)
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
    finally:
        os._exit(0)
