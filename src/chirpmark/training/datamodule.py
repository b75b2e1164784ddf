"""The LightningDataModule: splitting, stage fitting and the cache, behind `DataLoader`s."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Batch
from chirpmark.evaluation.metrics import encode_labels
from chirpmark.models.base import to_tensor
from chirpmark.models.closed_form import to_real_array
from chirpmark.training import preprocessing
from chirpmark.training.composition import AnyPath, compose_settings
from chirpmark.training.config import ExperimentConfig, FitConfig
from chirpmark.training.recordings import Split
from chirpmark.training.splits import create_splits


class BurstDataModule(LightningDataModule):
    """Reads, splits and preprocesses a data set, by default with VMD, STFT and tile selection.

    `prepare_data` fits the stages on the training split and writes every split's stage outputs to
    the cache. `setup` memory-maps them in each process. The loaders yield `(inputs, targets)`,
    where `targets` indexes `devices`, and omit the bursts of unknown devices.

    Parameters
    ----------
    *overrides : str
        Hydra overrides, such as "dataset=folder", "spec.ws=128" or "model.fit.batch_size=64".
    config_directory : path, optional
        A directory of further YAML files.
    config : ExperimentConfig, optional
        An already composed config, instead of those arguments.
    splits : dict of str to Split, optional
        The result of `create_splits(config)`, if the caller already has it.

    Attributes
    ----------
    config : ExperimentConfig
    """

    def __init__(
        self,
        *overrides: str,
        config_directory: AnyPath | None = None,
        config: ExperimentConfig | None = None,
        splits: dict[str, Split] | None = None,
    ) -> None:
        super().__init__()
        if config and (overrides or config_directory):
            raise ChirpmarkError("Pass either config, or overrides and config_directory.")
        self.config = config or ExperimentConfig(compose_settings(overrides, config_directory))
        self._splits = splits
        self.batch_size = (self.config.fit or FitConfig).batch_size

    @property
    def data(self) -> preprocessing.TrainingData:
        """The preprocessed training and validation bursts. The first access computes them."""
        return self._preprocessed_splits[0]

    @property
    def devices(self) -> list[str]:
        """The training labels, in class-index order."""
        return self.data.devices

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one burst's input."""
        return to_real_array(self.data.train.data[:1]).shape[1:]

    def prepare_data(self) -> None:
        _ = self._preprocessed_splits

    def setup(self, stage: str | None = None) -> None:
        _ = self._preprocessed_splits

    def train_dataloader(self) -> DataLoader:
        return self._create_loader(self.data.train, is_training=True)

    def val_dataloader(self) -> DataLoader:
        return self._create_loader(self.data.val)

    def test_dataloader(self) -> DataLoader:
        return self._create_loader(self._preprocessed_splits[1])

    # Memoized, so that the process that wrote the cache does not verify its checksums again.
    @cached_property
    def _preprocessed_splits(self) -> tuple[preprocessing.TrainingData, Batch]:
        config, splits = self.config, self._splits or create_splits(self.config)
        data = preprocessing.preprocess_training_splits(config, splits["train"], splits["val"])
        source = splits["test"].to_source(splits["train"].radio)
        test = preprocessing.preprocess_held_out_split(config.preprocessor, source, config.cache)
        return data, test.batch

    def _create_loader(self, batch: Batch, *, is_training: bool = False) -> DataLoader:
        dataset = _BurstDataset(batch, self.data.devices)
        trainer = self.trainer if is_training else None
        shard = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        sampler = _BatchSampler(dataset, *shard, is_training, self.config.seed, drop_last=True)
        sampler.batch_size, sampler.advances_epoch = self.batch_size, is_training and not trainer
        # With its own generator, the loader does not advance the RNG of masks and dropout.
        return DataLoader(dataset, batch_size=None, sampler=sampler, generator=torch.Generator())


class _BurstDataset(Dataset):
    """Indexed by an array of rows, so that a batch is one read of the memory map."""

    def __init__(self, batch: Batch, devices: list[str]) -> None:
        self._inputs, self._targets = batch.data, encode_labels(batch.columns["label"], devices)
        self._known_rows = np.flatnonzero(self._targets >= 0)

    def __len__(self) -> int:
        return len(self._known_rows)

    def __getitem__(self, indices: Array) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self._known_rows[indices]
        return to_tensor(self._inputs[rows]), torch.from_numpy(self._targets[rows])


class _BatchSampler(DistributedSampler):
    """Yields batches whose sizes differ by at most 1: a tiny last batch would skew batch norm.

    The permutation depends on the seed, and with `shuffle` on the epoch. Validation is permuted
    too, since the triplet loss needs several devices in a batch.
    """

    dataset: Any
    batch_size: int
    # A Trainer calls `set_epoch`. A plain loop does not, and must also get a new order each epoch.
    advances_epoch: bool

    def __len__(self) -> int:
        return math.ceil(self.num_samples / self.batch_size)

    def __iter__(self) -> Iterator[Array]:
        rng = np.random.default_rng([self.seed, self.epoch if self.shuffle else 0])
        self.epoch += self.advances_epoch
        shard = rng.permutation(len(self.dataset))[self.rank :: self.num_replicas]
        yield from np.array_split(shard[: self.num_samples], len(self))
