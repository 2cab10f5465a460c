"""Turns a checked runtime environment into its description, uploading the local code in it."""

import json
import os
from collections.abc import Callable
from typing import Any

from shoal._core.protocol.messages import PutPackage
from shoal._runtime.environments.description import describe
from shoal._support.package_uris import UPLOAD_SCHEME

# The fields that choose a worker's Python, and the inherited ones that each of them replaces.
_EVERY_CHOICE = ("pip", "uv", "conda", "py_executable")
_REPLACES = {
    "pip": _EVERY_CHOICE,
    "uv": _EVERY_CHOICE,
    "conda": _EVERY_CHOICE,
    "py_executable": ("pip", "uv"),  # It can run within a conda environment.
}


class EnvironmentResolver:
    """It reads and uploads each folder once, and ignores later changes to the folder."""

    def __init__(self, ask_control: Callable[[PutPackage], object]) -> None:
        self._ask_control = ask_control
        self._uris: dict[tuple[str, tuple[str, ...], bool], str] = {}

    @property
    def has_uploads(self) -> bool:
        return bool(self._uris)

    def resolve(self, inherited: str, fields: dict[str, Any]) -> str:
        """The description of these fields on top of an inherited description.

        A field replaces the inherited one, except that variables are merged one by one.
        """
        if not fields:
            return inherited
        own = dict(fields)
        excludes = tuple(own.pop("excludes", ()))
        if "working_dir" in own:
            own["working_dir"] = self._upload(own["working_dir"], excludes, as_module=False)
        if "py_modules" in own:
            paths = own["py_modules"]
            own["py_modules"] = [self._upload(path, excludes, as_module=True) for path in paths]
        merged = json.loads(inherited or "{}")
        for field in own:
            for replaced in _REPLACES.get(field, ()):
                merged.pop(replaced, None)
        own["env_vars"] = merged.get("env_vars", {}) | own.get("env_vars", {})
        merged = {key: value for key, value in (merged | own).items() if value}
        return describe(merged) if merged else ""

    def _upload(self, path: str, excludes: tuple[str, ...], as_module: bool) -> str:
        """Returns the package's URI."""
        if not os.path.isabs(path):  # A checked path is absolute, so this is a URI.
            return path
        key = (path, excludes, as_module)
        if key not in self._uris:
            from shoal._runtime.environments import (
                packaging,  # Slow to import, and few programs upload code.
            )

            data = packaging.pack(path, excludes, as_module)
            digest = packaging.digest_of(data)
            is_there_already = self._ask_control(PutPackage(digest, None))
            if not is_there_already:
                self._ask_control(PutPackage(digest, data))
            self._uris[key] = UPLOAD_SCHEME + digest
        return self._uris[key]
