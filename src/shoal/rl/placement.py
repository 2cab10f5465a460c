"""Where each of Ape-X's processes runs, alone or within a Tune trial."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import shoal
from shoal.rl.config import ApexDQNConfig
from shoal.tune import PlacementGroupFactory


@dataclasses.dataclass(eq=False)
class Place:
    title: str
    labels: Mapping[str, str] | None
    cpus: float = 0
    gpus: float = 0
    bundle_index: int | None = None

    @property
    def bundle(self) -> dict[str, float]:
        return {name: n for name, n in (("CPU", self.cpus), ("GPU", self.gpus)) if n}

    def is_like(self, other: "Place") -> bool:
        return vars(self) == vars(other)

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"label_selector": self.labels or None}
        if not self.bundle:
            # It needs no bundle of its trial's group, and its labels may not match one.
            return {**options, "scheduling_strategy": "DEFAULT"}
        options.update(num_cpus=self.cpus, num_gpus=self.gpus)
        if self.bundle_index is not None:
            strategies = shoal.util.scheduling_strategies
            options["scheduling_strategy"] = strategies.PlacementGroupSchedulingStrategy(
                shoal.util.get_current_placement_group(), self.bundle_index
            )
        return options

    def __str__(self) -> str:
        needs = [f"{amount:g} {name}" for name, amount in self.bundle.items()]
        needs += [f"{key}={value}" for key, value in (self.labels or {}).items()]
        return f"{self.title} ({', '.join(needs)})" if needs else self.title


class Places(NamedTuple):
    learner: Place
    actors: list[Place]
    shards: list[Place]

    @classmethod
    def of(cls, config: ApexDQNConfig) -> "Places":
        return cls(
            Place(
                "learner",
                config.learner_label_selector,
                config.num_cpus_for_learner,
                config.num_gpus,
            ),
            [
                Place(f"actor {index}", config.actor_label_selector, config.num_cpus_per_actor)
                for index in range(config.num_actors)
            ],
            [
                Place(f"replay shard {index}", config.replay_label_selector)
                for index in range(config.num_replay_shards)
            ],
        )

    @property
    def _reserving(self) -> list[Place]:
        return [place for place in (self.learner, *self.actors) if place.bundle]

    def trial_request(self) -> PlacementGroupFactory:
        """The trial itself does little. Its CPU stands for the others, if they reserve none."""
        reserving = self._reserving
        own = {} if any(place.cpus for place in reserving) else {"CPU": 1.0}
        return PlacementGroupFactory(
            [own, *(place.bundle for place in reserving)],
            bundle_label_selector=[{}, *(place.labels or {} for place in reserving)],
        )

    def take_bundles(self) -> None:
        """In a group made from `trial_request`, keeps an actor from taking the learner's bundle."""
        group, reserving = shoal.util.get_current_placement_group(), self._reserving
        if group is None or not reserving:
            return
        first = len(group.bundle_specs) - len(reserving)
        if group.bundle_specs[first:] == [place.bundle for place in reserving]:
            for index, place in enumerate(reserving, first):
                place.bundle_index = index
