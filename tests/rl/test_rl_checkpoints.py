import json
from pathlib import Path

import numpy as np
import pytest

from shoal.rl import ApexDQNConfig, Policy, checkpoints

GOLDEN = Path(__file__).parent / "checkpoint-format-1"


def test_the_first_format_still_reads():
    snapshot = checkpoints.read(GOLDEN)
    assert ApexDQNConfig(**snapshot.settings).env == "CartPole-v1"
    assert (snapshot.env_steps, snapshot.state.updates) == (4608, 16)
    values = Policy.from_checkpoint(GOLDEN).q_values([[0.1, 0.2, -0.1, 0.3]])
    assert values[0] == pytest.approx([-0.31886, 0.15136], abs=1e-4)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    path = tmp_path / checkpoints.FILE_NAME
    np.savez(path, header=np.frombuffer(json.dumps({"format": 2}).encode(), np.uint8))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"has format 2.*Upgrade"):
        checkpoints.read(tmp_path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"CartPole", b"CartHole"),
        lambda data: data.replace(b"first_moments", b"first_mements"),
    ],
)
def test_damage_is_reported(tmp_path, spoil):
    name = checkpoints.FILE_NAME
    (tmp_path / name).write_bytes(spoil((GOLDEN / name).read_bytes()))
    with pytest.raises(ValueError, match="is damaged"):
        checkpoints.read(tmp_path)


def test_another_folder_is_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="is no Ape-X checkpoint"):
        Policy.from_checkpoint(tmp_path)


def test_a_failed_write_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    snapshot = checkpoints.read(GOLDEN)
    checkpoints.write(tmp_path, snapshot)

    def fail(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="No space"):
        checkpoints.write(tmp_path, snapshot._replace(env_steps=0))
    assert checkpoints.read(tmp_path).env_steps == snapshot.env_steps
