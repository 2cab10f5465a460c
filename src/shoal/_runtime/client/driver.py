"""Connects a program to a cluster, starting a node if it needs one, and takes it out again."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shoal._core.ids import new_process_id
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import (
    EXIT_GRACE_S,
    DriverFailed,
    EndWorkers,
    FollowMembers,
    Job,
    JobRecord,
    JoinSubmission,
    Ping,
    RegisterJob,
)
from shoal._runtime.client import current
from shoal._runtime.limits import allow_many_files
from shoal._runtime.net import discovery
from shoal._runtime.net.node_folder import NodeFile, dashboard_of
from shoal._runtime.node.config import NodeConfig
from shoal._runtime.node.launch import NodeProcess
from shoal._runtime.submitted_job import RUN_VARIABLE, find_submitted_job, uncaught_exception_name
from shoal.exceptions import RayError

if TYPE_CHECKING:  # Imported when first used, to keep start-up quick.
    from shoal._runtime.client.client import Client
    from shoal._runtime.client.import_reports import ImportReporter
    from shoal._runtime.client.shell import OwnerShell
    from shoal._runtime.sidecar import Sidecar
    from shoal._runtime.sidecar_supervisor import SidecarSupervisor

_LONGEST_COMMAND = 1000
_EXIT_STEP_TIMEOUT_S = 2.0
_END_WORKERS_REPLY_S = 3.0
_QUIET_EXIT_S = 5.0  # A longer wait for exit hooks is mentioned to the user.

_log = logging.getLogger("shoal")


class Driver:
    """What `init` starts and `shutdown` ends. It can be closed however far `connect` has come."""

    def __init__(self) -> None:
        self._own_node: NodeProcess | None = None
        self._shell: OwnerShell | None = None
        self._client: Client | None = None
        self._sidecar: Sidecar | None = None
        self._sidecar_supervisor: SidecarSupervisor | None = None
        self._at_close = contextlib.ExitStack()
        self._import_reporter: ImportReporter | None = None

    @property
    def dashboard_url(self) -> str | None:
        """Of the dashboard that this program started."""
        return self._sidecar.dashboard_url if self._sidecar else None

    def connect(
        self,
        cluster: str | None,
        config: NodeConfig,
        job: Job,
        *,
        environment: dict[str, Any],
        priority: int,
        is_listed: bool,
    ) -> Client:
        """Joins the cluster at an address or, given None, starts a new one with this config."""
        allow_many_files()
        found = self._find_or_launch_node(cluster, config)

        # Imported while a new node is starting, so that the two take their time side by side.
        from shoal._runtime.client.children import joining
        from shoal._runtime.client.client import Client
        from shoal._runtime.client.context import InheritedOptions
        from shoal._runtime.client.import_reports import ImportReporter
        from shoal._runtime.client.process_report import ProcessReporter
        from shoal._runtime.client.shell import OwnerShell

        node = found.wait_until_started() if isinstance(found, NodeProcess) else found
        submission, job_environment = find_submitted_job(node.site)
        job = replace(job, submission=submission)
        name = new_process_id(job.job_id).hex()
        shell = self._shell = OwnerShell(node.site, node.agent, job, name)
        shell.endpoint.router.add(ProcessReporter(shell))
        if is_listed:
            shell.tell(CONTROL, RegisterJob(_job_record(shell)))
        shell.start()
        shell.tell(shell.agent, FollowMembers())
        shell.wait_for_nodes()
        if submission is not None:
            shell.tell(CONTROL, JoinSubmission(os.environ[RUN_VARIABLE], job.job_id, os.getpid()))
        client = self._client = Client(shell, InheritedOptions(job_environment, priority))
        joining.serve_children(shell, client)
        self._at_close.callback(joining.stop_serving_children)
        resolved = client.environments.resolve(job_environment, environment)
        client.inherited = InheritedOptions(resolved, priority)
        self._import_reporter = ImportReporter(shell)
        if not resolved and submission is None:  # Otherwise workers import in another setting.
            self._import_reporter.start()
        return client

    def serve(
        self, dashboard: tuple[str | None, int | None] | None, metrics_port: int | None
    ) -> None:
        """Starts the process that serves a dashboard, at this host and port, and the metrics."""
        from shoal._runtime.sidecar import Sidecar
        from shoal._runtime.sidecar_supervisor import SidecarSupervisor

        assert self._shell is not None
        site, lasts_as_the_node = self._shell.site, self._own_node is not None
        sidecar = self._sidecar = Sidecar()
        supervisor = SidecarSupervisor(sidecar, site, self._shell.loop.clock, lasts_as_the_node)
        self._sidecar_supervisor = supervisor
        if dashboard is not None and dashboard_of(site) is None:
            sidecar.open_dashboard(*dashboard)
        if metrics_port is not None:
            sidecar.open_metrics(site.ip, metrics_port)
        sidecar.start(site, lasts_as_the_node)
        if sidecar.has_ports:
            self._shell.reactor.step(supervisor.watch)

    def close(self) -> None:
        """Leaves the cluster, and ends the processes that were started for this program."""
        with self._at_close as steps:  # They run last first, whatever one of them raises.
            if self._own_node is not None:
                steps.callback(self._own_node.stop)
            if self._shell is not None:
                steps.callback(_disconnect, self._shell)
                steps.callback(self._finish_work, self._shell)
            if self._sidecar_supervisor is not None:
                steps.callback(self._sidecar_supervisor.close)
            if self._import_reporter is not None:
                steps.callback(self._import_reporter.stop)

    def _find_or_launch_node(
        self, cluster: str | None, config: NodeConfig
    ) -> NodeFile | NodeProcess:
        if cluster is not None:
            if local_nodes := discovery.nodes_of(cluster, discovery.local_nodes()):
                discovery.check_may_attach(local_nodes[0])
                return local_nodes[0]
            if cluster.startswith("/"):
                raise ConnectionError(f"No runtime is running at {cluster}")
            # The cluster has no node on this machine, so the program gets one that runs no work.
            config.started_by = "driver"
            config.head = cluster
            config.resources = {"CPU": 0, "GPU": 0, "memory": 0}
            config.token_file, config.tls = discovery.credentials_for(cluster)
        self._own_node = NodeProcess(config)
        return self._own_node

    def _finish_work(self, shell: OwnerShell) -> None:
        """Sends the calls that detached actors are owed, and waits for the job's workers to end."""
        cluster_goes_on = self._own_node is None or shell.site.networked
        with contextlib.suppress(RayError, TimeoutError):
            if cluster_goes_on:
                if exception_name := uncaught_exception_name():
                    shell.tell(CONTROL, DriverFailed(exception_name))
                shell.reactor.wait_until(
                    shell.owner.actor_connections.has_handed_over, _EXIT_STEP_TIMEOUT_S
                )
            shell.reactor.step(shell.owner.leases.release_idle)
            shell.ask(shell.agent, Ping(), _EXIT_STEP_TIMEOUT_S)
            has_submitted_work = shell.references.next_number() > 1
            if has_submitted_work:
                with contextlib.suppress(TimeoutError):
                    _wait_for_exit_hooks(shell)
                shell.ask(shell.agent, Ping(), _EXIT_STEP_TIMEOUT_S)  # For what the hooks printed.
                self._warn_of_written_files(shell)
            if cluster_goes_on:
                shell.finish_sending(_EXIT_STEP_TIMEOUT_S)
        shell.printer.finish()

    def _warn_of_written_files(self, shell: OwnerShell) -> None:
        has_uploads = self._client is not None and self._client.environments.has_uploads
        if has_uploads and shell.job.submission is None:  # A submitted job's files are kept.
            # Few programs need it.
            from shoal._runtime.client.written_files import warn_of_written_files

            warn_of_written_files(shell)


def _disconnect(shell: OwnerShell) -> None:
    current.client = None  # Code that sees its calls fail must find the client gone already.
    shell.close()


def _job_record(shell: OwnerShell) -> JobRecord:
    command = " ".join(sys.orig_argv)[:_LONGEST_COMMAND]
    return JobRecord(
        job_id=shell.job.job_id,
        driver=shell.address,
        namespace=shell.job.namespace,
        pid=os.getpid(),
        entrypoint=command.encode(errors="replace").decode(),
        job_policy=shell.job.job_policy,
    )


def _wait_for_exit_hooks(shell: OwnerShell) -> None:
    shell.printer.reports_errors = False  # Work that uses the actors fails from here on.
    began = time.monotonic()
    is_first = True
    has_warned = False
    while shell.ask(CONTROL, EndWorkers(shell.job.job_id, is_first), _END_WORKERS_REPLY_S):
        is_first = False
        waited_s = time.monotonic() - began
        if waited_s > EXIT_GRACE_S + _END_WORKERS_REPLY_S:
            return
        if waited_s > _QUIET_EXIT_S and not has_warned:
            has_warned = True
            _log.warning("Waiting up to %g s for the exit hooks of workers.", EXIT_GRACE_S)
