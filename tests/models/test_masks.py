import sys

import pytest
import torch

from chirpmark.core.errors import ChirpmarkError
from chirpmark.models.masks import Masks


@pytest.mark.parametrize(("setting", "axis"), [("time", 1), ("frequency", 2)])
def test_each_image_gets_independent_mask(setting, axis):
    torch.manual_seed(0)
    images = torch.randint(2, (40, 20, 30), dtype=torch.uint8) * 200
    before = images.clone()
    masked = Masks(**{setting: 6})(images)
    changed = masked != before
    lines = changed.any(axis)
    assert torch.equal(images, before)
    assert masked.dtype == torch.uint8
    assert torch.equal(lines, changed.all(axis))
    assert lines.sum(1).max() == 5
    assert len(lines.unique(dim=0)) > 20
    mean_image = images.numpy().mean(axis=0).round()
    assert (masked.numpy() == mean_image)[changed].all()


def test_identical_images_are_unchanged():
    images = torch.arange(64.0).reshape(8, 8).expand(16, 8, 8)
    assert torch.equal(Masks(time=8, frequency=8)(images), images)


def test_evaluation_disables_masks():
    images = torch.randn(4, 8, 8)
    assert Masks(time=4, frequency=4).eval()(images) is images


def test_only_enabled_masks_require_torchaudio(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio.transforms", None)
    images = torch.randn(4, 8, 8)
    assert Masks()(images) is images
    with pytest.raises(ChirpmarkError, match="torchaudio"):
        Masks(time=4)


def test_non_image_input_raises():
    with pytest.raises(ChirpmarkError, match=r"input_shape=\(100,\)"):
        Masks(time=4)(torch.randn(4, 100))


@pytest.mark.parametrize("setting", ["time", "frequency"])
def test_mask_wider_than_image_raises(setting):
    with pytest.raises(ChirpmarkError, match=f"{setting}=9"):
        Masks(**{setting: 9})(torch.randn(4, 8, 8))
