"""`ray.data`, as far as Modin imports it. Shoal does not have Ray Data."""

from typing import NoReturn

_LACKING = "Ray Data is not part of Shoal"


def from_pandas_refs(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(f"ray.data.from_pandas_refs: {_LACKING}")


def __getattr__(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise ImportError(f"ray.data.{name}: {_LACKING}")
