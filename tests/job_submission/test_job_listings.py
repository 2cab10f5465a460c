"""What listings say of jobs and drivers, and what they keep to themselves."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from job_tools import ended, python, until
from support import eventually

from shoal._api.options.runtime_env_file import read_runtime_env
from shoal._support.redaction import redact_environment
from shoal._tools.cli.commands import shoal
from shoal.util import state

_SECRET = "hunter2-token"


def _said(address, *words):
    done = CliRunner().invoke(shoal, [*words, f"--address={address}"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def test_no_listing_has_the_value_of_a_variable(client, tmp_path):
    program = """
        import os, ray, sys
        ray.get(ray.remote(lambda: os.environ["TOKEN"]).remote())
        actor = ray.remote(type("Holder", (), {})).remote()
        ray.get(actor.__ray_ready__.remote())
        stuck = ray.remote(num_cpus=99)(lambda: 1).remote()
        print("up")
        os.system(sys.argv[1])
    """
    environment, address = {"env_vars": {"TOKEN": _SECRET}}, client.get_address()
    entrypoint = python(program, until(tmp_path / "go"))
    job = client.submit_job(entrypoint=entrypoint, runtime_env=environment)
    client.submit_job(entrypoint="true", runtime_env=environment, entrypoint_num_cpus=99)
    eventually(lambda: "up" in client.get_job_logs(job))
    listings = [
        _said(address, "job", "list", "--json"),
        _said(address, "job", "status", "--json", job),
    ]
    for lister in state.list_jobs, state.list_tasks, state.list_actors:
        listings.append(repr([vars(row) for row in lister(address=address, detail=True)]))
    assert all("TOKEN" in text and _SECRET not in text for text in listings)
    assert _SECRET not in _said(address, "explain")
    listed = client.get_job_info(job).runtime_env
    assert listed == {"env_vars": {"TOKEN": "<hidden>"}}
    with pytest.raises(ValueError, match="TOKEN is hidden"):
        client.submit_job(entrypoint="true", runtime_env=listed)


def test_credentials_in_a_requirement_are_hidden():
    line = "--index-url https://me:{}@example.com/simple".format
    shown = redact_environment(json.dumps({"pip": {"packages": [line(_SECRET), "a@b"]}}))
    assert json.loads(shown)["pip"]["packages"] == [line("").replace("me:", "<hidden>"), "a@b"]


@pytest.mark.parametrize(
    "environment",
    [
        f'{{"env_vars": {{"TOKEN": "{_SECRET}",}}}}',
        f'["{_SECRET}"]',
        f'{{"env_vars": ["TOKEN={_SECRET}"]}}',
        f'{{"env_vars": {{"TOKEN": ["{_SECRET}"]}}}}',
        f'{{"env_vars": {{"TOKEN={_SECRET}": ""}}}}',
    ],
)
def test_no_refusal_repeats_a_value(client, environment):
    flags = (f"--address={client.get_address()}", f"--runtime-env-json={environment}")
    done = CliRunner().invoke(shoal, ["job", "submit", *flags, "true"], catch_exceptions=False)
    assert done.exit_code == 1 and _SECRET not in done.output


def test_a_failed_installation_does_not_repeat_a_value(client):
    environment = {"env_vars": {"TOKEN": _SECRET}, "pip": ["--no-index", "./${TOKEN}/absent.txt!"]}
    details = ended(client, client.submit_job(entrypoint="true", runtime_env=environment))
    assert "${TOKEN}" in details.message and _SECRET not in details.message


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(1)", "ENDED"), ("os._exit(1)", "ENDED"), ("1 / 0", "FAILED")]
)
def test_a_driver_that_fails_is_not_listed_as_a_success(client, ending, status):
    address = client.get_address()
    program = f"import os, sys, shoal; shoal.init(sys.argv[1]); shoal.nodes(); {ending}"
    done = subprocess.run([sys.executable, "-c", program, address], capture_output=True)
    assert done.returncode == 1
    eventually(lambda: state.list_jobs(address=address)[0].status != "RUNNING")
    newest = state.list_jobs(address=address)[0]
    assert ending in newest.entrypoint and newest.status == status


def test_no_listing_quotes_a_value_from_an_error(client):
    program = """
        import os, ray
        def fail(*_):
            int(os.environ["TOKEN"])
        calls = ray.remote(type("Calls", (), {"fail": fail})).remote()
        starts = ray.remote(type("Starts", (), {"__init__": fail})).remote()
        refs = [ray.remote(fail).remote(), calls.fail.remote(), starts.__ray_ready__.remote()]
        ray.wait(refs, num_returns=3)
        fail()
    """
    environment, address = {"env_vars": {"TOKEN": _SECRET}}, client.get_address()
    job = client.submit_job(entrypoint=python(program), runtime_env=environment)
    assert ended(client, job).message.endswith("'${TOKEN}'") and _SECRET in client.get_job_logs(job)

    def listed(lister):
        return [repr(vars(row)) for row in lister(address=address, detail=True)]

    eventually(lambda: sum("${TOKEN}" in row for row in listed(state.list_tasks)) >= 3)
    for lister in state.list_jobs, state.list_tasks, state.list_actors:
        assert _SECRET not in "".join(listed(lister))
    (failed,) = state.list_actors(address=address, filters=[("class_name", "=", "Starts")])
    assert "${TOKEN}" in _said(address, "explain", failed.actor_id)


def test_a_value_stays_hidden_where_work_without_it_passes_the_error_on(client):
    program = """
        import os, ray
        def parse(*_):
            int(os.environ["KEY"])
        def wrap(refs):
            try:
                ray.get(refs)
            except Exception as error:
                raise RuntimeError(f"It said {error}") from None
        environment = {"env_vars": {"KEY": "hunter2${NOT_SET}-token"}}
        parsed = ray.remote(runtime_env=environment)(parse).remote()
        starts = ray.remote(runtime_env=environment)(type("Parses", (), {"__init__": parse}))
        started = (actor := starts.remote()).__ray_ready__.remote()
        takes = ray.remote(type("Takes", (), {"__init__": lambda *_: None})).remote(parsed)
        passes_on = ray.remote(name="passes_on")
        refs = [passes_on(lambda _: None).remote(ref) for ref in (parsed, started)]
        refs.append(passes_on(lambda refs: ray.get(refs)).remote([parsed]))
        refs.append(passes_on(wrap).remote([started]))
        ray.wait([*refs, takes.__ray_ready__.remote()], num_returns=5)
        try:
            ray.get(refs[2])
        except ValueError as error:
            print(error)
    """
    address, job = client.get_address(), client.submit_job(entrypoint=python(program))
    assert ended(client, job).status == "SUCCEEDED" and _SECRET in client.get_job_logs(job)
    failed = [("name", "=", "passes_on"), ("state", "=", "FAILED")]
    eventually(lambda: len(state.list_tasks(address=address, filters=failed)) == 4)
    for task in state.list_tasks(address=address, filters=failed, detail=True):
        assert "${KEY}" in task.error_message
    for kind in "tasks", "actors", "events":
        assert _SECRET not in _said(address, "list", kind, "--json", "--detail")


@pytest.mark.parametrize("text", ["\n  TOKEN: !{}", "\n  TOKEN: *{}", " TOKEN={}"])
def test_no_error_in_a_file_repeats_a_value(tmp_path, text):
    (tmp_path / "env.yaml").write_text("env_vars:" + text.format(_SECRET))
    with pytest.raises(ValueError, match="env_vars") as caught:
        read_runtime_env(str(tmp_path / "env.yaml"))
    assert _SECRET not in str(caught.value)
