"""`Client` is the only way from the API, the utilities and the tools to the owner's machines."""

import ast
from pathlib import Path

import pytest

import shoal
from shoal._runtime.client import current

PACKAGE = Path(shoal.__file__).parent
CLIENT_PACKAGE = "shoal._runtime.client"

# The modules of the client's package that other code may import. The rest know the locking rule.
INTERFACE = {
    "actors": {"NewActor"},
    "children": {"joining", "parents"},
    "client": {"Client"},
    "context": {"InheritedOptions", "RunningCall", "WorkerContext"},
    "current": set(),
    "definitions": {"PickledDefinition"},
    "driver": {"Driver"},
    "holders": {"ActorHolder", "ActorTarget", "ObjectHolder", "StreamHolder"},
    "locations": {"ObjectLocation"},
    "metrics": {"metric_buffer"},
    "observer": {"OBSERVER_VARIABLE", "ClientState"},
    "site_lookup": {
        "address_for_tools",
        "find_site",
        "http_options",
        "remote_dashboard_url",
        "without_scheme",
    },
    "streams": {"ResultStream"},
}
# A worker runs a machine of its own in the client's reactor, and the simulator has no client.
BEHIND_THE_CLIENT = ("_runtime/client/", "_runtime/worker/", "_core/", "sim/")
MACHINERY = {"_shell", "_reactor", "_owner", "_references"}


@pytest.fixture(scope="module")
def sources():
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    return {name: ast.parse(path.read_text()) for name, path in paths.items()}


def nodes_outside(sources):
    for name, tree in sources.items():
        if not name.startswith(BEHIND_THE_CLIENT):
            for node in ast.walk(tree):
                yield name, node


def is_part_of_the_interface(module, name):
    if module == CLIENT_PACKAGE:
        return name in INTERFACE
    return name in INTERFACE.get(module.removeprefix(f"{CLIENT_PACKAGE}."), ())


def test_other_code_imports_only_the_interface(sources):
    imports = [
        (file, node.module, alias.name)
        for file, node in nodes_outside(sources)
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(CLIENT_PACKAGE)
        for alias in node.names
    ]
    assert imports
    assert [each for each in imports if not is_part_of_the_interface(*each[1:])] == []


def test_other_code_does_not_reach_into_the_client(sources):
    reaches = [
        f"{file}:{node.lineno}"
        for file, node in nodes_outside(sources)
        if isinstance(node, ast.Attribute)
        and node.attr in MACHINERY
        and ast.unparse(node.value) != "self"
    ]
    assert reaches == []


def test_the_worker_leaves_the_owners_machines_to_the_client(sources):
    """It hands the owner to its own machine, once, and never looks inside."""
    uses = [
        ast.unparse(node)
        for file, tree in sources.items()
        if file.startswith("_runtime/worker/")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in ("owner", "references", "objects")
        and ast.unparse(node.value).endswith("shell")
    ]
    assert uses == ["shell.owner"]


def test_the_client_exposes_none_of_the_machinery(runtime):
    client = current.client
    public = {name for name in vars(client) if not name.startswith("_")}
    assert public == {"site", "address", "inherited", "environments", "starts_actors_cold"}
    assert MACHINERY <= vars(client).keys()
