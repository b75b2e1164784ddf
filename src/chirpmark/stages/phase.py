"""The phase fingerprint stage."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from chirpmark.core.arrays import (
    Array,
    compute_chunk_size,
    group_rows_by_label,
    split_chunks,
    subsample_evenly,
)
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.threads import parallel_map
from chirpmark.core.timing import time_stage
from chirpmark.core.types import Batch
from chirpmark.dsp.phase import wraps
from chirpmark.dsp.phase.features import get_feature_extractor, get_working_radio
from chirpmark.dsp.phase.metric import compute_precisions, fit_metric
from chirpmark.dsp.phase.nuisances import compute_generic_step_responses
from chirpmark.extraction.channels import fit_channel_plan, remove_channel_offsets
from chirpmark.stages.align import correct_bursts, get_burst_symbols, require_fixed_symbols
from chirpmark.stages.base import Stage

_MAX_FIT_BURSTS = 2400
_MAX_FIT_SAMPLES = 1 << 25
_MIN_FIT_BURSTS_PER_DEVICE = 32
_MAX_FIT_DEVICES = 500
_MAX_TEMPLATE_SAMPLES = 1 << 21
_NOISE_FLOOR = 10 ** (-27.0 / 10) / 2  # The variance of I or Q at 27 dB SNR.
_MAX_NOISE = 1e6
_DELAY_HARMONICS = (1, 2)
_COVARIATE_COUNT = 2 * len(_DELAY_HARMONICS)


@register("preproc", "phase")
@dataclass
class PhaseFingerprint(Stage):
    """Embed each burst by its PLL step response, in units of its expected standard deviation.

    The output has 16 discriminant coordinates, then the CFO in Hz. Fitted on bursts with
    `symbols="auto"`, it uses only the response at each wrap, and then accepts any payload and
    spreading factor of that bandwidth.

    Parameters
    ----------
    cfo : bool, default=False
        Output the carrier frequency offset. If false, that coordinate is zero.
    precision : bool, default=False
        Append each coordinate's weight at the burst's noise level, for the phase gallery.
    """

    clock = "features"

    cfo: bool = False
    precision: bool = False

    def __post_init__(self) -> None:
        for name in "cfo", "precision":
            if not isinstance(value := getattr(self, name), bool):
                raise ChirpmarkError(f"preproc.{name} must be true or false; got {value!r}.")

    def fit(self, train: Batch) -> None:
        with time_stage(None):  # Exclude JIT compilation from the stage's time.
            correct_bursts(train[:1], get_working_radio(train.radio))
        fit_state = _fit_any_symbols if train.radio.is_auto else _fit_fixed_symbols
        self.state = fit_state(train, _select_fit_rows(train))
        if self.cfo:
            plan = fit_channel_plan(train.columns["cfo_hz"], train.columns["label"])
            self.state["channel_plan"] = plan

    def transform(self, batch: Batch) -> Batch:
        if "template" in self.state:
            require_fixed_symbols(batch.radio)
            features, noise = _extract_features(batch, self.state["template"].view(np.complex64))
        else:
            features, noise, _ = _extract_wrap_features(batch)
            reason = batch.columns["reason"]
            reason = np.where((reason == "") & np.isinf(noise), wraps.TOO_FEW_WRAPS, reason)
            kept = {
                k: v for k, v in batch.columns.items() if k not in ("symbols", "packet_features")
            }
            batch = Batch(batch.data, batch.radio, kept | {"reason": reason})
        cfo_hz = batch.columns["cfo_hz"]
        if "channel_plan" in self.state:
            cfo_hz = remove_channel_offsets(cfo_hz, self.state["channel_plan"])
        columns = [features @ self.state["axes"], self.cfo * cfo_hz]
        if self.precision:
            extra_noise = (noise - self.state["noise"]).clip(0, _MAX_NOISE)
            columns += [compute_precisions(self.state, extra_noise), np.full(len(batch), self.cfo)]
        return batch.with_data(np.column_stack(columns).astype(np.float32))


def _fit_fixed_symbols(train: Batch, groups: list[Array]) -> dict[str, Array]:
    radio, rows = get_working_radio(train.radio), np.concatenate(groups)
    extractor = get_feature_extractor(radio)
    template_count = int(np.clip(_MAX_TEMPLATE_SAMPLES // radio.burst_samples, 8, 256))
    template_rows = subsample_evenly(rows, template_count)
    (bursts,) = _map_rows(lambda batch: (correct_bursts(batch, radio),), train, template_rows)
    template = extractor.estimate_template(bursts)
    features, noise = _map_rows(partial(_extract_features, template=template), train, rows)

    basis_whitening = extractor.compute_whitening()
    whitening = block_diag(basis_whitening, np.eye(_COVARIATE_COUNT))
    state = fit_metric(
        _split_devices(features @ whitening, groups),
        _COVARIATE_COUNT,
        nuisances=extractor.compute_nuisances(template) @ basis_whitening,
        priors=extractor.compute_step_priors(template) @ basis_whitening,
        noise=extractor.rate * _NOISE_FLOOR,
    )
    state["axes"] = whitening @ state["axes"]
    return state | {"template": template.view(np.float32), "noise": np.array([np.median(noise)])}


def _fit_any_symbols(train: Batch, groups: list[Array]) -> dict[str, Array]:
    features, noise, windows = _map_rows(_extract_wrap_features, train, np.concatenate(groups))
    is_valid = np.isfinite(noise)
    masks = _split_devices(is_valid, groups)
    if not all(mask.any() for mask in masks):
        raise ChirpmarkError(
            f"Every training burst of a device {wraps.TOO_FEW_WRAPS} at SF{train.radio.sf}. "
            "Train on preambles, or list the symbols in dataset.radio.symbols."
        )
    rate = round(get_working_radio(train.radio).samples_per_chip)
    window = windows[is_valid].mean(axis=0)
    priors = 1j * compute_generic_step_responses(wraps.get_lags_chips(rate)) * window
    state = fit_metric(
        [rows[mask] for rows, mask in zip(_split_devices(features, groups), masks, strict=True)],
        _COVARIATE_COUNT,
        nuisances=wraps.compute_wrap_nuisances(window, train.radio.bandwidth_hz)[0],
        priors=wraps.project_changes(priors, window),
        noise=rate * _NOISE_FLOOR / train.radio.symbol_count,
    )
    return state | {"noise": np.array([np.median(noise[is_valid])])}


def measure_burst_wraps(batch: Batch) -> wraps.WrapResponse:
    """Return the wrap response of bursts that have the align stage's columns."""
    bursts = correct_bursts(batch, get_working_radio(batch.radio))
    return wraps.measure_wrap_response(bursts, get_burst_symbols(batch), batch.radio.sf)


def _extract_wrap_features(batch: Batch) -> tuple[Array, Array, Array]:
    """Return features with covariates, noise (infinite without enough wraps), and windows."""
    response = measure_burst_wraps(batch)
    features = np.hstack([response.features, _compute_aliasing_covariates(batch)])
    noise = np.where(response.wrap_count >= wraps.MIN_WRAPS, response.noise, np.inf)
    # A packet's features are at two samples per chip, so a model for one cannot use them.
    packets = batch.columns.get("packet_features")
    if packets is not None and packets.shape[1] - 1 == response.features.shape[1]:
        is_decoded = np.isfinite(packets[:, -1])
        features[is_decoded] = np.pad(packets[is_decoded, :-1], ((0, 0), (0, _COVARIATE_COUNT)))
        noise[is_decoded] = packets[is_decoded, -1]
    return features, noise, response.window


def _extract_features(batch: Batch, template: Array) -> tuple[Array, Array]:
    """Return the features of fixed symbols with covariates, and noise."""
    radio = get_working_radio(batch.radio)
    bursts = correct_bursts(batch, radio)
    features, noise = get_feature_extractor(radio).extract_features(bursts, template)
    return np.hstack([features, _compute_aliasing_covariates(batch)]), noise


def _compute_aliasing_covariates(batch: Batch) -> Array:
    """Below two samples per chip, aliasing adds an error that is periodic in the delay."""
    angles = 2 * np.pi * np.outer(batch.columns["delay_samples"], _DELAY_HARMONICS)
    return np.hstack([np.sin(angles), np.cos(angles) - 1]) * (batch.radio.samples_per_chip < 2)


def _map_rows(
    function: Callable[[Batch], tuple[Array, ...]], batch: Batch, rows: Array
) -> list[Array]:
    """Apply `function` to chunks of `rows` on threads, and concatenate each of its results."""
    chunks = split_chunks(rows, compute_chunk_size(8 * batch.radio.burst_samples))
    results = parallel_map(lambda chunk: function(batch[chunk]), chunks)
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def _split_devices(values: Array, groups: list[Array]) -> list[Array]:
    return np.split(values, np.cumsum([len(group) for group in groups[:-1]]))


def _select_fit_rows(train: Batch) -> list[Array]:
    """Return a bounded, evenly spaced subsample of each device's rows, in order of label."""
    rows = group_rows_by_label(train.columns["label"])
    labels = subsample_evenly(np.sort(list(rows)), _MAX_FIT_DEVICES)
    total = min(_MAX_FIT_BURSTS, _MAX_FIT_SAMPLES // train.radio.burst_samples)
    count = max(total // len(labels), _MIN_FIT_BURSTS_PER_DEVICE)
    return [subsample_evenly(rows[label], count) for label in labels]
