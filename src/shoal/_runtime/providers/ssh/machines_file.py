"""Reads a cluster.yaml that lists machines, under `provider.head_ip` and `provider.worker_ips`."""

import ipaddress
import os
import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from shoal._core.autoscaler.instances import slug
from shoal._core.scheduling.node_type import Limits, NodeType
from shoal._core.scheduling.resources import GPU_MEMORY
from shoal._runtime.providers.cluster_file import (
    MAX_TYPES,
    MAX_WORKERS,
    ClusterFile,
    read_idle_timeout,
    read_name,
    read_node_type,
)
from shoal._runtime.providers.ssh.commands import COMMAND_KEYS, Commands, read_commands
from shoal._runtime.providers.ssh.connection import Login
from shoal._runtime.providers.ssh.mounts import MOUNT_KEYS, Mounts, read_mounts
from shoal._support.yamlfiles import Entry

PROVIDER_KEYS = ("head_ip", "worker_ips", "external_head_ip", "port", "python", "from_up")

_MACHINE_KEYS = ("resources", "labels", GPU_MEMORY)
_WORKER_KEYS = (*_MACHINE_KEYS, "min_workers", "cost", "priority", "idle_timeout_s")
_AUTH_KEYS = ("ssh_user", "ssh_private_key", "ssh_proxy_command", "ssh_port", "ssh_known_hosts")
_ALL_AT_ONCE = "all that waiting work needs is launched at once"
_WITHOUT_EFFECT = {
    "upscaling_speed": _ALL_AT_ONCE,
    "autoscaling_mode": _ALL_AT_ONCE,
    "target_utilization_fraction": _ALL_AT_ONCE,
    "initial_workers": "the cluster begins with min_workers",
    "no_restart": "`shoal up` never restarts a running node",
    "auth_mode": "a cluster always has a token",
    "metadata": "Shoal does not read it",
}
_PER_MACHINE = "Give a machine's resources and labels in its entry of provider.worker_ips."
_REFUSED = {
    "available_node_types": _PER_MACHINE,
    "head_node_type": _PER_MACHINE,
    "head_node": _PER_MACHINE,
    "worker_nodes": _PER_MACHINE,
    "file_mounts_sync_continuously": "Files are copied by `shoal up`, and when a worker starts.",
}
_KEYS = (
    *("cluster_name", "provider", "auth", "docker"),
    *("min_workers", "max_workers", "idle_timeout_minutes"),
    *COMMAND_KEYS,
    *MOUNT_KEYS,
    *_WITHOUT_EFFECT,
    *_REFUSED,
)


class Machine(NamedTuple):
    """A machine, as a node type of its own. The type has only what the file states."""

    host: str
    node_type: NodeType


class MachinesFile(NamedTuple):
    """A checked cluster.yaml with `worker_ips`."""

    root: Entry
    cluster: ClusterFile
    head: Machine
    workers: list[Machine]
    login: Login
    head_commands: Commands
    worker_commands: Commands
    mounts: Mounts


def read_machines(root: Entry) -> MachinesFile:
    fields = root.fields(["provider"], _KEYS)
    _refuse_unsupported(fields)
    warnings = [
        str(fields[key].error(f"This has no effect: {why}."))
        for key, why in _WITHOUT_EFFECT.items()
        if key in fields and fields[key].plain()
    ]
    settings = fields["provider"].fields(
        ["head_ip", "worker_ips"], ["type", "launch_timeout_minutes", *PROVIDER_KEYS]
    )
    if "type" in settings:
        settings["type"].choice(["local"])
    head = _machine(settings["head_ip"], _MACHINE_KEYS, 0)
    head = head._replace(node_type=replace(head.node_type, name="head"))
    workers = _workers(settings["worker_ips"], head.host, read_idle_timeout(fields), warnings)
    nothing = Entry.of(None, root.source)
    cluster = ClusterFile(
        name=read_name(fields),
        provider="local",
        head=head.node_type,
        limits=_limits(fields, [each.node_type for each in workers], warnings),
        settings=fields["provider"],
        node_configs={each.node_type.name: nothing for each in (head, *workers)},
        warnings=warnings,
    )
    return MachinesFile(
        root,
        cluster,
        head,
        workers,
        _login(fields.get("auth", nothing)),
        read_commands(fields, "head"),
        read_commands(fields, "worker"),
        read_mounts(fields),
    )


def only_machines_and_login(root: Entry) -> Entry:
    """The part of the file that `down` needs, so that a mistake elsewhere does not stop it."""
    fields = root.fields(["provider"], _KEYS)
    settings = fields["provider"].fields(["head_ip", "worker_ips"], fields["provider"].mapping())
    provider: dict[str, object] = {
        "head_ip": read_host(settings["head_ip"]),
        "worker_ips": list(dict.fromkeys(map(read_host, settings["worker_ips"].list()))),
    }
    if "external_head_ip" in settings:
        provider["external_head_ip"] = read_host(settings["external_head_ip"])
    auth = _as_written(fields["auth"]) if "auth" in fields else None
    kept = {"cluster_name": read_name(fields), "provider": provider, "auth": auth}
    return Entry.of(kept, root.source)


def settings_in_effect(root: Entry) -> dict[str, Any]:
    """The checked file, for the head. There, a key that is switched off would read as text."""
    unused = {"docker", *_WITHOUT_EFFECT, *_REFUSED}
    return {key: _as_written(each) for key, each in root.mapping().items() if key not in unused}


def _as_written(entry: Entry) -> object:
    """The value with every scalar as text, so that the rack `010` stays what it is."""
    if entry.is_mapping:
        return {key: _as_written(each) for key, each in entry.mapping().items()}
    if entry.is_list:
        return [_as_written(each) for each in entry.list()]
    return None if entry.is_empty else entry.text()


def read_host(entry: Entry) -> str:
    """From a machine's entry, which is its address or a mapping with `ip`."""
    if entry.is_mapping:
        entry = entry.fields(["ip"], entry.mapping())["ip"]
    host = entry.text().strip()
    if not entry.is_empty and re.fullmatch(r"\w([\w.-]{0,251}\w)?", host, re.ASCII):
        return host
    try:
        return str(ipaddress.IPv6Address(int(ipaddress.IPv6Address(host))))  # Without a zone.
    except ValueError:
        raise entry.error(
            f"Expected one host name or IP address, not {host[:100]!r}. A user goes in "
            "auth.ssh_user, and a port in auth.ssh_port."
        ) from None


def _refuse_unsupported(fields: dict[str, Entry]) -> None:
    for key, advice in _REFUSED.items():
        if key in fields and fields[key].plain():
            raise fields[key].error(f"This cannot be used with worker_ips. {advice}")
    docker = fields["docker"].mapping() if "docker" in fields else {}
    if any(key.endswith("image") and entry.plain() for key, entry in docker.items()):
        raise fields["docker"].error(
            "Shoal does not run nodes in containers. Remove this section, and install Shoal and "
            "your packages on the machines, for instance with setup_commands."
        )
    if coordinator := fields["provider"].mapping().get("coordinator_address"):
        raise coordinator.error("Shoal has no coordinator. Give head_ip and worker_ips instead.")


def _machine(entry: Entry, keys: tuple[str, ...], idle_s: float) -> Machine:
    host = read_host(entry)
    fields = entry.fields(["ip"], keys) if entry.is_mapping else {}
    if "min_workers" in fields:
        fields["min_workers"].integer(0, 1)
    is_label_value = len(host) <= 63 and ":" not in host and "_" not in (host[0], host[-1])
    name = host if is_label_value else slug(f"ip-{host}", 63)
    return Machine(host, read_node_type(name, fields, 1, idle_s))


def _workers(listed: Entry, head: str, idle_s: float, warnings: list[str]) -> list[Machine]:
    entries = listed.list()
    if len(entries) > MAX_TYPES:
        raise listed.error(f"Expected at most {MAX_TYPES} machines, not {len(entries)}.")
    workers: dict[str, Machine] = {}
    for entry in entries:
        machine = _machine(entry, _WORKER_KEYS, idle_s)
        if machine.host.lower() in workers:
            raise entry.error(f"{machine.host} is listed twice.")
        if machine.host.lower() == head.lower():
            warnings.append(str(entry.error("This has no effect: the head runs work already.")))
        else:
            workers[machine.host.lower()] = machine
    return list(workers.values())


def _limits(fields: dict[str, Entry], types: list[NodeType], warnings: list[str]) -> Limits:
    """As in Ray, all machines run unless the file says otherwise, and `max_workers` comes first."""

    def count(key: str) -> int:
        stated = fields[key].integer(0, MAX_WORKERS) if key in fields else len(types)
        if stated > len(types):
            warnings.append(str(fields[key].error(f"worker_ips has only {len(types)}.")))
        return min(stated, len(types))

    most = count("max_workers")
    if (required := sum(each.min_workers for each in types)) > most:
        raise fields["max_workers"].error(f"The machines' min_workers add up to more: {required}.")
    return Limits(types, most, min(count("min_workers"), most))


def _login(auth: Entry) -> Login:
    fields = auth.fields(optional=_AUTH_KEYS)

    def line(entry: Entry | None) -> str:
        text = entry.text().strip() if entry else ""
        if entry and not text.isprintable():
            raise entry.error("Expected one line of text.")
        return text

    def path(entry: Entry) -> str:
        if '"' in line(entry) or "\\" in line(entry) or "${" in line(entry):
            raise entry.error('ssh cannot be given a path with ", \\ or ${ in it.')
        return os.path.abspath(os.path.expanduser(line(entry)))

    user, key = line(fields.get("ssh_user")), fields.get("ssh_private_key")
    if user and not re.fullmatch(r"\w[\w.@\\-]*", user):
        raise fields["ssh_user"].error("Expected the name of a user.")
    known = fields.get("ssh_known_hosts")
    return Login(
        user=user,
        key_file=path(key) if key and line(key) else "",
        port=fields["ssh_port"].integer(1, 65535) if "ssh_port" in fields else None,
        known_hosts=tuple(map(path, (known.list() if known.is_list else [known]) if known else [])),
        proxy_command=line(fields.get("ssh_proxy_command")),
    )
