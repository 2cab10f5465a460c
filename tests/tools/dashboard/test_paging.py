"""How the server sorts a long list, and cuts it into pages."""

import pytest

from shoal._tools.dashboard.views.paging import PAGE_SIZE, one_page

ROWS = [None, *range(PAGE_SIZE + 2)]


def page_of(**query):
    return one_page(
        ROWS, query, lambda row: "odd" if row and row % 2 else "other", {"n": lambda n: n}
    )


def test_the_whole_list_is_sorted_and_rows_without_a_value_come_last():
    assert page_of(sort="-n")["rows"][0] == PAGE_SIZE + 1
    assert page_of(sort="-n", page="1")["rows"] == [1, 0, None]
    assert page_of(sort="n", page="99")["rows"] == [PAGE_SIZE, PAGE_SIZE + 1, None]
    assert page_of(sort="-n", state="odd")["rows"][-2:] == [3, 1]


@pytest.mark.parametrize("query", [{"sort": "size"}, {"page": "-1"}])
def test_a_bad_parameter_is_named(query):
    with pytest.raises(ValueError, match=repr(*query.values())):
        page_of(**query)
