"""Distinct display names for settings, built from the overrides that the user typed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from chirpmark.runs.identity import IGNORED_KEY, get_identity_settings
from chirpmark.runs.summary import NAME_KEYS, NAME_KINDS, format_method_name

type Record = Mapping[str, Any]

_KEYS_IN_METHOD_NAME = {"experiment", *NAME_KINDS}
_KEYS_IN_METHOD_NAME |= {f"{kind}.{key}" for kind in NAME_KINDS for key in NAME_KEYS}


def get_overrides(record: Record) -> dict[str, str]:
    """Return the overrides that are part of a run's identity, by key."""
    pairs = (override.lstrip("+~").partition("=") for override in record["overrides"])
    return {key: value for key, _, value in pairs if not IGNORED_KEY.fullmatch(key)}


def name_settings(records: Sequence[Record]) -> list[str]:
    """Return each record's method name, followed by what distinguishes it from the others."""
    overrides = list(map(get_overrides, records))
    settings = list(map(get_identity_settings, records))
    other_overrides = [
        {key: value for key, value in own.items() if key not in _KEYS_IN_METHOD_NAME}
        for own in overrides
    ]
    names = [
        format_method_name(record["config"]) + _format_differences(own, other_overrides)
        for record, own in zip(records, other_overrides, strict=True)
    ]
    # Names that are still equal are extended from ever less readable sources.
    values = [{k: v for k, v in own.items() if not k.endswith(".digest")} for own in settings]
    digests = [{k: str(v)[:8] for k, v in own.items() if k.endswith(".digest")} for own in settings]
    for source in overrides, values, digests:
        names = [
            name
            + _format_differences(own, [s for s, n in zip(source, names, strict=True) if n == name])
            for name, own in zip(names, source, strict=True)
        ]
    counts: Counter[str] = Counter()
    for index, name in enumerate(names):
        counts[name] += 1
        names[index] += f" (repeat {counts[name]})" if counts[name] > 1 else ""
    return names


def _format_differences(own: Record, others: Sequence[Record]) -> str:
    keys = [key for key, value in own.items() if any(other.get(key) != value for other in others)]
    return "".join(f", {key}={own[key]}" for key in keys)
