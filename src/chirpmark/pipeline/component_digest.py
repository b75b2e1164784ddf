"""The part of a cache key that identifies the code of a stage or a data set."""

import sys
import uuid
from pathlib import Path
from typing import Any

from chirpmark.core.hashing import compute_code_digest, compute_file_digest

_first_file_digests: dict[str, str] = {}


def compute_component_digest(component_class: type, *callers: Any) -> str:
    """Return `compute_code_digest` of the arguments, or a random value if it would be unreliable.

    That digest is computed from module files, once per process. It misses a class that a notebook
    or the main script defines, and a module that was edited and reloaded. Their cached outputs
    must never be reused.
    """
    if all(_has_stable_source(base.__module__) for base in component_class.__mro__):
        return compute_code_digest(component_class, *callers)
    return uuid.uuid4().hex


def _has_stable_source(module_name: str) -> bool:
    if module_name.partition(".")[0] in {"chirpmark", *sys.stdlib_module_names} - {"__main__"}:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if module_name == "__main__" or not file or not Path(file).is_file():
        return False
    digest = compute_file_digest(Path(file))
    return _first_file_digests.setdefault(file, digest) == digest
