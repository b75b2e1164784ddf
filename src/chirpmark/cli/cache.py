"""`chirpmark cache`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

_DEFAULT_DIRECTORY = Path(".chirpmark/cache")


def cache(
    directory: Annotated[Path, typer.Argument(help="A run's paths.cache.")] = _DEFAULT_DIRECTORY,
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False,
) -> None:
    """Show the size of the preprocessing cache by stage, or clear it."""
    from chirpmark.pipeline.cache import Cache

    store = Cache(directory, limit_gb=0)
    stage_sizes: Counter[str] = Counter()
    for path, size in (entries := store.get_entry_sizes()).items():
        stage_sizes[path.name.lstrip(".").partition("-")[0]] += size
    for name, size in stage_sizes.most_common():
        print(f"{size / 1e6:12,.1f} MB  {name}")
    print(f"{stage_sizes.total() / 1e6:12,.1f} MB  in {len(entries)} entries of {directory}")
    if clear:
        store.evict_entries()
        print(f"Cleared {len(entries) - len(store.get_entry_sizes())} entries.")
    else:
        print("Runs keep it under cache_limit_gb, 20 GB by default. --clear empties it.")
