"""The packages that a fork server may import for its workers, and the setting that changes that.

Each is slow to import, and is known to work in a process that was forked after its import.
"""

from collections.abc import Mapping
from typing import NamedTuple

PRELOAD_VARIABLE = "SHOAL_PRELOAD"

# A thread pool can be resized after its library has read one of these.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

# Ray's libraries give these to their workers, and no package below reads them when imported.
RUN_TIME_VARIABLES = (
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC",
    "PL_DISABLE_FORK",
    "POLARS_MAX_THREADS",
    "__RAY_DATA_OPERATOR_ID",
)


class HeavyPackage(NamedTuple):
    """What is known of a package before it is imported."""

    import_s: float  # Roughly. It is only compared with that of others.
    variables: tuple[str, ...] = ()  # How the names begin that it may read during its import.


_MATH = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_")
_RAY = ("RAY_", "TUNE_", "RLLIB_", "SERVE_", "GRPC_", "OTEL_", "FSSPEC_", "PROTOCOL_BUFFERS_")

HEAVY_PACKAGES = {
    "gymnasium": HeavyPackage(0.2),
    "numpy": HeavyPackage(0.1, ("NPY_", "NUMPY_", *_MATH)),
    "pandas": HeavyPackage(0.4, ("PANDAS_",)),
    "pyarrow": HeavyPackage(0.1, ("ARROW_", "PYARROW_")),
    "ray.air": HeavyPackage(1.0, _RAY),
    "ray.data": HeavyPackage(1.0, _RAY),
    "ray.rllib": HeavyPackage(3.0, _RAY),
    "ray.serve": HeavyPackage(1.0, _RAY),
    "ray.train": HeavyPackage(1.5, _RAY),
    "ray.tune": HeavyPackage(1.5, _RAY),
    "scipy": HeavyPackage(0.4, ("SCIPY_", *_MATH)),
    "sklearn": HeavyPackage(1.2, ("SKLEARN_", "JOBLIB_", "LOKY_", *_MATH)),
    "torch": HeavyPackage(1.5, ("TORCH", "PYTORCH_", "ATEN_", "C10_", "GLOG_", *_MATH)),
}
NAMED_PACKAGE = HeavyPackage(1.0)  # One that only the setting names.

# Common packages whose use is taken to change nothing that the import of those above could see.
HARMLESS_PACKAGES = frozenset(
    {"ray", "cloudpickle", "joblib", "threadpoolctl", "psutil", "filelock", "fsspec"}
    | {"typing_extensions", "pydantic", "yaml", "tqdm", "click", "PIL", "matplotlib"}
    | {"fastapi", "starlette", "requests", "httpx", "aiohttp"}
    | {"torchvision", "xgboost", "lightgbm", "pytest", "_pytest"}
)

# What nearly every worker that uses a module imports later.
IMPORTED_LATER = {
    "ray.data": ("ray.data._internal.issue_detection", "ray.data.extensions"),
    "ray.train.torch": ("torch._dynamo",),  # Any optimizer imports it.
}


def package_of(module: str) -> str:
    """The top-level package, or for Ray the library."""
    return ".".join(module.split(".", 2)[:2]) if module.startswith("ray.") else top_level(module)


def top_level(module: str) -> str:
    return module.partition(".")[0]


def is_preloading_off(variables: Mapping[str, str]) -> bool:
    return variables.get(PRELOAD_VARIABLE, "").strip().lower() in ("0", "false", "off")


def packages_to_preload(variables: Mapping[str, str]) -> frozenset[str]:
    """According to the setting. Raises `ValueError` if that makes no sense."""
    if is_preloading_off(variables):
        return frozenset()
    text = variables.get(PRELOAD_VARIABLE, "")
    named = [] if text.strip().lower() in ("1", "true", "on") else text.replace(",", " ").split()
    if not all(part.isidentifier() for module in named for part in module.split(".")):
        raise ValueError(
            f"{PRELOAD_VARIABLE} must be 0, or names of modules with commas between, not {text!r}"
        )
    return frozenset([*HEAVY_PACKAGES, *map(package_of, named)])


def variable_prefixes(package: str) -> tuple[str, ...]:
    """A package that Shoal does not know is taken to name its variables after itself."""
    known = HEAVY_PACKAGES.get(package)
    return known.variables if known else (f"{package.upper()}_",)
