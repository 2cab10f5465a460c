"""A mistake is refused where it is written, before anything runs."""

import pytest
from trainables import Adder, add_up

import shoal
from shoal import tune
from shoal.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from shoal.tune.search.optuna import OptunaSearch

MISTAKES = {
    "Did you mean 'num_samples'": lambda: tune.TuneConfig(num_sample=2),
    "Did you mean 'param_space'": lambda: tune.Tuner(add_up, params_space={}),
    "Did you mean 'scheduler'": lambda: tune.run(add_up, schedular=None),
    "Did you mean 'max'": lambda: tune.TuneConfig(mode="maxi"),
    "Did you mean 'cpu'": lambda: tune.with_resources(add_up, {"num_cpus": 1}),
    "num_samples must be an integer": lambda: tune.TuneConfig(num_samples=1.5),
    "such as ASHAScheduler": lambda: tune.TuneConfig(scheduler=ASHAScheduler),
    "time_budget_s must be above 0": lambda: tune.TuneConfig(time_budget_s=-1),
    "must be a folder on this machine": lambda: tune.RunConfig(storage_path="s3://bucket/a"),
    "within storage_path": lambda: tune.RunConfig(name="../up"),
    "stop must be a dict": lambda: tune.RunConfig(stop=10),
    "must be a Callback": lambda: tune.RunConfig(callbacks=[print]),
    "num_to_keep must be at least 1": lambda: tune.CheckpointConfig(num_to_keep=0),
    "max_failures must be 0": lambda: tune.FailureConfig(max_failures=1, fail_fast=True),
    "above the upper bound": lambda: tune.uniform(2, 1),
    "not exponents": lambda: tune.loguniform(-4, -1),
    "upper bound is left out": lambda: tune.randint(3, 3),
    "not a multiple of q": lambda: tune.quniform(0, 1, 0.3),
    "needs at least one value": lambda: tune.grid_search([]),
    "takes a list of values": lambda: tune.choice("adam"),
    "tune.with_parameters": lambda: tune.Tuner(lambda config, data: None),
    "subclass of tune.Trainable": lambda: tune.Tuner(shoal.remote(add_up)),
    "param_space must be a dict": lambda: tune.Tuner(add_up, param_space=[1]),
    "must be 0 or more": lambda: tune.with_resources(add_up, {"gpu": -1}),
    "must reserve something": lambda: tune.with_resources(add_up, {"cpu": 0}),
    "lacks its closing": lambda: tune.with_resources(add_up, label_selector={"zone": "in(a"}),
    "a selector for each": lambda: tune.PlacementGroupFactory(
        [{"CPU": 1}] * 2, bundle_label_selector=[{}]
    ),
    "at least grace_period": lambda: ASHAScheduler(max_t=2, grace_period=3),
    "PBT needs hyperparam_mutations": lambda: PopulationBasedTraining(),
    "mutation of a/b must be": lambda: pbt(hyperparam_mutations={"a": {"b": 0.1}}),
    "from 0 to 0.5": lambda: pbt(quantile_fraction=0.6),
}


def pbt(**settings):
    return PopulationBasedTraining(**{"hyperparam_mutations": {"x": [1]}, **settings})


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_setting_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


class Forgetful(tune.Trainable):
    pass


@pytest.mark.parametrize(
    ("message", "trainable", "settings"),
    [
        ("needs a metric and a mode", add_up, {"scheduler": ASHAScheduler()}),
        ("different metrics", add_up, {"scheduler": pbt(metric="a", mode="max"), "metric": "b"}),
        ("must define save_checkpoint", Forgetful, {"scheduler": pbt()}),
        ("with a search algorithm", Adder, {"scheduler": pbt(), "search_alg": OptunaSearch()}),
        ("cannot be -1", Adder, {"scheduler": pbt(), "num_samples": -1}),
        ("nothing to search", Adder, {"search_alg": OptunaSearch(), "metric": "a", "mode": "min"}),
        (
            "for Trainable classes",
            add_up,
            {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1)},
        ),
    ],
)
def test_settings_that_do_not_go_together_start_nothing(
    fit, tmp_path, message, trainable, settings
):
    with pytest.raises(ValueError, match=message):
        fit(trainable, **settings)
    assert not shoal.is_initialized() and not list(tmp_path.iterdir())


def test_a_scheduler_that_shoal_lacks_says_so():
    with pytest.raises(ImportError, match="use ASHAScheduler"):
        from shoal.tune.schedulers import HyperBandScheduler  # noqa: F401
