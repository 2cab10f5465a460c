"""The stored form of a run: one file of arrays with a JSON header, which holds no pickle."""

import dataclasses
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec

from shoal.rl.config import ApexDQNConfig
from shoal.rl.environments import Spaces
from shoal.rl.state import LearnerState

FORMAT = 1
FILE_NAME = "apex.npz"

_GROUPS = ("weights", "target_weights", "first_moments", "second_moments")
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)


class Snapshot(NamedTuple):
    settings: dict[str, Any]
    """Those of the config that JSON can hold."""
    spaces: Spaces
    state: LearnerState
    env_steps: int
    episodes: int


def storable_settings(config: ApexDQNConfig) -> dict[str, Any]:
    settings = config.to_dict()
    if isinstance(config.env, EnvSpec) or not _survives_json(settings["env"]):
        del settings["env"]
    if not _survives_json(settings["env_kwargs"]):
        del settings["env_kwargs"]
    return settings


def _survives_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def write(folder: str | os.PathLike[str], snapshot: Snapshot) -> None:
    """Replaces the folder's checkpoint in one step, so that a crash leaves the old one."""
    header = {
        "format": FORMAT,
        "settings": snapshot.settings,
        "spaces": dataclasses.asdict(snapshot.spaces),
        "updates": snapshot.state.updates,
        "env_steps": snapshot.env_steps,
        "episodes": snapshot.episodes,
    }
    arrays: dict[str, Any] = {
        f"{group}/{name}": array
        for group in _GROUPS
        for name, array in getattr(snapshot.state, group).items()
    }
    draft = Path(folder, f"{FILE_NAME}.new")
    with draft.open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(Path(folder, FILE_NAME))


def read(folder: str | os.PathLike[str]) -> Snapshot:
    path = Path(folder, FILE_NAME)
    if not path.is_file():
        raise FileNotFoundError(f"{os.fspath(folder)} is no Ape-X checkpoint: it lacks {FILE_NAME}")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if header["format"] <= FORMAT:
                return _snapshot(header, dict(arrays))
    except _DAMAGE as error:
        raise ValueError(f"The checkpoint {path} is damaged: {error}") from None
    raise ValueError(
        f"The checkpoint {path} has format {header['format']}, and this Shoal reads up to "
        f"{FORMAT}. Upgrade Shoal."
    )


def _snapshot(header: dict[str, Any], arrays: dict[str, Any]) -> Snapshot:
    names = [key.removeprefix("weights/") for key in arrays if key.startswith("weights/")]
    groups = ({name: arrays[f"{group}/{name}"] for name in names} for group in _GROUPS)
    return Snapshot(
        header["settings"],
        Spaces(**{**header["spaces"], "shape": tuple(header["spaces"]["shape"])}),
        LearnerState(header["updates"], *groups),
        header["env_steps"],
        header["episodes"],
    )
