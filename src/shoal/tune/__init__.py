"""Hyperparameter tuning with Ray Tune's API. See docs/tune.md.

Names are imported when first used, since every trial's process imports this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shoal.tune import error, experiment, logger, schedulers, search, stopper
    from shoal.tune._checkpoint import Checkpoint
    from shoal.tune._config import (
        CheckpointConfig,
        FailureConfig,
        RunConfig,
        SyncConfig,
        TuneConfig,
    )
    from shoal.tune._resources import PlacementGroupFactory
    from shoal.tune._run import run
    from shoal.tune._session import TuneContext, get_checkpoint, get_context, report
    from shoal.tune._wrappers import register_trainable, with_parameters, with_resources
    from shoal.tune.analysis import ExperimentAnalysis
    from shoal.tune.callback import Callback
    from shoal.tune.error import TuneError
    from shoal.tune.progress_reporter import CLIReporter, JupyterNotebookReporter, ProgressReporter
    from shoal.tune.result_grid import Result, ResultGrid
    from shoal.tune.search.sample import (
        choice,
        grid_search,
        lograndint,
        loguniform,
        qlograndint,
        qloguniform,
        qrandint,
        qrandn,
        quniform,
        randint,
        randn,
        sample_from,
        uniform,
    )
    from shoal.tune.stopper import Stopper
    from shoal.tune.trainable import Trainable
    from shoal.tune.tuner import Tuner

_HOMES = {
    "_checkpoint": "Checkpoint",
    "_config": "CheckpointConfig FailureConfig RunConfig SyncConfig TuneConfig",
    "_resources": "PlacementGroupFactory",
    "_run": "run",
    "_session": "TuneContext get_checkpoint get_context report",
    "_wrappers": "register_trainable with_parameters with_resources",
    "analysis": "ExperimentAnalysis",
    "callback": "Callback",
    "error": "TuneError",
    "progress_reporter": "CLIReporter JupyterNotebookReporter ProgressReporter",
    "result_grid": "Result ResultGrid",
    "search.sample": "choice grid_search lograndint loguniform qlograndint qloguniform qrandint "
    "qrandn quniform randint randn sample_from uniform",
    "stopper": "Stopper",
    "trainable": "Trainable",
    "tuner": "Tuner",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [
    "Tuner", "TuneConfig", "RunConfig", "CheckpointConfig", "FailureConfig", "SyncConfig", "run",
    "Trainable", "report", "Checkpoint", "get_checkpoint", "get_context", "TuneContext",
    "with_parameters", "with_resources", "PlacementGroupFactory", "register_trainable",
    "choice", "grid_search", "lograndint", "loguniform", "qlograndint", "qloguniform", "qrandint",
    "qrandn", "quniform", "randint", "randn", "sample_from", "uniform",
    "Result", "ResultGrid", "ExperimentAnalysis", "TuneError", "Stopper", "Callback",
    "CLIReporter", "JupyterNotebookReporter", "ProgressReporter",
    "error", "experiment", "logger", "schedulers", "search", "stopper",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOME_OF:
            value = getattr(importlib.import_module(f"shoal.tune.{_HOME_OF[name]}"), name)
        elif name in __all__:
            value = importlib.import_module(f"shoal.tune.{name}")
        else:
            from shoal.spelling import suggestion

            hint = "" if name.startswith("_") else suggestion(name, __all__)
            raise AttributeError(f"module 'shoal.tune' has no attribute {name!r}.{hint}")
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
