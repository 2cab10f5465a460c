"""The JSON that belongs to no one page: the cluster's address, and the choices of the filters."""

from shoal._api.lifecycle import existing_client
from shoal._state.reader import Row, StateReader
from shoal._support.version import __version__
from shoal._tools.dashboard.views.base import Query, View

_MOST_JOBS = 200


def about(cluster: StateReader, query: Query) -> Row:
    site = existing_client().site
    return {"address": site.control or "This machine", "version": __version__}


def choices(cluster: StateReader, query: Query) -> Row:
    """The nodes and the latest jobs, with those that are still there first."""
    nodes = [record for record in cluster.nodes.values() if not record.view.is_guest]
    nodes.sort(key=lambda record: not record.is_alive)
    jobs = list(reversed(cluster.jobs_by_driver.values()))
    jobs.sort(key=lambda job: not job.is_running)
    return {
        "choices": {
            "nodes": [
                {"id": each.view.node_id, "is_alive": each.is_alive, "has_left": each.has_left}
                for each in nodes
            ],
            "jobs": [{"id": job.job_id, "name": job.job_policy.job} for job in jobs[:_MOST_JOBS]],
        }
    }


VIEWS: dict[str, View] = {"about": about, "choices": choices}
