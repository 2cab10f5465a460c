"""Reads the values of flags. Each error names the flag, and shows a correct example."""

import contextlib
import re
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click

from shoal._core.scheduling.labels import check_labels
from shoal._core.scheduling.validation import check_resources
from shoal._support import pairs
from shoal._support.durations import parse_duration

_RESOURCES_EXAMPLE = """'{"Custom": 6}'"""
_LABELS_FILE_EXAMPLE = (
    "A labels file has one label on each line, as in:\n  zone: us-west1-a\n  market-type: spot"
)


def parse_resources(flag: str, text: str) -> dict[str, float]:
    with _naming_flag(flag, example=_RESOURCES_EXAMPLE):
        resources = pairs.parse_resources(text)
        check_resources("resources", resources)
    return resources


def parse_entrypoint_resources(text: str) -> dict[str, Any]:
    """The job client checks the names, and knows which have flags of their own."""
    with _naming_flag("--entrypoint-resources", example=_RESOURCES_EXAMPLE):
        return pairs.parse_resources(text)


def parse_quota(text: str) -> dict[str, Any]:
    with _naming_flag("--quota", example="CPU=8,GPU=1,memory=64G"):
        if not text.strip():
            raise ValueError("It names no resource.")
        return pairs.parse_resources(text)


def parse_labels(text: str) -> dict[str, str]:
    with _naming_flag("--labels", example="zone=a,market-type=spot"):
        return check_labels(pairs.parse_pairs(text))


def parse_json(flag: str, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with _naming_flag(flag, example="""'{"key": "value"}'"""):
        return pairs.parse_json_object(text)


def parse_time(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:  # It has examples of its own.
        raise ValueError(f"{flag}: {error}") from None


def parse_moment(flag: str, text: str) -> float:
    """A Unix time, from a time ago or a date. A date without a zone is in local time."""
    try:
        if not re.match(r"\d{4}-\d+-", text.strip()):
            return time.time() - parse_duration(text)
        return datetime.fromisoformat(text.strip()).timestamp()
    except ValueError as error:
        examples = f"{flag}=7d, {flag}=2026-03-01 or {flag}=2026-03-01T14:30"
        raise ValueError(f"{flag}: {error}\nWrite {examples}") from None


def parse_filter(text: str) -> tuple[str, str, str]:
    match = re.fullmatch(r"\s*(\w+)\s*(!=|==?)\s*(.*?)\s*", text)
    if match is None:
        raise click.UsageError(f"--filter {text!r} is not KEY=VALUE or KEY!=VALUE.")
    return match[1], "!=" if match[2] == "!=" else "=", match[3]


def read_labels_file(path: str) -> dict[str, str]:
    """Values are taken as written, so `rack: 01` and `spot: no` stay text."""
    from shoal._support.yamlfiles import read_yaml  # It is slow to import.

    labels: dict[str, str] = {}
    try:
        for key, entry in read_yaml(path).mapping().items():
            with entry.locating_errors():
                labels |= check_labels({key: entry.text()})
    except ValueError as error:
        raise ValueError(f"{error}\n{_LABELS_FILE_EXAMPLE}") from None
    return labels


@contextlib.contextmanager
def _naming_flag(flag: str, example: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{flag}: {error}\nWrite {flag}={example}") from None
