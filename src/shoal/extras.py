"""Says how to install what an optional part of Shoal needs."""

import importlib.util


def require(extra: str, *modules: str) -> None:
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise ModuleNotFoundError(
            f"This part of Shoal needs {' and '.join(missing)}. "
            f"In Shoal's folder, run: pip install '.[{extra}]'"
        )
