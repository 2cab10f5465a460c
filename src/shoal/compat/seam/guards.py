"""Checks put in front of a few functions of Ray's package. `table.GUARDED` says where each goes.

Ray's Tune opens its folders without calling the core, so only a check in front of it can keep it
out of an experiment of `shoal.tune`. A guard raises, or else lets the call through unchanged.
"""

import functools
import glob
import inspect
import os
import types
from collections.abc import Callable
from typing import Any

from shoal._api.options.runtime_env import check_runtime_env
from shoal._runtime.client import current

_RAYS_STATE_FILES = "experiment_state-*.json"


def ask_no_metadata_server(module: types.ModuleType) -> None:
    """The TPU helpers of Ray's core then go by the environment, as outside Google's cloud."""
    vars(module)["_get_tpu_metadata"] = lambda key: None


def start_hyperbands_trials_cold(module: types.ModuleType) -> None:
    """HyperBand waits for ever if a bracket ends while one of its trials is saving for a pause.

    Warm workers start at the same moment and run in step, which makes that likely. Cold ones are
    as far apart as on Ray.
    """
    add_trial = module._Bracket.add_trial

    @functools.wraps(add_trial)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if current.client is not None:
            current.client.starts_actors_cold = True
        return add_trial(*args, **kwargs)

    module._Bracket.add_trial = guarded


def refuse_to_deploy_unusable_environments(module: types.ModuleType) -> None:
    """Serve's controller saves a config before it uses it, and could not restart with this one."""
    deploy_apps = module.ServeControllerClient.deploy_apps

    @functools.wraps(deploy_apps)
    def guarded(client: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        for application in getattr(config, "applications", [config]):
            fields = dict(application.runtime_env)
            for installer in "pip", "uv":
                if isinstance(fields.get(installer), str):
                    del fields[installer]  # A file on the controller's machine.
            try:
                check_runtime_env("runtime_env", fields)
            except (TypeError, ValueError) as error:
                raise ValueError(f"Cannot deploy {application.name!r}: {error}") from None
        return deploy_apps(client, config, *args, **kwargs)

    module.ServeControllerClient.deploy_apps = guarded


def refuse_to_restore_shoals_experiments(module: types.ModuleType) -> None:
    """Ray's Tune would find nothing to restore, and a program might then start all over."""
    for name in "restore", "can_restore":
        function = vars(module.Tuner)[name].__func__
        setattr(module.Tuner, name, classmethod(_refusing_shoals_folder(function, "path")))


def refuse_to_read_shoals_experiments(module: types.ModuleType) -> None:
    analysis = module.ExperimentAnalysis
    analysis.__init__ = _refusing_shoals_folder(analysis.__init__, "experiment_checkpoint_path")


def refuse_to_write_in_shoals_experiments(module: types.ModuleType) -> None:
    """Every run begins with a `StorageContext`.

    A later error would not stop `run(resume=True)`, which starts over if it cannot restore.
    """
    context = module.StorageContext
    context.__init__ = _refusing_shoals_folder(
        context.__init__, "storage_path", "experiment_dir_name"
    )


def _refusing_shoals_folder(function: Callable[..., Any], *parameters: str) -> Callable[..., Any]:
    """The arguments for `parameters` are the parts of the folder's path."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        path = os.path.join(*(str(arguments[name]) for name in parameters))
        folder = os.path.expanduser(path.removeprefix("file://"))
        if _holds_only_shoals_experiment(folder):
            raise ValueError(
                f"The experiment in {folder} was made by Shoal's Tune, but `ray.tune` is Ray's "
                "Tune now that Ray is installed. To go on with it, write `from shoal import tune`. "
                "To start a new one, give that another name."
            )
        return function(*args, **kwargs)

    return guarded


def _holds_only_shoals_experiment(folder: str) -> bool:
    from shoal.tune._database import has_experiment  # Slow to import.

    return has_experiment(folder) and not glob.glob(_RAYS_STATE_FILES, root_dir=folder)
