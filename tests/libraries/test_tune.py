"""Ray's own Tune, on a head without CPUs and a node in each of two zones."""

import json
import os
import signal
import tempfile
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining
from support import eventually

import shoal.tune
from shoal._runtime.client import current

NODES = [
    {"num_cpus": 0},
    {"num_cpus": 2, "labels": {"zone": "a"}},
    {"num_cpus": 1, "labels": {"zone": "b"}},
]

pytestmark = pytest.mark.usefixtures("shared_cluster")


@pytest.fixture(autouse=True)
def _all_is_given_back():
    yield
    eventually(lambda: ray.available_resources().get("CPU") == 3)
    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}


def _adder():
    """A trainable that workers get by value. Each step adds the config's rate to the score."""

    class Adder(tune.Trainable):
        def setup(self, config):
            self.score = 0

        def step(self):
            self.score += self.config["rate"]
            zone = ray.get_runtime_context().get_node_labels()["zone"]
            return {"score": self.score, "zone": zone}

        def save_checkpoint(self, folder):
            return {"score": self.score}

        def load_checkpoint(self, state):
            self.score = state["score"]

        def reset_config(self, config):
            self.score = 0
            return True

    return Adder


def _fit(trainable, rates, scheduler, folder, **run_settings):
    return tune.Tuner(
        trainable,
        param_space={"rate": tune.grid_search(rates)},
        tune_config=tune.TuneConfig("max", "score", scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(folder), verbose=0, **run_settings),
    ).fit()


def test_hyperband_resumes_the_best_trial_and_obeys_a_selector(tmp_path):
    in_b = tune.PlacementGroupFactory([{"CPU": 1}], bundle_label_selector=[{"zone": "b"}])
    trainable = tune.with_resources(_adder(), in_b)
    results = _fit(trainable, [1, 2, 3, 4, 6, 5], HyperBandScheduler(max_t=9), tmp_path)
    assert not results.errors
    steps = {each.config["rate"]: each.metrics["training_iteration"] for each in results}
    # The first bracket has three trials, which all run to the end. The second keeps two.
    assert steps == {1: 9, 2: 9, 3: 9, 4: 3, 5: 9, 6: 9}
    for each in results:
        assert each.metrics["score"] == each.config["rate"] * each.metrics["training_iteration"]
        assert set(each.metrics_dataframe["zone"]) == {"b"}
    assert current.client.starts_actors_cold
    current.client.starts_actors_cold = False  # The other tests share this runtime.


def test_pbt_copies_the_best_trial_to_the_worst(tmp_path):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        custom_explore_fn=lambda config: {"rate": config["rate"] + 1},
        synch=True,
    )
    results = _fit(_adder(), [0, 5, 10], scheduler, tmp_path, stop={"training_iteration": 4})
    # After two steps, the first goes on from the third's score of 20, at a rate of 11.
    assert sorted(each.metrics["score"] for each in results) == [20, 40, 42]


def test_an_experiment_is_restored_after_ctrl_c(tmp_path):
    steps_file = tmp_path / "steps"

    def count(config):
        first = 0
        if checkpoint := tune.get_checkpoint():
            with checkpoint.as_directory() as folder:
                first = json.loads(Path(folder, "step").read_text()) + 1
        for step in range(first, 4):
            while step == 2 and not checkpoint:  # The first run gets no further.
                tune.report({"step": None})
            with steps_file.open("a") as file:
                print(step, file=file)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(json.dumps(step))
                tune.report({"step": step}, checkpoint=tune.Checkpoint.from_directory(folder))

    class Interrupt(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["training_iteration"] == 3 and result["step"] is None:
                os.kill(os.getpid(), signal.SIGINT)

    settings = tune.RunConfig("count", str(tmp_path), verbose=0, callbacks=[Interrupt()])
    tune.Tuner(count, run_config=settings).fit()
    assert steps_file.read_text().split() == ["0", "1"]
    (result,) = tune.Tuner.restore(str(tmp_path / "count"), count).fit()
    assert result.metrics["step"] == 3
    assert steps_file.read_text().split() == ["0", "1", "2", "3"]


def test_shoals_tune_works_in_the_same_program(tmp_path):
    assert shoal.tune.Tuner is not tune.Tuner
    results = shoal.tune.Tuner(
        lambda config: shoal.tune.report({"square": config["x"] ** 2}),
        param_space={"x": shoal.tune.grid_search([2, 3])},
        run_config=shoal.tune.RunConfig(storage_path=tmp_path, verbose=0),
    ).fit()
    assert sorted(each.metrics["square"] for each in results) == [4, 9]


def test_what_a_trial_wrote_in_its_working_folder_outlasts_the_node(run_program, tmp_path):
    program = """
        import os, ray
        from ray import tune

        def objective(config):
            with open("model", "w") as file:
                file.write("weights")
            return {"path": os.path.abspath("model")}

        ray.init("local", num_cpus=1)
        settings = tune.RunConfig(storage_path=os.getcwd(), verbose=0)
        print(tune.Tuner(objective, run_config=settings).fit()[0].metrics["path"])
    """
    assert Path(run_program(program).stdout.splitlines()[-1]).read_text() == "weights"


def test_a_trial_passes_on_what_its_trainer_reports(tmp_path):
    def trial(config):
        from ray import train
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        from ray.tune.integration.ray_train import TuneReportCallback

        settings = train.RunConfig(storage_path=str(tmp_path), callbacks=[TuneReportCallback()])
        DataParallelTrainer(lambda: train.report({"loss": 3}), run_config=settings).fit()

    (result,) = tune.Tuner(trial, run_config=tune.RunConfig(storage_path=str(tmp_path))).fit()
    assert (result.error, result.metrics["loss"]) == (None, 3)
