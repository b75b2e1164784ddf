"""Gradient-based training with Lightning's `Trainer`."""

import logging
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_digest
from chirpmark.core.registry import build_component, instantiate_class
from chirpmark.core.timing import time_stage
from chirpmark.inference.embedding import iter_embeddings
from chirpmark.models.base import Model, to_tensor
from chirpmark.runs.run_directory import CHECKPOINT_FILE
from chirpmark.training import checkpoints
from chirpmark.training.config import BEST_CHECKPOINT_FILE, ExperimentConfig
from chirpmark.training.datamodule import BurstDataModule
from chirpmark.training.lightning_module import FingerprintModule
from chirpmark.training.preprocessing import TrainingData
from chirpmark.training.recordings import Split

# Lightning reports inconsistent SLURM variables as a RuntimeError.
_SETTING_ERRORS = (
    InstantiationException,
    MisconfigurationException,
    ValueError,
    TypeError,
    RuntimeError,
)


@contextmanager
def isolate_lightning_state() -> Iterator[None]:
    """Silence Lightning's log within a block, and let Ctrl-C raise `KeyboardInterrupt`."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        interrupt_handler = signal.getsignal(signal.SIGINT)
        try:
            yield
        except SystemExit as error:
            # On Ctrl-C, Lightning ignores further ones and exits, which would disable a notebook.
            if not isinstance(error.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, interrupt_handler or signal.default_int_handler)
            raise error.__context__ from None


def build_trainer(config: ExperimentConfig, directory: Path, can_launch_processes: bool) -> Trainer:
    """Instantiate `config.trainer`, and add checkpoints in `directory` and early stopping."""
    try:
        options = instantiate(config.trainer, _convert_="all")
        configured = options.pop("callbacks", None) or []
        configured = list(configured.values()) if isinstance(configured, dict) else configured
        callbacks = [
            checkpoints.RunCheckpoint(directory / BEST_CHECKPOINT_FILE, monitor="val_loss"),
            checkpoints.RunCheckpoint(directory / CHECKPOINT_FILE, save_on_train_epoch_end=True),
            *(configured if isinstance(configured, list) else [configured]),
        ]
        if not all(isinstance(callback, Callback) for callback in callbacks):
            raise TypeError("each of trainer.callbacks needs a _target_ that is a Callback")
        patience = config.fit and config.fit.patience
        if patience and not any(isinstance(callback, EarlyStopping) for callback in callbacks):
            callbacks.append(EarlyStopping("val_loss", patience=patience, strict=False))
        has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        defaults = {
            "callbacks": callbacks,
            "logger": options.pop("logger", None) or False,
            "plugins": [checkpoints.SafeCheckpointIO(), *_select_cluster_environment(options)],
            "default_root_dir": directory,
            "enable_model_summary": False,
            "enable_progress_bar": has_progress_bar or sys.stdout.isatty(),
            "num_sanity_val_steps": 0,
        }
        trainer: Trainer = instantiate_class("trainer", Trainer, defaults | options)
        if not all(isinstance(logger, Logger) for logger in trainer.loggers):
            raise TypeError("trainer.logger needs a _target_ that is a Logger")
    except _SETTING_ERRORS as error:
        raise ChirpmarkError(f"Cannot create Lightning's Trainer: {error}") from None
    launcher: Any = trainer.strategy.launcher
    if launcher and not hasattr(launcher, "procs"):
        raise ChirpmarkError("Training on several devices requires trainer.strategy=ddp.")
    if launcher and not (
        can_launch_processes or launcher.cluster_environment.creates_processes_externally
    ):
        raise ChirpmarkError(
            "A job of a sweep or a call from Python trains on one device: set trainer.devices=1."
        )
    return trainer


def fit_network(
    config: ExperimentConfig,
    splits: dict[str, Split],
    trainer: Trainer,
    on_epoch: checkpoints.EpochHook = lambda epoch_index, metrics: None,
) -> tuple[Model, TrainingData, list[checkpoints.EpochMetrics]]:
    """Preprocess `splits` and train on them, with a trainer from `build_trainer`.

    Returns the model at its lowest validation loss, its data, and each epoch's metrics.
    """
    module, datamodule = FingerprintModule(config), BurstDataModule(config=config, splits=splits)
    # Called before `fit`, since the epoch count and the resume key depend on the data.
    datamodule.prepare_data()
    data, fit = datamodule.data, module.fit_config
    steps_per_epoch = math.ceil(len(data.train) // trainer.world_size / fit.batch_size)
    epoch_count = max(fit.epochs, math.ceil(fit.min_steps / steps_per_epoch))
    trainer.fit_loop.max_epochs = config.trainer.get("max_epochs") or epoch_count
    settings = config.model, asdict(fit), config.masks, config.seed, trainer.max_epochs
    history = checkpoints.HistoryCallback(compute_digest(data.entry.key, settings), on_epoch)
    trainer.callbacks.insert(0, history)  # type: ignore[attr-defined]
    best: Any = trainer.checkpoint_callback
    resume = config.resume and checkpoints.prepare_resume(
        config.resume, history.key, Path(best.dirpath)
    )
    _warm_up_kernels(config, data)
    try:
        with time_stage("model"):
            trainer.fit(module, datamodule=datamodule, ckpt_path=resume, weights_only=True)
    except (MisconfigurationException, RuntimeError) as error:
        # EarlyStopping reports an unknown `monitor` as a plain RuntimeError.
        if isinstance(error, RuntimeError) and "`EarlyStopping`" not in str(error):
            raise
        raise ChirpmarkError(f"Invalid trainer settings: {error}") from None
    # Without validation there is no best checkpoint, and the last epoch's weights remain.
    if best.best_model_path and trainer.is_global_zero:
        checkpoint = checkpoints.SafeCheckpointIO().load_checkpoint(best.best_model_path)
        module.load_state_dict(checkpoint["state_dict"])
    return module.model.to(trainer.strategy.root_device).eval(), data, history.epochs


def _select_cluster_environment(options: dict[str, Any]) -> list[LightningEnvironment]:
    """Lightning assumes that `srun` started `SLURM_NTASKS` processes, but `sbatch` starts one."""
    environment = os.environ
    if "SLURM_NTASKS" not in environment or "TORCHELASTIC_RUN_ID" in environment:
        return []
    has_peers = "SLURM_STEP_ID" in environment and environment["SLURM_NTASKS"] != "1"
    is_distributed = options.get("num_nodes", 1) != 1 or (has_peers and options.get("devices") != 1)
    return [] if is_distributed else [LightningEnvironment()]


def _warm_up_kernels(config: ExperimentConfig, data: TrainingData) -> None:
    """Run one step of a temporary model, to exclude JIT compilation from the model's time."""
    sample = to_tensor(data.train.data[:2])
    dimensions = {"input_shape": sample.shape[1:], "n_classes": len(data.devices)}
    warmup_model = build_component("model", config.model, **dimensions)
    warmup_model(sample)[0].sum().backward()
    torch.optim.Adam(warmup_model.parameters())
    next(iter_embeddings(warmup_model.eval(), sample.numpy()))
