"""The names in pickles, and the upgrading of those of format 1.

`pickles-format-1.json` has the class, the arguments and a referenced argument of a detached actor,
and the error of one whose constructor raised, all from a script, as the first release saved them.
It must never be regenerated.
"""

import functools
import json
import pickle
import re
import sys
from pathlib import Path

import pytest

import shoal
from shoal._formats import entry_points, pickles_1
from shoal._formats.pickles_1 import upgrade_value
from shoal._runtime.serialization.layout import loads
from shoal._runtime.serialization.pickling import dumps_standalone
from shoal._support.pickle_names import ENTRY_POINTS, find
from shoal.exceptions import ActorDiedError

needs_python_3_11 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="they hold 3.11's code"
)


def stored(name):
    pickles = json.loads(Path(__file__).with_name("pickles-format-1.json").read_text())
    return loads(upgrade_value(bytes.fromhex(pickles[name])))


@needs_python_3_11
def test_a_detached_actor_can_be_built_again():
    cls, arguments = stored("code"), stored("arguments")
    assert cls(*arguments[:3], stored("input")).describe() == (10, "RED", 3, 20, True)


@needs_python_3_11
def test_an_actors_death_keeps_its_cause():
    error = stored("death")
    assert isinstance(error, ActorDiedError) and error.cause.cause.why() == "refused at birth"


def test_every_entry_point_is_listed_and_leads_to_its_definition():
    sources = [path.read_text() for path in Path(shoal.__file__).parent.rglob("*.py")]
    marked = re.findall(r'^@entry_point\("(\w+)"\)', "\n".join(sources), re.MULTILINE)
    listed = re.findall(r'case "(\w+)":', Path(entry_points.__file__).read_text())
    assert sorted([*marked, "SUMMARIES"]) == sorted(listed)
    for name in marked:
        definition = entry_points.__getattr__(name)
        assert (definition.__module__, definition.__qualname__) == (ENTRY_POINTS, name)


def test_every_old_name_leads_to_an_entry_point():
    for name in pickles_1._ENTRY_POINT_OF.values():
        assert callable(find(ENTRY_POINTS, name))


def _as_format_1(protocol):
    """A pickle that names `get` by its old path twice, and holds another pickle that does."""
    old = b"shoal.api.objects"  # As long as the name that it replaces.
    module = "x" * len(old)

    def get():
        pass

    get.__module__, get.__qualname__ = module, "get"
    holder = type(sys)(module)
    holder.get = get
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module, holder)
        value = [get, pickle.dumps(get, protocol), module, get, list(range(50_000))]
        return pickle.dumps(value, protocol).replace(module.encode(), old)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_an_upgrade_changes_references_and_nothing_else(protocol):
    first, nested, text, second, numbers = pickle.loads(upgrade_value(_as_format_1(protocol)))
    assert first is second is pickle.loads(nested) is shoal.get
    assert (text, numbers) == ("shoal.api.objects", list(range(50_000)))


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x80 shoal is not a pickle", id="no pickle"),
        pytest.param(b"\x97 shoal is not msgpack", id="no interface"),
        pytest.param(_as_format_1(5)[:-9], id="part of a pickle"),
        pytest.param(_as_format_1(5) + b"more", id="more than a pickle"),
        pytest.param("pickled:shoal", id="no setup hook"),
    ],
)
def test_an_upgrade_leaves_a_programs_own_data_alone(data):
    pickled = pickle.dumps([data])
    assert upgrade_value(pickled) == pickled


def test_a_function_that_wraps_one_of_shoals_still_travels_by_value():
    @functools.wraps(shoal.get)
    def wrapper():
        return "mine"

    assert loads(dumps_standalone(wrapper)[0])() == "mine"
