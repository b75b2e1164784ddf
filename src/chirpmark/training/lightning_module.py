"""The LightningModule: a network, its loss, optimizer and learning rate schedule."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import build_component
from chirpmark.models.masks import Masks
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.model_builder import build_model

_OPTIMIZERS: dict[str, Any] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "adamw": partial(torch.optim.AdamW, fused=True),
    "rmsprop": partial(torch.optim.RMSprop, alpha=0.9),
}


class FingerprintModule(LightningModule):
    """Trains the network of `config.model` on a `BurstDataModule`.

    It logs the epoch means `train_loss`, `val_loss` and `test_loss`, and for a network with a
    classification head `val_accuracy` and `test_accuracy`.

    Parameters
    ----------
    config : ExperimentConfig
        The data module's `config`.

    Attributes
    ----------
    model : Model
        Built in `setup`, since its input shape depends on the preprocessed data.
    """

    def __init__(self, config: ExperimentConfig) -> None:
        super().__init__()
        if not config.fit:
            raise ChirpmarkError("model.fit is null: this model has no gradient-based training.")
        self.config, self.fit_config = config, config.fit
        self.masks = Masks(**config.masks)
        self.loss = build_component("loss", config.fit.loss)

    def setup(self, stage: str) -> None:
        if not hasattr(self, "model"):
            self.model = build_model(self.config, self.trainer.datamodule.data)  # type: ignore[attr-defined]
            self._norms = [m for m in self.model.modules() if isinstance(m, torch.nn.BatchNorm2d)]

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return embeddings (batch, dimension), and logits (batch, device) if there is a head."""
        return self.model(inputs)

    def configure_optimizers(self) -> Any:
        fit = self.fit_config
        create_optimizer = _OPTIMIZERS[fit.optimizer]
        optimizer = create_optimizer(self.parameters(), lr=fit.lr, weight_decay=fit.weight_decay)
        if fit.schedule == "constant":
            return optimizer
        step_count = self.trainer.estimated_stepping_batches
        scheduler = LambdaLR(optimizer, lambda step: _compute_one_cycle_factor(step / step_count))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_epoch_start(self) -> None:
        # Seeding per epoch makes a resumed run draw the same masks.
        entropy = np.random.SeedSequence([self.config.seed, self.current_epoch, self.global_rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # At a fixed momentum of 0.1, batch norm's running statistics take 50 steps to converge.
        for norm in self._norms:
            norm.momentum = max(0.1, 3 / (self.global_step + 3))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._run_step("train", self.masks(batch[0]), batch[1])

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._run_step("val", *batch)

    def test_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._run_step("test", *batch)

    def _run_step(self, split: str, inputs: Tensor, targets: Tensor) -> Tensor:
        embeddings, logits = self(inputs)
        loss: Tensor = self.loss(embeddings, logits, targets)
        log = partial(self.log, on_step=False, on_epoch=True, sync_dist=True)
        log(f"{split}_loss", loss, batch_size=len(targets), prog_bar=split == "val")
        if logits is not None and split != "train":
            accuracy = (logits.argmax(1) == targets).float().mean()
            log(f"{split}_accuracy", accuracy, batch_size=len(targets))
        return loss


def _compute_one_cycle_factor(progress: float) -> float:
    """Linear warm-up from 0.04 over the first 20% of training, then cosine annealing to 0."""
    if progress < 0.2:
        return 0.04 + 0.96 * progress / 0.2
    return 0.5 + 0.5 * math.cos(math.pi * min(1, (progress - 0.2) / 0.8))
