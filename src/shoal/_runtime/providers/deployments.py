"""Makes the `Deployment` that a cluster.yaml describes. A new provider is listed here."""

import importlib
import json
from collections.abc import Mapping

from shoal._runtime.providers.base import Deployment
from shoal._runtime.providers.cluster_file import read_cluster, without_runtime_settings
from shoal._runtime.providers.local import LocalDeployment
from shoal._support.yamlfiles import Entry, parse_yaml, read_yaml_text

# For each `provider.type`, a module and its class. Only the one that is used is imported.
_PROVIDERS = {
    "local": ("shoal._runtime.providers.local", "LocalDeployment"),
    "kubernetes": ("shoal._runtime.providers.kubernetes.deployment", "KubernetesDeployment"),
    "slurm": ("shoal._runtime.providers.slurm.deployment", "SlurmDeployment"),
}


def read_deployment(path: str) -> Deployment:
    return parse_deployment(read_yaml_text(path), path)


def parse_deployment(text: str, source: str) -> Deployment:
    """Checks a whole cluster.yaml, without starting or changing anything."""
    root = parse_yaml(text, source)
    if _lists_machines(root):
        return _ssh_deployment(root, text)
    return _deployment(root, text)


def take_down(path: str, delete_state: bool = False) -> str:
    """Ends the file's cluster. Only a mistake in the keys that identify the cluster stops this."""
    text = read_yaml_text(path)
    root = parse_yaml(text, path)
    if _lists_machines(root):
        return _ssh_deployment(root, text, is_for_down=True).down(delete_state)
    return _deployment(without_runtime_settings(root), text).down(delete_state)


def local_deployment(config: Mapping[str, object], source: str) -> LocalDeployment:
    """For the content of a cluster.yaml that was given in Python."""
    root = Entry.of(config, source)
    file = read_cluster(root, _PROVIDERS)
    if file.provider != "local":
        raise file.settings.error("Only the local provider can be used here.")
    return LocalDeployment(file, json.dumps(root.plain(), ensure_ascii=False, indent=1))


def _lists_machines(root: Entry) -> bool:
    """As in Ray, the type `local` with `worker_ips` means the user's own machines."""
    fields = root.mapping()
    settings = fields["provider"].mapping() if "provider" in fields else {}
    if "worker_ips" in settings or "coordinator_address" in settings:
        return True
    return "head_ip" in settings and "available_node_types" not in fields and "auth" in fields


def _ssh_deployment(root: Entry, text: str, is_for_down: bool = False) -> Deployment:
    from shoal._runtime.providers.ssh.deployment import SshDeployment
    from shoal._runtime.providers.ssh.machines_file import only_machines_and_login, read_machines

    return SshDeployment(
        read_machines(only_machines_and_login(root) if is_for_down else root), text
    )


def _deployment(root: Entry, text: str) -> Deployment:
    file = read_cluster(root, _PROVIDERS)
    module, class_name = _PROVIDERS[file.provider]
    deployment: Deployment = getattr(importlib.import_module(module), class_name)(file, text)
    return deployment
