"""Detection of a plugin whose behavior has changed since its bundle was saved.

A bundle with a plugin's component stores a digest of that code, one burst, and the outputs for it.
A different digest alone is no error: comments change it too. The burst then decides.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_code_digest

# Relative. Gray levels round differently on other instruction sets.
_TOLERANCES = {"embeddings": 0.01, "scores": 0.05, "distances": 0.05}


def compute_plugin_digests(components: Mapping[str, Any]) -> dict[str, str]:
    """Return the code digest of each component, by kind, that chirpmark does not define."""
    return {
        kind: compute_code_digest(type(component))
        for kind, component in components.items()
        if type(component).__module__.partition(".")[0] != "chirpmark"
    }


def verify_plugins(
    components: Mapping[str, Any],
    saved_digests: Mapping[str, str],
    saved_outputs: Mapping[str, Array],
    compute_outputs: Callable[[], Mapping[str, Array]],
) -> None:
    """Raise `ChirpmarkError` if changed code no longer reproduces `saved_outputs`."""
    digests = compute_plugin_digests({kind: components[kind] for kind in saved_digests})
    if not (
        changed := [kind for kind in saved_digests if digests.get(kind) != saved_digests[kind]]
    ):
        return
    try:
        outputs = compute_outputs()
        cause = "gives other results" * (
            not all(
                outputs[name].shape == saved_outputs[name].shape
                and np.linalg.norm(outputs[name] - saved_outputs[name])
                <= tolerance * np.linalg.norm(saved_outputs[name])
                for name, tolerance in _TOLERANCES.items()
            )
        )
    except Exception as error:
        cause = f"fails with {error!r}"
    if cause:
        names = ", ".join(
            f"{kind}={components[kind].settings['name']} ({type(components[kind]).__module__})"
            for kind in changed
        )
        raise ChirpmarkError(
            f"The plugin code of {names} has changed since the model was saved, and {cause}. "
            "Install the version that trained it, or train again."
        )
