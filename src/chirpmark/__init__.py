"""Identify LoRa transmitters by their hardware impairments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chirpmark.core.errors import ChirpmarkError as ChirpmarkError
    from chirpmark.core.registry import register as register
    from chirpmark.core.types import Batch as Batch
    from chirpmark.core.types import Radio as Radio
    from chirpmark.datasets.base import Dataset as Dataset
    from chirpmark.dsp.decomposition.vmd import vmd as vmd
    from chirpmark.dsp.decomposition.vmd import vmd_residual as vmd_residual
    from chirpmark.dsp.texture import tile_features as tile_features
    from chirpmark.extraction.decoding import decode as decode
    from chirpmark.inference.bundle import load_model as load_model
    from chirpmark.lora.network import SimulatedNetwork as SimulatedNetwork
    from chirpmark.lora.network_samples import (
        simulate_isolated_packets as simulate_isolated_packets,
    )
    from chirpmark.lora.network_samples import simulate_network as simulate_network
    from chirpmark.models.base import Model as Model
    from chirpmark.monitor.verifier import Verifier as Verifier
    from chirpmark.stages.align import corrected as corrected
    from chirpmark.stages.base import Stage as Stage
    from chirpmark.stages.selector import TileSelector as TileSelector
    from chirpmark.training.api import TrainingRun as TrainingRun
    from chirpmark.training.api import load_dataset as load_dataset
    from chirpmark.training.api import train as train
    from chirpmark.training.datamodule import BurstDataModule as BurstDataModule
    from chirpmark.training.lightning_module import FingerprintModule as FingerprintModule
    from chirpmark.transformers import ModeResidualTransformer as ModeResidualTransformer
    from chirpmark.transformers import SpectrogramTransformer as SpectrogramTransformer
    from chirpmark.transformers import TileSelectorTransformer as TileSelectorTransformer

__version__ = "0.2.0"

# Loaded on first use, so that `import chirpmark` costs no Numba or torch.
_MODULES = {
    "Batch": "core.types",
    "BurstDataModule": "training.datamodule",
    "ChirpmarkError": "core.errors",
    "Dataset": "datasets.base",
    "FingerprintModule": "training.lightning_module",
    "ModeResidualTransformer": "transformers",
    "Model": "models.base",
    "Radio": "core.types",
    "SimulatedNetwork": "lora.network",
    "SpectrogramTransformer": "transformers",
    "Stage": "stages.base",
    "TileSelector": "stages.selector",
    "TileSelectorTransformer": "transformers",
    "TrainingRun": "training.api",
    "Verifier": "monitor.verifier",
    "corrected": "stages.align",
    "decode": "extraction.decoding",
    "load_dataset": "training.api",
    "load_model": "inference.bundle",
    "register": "core.registry",
    "simulate_isolated_packets": "lora.network_samples",
    "simulate_network": "lora.network_samples",
    "tile_features": "dsp.texture",
    "train": "training.api",
    "vmd": "dsp.decomposition.vmd",
    "vmd_residual": "dsp.decomposition.vmd",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'chirpmark' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"chirpmark.{_MODULES[name]}"), name)
    return value
