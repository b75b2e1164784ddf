"""A run's identity: everything but the seed and the fold that can change its results."""

import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from chirpmark.core.hashing import compute_code_digest, compute_digest, compute_file_digest
from chirpmark.core.registry import get_registered_class

_COMPONENT_KEYS = {
    **{kind: f"{kind}.name" for kind in ("dataset", "preproc", "spec", "selector", "model")},
    "gallery": "model.gallery.name",
    "loss": "model.fit.loss.name",
}
_FRAMEWORK_PACKAGES = {"chirpmark", "pytorch_lightning", "lightning", "torch"}
# Settings that select a replicate, or only decide where and what else is written.
IGNORED_KEY = re.compile(
    r"seed|dataset\.fold|resume|robustness|cache_limit_gb|(paths|tracking|hydra|trainer\.logger)\b.*"
    r"|_.*|trainer\..*(dirpath|_dir)"
)


def describe_identity(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the digests of what `config` names but does not contain, for `run.json`.

    Returns
    -------
    dict of str to str
        `code`: chirpmark's source. `KIND.code`: the source of a plugin's component, or of a
        callback. `bundle`: the tested bundle, if any.
    """
    settings = flatten_config(config)
    definitions = {
        kind: get_registered_class(kind, str(settings[key]))
        for kind, key in _COMPONENT_KEYS.items()
        if key in settings
    }
    if config["model"].get("fit"):
        for target in re.findall(
            r"'_target_': '([\w.]+)'", str(config["trainer"].get("callbacks"))
        ):
            definitions[target] = pkgutil.resolve_name(target)
    identity = {"code": compute_package_digest()} | {
        f"{kind}.code": compute_code_digest(definition)
        for kind, definition in definitions.items()
        if definition.__module__.partition(".")[0] not in _FRAMEWORK_PACKAGES
    }
    if config["bundle"]:
        directory = Path(str(config["bundle"])).expanduser()
        files = [*directory.glob("model/bundle.json"), directory / "bundle.json"]
        identity["bundle"] = compute_file_digest(files[0])
    return identity


def get_identity_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat settings and digests on which runs must agree to be pooled."""
    settings = flatten_config(record["config"])
    digests = record["identity"] | {"data": record["data"]["digest"]}
    return {key: value for key, value in settings.items() if not IGNORED_KEY.fullmatch(key)} | {
        f"{key}.digest": digest for key, digest in digests.items()
    }


@cache
def compute_package_digest() -> str:
    """Hash chirpmark's source. Cached, so that later edits do not change that of loaded code."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_digest([compute_file_digest(file) for file in files])


def flatten_config(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
