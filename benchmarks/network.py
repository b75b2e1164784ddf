"""The attention CNN against the same network on torch's own layers."""

from collections.abc import Callable, Iterator

import torch
from harness import Row, best_s
from torch.nn import functional

from chirpmark.models.attention_cnn import AttentionCNN

BATCH = 32
CLASSES = 10
AGAINST = "nn.Conv2d, channels_last"
IMAGES = [
    ("reduced", (128, 32), 4),
    ("reduced", (64, 64), 4),
    ("full", (256, 64), 2.5),
    ("full", (128, 128), 2.5),
]


def create_network(shape: tuple[int, int], conv: str) -> AttentionCNN:
    torch.manual_seed(0)
    model = AttentionCNN(input_shape=shape, n_classes=CLASSES, conv=conv)
    model.prepare(generate_images(BATCH, shape).numpy())
    # Torch's convolutions are fastest in this layout, on the weights as on the images.
    return model.to(memory_format=torch.channels_last) if conv == "direct" else model


def generate_images(count: int, shape: tuple[int, int]) -> torch.Tensor:
    return torch.randint(256, (count, *shape), dtype=torch.uint8)


def create_training_step(shape: tuple[int, int], conv: str) -> Callable[[], None]:
    model, x, labels = (
        create_network(shape, conv),
        generate_images(BATCH, shape),
        torch.arange(BATCH) % CLASSES,
    )
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=1e-4, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(x)[1], labels).backward()
        optimizer.step()

    return run_step


def create_inference_step(shape: tuple[int, int], conv: str) -> Callable[[], object]:
    model, x = create_network(shape, conv).eval(), generate_images(1, shape)
    return torch.inference_mode()(lambda: model(x))


def iter_rows() -> Iterator[Row]:
    for kind, shape, goal in IMAGES:
        ours_s, theirs_s = (
            best_s(create_training_step(shape, c), budget_s=2) for c in ("fast", "direct")
        )
        work = f"training step, {BATCH} {kind} images of {shape[0]}x{shape[1]}"
        yield Row(work, AGAINST, ours_s, theirs_s, goal)
    ours_s, theirs_s = (
        best_s(create_inference_step((128, 32), conv)) for conv in ("fast", "direct")
    )
    yield Row("network on one image of 128x32", AGAINST, ours_s, theirs_s)
