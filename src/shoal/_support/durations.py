"""Lengths of time, as people write and read them."""

import re

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_AMOUNT = r"(?:\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})(?:e[-+]?\d{1,2})?"
_LONGEST_TEXT = 100


def parse_duration(given: str) -> float:
    """In seconds, from text such as 90, 5ms, 1h30m, 1:30:00 or Slurm's 2-00:00:00."""
    text = given.strip().lower()[:_LONGEST_TEXT]
    if re.fullmatch(_AMOUNT, text):
        return float(text)
    if pair := re.fullmatch(r"(\d+):([0-5]?\d)", text):
        raise ValueError(_two_readings(text, *map(int, pair.groups())))
    if clock := re.fullmatch(r"(\d+):([0-5]?\d):([0-5]?\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    elif days := re.fullmatch(r"(\d+)-(\d+)(?::([0-5]?\d))?(?::([0-5]?\d))?", text):
        text = "{}d{}h{}m{}s".format(*days.groups("0"))
    text = re.sub(r"(?<=\d) +(?=[a-z])|(?<=[a-z]) +", "", text)  # As in "1 h 30 m".
    parts = re.findall(rf"({_AMOUNT})(ms|[dhms])", text)
    if not parts or "".join(amount + unit for amount, unit in parts) != text:
        examples = "90 (seconds), 5ms, 10m, 1h30m, 1:30:00 or 2-00:00:00"
        raise ValueError(f"Expected a time such as {examples}, not {given[:_LONGEST_TEXT]!r}.")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)


def _two_readings(text: str, first: int, second: int) -> str:
    minutes = f"{first}m{second}s" if second else f"{first}m"
    hours = f"{first}h{second}m" if second else f"{first}h"
    return (
        f"{text} is ambiguous. For minutes and seconds, as Slurm reads it, write {minutes}. "
        f"For hours and minutes, write {hours}."
    )


def format_duration(seconds: float) -> str:
    """As in 12ms, 3.4s, 5m06s or 7h08m."""
    if seconds < 0.9995:
        return f"{max(0, seconds) * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    hours, rest = divmod(round(seconds), 3600)
    return f"{hours}h{rest // 60:02}m" if hours else f"{rest // 60}m{rest % 60:02}s"
