"""The description of a runtime environment: the form in which it travels with a request.

It is canonical JSON, so that equal environments have equal descriptions. In it, a local folder has
become a URI that names its content, and a setup hook has become text.
"""

import base64
import importlib
import json
import os
import pickle
from collections.abc import Callable
from typing import Any

from shoal._runtime.serialization.pickling import dumps_standalone

LARGEST_DESCRIPTION = 64 * 1024
COPY_PREFIX = "copy-"  # Begins the name of the folder that is a program's copy of a working_dir.
PICKLED_HOOK_PREFIX = "pickled:"
IMPORT_ROOT = "/./"
"""In the path of a module, this marks where the name that it is imported by begins."""


def describe(fields: dict[str, Any]) -> str:
    text = json.dumps(fields, sort_keys=True)
    if len(text) > LARGEST_DESCRIPTION:
        raise ValueError(
            f"A runtime_env may take {LARGEST_DESCRIPTION} bytes to describe, not {len(text)}. "
            "Put large settings in a file in its working_dir."
        )
    return text


def encode_setup_hook(hook: Callable[..., object]) -> str:
    return PICKLED_HOOK_PREFIX + base64.b64encode(dumps_standalone(hook)[0]).decode()


def own_variables(description: str) -> dict[str, str]:
    """The `env_vars` of the environment that this process runs in, with their values filled in."""
    names = json.loads(description or "{}").get("env_vars", ())
    return {name: os.environ.get(name, "") for name in names}


def has_setup_hook(description: str) -> bool:
    return json.loads(description or "{}").get("worker_process_setup_hook") is not None


def run_setup_hook(description: str) -> None:
    """Runs the `worker_process_setup_hook` of an environment, if it has one."""
    hook = json.loads(description or "{}").get("worker_process_setup_hook")
    if hook is None:
        return
    if hook.startswith(PICKLED_HOOK_PREFIX):
        pickle.loads(base64.b64decode(hook.removeprefix(PICKLED_HOOK_PREFIX)))()
    else:
        module, _, function = hook.rpartition(".")
        getattr(importlib.import_module(module), function)()
