import numpy as np
import pytest
import torch
from helpers.callbacks import InterruptError
from helpers.training import (
    TINY,
    TINY_CNN,
    read_csv_rows,
    read_metrics,
    read_run_record,
    run_training,
)
from pytorch_lightning import Trainer
from safetensors.torch import load_file

from chirpmark import ChirpmarkError
from chirpmark.training.datamodule import BurstDataModule
from chirpmark.training.lightning_module import FingerprintModule

pytestmark = pytest.mark.slow

_CALLBACKS = "pytorch_lightning.callbacks"


@pytest.fixture
def overrides(tmp_path_factory):
    """A minimal run, with a cache that this module's tests share."""
    cache = tmp_path_factory.getbasetemp() / "lightning-cache"
    data = *TINY, "dataset.devices=2", "dataset.bursts_per_device=20"
    return *data, f"paths.cache={cache}", *TINY_CNN


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_plain_trainer_fills_the_cache_in_prepare_data(tmp_path):
    settings = *TINY, *TINY_CNN, f"paths.cache={tmp_path}/cache", "dataset.unknown=[sim03]"
    snapshots = []

    def list_entries():
        return sorted(path.name.partition("-")[0] for path in tmp_path.glob("cache/*-*"))

    class ObservedDataModule(BurstDataModule):
        def prepare_data(self):
            snapshots.append(list_entries())
            super().prepare_data()
            snapshots.append(list_entries())

    datamodule = ObservedDataModule(*settings, "model.fit.optimizer=adamw")
    module = FingerprintModule(datamodule.config)
    trainer = Trainer(max_epochs=8, logger=False, default_root_dir=tmp_path, accelerator="cpu")
    trainer.fit(module, datamodule=datamodule)
    (metrics,) = trainer.test(module, datamodule=datamodule)

    assert snapshots[0] == [] and {"vmd", "stft", "fit_lbp", "lbp"} <= set(snapshots[1])
    assert list_entries() == snapshots[1]
    assert type(trainer.optimizers[0]) is torch.optim.AdamW
    ((inputs, targets),) = datamodule.test_dataloader()
    assert targets.bincount().tolist() == [8, 8]
    accuracy = (module.eval()(inputs)[1].argmax(1) == targets).float().mean()
    assert metrics["test_accuracy"] == pytest.approx(float(accuracy)) and accuracy > 0.8

    # Another process calls only `setup`, which reads the cache.
    reader = BurstDataModule(*settings)
    reader.setup("fit")
    assert reader.config.cache.misses == []
    np.testing.assert_array_equal(reader.data.train.data, datamodule.data.train.data)


def test_configured_callbacks_and_logger_receive_metrics(project, overrides):
    run = run_training(
        project,
        *overrides,
        "trainer.max_epochs=9",
        f"+trainer.callbacks.stop={{_target_:{_CALLBACKS}.EarlyStopping,monitor:val_loss,"
        "min_delta:1000,patience:2}",
        f"+trainer.callbacks.save={{_target_:{_CALLBACKS}.ModelCheckpoint,monitor:val_loss,"
        "dirpath:saved}",
        "trainer.logger={_target_:pytorch_lightning.loggers.CSVLogger,save_dir:logs}",
    )
    losses = [epoch["val_loss"] for epoch in read_run_record(run)["history"]]
    rows = read_csv_rows(project / "logs/lightning_logs/version_0/metrics.csv")

    assert read_metrics(run)["train/epochs"] == 3
    assert [float(row["val_loss"]) for row in rows if row["val_loss"]] == pytest.approx(losses)
    (path,) = project.glob("saved/*.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["epoch"] == np.argmin(losses)


def test_unknown_monitor_is_named(project, overrides):
    callback = f"{{_target_:{_CALLBACKS}.EarlyStopping,monitor:val_los}}"
    with pytest.raises(ChirpmarkError, match="`val_los`"):
        run_training(project, *overrides, "trainer.max_epochs=2", f"trainer.callbacks=[{callback}]")


@pytest.mark.parametrize("interrupt_epoch", [2, "null"])
def test_resume_in_a_new_directory_keeps_best_epoch_and_patience(
    project, overrides, interrupt_epoch
):
    overrides = *overrides, "trainer.max_epochs=9", "model.fit.patience=2"
    corrupt = "+trainer.callbacks.corrupt={_target_:helpers.callbacks.CorruptHead,epoch:0}"
    interrupt = f"{{_target_:helpers.callbacks.Interrupt,epoch:{interrupt_epoch}}}"
    with pytest.raises(InterruptError):
        run_training(project, *overrides, corrupt, f"+trainer.callbacks.stop={interrupt}", name="a")
    best = torch.load(project / "a/best.ckpt", weights_only=True)

    run = run_training(project, *overrides, "resume=a", name="b")

    losses = [epoch["val_loss"] for epoch in read_run_record(run)["history"]]
    assert (len(losses), np.argmin(losses), best["epoch"]) == (3, 0, 0)
    saved = load_file(run / "model/arrays.safetensors")
    for name, expected in best["state_dict"].items():
        assert torch.equal(saved[name.replace(".", "/", 1)], expected)


def test_checkpoint_of_another_version_is_named(project, overrides):
    # Version 0.1.0 stored its best weights under this key.
    state = {"key": "0" * 32, "history": [{"val_loss": 1.0}], "best": {}, "stopped": False}
    torch.save({"chirpmark": state}, project / "last.ckpt")
    with pytest.raises(ChirpmarkError, match=r"last\.ckpt.*version"):
        run_training(project, *overrides, "resume=last.ckpt")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("limit_val_batches=0", [False] * 3), ("check_val_every_n_epoch=2", [False, True, False])],
)
def test_history_omits_skipped_validation(project, overrides, setting, expected):
    run = run_training(project, *overrides, "trainer.max_epochs=3", f"+trainer.{setting}")
    assert ["val_loss" in epoch for epoch in read_run_record(run)["history"]] == expected


@pytest.mark.parametrize("variables", [{}, {"SLURM_STEP_ID": "0"}], ids=["sbatch", "srun"])
def test_one_device_trains_in_an_allocation_of_several_tasks(
    project, overrides, monkeypatch, variables
):
    for name, value in ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"} | variables).items():
        monkeypatch.setenv(name, value)
    assert (
        read_metrics(run_training(project, *overrides, "trainer.max_epochs=1"))["train/epochs"] == 1
    )


def test_inconsistent_slurm_variables_are_explained(project, overrides, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with pytest.raises(ChirpmarkError, match="ntasks-per-node"):
        run_training(project, *overrides, "trainer.num_nodes=2", "trainer.strategy=ddp")
