"""Sorts a list as a table's headings ask, and cuts it into pages. `static/table.js` shows them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from shoal._state.reader import Row, StateReader
from shoal._state.sorting import SortKeys, sorted_rows
from shoal._tools.dashboard.views.base import Query

T = TypeVar("T")

PAGE_SIZE = 50
MOST_ROWS = 200

_LARGEST_PAGE_NUMBER = 10**9  # It may have to fit into a message.


def one_page(
    rows: Sequence[T],
    query: Query,
    tab_of: Callable[[T], str],
    sort_keys: SortKeys[T] | None = None,
    prefix: str = "",
) -> Row:
    """The rows that the query's `state`, `sort` and `page` choose, and how many each tab has.

    Where a page has several tables, the names of each one's parameters begin with its `prefix`.
    """
    tabs = [tab_of(row) for row in rows]
    if chosen := query.get(f"{prefix}state"):
        rows = [row for row, tab in zip(rows, tabs, strict=True) if tab == chosen]
    if order := query.get(f"{prefix}sort"):
        rows = sorted_rows(rows, order, sort_keys or {})
    last_page = max(0, len(rows) - 1) // PAGE_SIZE
    start = min(page_number(query, prefix), last_page) * PAGE_SIZE
    return {
        "rows": rows[start : start + PAGE_SIZE],
        "start": start,
        "size": PAGE_SIZE,
        "count": len(rows),
        "groups": Counter(tabs),
    }


def page_number(query: Query, prefix: str = "") -> int:
    number = query.get(f"{prefix}page", "0")
    if not (number.isascii() and number.isdecimal()):
        raise ValueError(f"page is a number, not {number!r:.100}")
    return min(int(number), _LARGEST_PAGE_NUMBER)


def first_rows(cluster: StateReader, rows: list[Row], what: str) -> list[Row]:
    """For a list that has no pages. A notice says if it was cut."""
    if len(rows) > MOST_ROWS:
        cluster.notices.append(f"These are the first {MOST_ROWS} of {len(rows):,} {what}.")
    return rows[:MOST_ROWS]
