"""The cluster, its nodes and drivers, its placement groups, and what `request_resources` asked."""

from shoal._core.control.records import SavedCluster
from shoal._core.protocol.messages import (
    GroupRecord,
    GroupSpec,
    GroupState,
    JobRecord,
    Layout,
    NodeInfo,
    NodeRecord,
    RequestedBundles,
    Versions,
)
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.resources import UNIT, ResourceSet
from shoal._formats import control_2
from shoal._formats.conversion.scheduling import (
    restore_policy,
    restore_selector,
    restore_shape,
    store_policy,
    store_selector,
)


def store_cluster(cluster: SavedCluster) -> control_2.Cluster:
    return control_2.Cluster(cluster_id=cluster.cluster_id, incarnation=cluster.incarnation)


def restore_cluster(stored: control_2.Cluster) -> SavedCluster:
    return SavedCluster(cluster_id=stored.cluster_id, incarnation=stored.incarnation)


def store_node(node: NodeRecord) -> control_2.Node:
    view = node.view
    return control_2.Node(
        node_id=view.node_id,
        address=view.address,
        labels=view.labels,
        resources=view.resource_pool.total.amounts,
        gpu_units=view.resource_pool.total.gpus,
        gpu_bytes=list(view.resource_pool.total.gpu_sizes),
        report_number=view.version,
        is_guest=view.is_guest,
        is_draining=view.is_draining,
        is_cordoned=view.is_cordoned,
        ip=node.info.ip,
        hostname=node.info.hostname,
        name=node.info.name,
        is_head=node.info.is_head,
        versions=_store_versions(node.info.versions) if node.info.versions else None,
        cause_of_death=node.death,
        has_left=node.has_left,
        began_at=node.began_at,
        ended_at=node.ended_at,
        grace_s=node.info.grace_s,
    )


def restore_node(stored: control_2.Node) -> NodeRecord:
    return NodeRecord(
        view=NodeView(
            node_id=stored.node_id,
            address=stored.address,
            labels=stored.labels,
            resource_pool=ResourcePool.of(
                ResourceSet(
                    amounts=stored.resources,
                    gpus=stored.gpu_units,
                    gpu_sizes=tuple(stored.gpu_bytes),
                    gpu_memory=[size * UNIT for size in stored.gpu_bytes],
                )
            ),
            version=stored.report_number,
            is_guest=stored.is_guest,
            is_draining=stored.is_draining,
            is_cordoned=stored.is_cordoned,
        ),
        info=NodeInfo(
            ip=stored.ip,
            hostname=stored.hostname,
            name=stored.name,
            is_head=stored.is_head,
            versions=_restore_versions(stored.versions) if stored.versions else None,
            grace_s=stored.grace_s,
        ),
        death=stored.cause_of_death,
        has_left=stored.has_left,
        began_at=stored.began_at,
        ended_at=stored.ended_at,
    )


def _store_versions(versions: Versions) -> control_2.NodeVersions:
    return control_2.NodeVersions(
        protocol=versions.protocol, python=versions.python, shoal=versions.shoal
    )


def _restore_versions(stored: control_2.NodeVersions) -> Versions:
    return Versions(protocol=stored.protocol, python=stored.python, shoal=stored.shoal)


def store_driver(job: JobRecord) -> control_2.Driver:
    return control_2.Driver(
        job_id=job.job_id,
        address=job.driver,
        namespace=job.namespace,
        is_running=job.is_running,
        pid=job.pid,
        entrypoint=job.entrypoint,
        policy=store_policy(job.job_policy),
        began_at=job.began_at,
        ended_at=job.ended_at,
        uncaught_exception=job.uncaught,
    )


def restore_driver(stored: control_2.Driver) -> JobRecord:
    return JobRecord(
        job_id=stored.job_id,
        driver=stored.address,
        namespace=stored.namespace,
        is_running=stored.is_running,
        pid=stored.pid,
        entrypoint=stored.entrypoint,
        job_policy=restore_policy(stored.policy),
        began_at=stored.began_at,
        ended_at=stored.ended_at,
        uncaught=stored.uncaught_exception,
    )


def store_group(group: GroupRecord) -> control_2.Group:
    spec = group.spec
    definition = control_2.GroupDefinition(
        group_id=spec.group,
        name=spec.name,
        namespace=spec.namespace,
        detached=spec.detached,
        strategy=spec.strategy,
        domain_label=spec.domain_label,
        choices=[_store_layout(layout) for layout in spec.layouts],
        creator=spec.creator,
        priority=spec.priority,
        policy=store_policy(spec.job_policy),
        priority_ceiling=spec.priority_ceiling,
        preferred_node_id=spec.preferred_node,
        time_limit_s=spec.time_limit_s,
        is_command=spec.is_command,
        awaited_by=list(spec.awaited_by),
    )
    return control_2.Group(
        definition=definition,
        state=group.state.name,
        choice=group.layout,
        node_ids=group.bundle_nodes,
    )


def restore_group(stored: control_2.Group) -> GroupRecord:
    definition = stored.definition
    spec = GroupSpec(
        group=definition.group_id,
        name=definition.name,
        namespace=definition.namespace,
        detached=definition.detached,
        strategy=definition.strategy,
        domain_label=definition.domain_label,
        layouts=[_restore_layout(choice) for choice in definition.choices],
        creator=definition.creator,
        priority=definition.priority,
        job_policy=restore_policy(definition.policy),
        priority_ceiling=definition.priority_ceiling,
        preferred_node=definition.preferred_node_id,
        time_limit_s=definition.time_limit_s,
        is_command=definition.is_command,
        awaited_by=tuple(definition.awaited_by),
    )
    return GroupRecord(
        spec=spec,
        state=GroupState[stored.state],
        layout=stored.choice,
        bundle_nodes=stored.node_ids,
    )


def _store_layout(layout: Layout) -> control_2.Bundles:
    return control_2.Bundles(
        resources=[dict(shape) for shape in layout.shapes],
        label_selectors=[store_selector(selector) for selector in layout.selectors],
    )


def _restore_layout(stored: control_2.Bundles) -> Layout:
    return Layout(
        shapes=[restore_shape(resources) for resources in stored.resources],
        selectors=[restore_selector(selector) for selector in stored.label_selectors],
    )


def store_floor(floor: list[RequestedBundles]) -> list[control_2.RequestedBundles]:
    return [
        control_2.RequestedBundles(
            resources=dict(bundles.shape),
            label_selector=store_selector(bundles.selector),
            copies=bundles.copies,
        )
        for bundles in floor
    ]


def restore_floor(stored: list[control_2.RequestedBundles]) -> list[RequestedBundles]:
    return [
        RequestedBundles(
            shape=restore_shape(bundles.resources),
            selector=restore_selector(bundles.label_selector),
            copies=bundles.copies,
        )
        for bundles in stored
    ]
