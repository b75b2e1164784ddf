"""The preprocessing stages as scikit-learn transformers."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import build_component
from chirpmark.core.types import Batch, Radio
from chirpmark.core.validation import require_choice, require_int
from chirpmark.dsp.spectrogram import compute_gray_spectrogram, estimate_peak_magnitude


class ModeResidualTransformer(TransformerMixin, BaseEstimator):
    """Subtract each signal's strongest modes: real or complex (signal, sample) to the same shape.

    Parameters
    ----------
    method : {"vmd", "emd", "ewt", "svmd"}, default="vmd"
    n_modes : int, default=4
        Number of modes; for "svmd", their maximum.
    options : dict, optional
        Further settings of `preproc=<method>`, such as `{"alpha": 500}`.
    """

    def __init__(
        self, method: str = "vmd", n_modes: int = 4, options: Mapping[str, Any] | None = None
    ) -> None:
        self.method = method
        self.n_modes = n_modes
        self.options = options

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Return self. There is nothing to fit."""
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Return the residuals."""
        require_choice("method", self.method, "vmd", "emd", "ewt", "svmd")
        require_int("n_modes", self.n_modes, 1, limits.MAX_MODES)
        settings = {**(self.options or {}), "name": self.method, "nm": self.n_modes}
        return np.asarray(build_component("preproc", settings).decompose(X, self.n_modes))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


class SpectrogramTransformer(TransformerMixin, BaseEstimator):
    """Map real or complex (signal, sample) to uint8 images (signal, frequency, frame).

    Parameters
    ----------
    window_samples : int, default=256
        Length of the Gaussian window. Frames overlap by half.
    scale : {"absolute", "linear", "db"}, default="absolute"
        "absolute" has mid-gray at `reference_`. The others are relative to each image's peak.
    range_db : float, default=80
        Dynamic range of the "db" scale.
    flatten : bool, default=False
        Return (signal, pixel), as scikit-learn's classifiers require.

    Attributes
    ----------
    reference_ : float
        The median peak magnitude of the training signals' spectrograms.
    """

    def __init__(
        self,
        window_samples: int = 256,
        scale: str = "absolute",
        range_db: float = 80.0,
        flatten: bool = False,
    ) -> None:
        self.window_samples = window_samples
        self.scale = scale
        self.range_db = range_db
        self.flatten = flatten

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Estimate `reference_` from the signals `X`."""
        self.reference_ = estimate_peak_magnitude(np.asarray(X), self.window_samples)
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Return the spectrograms."""
        check_is_fitted(self)
        x, reference = np.asarray(X), self.reference_
        images = compute_gray_spectrogram(
            x, self.window_samples, scale=self.scale, range_db=self.range_db, reference=reference
        )
        return images.reshape(len(images), -1) if self.flatten else images


class TileSelectorTransformer(TransformerMixin, BaseEstimator):
    """Keep the most discriminative of the 32 tiles of uint8 images (image, row, column).

    Parameters
    ----------
    features : str, default="lbp"
        The registered tile selector: "lbp", "hog" or a plugin's.
    keep, max_splits, folds : int
        As for `TileSelector`. Folds are contiguous blocks of each class's images.
    flatten : bool, default=True
        Return (image, pixel), as scikit-learn's classifiers require, in place of mosaics.

    Attributes
    ----------
    tiles_ : ndarray of shape (keep,)
        Indices of the selected tiles, in row-major order on the 4 by 8 grid.
    tile_accuracy_ : ndarray of shape (32,)
        Each tile's cross-validated accuracy.
    """

    def __init__(
        self,
        features: str = "lbp",
        keep: int = 8,
        max_splits: int = 12,
        folds: int = 3,
        flatten: bool = True,
    ) -> None:
        self.features = features
        self.keep = keep
        self.max_splits = max_splits
        self.folds = folds
        self.flatten = flatten

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Score the tiles on images `X` and their labels `y`."""
        images, labels = np.asarray(X), np.asarray(y)
        if labels.shape != images.shape[:1]:
            raise ChirpmarkError(f"y must have shape {images.shape[:1]}; got {labels.shape}.")
        settings = {name: getattr(self, name) for name in ("keep", "max_splits", "folds")}
        stage = build_component("selector", {"name": self.features, **settings})
        stage.fit(Batch(images, Radio(), {"label": labels, "source": np.arange(len(labels))}))
        self.stage_, self.image_shape_ = stage, images.shape[1:]
        self.tiles_, self.tile_accuracy_ = stage.state["tiles"], stage.state["accuracy"]
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Return the selected tiles of images `X`."""
        check_is_fitted(self)
        images = np.asarray(X)
        if images.shape[1:] != self.image_shape_:
            raise ChirpmarkError(
                f"X has images of shape {images.shape[1:]}, but fit received {self.image_shape_}."
            )
        mosaics: Array = self.stage_.transform(Batch(images, Radio())).data
        return mosaics.reshape(len(mosaics), -1) if self.flatten else mosaics

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
