"""The JSON behind the page of objects."""

from shoal._state.objects import memory_rows, memory_totals
from shoal._state.reader import Row, StateReader
from shoal._state.search import object_search
from shoal._state.sorting import SortKeys
from shoal._tools.dashboard.views.base import Query, View
from shoal._tools.dashboard.views.paging import one_page

_SORT_KEYS: SortKeys[Row] = {
    "size": lambda row: row["size"],
    "copies": lambda row: len(row["copies"]),
    "made_by": lambda row: row["made_by"],
    "owner": lambda row: row["owner"],
}


def objects(cluster: StateReader, query: Query) -> Row:
    """The totals are of the objects that match. With a `node`, only its copies count."""
    rows = memory_rows(cluster)
    if text := query.get("q", "").strip():
        rows = list(filter(object_search(text), rows))
    counted = rows
    if node := query.get("node"):
        rows = [row for row in rows if _copies_on(node, row)]
        counted = [row | {"copies": _copies_on(node, row)} for row in rows]
    page = one_page(rows, query, lambda row: row["place"], _SORT_KEYS)
    return page | {"totals": memory_totals(counted)}


def _copies_on(node: str, row: Row) -> list[Row]:
    return [copy for copy in row["copies"] if (copy["node_id"] or "").startswith(node)]


VIEWS: dict[str, View] = {"objects": objects}
