import copy
import socket

import numpy as np
import pytest
import torch
from safetensors.numpy import load, save
from torch import nn
from torch.nn import functional

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import build_component, get_registered_class
from chirpmark.models.interface import restore_model


def create_model(name, shape, **settings):
    torch.manual_seed(0)
    return build_component("model", {"name": name, **settings}, input_shape=shape, n_classes=3)


def generate_images(count, shape):
    return torch.randint(256, (count, *shape), dtype=torch.uint8)


def train_model(model, x, labels, steps):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        functional.cross_entropy(model(x)[1], labels).backward()
        optimizer.step()


@pytest.mark.parametrize("shape", [(10, 10), (11, 13), (37, 18), (128, 32)])
@pytest.mark.parametrize("batch", [1, 3])
def test_fast_network_matches_direct(shape, batch):
    fast, direct = (
        create_model("attention_cnn", shape),
        create_model("attention_cnn", shape, conv="direct"),
    )
    x, labels = generate_images(batch, shape), torch.arange(batch)
    fast.prepare(generate_images(8, shape).numpy())
    direct.load_state_dict(fast.state_dict())

    def compute_results(model):
        outputs = model(x)
        loss = functional.cross_entropy(outputs[1], labels)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return [*outputs, *gradients, *model.buffers(), *model.eval()(x)]

    for actual, expected in zip(
        compute_results(fast), compute_results(direct.double()), strict=True
    ):
        assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-6


def test_attention_runs_over_time_with_eight_heads():
    model = create_model("attention_cnn", (22, 26)).eval()
    x = torch.randn(2, 22, 26)
    features = model.second(model.first(x[..., None]))
    tokens = torch.stack([column.flatten(1) for column in features.unbind(2)], 1)
    query, key, value = model.query_key_value(tokens).split(64, 2)
    heads = [
        torch.softmax(q @ k.mT / 8**0.5, 2) @ v
        for q, k, v in zip(query.split(8, 2), key.split(8, 2), value.split(8, 2), strict=True)
    ]
    expected = tokens + model.output(torch.cat(heads, 2))
    assert tokens.shape == (2, 5, 4 * 32)
    torch.testing.assert_close(model.embed(x), expected.flatten(1))


def test_prepare_standardizes_training_images():
    model, x = create_model("attention_cnn", (10, 12)), generate_images(50, (10, 12))
    model.prepare(x.numpy())
    normalized = (x - model.mean_image) * model.scale
    assert normalized.mean(0).abs().max() < 1e-5
    assert normalized.square().mean() == pytest.approx(1, abs=1e-5)
    model.prepare(np.full((4, 10, 12), 7, np.uint8))
    assert model(x)[1].isfinite().all()


@pytest.mark.parametrize("noise_std", [2, 40])
def test_noise_pixels_are_attenuated_only_if_they_dominate(noise_std):
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    x = rng.normal(128, noise_std, (600, 10, 12))
    x[:, 0] = rng.normal(100, 2, (600, 12)) + 10 * labels[:, None]
    x = x.clip(0, 255).astype(np.uint8)
    model = create_model("attention_cnn", (10, 12), attenuate_noise=True)
    model.prepare(x)
    model.fit_arrays(x, labels)
    assert model.standardize(torch.from_numpy(x)).square().mean() == pytest.approx(1, abs=1e-4)
    ratio = model.scale[1:].max() / model.scale[0].min()
    assert ratio < 0.01 if noise_std == 40 else ratio == 1


def test_training_is_deterministic_and_learns():
    def train_and_check():
        model, labels = create_model("attention_cnn", (16, 12)), torch.arange(48) % 3
        x = torch.randn(48, 16, 12)
        x[torch.arange(48), 5 * labels] += 3
        train_model(model, x[:24], labels[:24], 40)
        assert torch.equal(model.eval()(x[24:])[1].argmax(1), labels[24:])
        return model.state_dict().values()

    assert all(map(torch.equal, train_and_check(), train_and_check(), strict=True))


def _run_ddp_rank(rank, directory, x, labels):
    torch.distributed.init_process_group(
        "gloo", (directory / "store").as_uri(), rank=rank, world_size=2
    )
    model = create_model("attention_cnn", (12, 10))
    wrapped = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # DDP rebuilds its buckets after the first pass
        model.zero_grad()
        functional.cross_entropy(wrapped(x[rank])[1], labels).backward()
    torch.save([weight.grad for weight in model.parameters()], directory / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_averages_gradients_of_two_processes(tmp_path, monkeypatch, request):
    model = create_model("attention_cnn", (12, 10))
    x, labels = torch.randn(2, 3, 12, 10), torch.arange(3)
    for half in x:
        (functional.cross_entropy(model(half)[1], labels) / 2).backward()
    monkeypatch.syspath_prepend(request.config.rootpath)  # the processes import this file
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    torch.multiprocessing.spawn(_run_ddp_rank, (tmp_path, x, labels), nprocs=2)
    for rank in range(2):
        gradients = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        torch.testing.assert_close(gradients, [weight.grad for weight in model.parameters()])


@pytest.mark.parametrize("name", ["attention_cnn", "shen_resnet", "cnn1d", "transformer"])
def test_saved_or_copied_model_gives_same_embeddings(name):
    model, x = create_model(name, (14, 11)), generate_images(3, (14, 11))
    model.prepare(x.numpy())
    for weight in model.parameters():
        weight.data.mul_(1.1)
    model(x)
    expected, rng_state = model.eval().embed(x), torch.get_rng_state()
    loaded = restore_model(model.settings, (14, 11), 3, load(save(model.get_arrays())))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert expected.dtype == torch.float32
    assert torch.equal(loaded.embed(x), expected)
    assert torch.equal(copy.deepcopy(model).embed(x), expected)


@pytest.mark.parametrize("shape", [(102, 62), (3, 3), (4, 9), (7, 6)])
def test_shen_resnet_embeddings_have_unit_norm(shape):
    embeddings, scores = create_model("shen_resnet", shape)(torch.randn(2, *shape))
    assert scores is None
    assert embeddings.shape == (2, 512)
    torch.testing.assert_close(embeddings.norm(dim=1), torch.ones(2))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("cnn1d", (2, 8192)), ("cnn1d", (1, 33)), ("transformer", (8, 12)), ("transformer", (8, 200))],
)
def test_baseline_network_learns_a_small_offset_from_a_common_waveform(name, shape):
    model, labels = create_model(name, shape), torch.arange(48) % 3
    x = 5 * torch.randn(shape) + 0.01 * (
        torch.randn(3, *shape)[labels] + 0.3 * torch.randn(48, *shape)
    )
    model.prepare(x[:24].numpy())
    train_model(model, x[:24], labels[:24], 20)
    assert torch.equal(model.eval()(x[24:])[1].argmax(1), labels[24:])


def test_complex_inputs_are_standardized_as_two_channels():
    x = np.random.default_rng(0).normal(3, 2, (200, 64)).view(complex)
    model = create_model("cnn1d", (2, 32))
    model.prepare(x)
    standardized = model.standardize(torch.tensor(np.stack([x.real, x.imag], 1)))
    assert standardized.mean(0).abs().max() < 1e-5
    assert standardized.square().mean() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "settings", "message"),
    [
        ("attention_cnn", (9, 64), {}, r"input_shape=\(9, 64\)"),
        ("attention_cnn", (8192,), {}, r"input_shape=\(8192,\)"),
        ("attention_cnn", (16, 16), {"conv": "fft"}, "model.conv"),
        ("cnn1d", (36,), {}, r"input_shape=\(36,\)"),
        ("transformer", (2, 8192), {}, r"input_shape=\(2, 8192\)"),
        ("transformer", (16, 16), {"dimension": 30}, "model.dimension"),
        ("shen_resnet", (2, 62), {}, r"input_shape=\(2, 62\)"),
        ("shen_resnet", (102, 62), {"dimension": 0}, "model.dimension"),
    ],
)
def test_invalid_settings_raise(name, shape, settings, message):
    with pytest.raises(ChirpmarkError, match=message):
        create_model(name, shape, **settings)


@pytest.mark.parametrize(("name", "key"), [("attention_cnn", "conv"), ("shen_resnet", "dimension")])
def test_check_accepts_subclass_settings(name, key):
    get_registered_class("model", name).check(custom=1)
    with pytest.raises(ChirpmarkError, match=f"model.{key}"):
        get_registered_class("model", name).check(custom=1, **{key: 0})
