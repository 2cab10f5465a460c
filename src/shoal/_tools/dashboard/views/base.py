"""What a view is, and the questions that several of them ask."""

from collections.abc import Callable, Mapping

from starlette.responses import Response

from shoal._api.explain import explain
from shoal._api.lifecycle import existing_client
from shoal._core.query.collector import leases_only
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._state.reader import Row, StateReader

Query = Mapping[str, str]

# A row is sent as JSON, with the reader's notices. A response, such as a download, is sent as it
# is. A `ValueError` tells the user what is wrong with the query.
View = Callable[[StateReader, Query], Row | Response]


def leases_snapshot() -> ClusterSnapshot:
    return existing_client().snapshot(backlogs=leases_only)


def explanation_of(subject_id: str) -> str | None:
    try:
        return explain(subject_id).text
    except (ValueError, TimeoutError):  # It has just ended, or its owner did not answer.
        return None
