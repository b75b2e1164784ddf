"""The settings that were swept, each as lines of groups that differ in it alone."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from chirpmark.report.naming import get_overrides
from chirpmark.report.results import RunGroup


@dataclass(frozen=True)
class SweepAxis:
    """`lines` maps a description of the other swept settings to (value, group) pairs.

    In a random search no two groups share those, and the one line has the description None.
    """

    key: str
    lines: dict[str | None, list[tuple[Any, RunGroup]]]

    @property
    def is_training_size(self) -> bool:
        return self.key == "dataset.bursts_per_device"


def find_sweep_axes(groups: list[RunGroup]) -> list[SweepAxis]:
    """Return an axis for each key that was overridden with several values."""
    overrides = {group: get_overrides(group.record) for group in groups}
    keys = dict.fromkeys(key for own in overrides.values() for key in own)
    values = {
        key: {group: group.settings.get(key, overrides[group].get(key)) for group in groups}
        for key in keys
    }
    varied_keys = [key for key in keys if len(set(map(str, values[key].values()))) > 1]
    common_keys = {key for key in keys if all(key in group.settings for group in groups)}
    axes = []
    for key in varied_keys:
        if len({own[key] for own in overrides.values() if key in own}) < 2:
            continue
        lines = defaultdict(list)
        for group, value in values[key].items():
            if value is not None or key in overrides[group]:
                # The default of a key that only some methods have does not start a line.
                label = ", ".join(
                    f"{other}={values[other][group]}"
                    for other in varied_keys
                    if other != key and (other in overrides[group] or other in common_keys)
                )
                lines[label].append((value, group))
        if all(len(points) == 1 for points in lines.values()):
            axes.append(SweepAxis(key, {None: [points[0] for points in lines.values()]}))
        else:
            axes.append(SweepAxis(key, dict(lines.items())))
    return axes
