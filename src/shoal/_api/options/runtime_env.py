"""Checks a `runtime_env` where the user writes it.

The client uploads its folders and merges it with the inherited one later, when it is first used.
"""

import logging
import os
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from shoal._runtime.environments.description import (
    IMPORT_ROOT,
    PICKLED_HOOK_PREFIX,
    describe,
    encode_setup_hook,
)
from shoal._support.heavy_packages import PRELOAD_VARIABLE, packages_to_preload
from shoal._support.package_uris import DOWNLOAD_SCHEMES, LOCAL_SCHEME, is_upload
from shoal._support.redaction import HIDDEN
from shoal._support.spelling import unknown

_log = logging.getLogger("shoal")
_UNSUPPORTED = ("container", "image_uri", "java_jars", "nsight")
_ARCHIVES = (".zip", ".tar.gz", ".tgz", ".tar.xz")
_EXCLUSIVE = (
    ("pip", "uv"),
    ("pip", "conda"),
    ("uv", "conda"),
    ("pip", "py_executable"),
    ("uv", "py_executable"),
)
_INSTALLER_KEYS = {
    "pip": ("packages", "pip_check", "pip_install_options"),
    "uv": ("packages", "uv_check", "uv_pip_install_options"),
}


class RuntimeEnvConfig(dict[str, Any]):
    """The `config` field of a runtime environment, checked when it is made."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(_check_config("config", settings))


class RuntimeEnv(dict[str, Any]):
    """A runtime environment that is checked when it is made. A plain dict does as well."""

    def __init__(self, **fields: Any) -> None:
        check_runtime_env("RuntimeEnv", fields)
        super().__init__({key: value for key, value in fields.items() if value is not None})

    def env_vars(self) -> dict[str, str]:
        return dict(self.get("env_vars", {}))

    def working_dir(self) -> str:
        return str(self.get("working_dir", ""))

    def py_modules(self) -> list[Any]:
        return list(self.get("py_modules", ()))

    def py_executable(self) -> str | None:
        return self.get("py_executable")

    def conda_env_name(self) -> str | None:
        return self.get("conda")

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


def check_runtime_env(name: str, given: object) -> dict[str, Any]:
    """The checked fields, with paths made absolute and requirements files read."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f'{name} must be a dict, such as {{"env_vars": {{"A": "1"}}}}, not {_type_of(given)}'
        )
    fields = {}
    for key, value in given.items():
        if key in _UNSUPPORTED and value is not None:
            raise ValueError(f"Shoal does not support {key!r} in a runtime_env")
        if key not in _CHECKS and key not in _UNSUPPORTED:
            raise ValueError(unknown("runtime_env field", str(key), _CHECKS))
        if value is not None:
            fields[key] = _CHECKS[key](key, value)
    for first, second in _EXCLUSIVE:
        if fields.get(first) and fields.get(second):
            raise ValueError(f"A runtime_env takes {first!r} or {second!r}, not both")
    describe(fields)  # It raises if the whole is too large.
    return fields


def _check_strings(key: str, value: object) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"runtime_env[{key!r}] must be a list of strings, not {value!r}")
    return list(value)


def _check_variables(key: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise TypeError(f"runtime_env[{key!r}] must be a dict of strings, not {_type_of(value)}")
    for name, text in value.items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise TypeError(
                f"runtime_env[{key!r}] must be a dict of strings, but has "
                f"{name!r}: {_type_of(text)}"
            )
        if text == HIDDEN:
            raise ValueError(f"The value of {name} is hidden in listings. Give the real one.")
        if not name or "=" in name or "\0" in name + text:
            shown = "".join(name.partition("=")[:2])
            raise ValueError(
                f"{shown!r} cannot be set: a name cannot be empty or contain '=', and neither a "
                "name nor a value can contain a NUL"
            )
        (name + text).encode()  # It raises for a lone surrogate.
    if "$" not in value.get(PRELOAD_VARIABLE, ""):  # Otherwise only the node can expand it.
        packages_to_preload(value)  # It raises for a setting that would fail every worker.
    return dict(value)


def _type_of(value: object) -> str:
    """Describes a value without showing it, because it may be a secret."""
    return f"a value of type {type(value).__name__}"


def _check_path(key: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"runtime_env[{key!r}] takes the path of a folder, not {value!r}")
    path = os.fsdecode(value)
    if not path:
        raise ValueError(f"runtime_env[{key!r}] has an empty path. The current folder is '.'")
    if "://" in path:
        return _check_uri(key, path)
    path = os.path.abspath(os.path.expanduser(path))
    files = (".zip",) if key == "working_dir" else (".zip", ".whl", ".py")
    if not os.path.exists(path):
        raise ValueError(f"runtime_env[{key!r}] names {path}, which does not exist")
    if not os.path.isdir(path) and not path.endswith(files):
        raise ValueError(
            f"runtime_env[{key!r}] takes a folder or a {' or '.join(files)}, not {path}"
        )
    return path


def _check_uri(key: str, uri: str) -> str:
    """What it names is looked for only on the nodes. Errors omit it, since it may be a secret."""
    if is_upload(uri):
        return uri
    if uri.startswith(LOCAL_SCHEME):
        folder = uri.removeprefix(LOCAL_SCHEME)
        if not os.path.isabs(folder):
            raise ValueError(f"runtime_env[{key!r}] needs an absolute path, as in local:///srv/app")
        return LOCAL_SCHEME + os.path.normpath(folder)
    if not uri.startswith(DOWNLOAD_SCHEMES):
        raise ValueError(
            f"runtime_env[{key!r}] takes a local path, or a URL that begins with "
            f"{', '.join(DOWNLOAD_SCHEMES)} or {LOCAL_SCHEME}, not {uri.partition('://')[0]}://. "
            "For an archive in a bucket, give its signed https:// URL."
        )
    archives = _ARCHIVES if key == "working_dir" else (*_ARCHIVES, ".whl")
    if not uri.partition("?")[0].endswith(archives):
        raise ValueError(f"A URL in runtime_env[{key!r}] must name a {', '.join(archives)} file")
    return uri


def _check_modules(key: str, value: object) -> list[str]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"runtime_env[{key!r}] must be a list of paths or modules, not {value!r}")
    paths = []
    for item in value:
        is_module = isinstance(item, types.ModuleType)
        paths += _paths_of_module(key, item) if is_module else [_check_path(key, item)]
    return paths


def _paths_of_module(key: str, module: types.ModuleType) -> list[str]:
    """The folders or the file of a module. A namespace package may have several folders.

    A module inside a namespace package is marked, so that it is uploaded under its full name.
    """
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or ""]
    paths = list(
        dict.fromkeys(_check_path(key, place) for place in places if os.path.exists(place))
    )
    if not paths:
        raise ValueError(f"The module {module.__name__} is not in a folder or file")
    names = module.__name__.split(".")
    parents = [sys.modules.get(".".join(names[:count])) for count in range(1, len(names))]
    if not parents or any(getattr(parent, "__file__", None) for parent in parents):
        return paths
    namespace = "/".join(names[:-1])
    ending = rf"/({re.escape(namespace)}/[^/]+)$"
    return [re.sub(ending, rf"{IMPORT_ROOT}\1", path) for path in paths]


def _check_packages(key: str, value: object) -> dict[str, Any]:
    settings = dict(value) if isinstance(value, Mapping) else {"packages": value}
    for name, setting in settings.items():
        if name not in _INSTALLER_KEYS[key]:
            raise ValueError(unknown(f"key of runtime_env[{key!r}]", name, _INSTALLER_KEYS[key]))
        if name.endswith("options"):
            settings[name] = _check_strings(name, setting)
    packages = settings.get("packages")
    if isinstance(packages, str | os.PathLike):
        from shoal._runtime.environments.requirements import (
            read_requirements,  # Not needed at start-up.
        )

        packages = read_requirements(os.fsdecode(packages))
    lines = [line.strip() for line in _check_strings(key, packages) if line.strip()]
    return settings | {"packages": lines} if lines else {}


def _check_command(key: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"runtime_env[{key!r}] must be a string, not {value!r}")
    text = os.fsdecode(value).strip()
    if "\0" in text:
        raise ValueError(f"runtime_env[{key!r}] cannot contain a NUL")
    return text


def _check_conda(key: str, value: object) -> str:
    """A name, or an absolute path. It is looked for on each node, so it need not exist here."""
    if isinstance(value, Mapping) or str(value).endswith((".yml", ".yaml")):
        raise ValueError(
            "Shoal does not build conda environments. Create it on each node and give its name or "
            "path as 'conda', or list the packages under 'pip' or 'uv'."
        )
    name = _check_command(key, value)
    return os.path.abspath(os.path.expanduser(name)) if os.sep in name else name


def _check_hook(key: str, value: object) -> str:
    if callable(value):
        return encode_setup_hook(value)
    if not isinstance(value, str) or not ("." in value or value.startswith(PICKLED_HOOK_PREFIX)):
        raise TypeError(f"runtime_env[{key!r}] is a function or 'module.function', not {value!r}")
    return value


def _check_config(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"runtime_env[{key!r}] must be a dict, not {value!r}")
    for name, setting in value.items():
        if name == "eager_install":
            if setting:
                _log.warning("eager_install has no effect: environments are built on first use.")
            continue
        if name != "setup_timeout_seconds":
            raise ValueError(unknown("runtime_env setting", str(name), ["setup_timeout_seconds"]))
        if not isinstance(setting, int | float) or not (setting > 0 or setting == -1):
            raise ValueError(f"{name} must be a positive number, or -1 for none, not {setting!r}")
    return {name: setting for name, setting in value.items() if name != "eager_install"}


_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "env_vars": _check_variables,
    "working_dir": _check_path,
    "py_modules": _check_modules,
    "excludes": _check_strings,
    "pip": _check_packages,
    "uv": _check_packages,
    "conda": _check_conda,
    "py_executable": _check_command,
    "worker_process_setup_hook": _check_hook,
    "config": _check_config,
}
