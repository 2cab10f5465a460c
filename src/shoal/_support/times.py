"""Points in time, as people read them."""

from datetime import datetime


def format_time(seconds: float) -> str:
    """Seconds since 1970 as, for example, "2026-03-01 14:05:09 UTC", in this machine's zone."""
    return datetime.fromtimestamp(seconds).astimezone().strftime("%F %T %Z")
