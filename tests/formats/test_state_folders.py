"""A real head starts on the state that each format's Shoal left, and all of that state works.

The folders were made by `make_fixture.py`, and must never be made again.
"""

import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from make_fixture import HEAD_OPTIONS, make_state
from stored_names import names_in_records
from support import eventually

import shoal as ray
from shoal._formats.control_records import DurableRecords
from shoal._runtime.node.head.database import read_rows
from shoal._support.pickle_names import ENTRY_POINTS, is_private
from shoal.exceptions import ActorDiedError
from shoal.experimental.internal_kv import _internal_kv_get
from shoal.job_submission import JobSubmissionClient
from shoal.util import get_placement_group, placement_group_table
from shoal.util.state import list_actors, summarize_tasks

HERE = Path(__file__).parent
NAMES = ["first", "middle", "last"]

needs_python_3_11 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the pickles hold code of Python 3.11"
)


def _shoal(*arguments):
    command = [sys.executable, "-m", "shoal", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout


@contextlib.contextmanager
def _head_on(state):
    started = _shoal("start", *HEAD_OPTIONS, '--resources={"later": 1}', "--state-dir", state)
    address = re.search(r"cluster at (\S+)", started)[1]
    try:
        with ray.init(address, namespace="kept"):
            yield address
    finally:
        _shoal("stop", "--address", address)


class Head:
    def __init__(self, version, state, address):
        self.version = version
        self.state = state
        self.address = address


@pytest.fixture(scope="class", params=[1, 2], ids="format-{}".format)
def head(request, tmp_path_factory):
    state = tmp_path_factory.mktemp("head") / "state"
    shutil.copytree(HERE / f"state-format-{request.param}", state)
    with _head_on(state) as address:
        yield Head(request.param, state, address)


def call(name, method):
    return ray.get(getattr(ray.get_actor(name), method).remote(), timeout=60)


class TestAHeadOnStoredState:
    @needs_python_3_11
    def test_detached_actors_call_each_other(self, head):
        assert call("first", "names") == NAMES

    @needs_python_3_11
    def test_an_actor_has_its_group_and_runtime_environment(self, head):
        assert call("last", "whereabouts") == ([{"CPU": 1.0}], "blue", "get")
        assert call("last", "read_upload") == "uploaded\n"

    @needs_python_3_11
    def test_every_kind_of_object_in_an_actors_class_and_arguments_works(self, head):
        assert call("keeper", "use") == {
            "point": (3, True),
            "by reference": 5,
            "array": sum(range(1000)),
            "serializer": 20,
            "recursion": 24,
            "hook": "get",
            "method": NAMES[1:],
            "bound method": ["last"],
            "actor class": 2,
            "graph": [3, 17],
            "function graph": 6,
            "items": 3,
            "node": 1,
            "pool": [["last"]],
            "queue": "item",
            "group": (True, 1),
            "label": 1,
            "reference": True,
            "id": True,
            "environment": {"A": "b"},
            "error": (True, "failed"),
            "explanation": "too_large",
            "namespace": ("kept", "kept"),
        }
        assert call("keeper", "query_state") == ("Keeper", True)
        if head.version > 1:
            assert call("keeper", "use_what_format_1_lacks") == (6, 2, 2)

    @needs_python_3_11
    def test_dead_actors_still_say_why_they_died(self, head):
        dead = call("holder of the dead", "read")
        for actor, cause in zip(dead, ["refused at birth", "failed at once", "kill"], strict=True):
            with pytest.raises(ActorDiedError, match=cause):
                ray.get(actor.__ray_ready__.remote(), timeout=60)
        assert [ray.explain(actor).state for actor in dead] == ["failed", "failed", "finished"]
        assert {"keeper", "queue", *NAMES} <= {actor.name for actor in list_actors()}

    def test_what_was_not_saved_is_unknown_and_is_said_to_be(self, head):
        with pytest.warns(UserWarning, match=r"lacks \d+ actors that died"):
            (keeper,) = list_actors(filters=[("name", "=", "keeper")], detail=True)
        assert keeper.start_time_ms is None
        with pytest.warns(UserWarning, match="did not save them"):
            summarize_tasks()

    def test_groups_are_placed_again_or_keep_waiting(self, head):
        assert get_placement_group("placed").wait(60)
        assert placement_group_table(get_placement_group("waiting"))["state"] == "PENDING"

    def test_ended_jobs_keep_their_outcomes_logs_and_files(self, head, tmp_path):
        client = JobSubmissionClient(head.address)
        succeeded, failed = client.get_job_info("succeeded"), client.get_job_info("failed")
        assert (succeeded.status, succeeded.metadata) == ("SUCCEEDED", {"team": "a"})
        assert (failed.status, failed.driver_exit_code) == ("FAILED", 3)
        assert client.get_job_logs("succeeded").startswith("uploaded\n")
        assert client.get_job_logs("failed").startswith("about to fail\n")
        if head.version > 1:  # The first release kept no files.
            client.fetch_job_files("succeeded", tmp_path)
            assert (tmp_path / "result.txt").read_text() == "written\n"

    def test_the_key_value_store_is_kept(self, head):
        expected = b"blue" if head.version > 1 else None  # The first release had no such store.
        assert _internal_kv_get("color", namespace="kept") == expected

    def test_a_queued_job_runs_with_its_upload(self, head):
        client = JobSubmissionClient(head.address)
        eventually(lambda: client.get_job_status("queued").is_terminal())
        assert client.get_job_status("queued") == "SUCCEEDED"
        assert client.get_job_logs("queued").startswith("uploaded\n")


@pytest.mark.parametrize("version", [1, 2])
def test_the_autoscalers_floor_is_kept(version):
    rows = read_rows(str(HERE / f"state-format-{version}" / "control.db"))
    (floor,) = DurableRecords(rows).restore("floor", list).values()
    assert sorted((len(each.selector), each.shape, each.copies) for each in floor) == [
        (0, (("CPU", 10_000),), 2),
        (1, (("CPU", 10_000),), 1),
    ]


def _private_names(database):
    names = names_in_records(read_rows(str(database)))
    assert (ENTRY_POINTS, "ActorTarget") in names and ("shoal", "get") in names
    return {
        (module, name)
        for module, name in names
        if is_private(module) or (module != ENTRY_POINTS and name.startswith("_"))
    }


def test_freshly_stored_pickles_name_nothing_private(tmp_path):
    make_state(sys.executable, tmp_path / "state")
    assert _private_names(tmp_path / "state" / "control.db") == set()


def test_migrated_pickles_name_nothing_private():
    assert _private_names(HERE / "state-format-1" / "control.db") == set()
