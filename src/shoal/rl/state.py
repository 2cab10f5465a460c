"""All that the learner has learned, as plain arrays, so that no other process needs PyTorch."""

from typing import NamedTuple

from shoal.rl.transitions import Array


class LearnerState(NamedTuple):
    updates: int
    weights: dict[str, Array]
    target_weights: dict[str, Array]
    first_moments: dict[str, Array]
    second_moments: dict[str, Array]
