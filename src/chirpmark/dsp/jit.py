"""Numba decorators with a disk cache. This is the only module that imports Numba's private API."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numba import extending
from numba.core import caching, codegen
from numba.core import cgutils as cgutils

from chirpmark.core.hashing import compute_code_digest, compute_digest

intrinsic: Any = extending.intrinsic  # Numba's annotation counts the implicit typing context.


def kernel[F: Callable[..., Any]](function: F, *, fastmath: bool = True) -> F:
    """Compile `function` on first use, without the GIL, and cache the machine code on disk.

    NumPy's error model removes the division-by-zero checks, which prevent vectorization.
    """
    dispatcher: Any = numba.njit(nogil=True, fastmath=fastmath, error_model="numpy")(function)
    dispatcher._cache = _FunctionCache(function)
    return cast(F, dispatcher)


def subkernel[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels. Omitting the Python wrapper shortens compilation."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    decorate = extending.register_jitable(fastmath=True, error_model="numpy", **options)
    return cast(F, decorate(function))


def get_cpu_features() -> str:
    """Return the LLVM feature string that Numba compiles for, such as "+avx2,-avx512f"."""
    features = cast(Any, numba.config).CPU_FEATURES
    return str(codegen.get_host_cpu_features() if features is None else features)


def unpack_array(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """In an intrinsic, return the structure of `array`, with the members `data` and `shape`."""
    return context.make_array(array_type)(context, builder, array)


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """Reads the installed cache when no directory is writable, where Numba would raise."""

    def ensure_cache_path(self) -> None:
        pass


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes: Any = (*caching.CompileResultCacheImpl._locator_classes, _ReadOnlyLocator)


class _FunctionCache(caching.FunctionCache):
    """Numba's cache, keyed on the source of the kernel's module and its transitive imports.

    Numba checks only the kernel's own file, although callees and constants from other files are
    compiled in. It also numbers entries sequentially, which is a race between processes.
    """

    _impl_class = _CacheImplementation

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _CacheFiles(self.cache_path, self._impl.filename_base, function)


class _CacheFiles:
    """One file pair per signature. A read or write error causes only a recompilation."""

    def __init__(self, directory: str, name: str, function: Callable[..., Any]) -> None:
        self._directory, self._name = directory, name
        # Hash at import: the source files may change before the imported code is compiled.
        self._code_digest = compute_code_digest(function)

    def _open_entry(self, key: object) -> Any:
        digest = compute_digest(self._code_digest, repr(key))
        return caching.IndexDataCacheFile(self._directory, f"{self._name}-{digest[:16]}", digest)

    def load(self, key: object) -> Any:
        with suppress(Exception):
            return self._open_entry(key).load(None)
        return None

    def save(self, key: object, data: object) -> None:
        with suppress(OSError):
            entry = self._open_entry(key)
            entry.flush()
            entry.save(None, data)
