"""The indices of arrays, as people write them."""

import pytest

from shoal.job_submission._arrays import format_array, make_array


@pytest.mark.parametrize(
    ("given", "indices", "text"),
    [
        ("0-3%2", [0, 1, 2, 3], "0-3%2"),
        ("7", [7], "7"),
        ("0-15:4", [0, 4, 8, 12], "0-12:4"),
        (" [5-7, 1,6,3] % 10", [1, 3, 5, 6, 7], "1,3,5-7%10"),
        (range(6, 0, -2), [2, 4, 6], "2-6:2"),
        ([3, 1, 2, 3], [1, 2, 3], "1-3"),
    ],
)
def test_arrays_as_people_write_them(given, indices, text):
    array = make_array(given)
    assert [index for each in array.ranges for index in range(*each)] == indices
    assert format_array(array) == text


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("", "where an index or a range should be"),
        ("1,,2", "where an index or a range should be"),
        ("0..9", "where an index or a range should be"),
        ("9-0", "does not count upwards"),
        ("0-9:0", "does not count upwards"),
        ("0-9%0", "at least 1 after the %"),
        ("0-9%", "at least 1 after the %"),
        ("0-999999999999", "1,000,000 runs at most"),
        (range(10**30), "must be from 0"),
        (range(-1, 3), "must be from 0"),
        ([], "at least one index"),
        ([1.5], "must be an integer"),
        (10, "such as '0-9'"),
    ],
)
def test_a_bad_array_is_explained(given, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        make_array(given)
