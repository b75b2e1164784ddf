"""Atomic creation of files and directories."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_path(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `target`, and rename it to `target` on success.

    `durable` calls fsync before the rename, so that the result survives a power failure.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield partial
        if durable:
            for file in partial.rglob("*") if partial.is_dir() else [partial]:
                if file.is_file():
                    with file.open("r+b") as handle:
                        os.fsync(handle.fileno())
        partial.replace(target)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        elif partial.exists():
            partial.unlink()
