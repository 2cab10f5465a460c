"""`shoal up` and `shoal down` on Kubernetes."""

import contextlib
import os
import re
import time

from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.resources import CPU
from shoal._runtime.net.node_folder import Site
from shoal._runtime.providers.base import Deployment, Provider, ProviderError, state_is_kept
from shoal._runtime.providers.cluster_file import ClusterFile
from shoal._runtime.providers.kubernetes import claims
from shoal._runtime.providers.kubernetes.api import Api, ApiError, Object, path_of
from shoal._runtime.providers.kubernetes.changes import differences
from shoal._runtime.providers.kubernetes.labels import selector_for
from shoal._runtime.providers.kubernetes.manifests import PORT, Manifests
from shoal._runtime.providers.kubernetes.objects import (
    apply,
    as_yaml,
    get_if_allowed,
    path_of_object,
    wait_if_being_deleted,
)
from shoal._runtime.providers.kubernetes.pods import PodProvider
from shoal._runtime.providers.kubernetes.quotas import fits_without, is_over_quota
from shoal._runtime.providers.kubernetes.rollout import Rollout, State
from shoal._runtime.providers.kubernetes.templates import parse_quantity, read_template
from shoal._support.yamlfiles import Entry

_KEYS = (
    "namespace",
    "image",
    "kubeconfig",
    "context",
    "machine_labels",
    "state_size",
    "storage_class",
)
_QUOTA_LAG_S = 2.0  # A quota goes on counting a deleted pod for a moment.
_POLL_S = 0.25


class KubernetesDeployment(Deployment):
    """The head is a StatefulSet with one pod, and its autoscaler makes a pod for each worker.

    `up` first has the server check every object in a dry run, so that a mistake in the file leaves
    a running cluster as it is.
    """

    can_replace_head = True

    def __init__(self, file: ClusterFile, text: str) -> None:
        self._templates: dict[str, Object] = {}
        super().__init__(file, text, _KEYS)
        self._node_configs = file.node_configs
        self._namespace = namespace = self.setting("namespace", "default")
        if not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
            raise self.settings["namespace"].error(
                "A namespace has at most 63 lower-case letters, digits and '-', with no '-' at "
                "either end."
            )
        size = self.settings.get("state_size")
        self._state_size = claims.read_size(size) if size else "1Gi"
        reads = self.settings.get("machine_labels")
        self._reads_machines = reads is None or reads.boolean()
        self._manifests = Manifests(self.name, namespace, self.setting("image"), self._templates)
        images = [t["spec"]["containers"][0].get("image") for t in self._templates.values()]
        if not self.setting("image") and not all(images):
            problem = "There is no image, so the machines must have the Dockerfile's already."
            self.warnings.append(str(file.settings.error(problem)))

    def complete(self, node_type: NodeType, node_config: Entry) -> NodeType:
        node_type, self._templates[node_type.name] = read_template(
            node_type, node_config, self.warnings
        )
        if node_type.max_workers and CPU not in node_type.resources:
            problem = f"The type {node_type.name!r} states no CPU, so its nodes will offer none."
            self.warnings.append(str(node_config.error(problem)))
        return node_type

    def describe(self) -> str:
        secret = self._manifests.secret()["metadata"]["name"]
        workers = as_yaml(self._workers())
        return "".join(
            [
                "# `shoal up` puts a random token in the Secret. To do without it, add one:\n",
                f"#   kubectl -n {self._namespace} create secret generic {secret} ",
                "--from-file=token=FILE\n",
                as_yaml(self._objects()),
                "\n# The autoscaler makes the workers' pods, like these:\n",
                *(f"# {line}\n" for line in workers.splitlines()),
            ]
        ).rstrip()

    def up(self) -> str:
        api = self._connect()
        self._keep_size_of_claim(api)
        secret, *others = self._objects()
        for each in secret, *others:
            wait_if_being_deleted(api, each)
        needs_new_claim = self._dry_run_claim(api)
        self._dry_run(api, [each for each in others if each != self._claim()])
        if needs_new_claim:
            self._remove_claim(api)
        rollout = Rollout(api, self._namespace, self._manifests.head)
        head_changes = self._changes_to_head(api) if rollout.is_ready() else []
        if head_changes and not self.may_replace_head:
            # If the StatefulSet were updated, the pod's next restart would apply the changes.
            others = [each for each in others if each["kind"] != "StatefulSet"]
            self.warnings.append(
                "The head is running, so it keeps its pod, which differs from the file:\n"
                + "".join(f"  {change}\n" for change in head_changes)
                + "The rest of the file applies. To restart the head with these changes, run "
                "`shoal up --replace-head`."
            )
        earlier = api.get(path_of_object(self._manifests.settings(self.text)))
        try:
            with_token = secret | {"stringData": {"token": os.urandom(32).hex()}}
            api.call("POST", path_of_object(secret, named=False), with_token)
        except ApiError as error:
            if error.reason != "AlreadyExists":  # A running cluster keeps its token.
                raise
        for each in others:
            apply(api, each)
        head = self._manifests.head
        kubectl = f"kubectl -n {self._namespace}"
        if earlier and earlier.get("data") != self._manifests.settings(self.text)["data"]:
            rollout.retry_if_failed()
        state, detail = rollout.follow()
        if state in (State.FAILED, State.NOT_MADE, State.BLOCKED):
            raise ProviderError(
                f"The head of the cluster {self.name!r} cannot start. {detail}\n"
                "Its objects stay, and Kubernetes keeps trying. Correct the file and run "
                "`shoal up` again, or run `shoal down`."
            )
        news = "Its head is ready." if state is State.READY else f"Its head is not ready. {detail}"
        return (
            f"Applied the cluster {self.name!r} to the namespace {self._namespace!r}.\n{news}\n\n"
            f"  Wait:     {kubectl} rollout status statefulset/{head}\n"
            f"  Watch:    {kubectl} exec {head}-0 -- shoal status\n"
            f"  Address:  {head}.{self._namespace}.svc:{PORT}\n"
            f"  Token:    the Secret {secret['metadata']['name']}"
        )

    def down(self, delete_state: bool = False) -> str:
        """The head loses its permissions first, so that it cannot replace the deleted workers."""
        api = self._connect()
        found = False
        note = ""
        # An earlier version of the cluster.yaml may have asked for these.
        permissions = self._manifests.machine_permissions()
        claim = get_if_allowed(api, self._claim())
        # A claim that never got a volume holds no state, and may have a wrong class or size.
        keeps_state = not delete_state and (claim is None or claims.has_volume(claim))
        spared = [*permissions, self._claim()] if keeps_state else permissions
        for each in reversed([each for each in self._objects() if each not in spared]):
            found |= api.delete(path_of_object(each))
        api.delete(path_of("v1", "Pod", self._namespace), labelSelector=selector_for(self.name))
        for each in reversed(permissions):
            try:
                found |= api.delete(path_of_object(each))
            except ApiError as error:
                if error.status != 403:
                    raise
                note = (
                    f"\nYou may not delete the ClusterRole {each['metadata']['name']} or its "
                    "binding. They exist if the cluster ever had machine_labels: true."
                )
        place = f"{self.name!r} in the namespace {self._namespace!r}"
        outcome = f"Deleted the cluster {place}." if found else f"There is no cluster {place}."
        if keeps_state and claim and "deletionTimestamp" not in claim["metadata"]:
            outcome += "\n" + state_is_kept(f"the claim {claim['metadata']['name']}")
        return outcome + note

    def provider(self, head: Site, folder: str, started_by: str) -> Provider:
        return PodProvider(self._connect(), self._manifests, self._reads_machines)

    def _connect(self) -> Api:
        return Api(os.path.expanduser(self.setting("kubeconfig")), self.setting("context"))

    def _objects(self) -> list[Object]:
        manifests = self._manifests
        optional_permissions = manifests.machine_permissions() if self._reads_machines else []
        return [
            manifests.secret(),
            manifests.settings(self.text),
            self._claim(),
            manifests.service(),
            manifests.account(),
            *manifests.pod_permissions(),
            *optional_permissions,
            manifests.head_stateful_set(self.head),
        ]

    def _claim(self) -> Object:
        return self._manifests.state(self._state_size, self.setting("storage_class"))

    def _keep_size_of_claim(self, api: Api) -> None:
        """A stored claim of 1G has 10**9 bytes. If the file says 1G too, it is not resized."""
        stored = get_if_allowed(api, self._claim())
        if stored is None or "deletionTimestamp" in stored["metadata"]:
            return
        with contextlib.suppress(ValueError):  # It is no quantity, such as 1GB.
            if parse_quantity(self.setting("state_size")) == parse_quantity(claims.size_of(stored)):
                self._state_size = claims.size_of(stored)

    def _dry_run_claim(self, api: Api) -> bool:
        """Returns whether the stored claim must be replaced, which is safe if it has no volume."""
        wanted = self._claim()
        try:
            apply(api, wanted, dryRun="All")
            return False
        except ApiError as error:
            stored = get_if_allowed(api, wanted) if error.status in (403, 422) else None
            if stored is None or is_over_quota(error) or not claims.differ(stored, wanted):
                raise
        if claims.has_volume(stored):
            raise ProviderError(claims.advice(stored))
        return True

    def _remove_claim(self, api: Api) -> None:
        """Also deletes the head, whose pod would keep the claim. Without a volume it never ran."""
        stored = api.get(path_of_object(self._claim()))
        if stored is None:
            return
        if claims.has_volume(stored):
            raise ProviderError(claims.advice(stored))
        unchanged = {"preconditions": {"resourceVersion": stored["metadata"]["resourceVersion"]}}
        api.delete(path_of_object(self._claim()), body=unchanged)
        api.delete(path_of_object(self._manifests.head_stateful_set(self.head)))
        api.delete(path_of("v1", "Pod", self._namespace, f"{self._manifests.head}-0"))
        wait_if_being_deleted(api, self._claim())

    def _workers(self) -> list[Object]:
        return [self._manifests.worker("example", node_type) for node_type in self.limits.types]

    def _changes_to_head(self, api: Api) -> list[str]:
        """Compares the stored pod with a dry run's, so that both have the server's defaults."""
        wanted = self._manifests.head_stateful_set(self.head)
        stored = api.get(path_of_object(wanted))
        if stored is None:
            return []
        old = stored["spec"]
        new = apply(api, wanted, dryRun="All")["spec"]
        return list(differences(old["template"], new["template"], "pod"))

    def _dry_run(self, api: Api, objects: list[Object]) -> None:
        """Has the server check everything, and store nothing."""
        for each in objects:
            try:
                if not each["kind"].endswith("Binding"):  # Their roles would have to exist.
                    apply(api, each, dryRun="All")
            except ApiError as error:
                if error.status == 403 and each["kind"] == "ClusterRole":
                    raise ProviderError(
                        f"{error}\nOr set provider.machine_labels: false."
                    ) from None
                raise
        self._check_storage_class(api)
        self._dry_run_head(api)
        for node_type, pod in zip(self.limits.types, self._workers(), strict=True):
            try:
                self._dry_run_pod(api, pod)
            except ApiError as error:
                problem = self._node_configs[node_type.name].error(str(error))
                if not is_over_quota(error):  # A quota may have room later.
                    raise problem from None
                self.warnings.append(str(problem))

    def _dry_run_head(self, api: Api) -> None:
        """Quotas and policies apply to a pod, and not to the StatefulSet that describes it."""
        pod = self._manifests.head_stateful_set(self.head)["spec"]["template"]
        del pod["spec"]["serviceAccountName"]  # It would have to exist.
        deadline = time.monotonic() + _QUOTA_LAG_S
        while True:
            try:
                return self._dry_run_pod(api, pod)
            except ApiError as error:
                if is_over_quota(error) and fits_without(error, self._pods_that_will_go(api)):
                    return
                if not is_over_quota(error) or time.monotonic() > deadline:
                    problem = f"The head's pod would be refused. {error}"
                    raise self._node_configs[self.head.name].error(problem) from None
            time.sleep(_POLL_S)

    def _pods_that_will_go(self, api: Api) -> list[Object]:
        pods, _ = api.list(path_of("v1", "Pod", self._namespace), selector_for(self.name))
        head = f"{self._manifests.head}-0"
        return [
            pod
            for pod in pods
            if pod["metadata"]["name"] == head or "deletionTimestamp" in pod["metadata"]
        ]

    def _dry_run_pod(self, api: Api, pod: Object) -> None:
        pod["metadata"]["name"] = f"{self._manifests.prefix}-check"
        path = path_of("v1", "Pod", self._namespace)
        api.call("POST", path, pod, dryRun="All", fieldValidation="Strict")

    def _check_storage_class(self, api: Api) -> None:
        """A claim of a class that does not exist would wait for ever."""
        name = self.setting("storage_class")
        if not name:
            return
        try:
            classes, _ = api.list("/apis/storage.k8s.io/v1/storageclasses", "")
            known = {each["metadata"]["name"] for each in classes}
            if name not in known:  # Volumes that were made by hand need no such object.
                volumes, _ = api.list(path_of("v1", "PersistentVolume", None), "")
                known |= {each["spec"].get("storageClassName", "") for each in volumes}
        except ApiError as error:
            if error.status != 403:
                raise
            return
        if name not in known:
            choices = ", ".join(sorted(known - {""})) or "none"
            raise self.settings["storage_class"].error(
                f"There is no such class. There are: {choices}."
            )
