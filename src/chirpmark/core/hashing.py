"""Digests of settings, arrays, files and source code: the components of cache keys."""

import ast
import json
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import numpy as np
import xxhash


def compute_digest(*parts: Any) -> str:
    """Hash JSON values, which may contain arrays."""
    text = json.dumps(parts, sort_keys=True, default=_describe_array)
    return xxhash.xxh3_128_hexdigest(text.encode())


def compute_file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def compute_row_digests(data: np.ndarray) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(row.tobytes()) for row in data], np.uint64)


def compute_code_digest(*definitions: Any) -> str:
    """Hash the modules that define `definitions`, and their transitive imports.

    Other installed packages contribute only their size and modification time.
    """
    bases = (base for item in definitions for base in getattr(item, "__mro__", [item]))
    return _compute_modules_digest(frozenset(base.__module__ for base in bases))


@cache
def _compute_modules_digest(modules: frozenset[str]) -> str:
    pending = set(modules)
    root_packages = {name.partition(".")[0] for name in pending}
    digests: dict[str, str] = {}
    while pending:
        name = pending.pop()
        top = name.partition(".")[0]
        spec = None if top in sys.stdlib_module_names else _find_module_spec(top)
        if spec and spec.origin and top not in root_packages and _is_installed(spec.origin):
            stat = Path(spec.origin).stat()
            digests[top] = f"{stat.st_size} {stat.st_mtime_ns}"
        elif spec and name not in digests:
            digests[name], imported = _read_module(name)
            pending |= imported
    return compute_digest(digests)


def _is_installed(file: str) -> bool:
    """Whether `file` is in the site-packages of any environment on the path."""
    return bool({"site-packages", "dist-packages"} & set(Path(file).parts))


@cache
def _find_module_spec(name: str) -> ModuleSpec | None:
    """Locate a module without importing it or its package."""
    parent, _, last = name.rpartition(".")
    if parent:
        directories = (package := _find_module_spec(parent)) and package.submodule_search_locations
        # By its full name, a namespace package is found only after its parent is imported.
        if not (child := directories and PathFinder.find_spec(last, list(directories))):
            return None
        spec = ModuleSpec(name, None, origin=child.origin)
        if child.submodule_search_locations:
            spec.submodule_search_locations = list(child.submodule_search_locations)
        return spec
    try:
        return find_spec(name)
    except ValueError:
        return None


# Cached, so that a file edited during a sweep does not change the digest of loaded code.
@cache
def _read_module(name: str) -> tuple[str, frozenset[str]]:
    """A module's digest, and the names of the modules that it imports."""
    spec = _find_module_spec(name)
    if not spec or not spec.origin or not spec.origin.endswith(".py"):
        return "", frozenset()
    source = Path(spec.origin).read_bytes()
    return xxhash.xxh3_128_hexdigest(source), frozenset(_iter_imports(source, spec.parent or ""))


def _iter_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Unlike `ast.walk`, skip the expressions, which are most of the nodes and import nothing."""
    for field in "body", "orelse", "finalbody", "handlers", "cases":
        for child in getattr(node, field, ()):
            yield child
            yield from _iter_statements(child)


def _iter_imports(source: bytes, package: str) -> Iterator[str]:
    for node in _iter_statements(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                inner = f"{module}.{alias.name}"
                yield inner if _find_module_spec(inner) else module


def _describe_array(array: Any) -> list[Any]:
    array = np.asarray(array)
    if array.dtype == object:
        raise TypeError(f"Only JSON values and numeric arrays have a digest; got {array!r}.")
    return [array.dtype.str, array.shape, xxhash.xxh3_128_hexdigest(array.tobytes())]
