"""Conversion between a bundle and the settings and arrays of its files."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.registry import build_component
from chirpmark.core.types import Batch, Radio
from chirpmark.core.validation import require_int
from chirpmark.galleries.calibration import Calibration
from chirpmark.inference.bundle_format import States
from chirpmark.inference.classifier import Classifier
from chirpmark.inference.plugins import compute_plugin_digests, verify_plugins
from chirpmark.io.read_options import ExtractionSettings
from chirpmark.models.interface import restore_model
from chirpmark.pipeline.preprocessor import Preprocessor, build_stages

_JSON_FIELDS = "use_head", "false_alarm", "false_accept", "simulated", "validation"


def pack_classifier(bundle: Classifier) -> tuple[dict[str, Any], States]:
    """Return the contents of `bundle.json` and of `arrays.safetensors`."""
    plugins = compute_plugin_digests(_get_components(bundle)) if bundle.probe is not None else {}
    states = {kind: stage.state for kind, stage in bundle.stages.items()} | {
        "model": bundle.model.get_arrays(),
        "gallery": bundle.gallery.state,
        "calibration": vars(bundle.calibration) if bundle.calibration else {},
        "seen": {"digests": bundle.seen, "signatures": bundle.seen_signatures},
        "probe": _run_probe(bundle) if plugins else {},
    }
    settings = {
        "radio": asdict(bundle.radio),
        "devices": bundle.devices,
        "stages": {kind: stage.settings for kind, stage in bundle.stages.items()},
        "model": bundle.model.settings,
        "input_shape": bundle.model.input_shape,
        "n_classes": bundle.model.n_classes,
        "gallery": vars(bundle.gallery)["settings"],
        "extraction": asdict(bundle.extraction),
        "plugins": plugins,
    }
    return settings | {name: getattr(bundle, name) for name in _JSON_FIELDS}, states


def unpack_classifier[T: Classifier](cls: type[T], settings: dict[str, Any], states: States) -> T:
    """The inverse of `pack_classifier`, which also verifies the plugins."""
    stages = build_stages(settings["stages"])
    for kind, stage in stages.items():
        stage.state = states[kind]
    shape, n_classes = tuple(settings["input_shape"]), settings["n_classes"]
    require_int("The size of input_shape", math.prod(shape), 1, 4 * limits.MAX_BURST_SAMPLES)
    require_int("n_classes", n_classes, 1, limits.MAX_DEVICES)
    gallery = build_component("gallery", settings["gallery"])
    gallery.devices, gallery.state = settings["devices"], states["gallery"]
    bundle = cls(
        Radio(**settings["radio"]),
        stages,
        restore_model(settings["model"], shape, n_classes, states["model"]),
        gallery,
        extraction=ExtractionSettings(**settings["extraction"]),
        calibration=Calibration(**states["calibration"]) if states["calibration"] else None,
        seen=states["seen"]["digests"],
        seen_signatures=states["seen"]["signatures"],
        probe=states["probe"]["burst"].view(np.complex64) if states["probe"] else None,
        **{name: settings[name] for name in _JSON_FIELDS},
    )
    verify_plugins(
        _get_components(bundle), settings["plugins"], states["probe"], lambda: _run_probe(bundle)
    )
    return bundle


def _get_components(bundle: Classifier) -> dict[str, Any]:
    return bundle.stages | {"model": bundle.model, "gallery": bundle.gallery}


def _run_probe(bundle: Classifier) -> dict[str, Array]:
    assert bundle.probe is not None
    inputs, _ = Preprocessor(bundle.stages).transform(Batch(bundle.probe, bundle.radio))
    return vars(next(bundle.iter_outputs(inputs.data))) | {"burst": bundle.probe.view(np.float32)}
