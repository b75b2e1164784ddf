"""Checkpoint files, and the callbacks that make a resumed run equal an uninterrupted one."""

import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from chirpmark.core.atomic import atomic_path
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.timing import time_stage
from chirpmark.runs.run_directory import CHECKPOINT_FILE
from chirpmark.training.config import BEST_CHECKPOINT_FILE

type EpochMetrics = dict[str, float]
type EpochHook = Callable[[int, EpochMetrics], None]


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically, and loads only tensors and primitive values."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with time_stage(None), atomic_path(Path(path), durable=False) as partial_path:
            # Buffered, since torch.save reports a full disk as an internal error.
            torch.save(checkpoint, buffer := io.BytesIO())
            partial_path.write_bytes(buffer.getbuffer())

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception:
            raise ChirpmarkError(f"Checkpoint {path} is missing or corrupt.") from None


class RunCheckpoint(ModelCheckpoint):
    """Keeps one checkpoint at `path`. A run may resume it in another directory."""

    def __init__(self, path: Path, **options: Any) -> None:
        super().__init__(path.parent, path.stem, enable_version_counter=False, **options)

    def check_monitor_top_k(self, trainer: Trainer, current: torch.Tensor | None = None) -> bool:
        # A tie selects the later epoch, since the triplet loss often reaches exactly 0.
        is_tie = current is not None and bool(current.cpu() == self.kth_value.cpu())
        return super().check_monitor_top_k(trainer, current) or is_tie

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class discards its best score when the directory changes.
        if state_dict["best_k_models"]:
            self.best_model_path = self.kth_best_model_path = self.format_checkpoint_name({})
            self.best_model_score = self.kth_value = state_dict["best_model_score"]
            self.best_k_models = {self.best_model_path: self.kth_value}


class HistoryCallback(Callback):
    """Records each epoch's metrics, passes them to `on_epoch`, and stops a diverged run.

    It stores them in each checkpoint, with `key`: a digest of the data, settings and code.
    """

    def __init__(self, key: str, on_epoch: EpochHook) -> None:
        self.key, self.on_epoch = key, on_epoch
        self.epochs: list[EpochMetrics] = []

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        # After an epoch without validation, Lightning retains the previous validation metrics.
        is_validated = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
        logged = trainer.callback_metrics
        names = ["train_loss", "val_loss", "val_accuracy"] if is_validated else ["train_loss"]
        metrics = {name: float(logged[name]) for name in names if name in logged}
        if not all(map(math.isfinite, metrics.values())):
            raise ChirpmarkError("Training diverged: the loss is not finite. Lower model.fit.lr.")
        self.epochs.append(metrics)
        with time_stage(None):
            self.on_epoch(trainer.current_epoch, metrics)

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        state = {"key": self.key, "history": self.epochs, "stopped": trainer.should_stop}
        checkpoint["chirpmark"] = state

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["chirpmark"]
        self.epochs, trainer.should_stop = state["history"], state["stopped"]
        for epoch_index, metrics in enumerate(self.epochs):
            self.on_epoch(epoch_index, metrics)


def prepare_resume(resume: Path, key: str, run_directory: Path) -> Path:
    """Verify the checkpoints at `resume`, copy the best one to `run_directory`, return the last."""
    path = resume / CHECKPOINT_FILE if resume.is_dir() else resume
    if not path.is_file():
        raise ChirpmarkError(
            f"resume={resume} contains no {CHECKPOINT_FILE}: that run finished, or stopped "
            "during its first epoch. Omit resume."
        )
    if any("val_loss" in epoch for epoch in _load_verified(path, key)["chirpmark"]["history"]):
        best = _load_verified(path.with_name(BEST_CHECKPOINT_FILE), key)
        SafeCheckpointIO().save_checkpoint(best, run_directory / BEST_CHECKPOINT_FILE)
    return path


def _load_verified(path: Path, key: str) -> Any:
    checkpoint = SafeCheckpointIO().load_checkpoint(path)
    if not isinstance(checkpoint, dict) or checkpoint.get("chirpmark", {}).get("key") != key:
        raise ChirpmarkError(
            f"Cannot resume {path}: its data, settings or chirpmark version differ. Add resume= "
            "to the interrupted run's command, under the version that started it."
        )
    return checkpoint
