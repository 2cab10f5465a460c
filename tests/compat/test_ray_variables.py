"""Each of Ray's environment variables is honoured, or said to have no effect."""

import os
import re
from pathlib import Path

import pytest
from support import run_python

import shoal as ray
from shoal._runtime.net.discovery import tls_from_environment
from shoal._runtime.net.node_folder import Tls
from shoal._runtime.node.options import node_config
from shoal._support import variables


def crash(path):
    with open(path, "a") as file:
        file.write("x")
    os._exit(1)


@pytest.mark.parametrize(("options", "runs"), [({}, 1), ({"max_retries": 1}, 2)])
def test_the_default_of_max_retries(start, monkeypatch, tmp_path, options, runs):
    monkeypatch.setenv("RAY_TASK_MAX_RETRIES", "0")
    start()
    task = ray.remote(crash).options(**options)
    nested = ray.remote(lambda path: ray.get(task.remote(path)))
    for name, function in ("direct", task), ("nested", nested):
        with pytest.raises(ray.exceptions.WorkerCrashedError):
            ray.get(function.remote(tmp_path / name), timeout=60)
        assert (tmp_path / name).read_text() == "x" * runs


@pytest.mark.parametrize("text", ["none", "1.5", "-2"])
def test_a_bad_value_is_refused(start, monkeypatch, text):
    monkeypatch.setenv("RAY_TASK_MAX_RETRIES", text)
    start()
    with pytest.raises(ValueError, match="RAY_TASK_MAX_RETRIES"):
        ray.remote(lambda: None).remote()


def test_a_variable_without_effect_is_named_once():
    given = {
        "RAY_DEDUP_LOGS": "1",
        "RAY_scheduler_spread_threshold": "0",
        "RAY_USAGE_STATS_ENABLED": "0",  # It gets what it asks for.
        "RAY_HEAD_SERVICE_HOST": "head",  # It is not Ray's.
    }
    program = """
        import shoal
        for _ in range(2):
            shoal.init("local", num_cpus=0, runtime_env={"env_vars": {"RAY_DEBUG": "1"}})
            shoal.shutdown()
    """
    said = run_python(program, env=os.environ | given).stderr
    named = re.findall(r"(\w+) has no effect in Shoal\. \w", said)
    assert sorted(named) == ["RAY_DEBUG", "RAY_DEDUP_LOGS", "RAY_scheduler_spread_threshold"]


def test_settings_of_a_node(start, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")
    monkeypatch.setenv("RAY_object_spilling_directory", str(tmp_path))
    monkeypatch.setenv("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(2**25))
    config = node_config("init")
    assert (config.memory_threshold, config.overflow_dir) == (1, str(tmp_path))
    start()
    assert ray.cluster_resources()["object_store_memory"] == 2**25


def test_tls_is_used_when_asked_for(monkeypatch):
    monkeypatch.setenv("RAY_TLS_SERVER_CERT", "/tls/cert")
    monkeypatch.setenv("RAY_TLS_SERVER_KEY", "/tls/key")
    assert tls_from_environment() is None
    monkeypatch.setenv("RAY_USE_TLS", "1")
    with pytest.raises(ValueError, match="RAY_TLS_CA_CERT is not set"):
        tls_from_environment()
    monkeypatch.setenv("RAY_TLS_CA_CERT", "/tls/ca")
    assert tls_from_environment() == Tls("/tls/cert", "/tls/key", "/tls/ca")


def test_an_upload_can_take_what_git_ignores(start, monkeypatch, tmp_path):
    for name, text in {".gitignore": "a", ".rayignore": "b", "a": "", "b": ""}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("RAY_RUNTIME_ENV_IGNORE_GITIGNORE", "1")
    start(runtime_env={"working_dir": str(tmp_path)})
    assert {"a", "b"} & set(ray.get(ray.remote(lambda: os.listdir()).remote())) == {"a"}


def test_the_manual_has_the_same_table():
    manual = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    section = manual.partition("## Environment variables")[2].partition("\n## ")[0]
    known = [name for entry in variables.WITHOUT_EFFECT for name in entry.names]
    assert set(re.findall(r"`(RAY_[\w*]+)`", section)) == {*variables.HONOURED, *known}


def test_a_call_need_not_start_a_runtime(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
    with pytest.raises(ray.exceptions.RaySystemError, match="has not been started yet"):
        ray.put(1)


@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("RAY_LOG_TO_DRIVER", "0", ""),
        ("RAY_DISABLE_WORKER_LOG_PREFIX", "1", "hello\n"),
        ("RAY_COLOR_PREFIX", "True", "\x1b.* hello\n"),
    ],
)
def test_what_workers_print(start, monkeypatch, capsys, name, value, pattern):
    monkeypatch.setenv(name, value)
    start()
    ray.get(ray.remote(lambda: print("hello")).remote())
    assert re.fullmatch(pattern, capsys.readouterr().out)


@pytest.mark.parametrize(
    "name", ["RAY_IGNORE_UNHANDLED_ERRORS", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]
)
def test_a_boolean_that_means_nothing_is_refused_at_the_start(start, monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=f"{name} must be 1, 0, true or false"):
        start()


def test_logging_and_the_temporary_folder(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("r"))
    given = {"RAY_LOGGING_CONFIG_ENCODING": "JSON", "RAY_LOGGER_LEVEL": "error"}
    program = """
        import logging, shoal
        print(shoal.init("local", num_cpus=0)["session_dir"], logging.getLogger("shoal").level)
        logging.info("begun")
    """
    done = run_python(program, env=os.environ | given | {"SHOAL_TMPDIR": "", "RAY_TMPDIR": folder})
    assert done.stdout.startswith(folder) and done.stdout.endswith(" 40\n")
    assert '"message": "begun"' in done.stderr
