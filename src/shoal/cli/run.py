"""`shoal run`: Python, with `import ray` meaning Shoal."""

import os
import sys
from typing import NoReturn

from shoal.compat import _python_path


def run_python(arguments: list[str]) -> NoReturn:
    """Becomes the interpreter, so that signals, streams and the exit status are the program's."""
    environment = {**os.environ, "PYTHONPATH": _python_path()}
    os.execve(sys.executable, [sys.executable, *arguments], environment)
