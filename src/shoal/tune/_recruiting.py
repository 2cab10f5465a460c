"""Makes trials from the search's configs, when they are needed."""

import math
import os
from typing import Any

from shoal.tune._experiment import Experiment
from shoal.tune._plan import Plan
from shoal.tune._resources import PlacementGroupFactory
from shoal.tune._wrappers import resources_for
from shoal.tune.experiment.trial import Trial, tidy
from shoal.tune.search._supply import Suggestions, Variant

_MOST_PENDING = 200
_LONGEST_FOLDER = 130


class Recruiter:
    def __init__(self, trainable: Any, plan: Plan, experiment: Experiment) -> None:
        self._trainable = trainable
        self._plan = plan
        self._experiment = experiment
        self._folders = {trial.relative_logdir for trial in experiment.trials}
        # A search that learns is asked as late as can be, and an endless one leaves few unrun.
        self._is_sparing = isinstance(plan.supply, Suggestions) or plan.supply.total == math.inf
        self._shapes: dict[PlacementGroupFactory, PlacementGroupFactory] = {}

    def recruit(self, vacancies: int) -> bool:
        """Returns whether it asked the search."""
        plan, experiment = self._plan, self._experiment
        if plan.supply.is_finished:
            return False
        live = experiment.get_live_trials()
        pending = sum(trial.status == Trial.PENDING for trial in live)
        most_pending = vacancies + 1 if self._is_sparing else _MOST_PENDING
        wanted = min(most_pending - pending, plan.most_concurrent - len(live))
        if plan.scheduler._needs_population:
            wanted = math.inf
        made = 0
        while made < wanted and not plan.supply.is_finished:
            trial_id = f"{plan.id_prefix}_{len(experiment.trials):05d}"
            if (variant := plan.supply.next(trial_id)) is None:
                break
            self._add(trial_id, variant)
            made += 1
        return wanted > 0

    def _add(self, trial_id: str, variant: Variant) -> None:
        plan, experiment = self._plan, self._experiment
        name, number = tidy(plan.trainable_name), len(experiment.trials)
        trial = Trial(name, variant.config, trial_id, experiment.path, variant.varied, number)
        experiment.add(trial)
        plan.scheduler.on_trial_add(experiment, trial)
        shape = resources_for(self._trainable, trial.config)
        trial.placement_group_factory = self._shapes.setdefault(shape, shape)
        if plan.trial_name_creator is not None:
            trial.name = str(plan.trial_name_creator(trial))
        folder = f"{trial.name.replace('/', '_')}_{trial.experiment_tag}"[:_LONGEST_FOLDER]
        if plan.trial_dirname_creator is not None:
            folder = str(plan.trial_dirname_creator(trial))
            if "/" in folder or not folder.strip("."):
                raise ValueError(f"trial_dirname_creator must give a folder's name: {folder!r}")
        if folder in self._folders or os.path.exists(os.path.join(experiment.path, folder)):
            folder = f"{folder}_{trial_id}"
        self._folders.add(folder)
        trial.relative_logdir = folder
