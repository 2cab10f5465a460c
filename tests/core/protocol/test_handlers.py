"""Handlers are found by their names, so a misspelt one would fail only when its message arrived."""

import re
from pathlib import Path

import shoal
from shoal._core.protocol.machine import _KINDS_BY_HANDLER
from shoal._core.protocol.messages import BytesArrived, Hello, Numbered, Rejected

READ_BY_CONNECTIONS = {BytesArrived, Hello, Numbered, Rejected}


def test_every_message_has_a_handler():
    package = Path(shoal.__file__).parent
    methods = set()
    for path in [*package.glob("_core/**/*.py"), *package.glob("_runtime/**/*.py")]:
        methods.update(re.findall(r"def (on_\w+)\(", path.read_text(encoding="utf-8")))
    unhandled = {kind for name, kind in _KINDS_BY_HANDLER.items() if name not in methods}
    assert unhandled == READ_BY_CONNECTIONS
