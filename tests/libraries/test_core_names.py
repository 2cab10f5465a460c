"""Every name that the installed libraries need of the core is served, or refused in the table.

To support a new release of Ray, add it to `SUPPORTED_RELEASES`, and serve what these tests list.
"""

import importlib
import inspect
import types

import core_names
import pytest
import ray

from shoal.compat.seam import modules, table

NODES = [{"num_cpus": 1}]

# The scan knows no types. Ray's classes have these too, but the libraries use them on other things.
LOOKALIKES = {
    "ActorHandle": {"remote"},
    "ActorMethod": {"_actor"},
    "ObjectRef": {"call_site", "owner_address"},
    "ObjectRefGenerator": {"aclose", "athrow", "close", "send", "worker"},
    "RemoteFunction": {"_uuid"},
}


@pytest.fixture(scope="module")
def needs():
    return core_names.Needs()


def _is_refused(name):
    return name in table.REFUSED_NAMES or modules.deciding_entry(name) in table.REFUSED


def _first_missing(path):
    """The shortest start of the path that leads nowhere, or None."""
    value, name = ray, "ray"
    for step in path[1:]:
        name = f"{name}.{step}"
        if step == core_names.CALL:
            value = value()
        elif not modules.is_replaced(name) and _is_refused(name):
            return None
        elif isinstance(value, types.ModuleType) and _is_module(name):
            try:
                value = importlib.import_module(name)
            except ImportError as error:
                return f"{name} ({error})"
        else:
            try:
                value = getattr(value, step)
            except AttributeError:
                return name
            except Exception:  # A property that has a value only in an actor, for one.
                return None
            if value is None or isinstance(value, str):
                return None
    return None


def _is_module(name):
    is_rays = modules.deciding_entry(name) in table.FROM_PACKAGE
    is_function_too = name == "ray.util.placement_group"
    return (
        is_function_too
        or modules.is_replaced(name)
        or (is_rays and core_names.source_of(tuple(name.split("."))) is not None)
    )


def _report(missing):
    lines = [f"{name}, used in {min(files)}" for name, files in sorted(missing.items())]
    return "These are not served:\n" + "\n".join(lines)


def test_every_path_from_ray_is_served(shared_cluster, needs):
    used = needs.paths
    core_worker = ("ray", "_private", "worker", "global_worker", "core_worker")
    assert (*core_worker, "add_object_out_of_scope_callback") in used  # The scan does see deep.
    missing = {}
    for path, files in used.items():
        if name := _first_missing(path):
            missing.setdefault(name, set()).update(files)
    assert not missing, _report(missing)


def _shoals_function_at(path):
    """None if the path leads to something else, or nowhere."""
    if path[1] in (*core_names.LIBRARIES, "llm") or _first_missing(path):
        return None
    value = ray
    for step in path[1:]:
        value = value() if step == core_names.CALL else getattr(value, step, None)
    return value if (getattr(value, "__module__", None) or "").startswith("shoal") else None


def test_every_call_of_the_core_has_arguments_that_shoal_takes(shared_cluster, needs):
    """A library may catch the `TypeError`, and carry on without a sign."""
    refused = {}
    functions = {call: _shoals_function_at(call[0]) for call in needs.calls}
    assert ray.wait in functions.values()
    for (path, count, keywords), function in functions.items():
        if function is None:
            continue
        try:
            inspect.signature(function).bind_partial(*range(count), **dict.fromkeys(keywords))
        except ValueError:  # It has the constructor of a built-in exception, which takes anything.
            continue
        except TypeError as error:
            refused[f"{'.'.join(path)} ({error})"] = needs.calls[path, count, keywords]
    assert not refused, _report(refused)


def test_every_attribute_of_references_and_handles_is_served(shared_cluster, needs):
    @ray.remote
    class Actor:
        def items(self):
            yield

    actor = Actor.remote()
    group = ray.util.placement_group([{"CPU": 1}])
    instances = {
        ("ray.includes.object_ref", "ObjectRef"): ray.put(0),
        ("ray._private.object_ref_generator", "ObjectRefGenerator"): actor.items.remote(),
        ("ray.actor", "ActorClass"): Actor,
        ("ray.actor", "ActorHandle"): actor,
        ("ray.actor", "ActorMethod"): actor.items,
        ("ray.remote_function", "RemoteFunction"): ray.remote(lambda: 0),
        ("ray.runtime_context", "RuntimeContext"): ray.get_runtime_context(),
        ("ray.util.placement_group", "PlacementGroup"): group,
    }
    read = needs.attributes
    missing = {}
    for (module, class_name), instance in instances.items():
        needed = core_names.members_of(module, class_name) & read.keys()
        assert needed, class_name
        for name in needed - LOOKALIKES.get(class_name, set()):
            full_name = f"{module}.{class_name}.{name}"
            is_defined = inspect.getattr_static(instance, name, None) or hasattr(instance, name)
            if not is_defined and not name.startswith("__"):
                missing[full_name] = read[name]
    assert not missing, _report(missing)


@pytest.mark.parametrize("name", table.REFUSED)
def test_a_refused_module_says_why(name):
    with pytest.raises(ImportError) as refusal:
        importlib.import_module(name)
    assert table.REFUSED[name] in str(refusal.value)


@pytest.mark.parametrize("full_name", table.REFUSED_NAMES)
def test_a_refused_name_says_why(full_name):
    module, _, name = full_name.rpartition(".")
    with pytest.raises(NotImplementedError) as refusal:
        getattr(importlib.import_module(module), name)()
    assert table.REFUSED_NAMES[full_name] in str(refusal.value)


def test_every_helper_from_the_package_can_be_imported():
    libraries = {f"ray.{library}" for library in (*core_names.LIBRARIES, "llm")}
    for name in set(table.FROM_PACKAGE) - libraries:
        importlib.import_module(name)
