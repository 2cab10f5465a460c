"""The JSON behind the page of objects."""

from collections import Counter

from shoal._state.objects import memory_rows
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.views.base import Query, View
from shoal._tools.dashboard.views.paging import one_page


def objects(cluster: StateReader, query: Query) -> Row:
    rows = memory_rows(cluster)
    sizes: Counter[str] = Counter()
    for row in rows:
        sizes[row["place"]] += row["size"] or 0
    return one_page(rows, query, lambda row: row["place"]) | {"sizes": sizes}


VIEWS: dict[str, View] = {"objects": objects}
