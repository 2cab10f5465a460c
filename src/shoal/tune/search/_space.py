"""Turns a search space into configs."""

import math
from collections.abc import Iterator
from typing import Any

from shoal.tune._nested import Path, assign, branches, copy_tree, path_name, value_at
from shoal.tune.search.sample import Categorical, Domain, grid_search


def is_grid(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and "grid_search" in value


def variables(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each distribution and grid, with its place."""
    for key, value in branches(tree) or ():
        if isinstance(value, Domain) or is_grid(value):
            yield (*path, key), value
        else:
            yield from variables(value, (*path, key))


def constants(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf that can end up in a config, the values of choices and grids included."""
    children = branches(tree.categories if isinstance(tree, Categorical) else tree)
    if children is None and not isinstance(tree, Domain):
        yield path, tree
    for key, value in children or ():
        yield from constants(value, (*path, key))


def grids(space: dict[str, Any]) -> list[tuple[Path, list[Any]]]:
    """In the order of their names. The first varies fastest."""
    found = [(path, value["grid_search"]) for path, value in variables(space) if is_grid(value)]
    listed = [(path, grid_search(values)["grid_search"]) for path, values in found]
    return sorted(listed, key=lambda grid: tuple(map(str, grid[0])))


def grid_size(space: dict[str, Any]) -> int:
    return math.prod(len(values) for _, values in grids(space))


def grid_point(space: dict[str, Any], index: int) -> tuple[dict[str, Any], list[Path]]:
    """A copy of the space with one value for each grid, and the places of those."""
    point, paths = copy_tree(space), []
    for path, values in grids(space):
        index, position = divmod(index, len(values))
        assign(point, path, copy_tree(values[position]))
        paths.append(path)
    return point, paths


def draw(config: dict[str, Any], generator: Any, partly: bool = False) -> list[Path]:
    """Replaces distributions by samples, and returns their places.

    A `sample_from` that reads a value which is still open is put off. With `partly`, it may stay.
    """
    drawn: list[Path] = []
    while waiting := [(p, value) for p, value in variables(config) if isinstance(value, Domain)]:
        before = len(drawn)
        for path, domain in waiting:
            try:
                value = domain.sample(_View(config), random_state=generator)
            except _StillOpenError:
                continue
            assign(config, path, copy_tree(_unwrapped(value)))
            drawn.append(path)
        if len(drawn) == before:
            if partly or grids(config):
                break
            names = ", ".join(path_name(path) for path, _ in waiting)
            raise ValueError(f"The sample_from functions of {names} depend on each other")
    return drawn


def overlay(base: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A copy of `base` with the values put in, dict by dict."""
    merged: dict[str, Any] = copy_tree(base)
    for key, value in values.items():
        inner = merged.get(key)
        if isinstance(value, dict) and isinstance(inner, dict) and not is_grid(inner):
            merged[key] = overlay(inner, value)
        else:
            merged[key] = copy_tree(value)
    return merged


def values_at(config: dict[str, Any], paths: list[Path]) -> dict[str, Any]:
    return {path_name(path): value_at(config, path) for path in paths}


class _StillOpenError(Exception):
    pass


class _View(dict[str, Any]):
    """What `sample_from` sees. `config["a"]`, `config.a` and the older `spec.config.a` all work."""

    def __getitem__(self, key: str) -> Any:
        if key == "config" and key not in self:
            return self
        value = super().__getitem__(key)
        if isinstance(value, Domain) or is_grid(value):
            raise _StillOpenError
        if isinstance(value, dict):
            return _View(value)
        if any(variables(value)):
            raise _StillOpenError
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"The config has no {key!r}") from None


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _View) and any(variables(value)):
        raise ValueError("sample_from returned a part of the config that is still being drawn")
    return dict(value) if isinstance(value, _View) else value
