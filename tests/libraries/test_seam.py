"""Ray's libraries come from its package, and Shoal is the core beneath them."""

import importlib
import os
import sys

import pytest
import ray

import shoal
from shoal.compat.seam import package

NODES = [{"num_cpus": 1}, {"num_cpus": 1}]


@pytest.mark.parametrize("library", ["data", "train.torch", "serve", "tune", "rllib"])
def test_a_library_is_rays_own(library):
    assert importlib.import_module(f"ray.{library}").__file__.startswith(package.supported().folder)


def test_the_libraries_and_their_workers_have_shoals_classes(shared_cluster):
    def check_every_module():
        import ray.data
        import ray.serve
        import ray.train  # noqa: F401

        classes = {"ObjectRef": shoal.ObjectRef, "ActorHandle": shoal.actor.ActorHandle}
        for name, value in vars(shoal.exceptions).items():
            if isinstance(value, type) and issubclass(value, shoal.exceptions.RayError):
                classes[name] = value
        found = set()
        for module in [module for name, module in sys.modules.items() if name.startswith("ray.")]:
            for name in classes.keys() & vars(module).keys():
                assert vars(module)[name] is classes[name], (module, name)
                found.add(name)
        return found

    for found in check_every_module(), ray.get(ray.remote(check_every_module).remote()):
        assert found >= {"ObjectRef", "ActorHandle", "RayTaskError", "ActorDiedError"}


def test_a_program_on_the_core_alone_imports_nothing_of_the_package(run_program):
    program = """
        import sys

        import modin.core.execution.ray.implementations.pandas_on_ray.io as modin_io
        import ray
        from ray._private.ray_constants import DEFAULT_PORT
        from ray.util.annotations import PublicAPI
        from ray.util.placement_group import placement_group
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        def modules_of_the_package(folder):
            files = [vars(module).get("__file__") or "" for module in sys.modules.copy().values()]
            return [file for file in files if file.startswith(folder)]

        ray.init(num_cpus=1)
        ray._private.state.available_resources_per_node(), ray.util.get_node_ip_address()
        print(ray.get(ray.remote(modules_of_the_package).remote(sys.argv[1])))
        print(modules_of_the_package(sys.argv[1]))

        import pandas, ray.data  # Modin's import has not taken the real one's place.
        frames = [ray.put(pandas.DataFrame({"a": [1, 2]}))]
        print(modin_io.io.from_pandas_refs(frames).count(), ray.data.Dataset.__name__)
    """
    assert run_program(program, package.supported().folder).stdout == "[]\n[]\n2 Dataset\n"


def test_rays_tune_names_the_import_for_an_experiment_of_shoals(shared_cluster, tmp_path):
    from ray import tune

    def objective(config):
        return {"score": 1}

    run_config = shoal.tune.RunConfig(name="ours", storage_path=str(tmp_path), verbose=0)
    shoal.tune.Tuner(objective, run_config=run_config).fit()
    folder = str(tmp_path / "ours")
    place = {"name": "ours", "storage_path": str(tmp_path)}
    files = sorted(os.listdir(folder))
    for attempt in (
        lambda: tune.Tuner.restore(folder, objective),
        lambda: tune.Tuner.can_restore(path=tmp_path / "ours"),
        lambda: tune.ExperimentAnalysis(folder),
        lambda: tune.run(objective, **place, resume=True),
        lambda: tune.run(objective, **place, resume="AUTO+ERRORED"),
        lambda: tune.run_experiments(tune.Experiment(run=objective, **place), resume=True),
        lambda: tune.Tuner(objective, run_config=tune.RunConfig(**place)).fit(),
    ):
        with pytest.raises(ValueError, match="from shoal import tune"):
            attempt()
    assert sorted(os.listdir(folder)) == files
    assert not tune.Tuner.can_restore(tmp_path)
    assert shoal.tune.Tuner.restore(folder, objective).get_results()[0].metrics["score"] == 1


def test_a_progress_bar_in_a_worker_shows_no_raw_message(run_program):
    program = """
        import ray
        from ray.experimental import tqdm_ray

        @ray.remote
        def count():
            return sum(tqdm_ray.tqdm(range(50), desc="counting"))

        assert ray.get(count.remote()) == 1225
    """
    done = run_program(program)
    assert "counting" in done.stderr and "50/50" in done.stderr
    assert "__ray_tqdm" not in done.stdout + done.stderr
