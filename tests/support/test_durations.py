"""Lengths of time, as people write them."""

import pytest

from shoal._support.durations import parse_duration

HOUR, DAY = 3600, 86_400


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2-00:00:00", 2 * DAY),
        ("1-12", DAY + 12 * HOUR),
        ("1-12:30", DAY + 12 * HOUR + 1800),
        ("0-0:0:5", 5),
        ("48:00:00", 2 * DAY),
        ("1e-3", 0.001),
    ],
)
def test_slurms_forms(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "minutes", "hours"), [("30:00", "30m", "30h"), ("1:05", "1m5s", "1h5m")]
)
def test_two_numbers_are_refused_with_both_readings(text, minutes, hours):
    with pytest.raises(ValueError, match=rf"ambiguous.*write {minutes}\..*write {hours}\."):
        parse_duration(text)


@pytest.mark.parametrize("text", ["2-", "-1", "1-2-3", "1-00:60", "1:2:3:4", "1-1:00:00:00", ""])
def test_what_is_no_time(text):
    with pytest.raises(ValueError, match="Expected a time"):
        parse_duration(text)
