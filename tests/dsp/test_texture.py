import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import local_binary_pattern
from skimage.measure import shannon_entropy

from chirpmark import ChirpmarkError, tile_features
from chirpmark.dsp.texture import split_tiles


def compute_reference_features(image):
    """Return scikit-image's features, and each tile's fraction of pixels with a tied diagonal."""
    rows, columns = image.shape[0] // 4, image.shape[1] // 8
    features, ties = [], []
    for tile_index in range(32):
        tile = image[tile_index // 8 * rows :, tile_index % 8 * columns :][:rows, :columns]
        codes = local_binary_pattern(tile, 8, 1, "nri_uniform")[1:-1, 1:-1].astype(int)
        histogram = np.bincount(codes.ravel(), minlength=59) / codes.size
        features.append([*histogram, shannon_entropy(tile)])
        gray, shifts = tile.astype(int), (slice(None, -2), slice(2, None))
        center = gray[1:-1, 1:-1]
        tied = [
            (gray[r, c] == center) & (gray[r, 1:-1] + gray[1:-1, c] == 2 * center)
            for r in shifts
            for c in shifts
        ]
        ties.append(np.any(tied, axis=0).mean())
    return np.array(features), np.array(ties)


@given(st.integers(12, 130), st.integers(24, 90), st.sampled_from([2, 16, 256]), st.integers(0, 99))
def test_features_match_scikit_image_except_at_ties(rows, columns, levels, seed):
    image = np.random.default_rng(seed).integers(256 - levels, 256, (rows, columns), np.uint8)
    expected, tied_fraction = compute_reference_features(image)
    actual = tile_features(image[None])[0]
    changed_fraction = np.abs(actual - expected)[:, :59].sum(axis=1) / 2
    assert np.all(changed_fraction <= tied_fraction + 1e-6)
    np.testing.assert_allclose(actual[:, 59], expected[:, 59], atol=1e-5)


def test_diagonal_comparison_is_exact_at_every_threshold():
    sides = np.repeat(np.arange(-510, 511), 2)
    corner = np.ceil(-(np.sqrt(2) - 1) * sides).astype(int) - np.tile([0, 1], len(sides) // 2)
    east, north = sides // 2, sides - sides // 2
    ring = np.array([east, north, corner, 0 * sides])
    usable = np.ptp(ring, axis=0) <= 255
    east, north, corner, center = (ring - ring.min(axis=0))[:, usable]
    patches = np.zeros((len(east), 3, 3), np.uint8) + center[:, None, None].astype(np.uint8)
    patches[:, 1, 2], patches[:, 0, 1], patches[:, 0, 2] = east, north, corner
    actual = tile_features(np.tile(patches, (1, 4, 8)))[:, 0, :59].argmax(axis=1)
    # scikit-image rounds its weights to five decimals, so use the definition.
    excess = patches.astype(float) - center[:, None, None]
    steps = [(1, 2), (0, 2), (0, 1), (0, 0), (1, 0), (2, 0), (2, 1), (2, 2)]
    codes = []
    for patch in excess:
        binarized = np.ones((3, 3), np.uint8) * 100
        for r, c in steps:
            sample = patch[r, c] + (np.sqrt(2) - 1) * (patch[r, 1] + patch[1, c]) * (r != 1 != c)
            binarized[r, c] += (90 if r != 1 != c else 1) if sample >= 0 else 0
            binarized[r, c] -= (90 if r != 1 != c else 1) if sample < 0 else 0
        codes.append(local_binary_pattern(binarized, 8, 1, "nri_uniform")[1, 1])
    np.testing.assert_array_equal(actual, codes)


def test_constant_image_has_one_pattern_and_zero_entropy():
    actual = tile_features(np.full((1, 1200, 2400), 7, np.uint8))
    np.testing.assert_array_equal(actual[0], [np.eye(60)[57]] * 32)


@given(st.permutations(range(6)))
def test_result_is_independent_of_batch(order):
    images = np.random.default_rng(0).integers(0, 256, (6, 66, 41), np.uint8).swapaxes(1, 2)
    individual = np.concatenate([tile_features(image[None]) for image in images])
    np.testing.assert_array_equal(tile_features(images[order]), individual[order])
    assert tile_features(images[:0]).shape == (0, 32, 60)


def test_tiles_are_in_row_major_order():
    image = np.kron(np.arange(32).reshape(4, 8), np.ones((5, 3), int))
    assert split_tiles(image[None]).reshape(32, -1).tolist() == [[n] * 15 for n in range(32)]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((1, 32, 32)), "uint8"),
        (np.zeros((32, 32), np.uint8), "batch, rows, columns"),
        (np.zeros((1, 11, 32), np.uint8), r"\(12, 24\)"),
        (np.zeros((1, 2, 32), np.uint8), r"\(2, 32\)"),
    ],
)
def test_invalid_images_raise(images, message):
    with pytest.raises(ChirpmarkError, match=message):
        tile_features(images)
