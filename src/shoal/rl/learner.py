"""The learner: it keeps batches on their way from the replay shards while it trains on others."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import shoal
from shoal.rl.config import ApexDQNConfig
from shoal.rl.crew import is_death, is_lost_object
from shoal.rl.environments import Spaces
from shoal.rl.state import LearnerState
from shoal.rl.transitions import Array

if TYPE_CHECKING:
    from shoal.rl.q_learning import QLearning


class Progress(NamedTuple):
    losses: list[float]
    lost_shards: list[str]


class Learner:
    _learning: "QLearning"
    _config: ApexDQNConfig

    def __init__(self) -> None:
        self._shards: dict[str, Any] = {}
        self._prefetched: deque[tuple[str, shoal.ObjectRef[Any]]] = deque()

    def start(
        self, config: ApexDQNConfig, spaces: Spaces, seed: int, state: LearnerState | None
    ) -> tuple[str, LearnerState]:
        """Begins from a state, or afresh. Returns the device and the state."""
        import torch  # Only here, so that the driver does without.

        from shoal.rl.q_learning import QLearning

        torch.set_flush_denormal(True)  # Adam's moments of unused weights decay into slow numbers.
        learning = QLearning(config, spaces, seed)
        if state is not None:
            learning.load(state)
        self._learning, self._config = learning, config
        self._use({})
        return str(learning.device), learning.state()

    def state(self) -> LearnerState:
        return self._learning.state()

    def learn(self, shards: Mapping[str, Any] | None) -> tuple[Progress, dict[str, Array]]:
        """Makes `publish_interval` updates, and publishes the weights as its second result.

        Without shards it keeps to those that it has.
        """
        if shards is not None:
            self._use(shards)
        progress = Progress([], [])
        while self._prefetched and len(progress.losses) < self._config.publish_interval:
            name, coming = self._prefetched.popleft()
            try:
                batch = shoal.get(coming)
            except shoal.exceptions.RayError as error:
                if not is_death(error) and not is_lost_object(error):
                    raise
                progress.lost_shards.append(name)
                self._use({key: shard for key, shard in self._shards.items() if key != name})
                continue
            loss, errors = self._learning.update(batch.transitions, batch.importance)
            self._prefetched.append((name, self._shards[name].exchange.remote(batch.ids, errors)))
            progress.losses.append(loss)
        return progress, self._learning.network.weights()

    def _use(self, shards: Mapping[str, Any]) -> None:
        self._prefetched = deque(entry for entry in self._prefetched if entry[0] in shards)
        for _ in range(self._config.prefetch):
            for name in shards.keys() - self._shards.keys():
                self._prefetched.append((name, shards[name].sample.remote(self._config.batch_size)))
        self._shards = dict(shards)
