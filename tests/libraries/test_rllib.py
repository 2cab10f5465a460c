"""RLlib, on a head without CPUs and a node in each of two zones."""

import os
import signal
import time

import pytest
import ray
from ray import tune
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.util.state import list_actors
from support import eventually

NODES = [
    {"num_cpus": 0},
    {"num_cpus": 2, "labels": {"zone": "a"}},
    {"num_cpus": 2, "labels": {"zone": "b"}},
]

pytestmark = pytest.mark.usefixtures("shared_cluster")


def small_ppo():
    return (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=1)
        .training(train_batch_size_per_learner=100, minibatch_size=100, num_epochs=1)
    )


def test_a_killed_runner_is_restored_where_its_selector_says(tmp_path):
    def locate(_=None):
        return ray.get_runtime_context().get_node_labels()["zone"], os.getpid()

    def kill_the_runner_once(algorithm, result, **details):
        runners = algorithm.env_runner_group.foreach_env_runner(locate, local_env_runner=False)
        if not runners:
            time.sleep(0.5)  # Without a runner, RLlib spins through empty iterations.
        for zone, pid in runners:
            result["runner"] = {"zone": zone, "pid": pid}
            if algorithm.iteration == 1:
                os.kill(pid, signal.SIGKILL)
        result["zone"], _ = locate()

    def has_sampled_again(trial_id, result):
        restarts = result["fault_tolerance"]["num_remote_worker_restarts"]
        return restarts > 0 and result["num_env_steps_sampled_lifetime"] >= 300

    config = small_ppo().callbacks(on_train_result=kill_the_runner_once)
    # The algorithm takes the first bundle, and its runner the second.
    zones = [{"zone": "b"}, {"zone": "a"}]
    bundles = tune.PlacementGroupFactory([{"CPU": 1}] * 2, bundle_label_selector=zones)
    (result,) = tune.Tuner(
        tune.with_resources(PPO, bundles),
        param_space=config,
        run_config=tune.RunConfig(storage_path=str(tmp_path), stop=has_sampled_again, verbose=0),
    ).fit()

    assert result.error is None
    history = result.metrics_dataframe
    assert set(history["zone"]) == {"b"}
    assert set(history["runner/zone"].dropna()) == {"a"}
    assert history["runner/pid"].nunique() == 2
    eventually(lambda: ray.available_resources().get("CPU") == 4)


def test_a_runner_that_is_back_before_its_next_call_does_not_sample_with_new_weights():
    def weights(runner):
        return sum(float(each.detach().sum()) for each in runner.module.parameters())

    def note_weights(*, env_runner, **details):
        vars(env_runner).setdefault("sampled_with", []).append(weights(env_runner))

    def of_runners(function):
        return algorithm.env_runner_group.foreach_env_runner(function, local_env_runner=False)

    algorithm = small_ppo().callbacks(on_sample_end=note_weights).build_algo()
    try:
        algorithm.train()
        ((pid, learnt),) = of_runners(lambda runner: (os.getpid(), weights(runner)))
        os.kill(pid, signal.SIGKILL)
        is_back = [("class_name", "=", "SingleAgentEnvRunner"), ("state", "=", "ALIVE")]
        eventually(lambda: [each for each in list_actors(filters=is_back) if each.pid != pid], 60)
        eventually(lambda: algorithm.train()["num_env_steps_sampled_lifetime"] > 100, 60)
        assert of_runners(lambda runner: runner.sampled_with[0]) == [learnt]
    finally:
        algorithm.stop()


def test_training_goes_on_after_the_restart_of_an_idle_aggregator():
    def aggregators():
        filters = [("class_name", "=", "AggregatorActor"), ("state", "=", "ALIVE")]
        return {each.pid for each in list_actors(filters=filters)}

    def steps_trained():
        learners = algorithm.train().get("learners", {})
        return learners.get("__all_modules__", {}).get("num_env_steps_trained_lifetime", 0)

    algorithm = (
        IMPALAConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=1)
        .learners(num_learners=0, num_aggregator_actors_per_learner=1)
        .training(train_batch_size_per_learner=50)
        .reporting(min_time_s_per_iteration=0)
        .build_algo()
    )
    try:
        (pid,) = aggregators()
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: aggregators() - {pid}, 60)
        eventually(steps_trained, 60)
    finally:
        algorithm.stop()
