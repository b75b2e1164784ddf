"""Extracted preambles as a data set."""

import json
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.text import normalize_unicode
from chirpmark.core.types import Batch, Radio
from chirpmark.core.validation import require_number
from chirpmark.datasets.base import Dataset
from chirpmark.extraction.addresses import MIN_PACKETS, review_addresses
from chirpmark.extraction.cfo_clusters import CfoRange, find_label_clusters, format_clusters
from chirpmark.io.burst_file import ADDRESS_FLAG, BurstTable, get_row_radio, open_burst_file
from chirpmark.io.burst_readers import (
    format_row_source,
    format_setting_counts,
    iter_extracted_bursts,
)
from chirpmark.io.read_options import ExtractionSettings, ReadOptions

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class PreambleDataset(Dataset):
    """Base class of the data sets of extracted preambles.

    `offsets` is "all", or lists [label, low Hz, high Hz] for labels whose CFOs fall
    in separate clusters.
    """

    offsets: str | list[list[Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offsets == "all":
            return
        if not isinstance(self.offsets, list) or not all(
            isinstance(entry, list) and len(entry) == 3 for entry in self.offsets
        ):
            raise ChirpmarkError(
                "dataset.offsets must be all, or a list of [label, low Hz, high Hz], such as "
                f"[[door,-19000,-17000]]; got {self.offsets!r}."
            )
        for _, low_hz, high_hz in self.offsets:
            require_number("low Hz in dataset.offsets", low_hz, -1e9, 1e9)
            require_number("high Hz in dataset.offsets", high_hz, low_hz, 1e9)

    def get_cfo_range(self, label: str) -> CfoRange | None:
        if isinstance(self.offsets, str):
            return CfoRange()
        ranges = {normalize_unicode(str(name)): CfoRange(*ends) for name, *ends in self.offsets}
        return ranges.get(label)

    def is_selected(self, path: Path, label: str) -> bool:
        """False for a label that `devices` excludes. Errors in its recordings stop no run."""
        if not isinstance(self.devices, list) or "path" not in self.get_roles(path):
            return True
        return label in self.devices

    def iter_batches(
        self,
        path: Path,
        bursts: BurstTable,
        format_source: Callable[[int], str],
        interleaved: Collection[str] = (),
        **columns: Array,
    ) -> Iterator[Batch]:
        """Yield the selected bursts, after checking that each label is one transmitter.

        A named device that fails the check is an error, and a decoded address is left out.
        `interleaved` lists the addresses with two frame counter sequences. `columns` have a row
        for each of `bursts`, and are added to the batches.
        """
        is_match, is_address = self._match_radio(path, bursts), bursts.has_flag(ADDRESS_FLAG)
        devices = {}
        for label, rows in bursts.group_rows_by_label().items():
            if not len(rows := rows[is_match[rows]]):
                logger.warning(f"Skipped {label!r}: none of its bursts matches dataset.radio.")
                continue
            if cfo_range := self.get_cfo_range(label):
                rows = rows[cfo_range.contains(bursts.table["cfo_hz"][rows])]
            elif self.is_selected(path, label) and not is_address[rows].all():
                self._require_one_cluster(label, bursts[rows])
            if not len(rows):
                raise ChirpmarkError(f"No packet of {label!r} lies in its dataset.offsets range.")
            devices[label] = rows
        if addresses := {label: rows for label, rows in devices.items() if is_address[rows].all()}:
            rows = np.sort(np.concatenate(list(addresses.values())))
            trusted = list(filter(self.get_cfo_range, addresses))
            review = review_addresses(bursts[rows], interleaved, trusted)
            if self.get_roles(path) == ["test_path"]:  # One packet is enough for a test.
                review = replace(review, rare={})
            for message in review.format_messages("Left out", "dataset.offsets"):
                logger.warning(message)
            excluded = review.excluded
            if not (devices := {k: rows for k, rows in devices.items() if k not in excluded}):
                raise ChirpmarkError(
                    f"No address in {path} has at least {MIN_PACKETS} packets of one transmitter."
                )
        radio = self._get_common_radio(path, bursts, np.concatenate(list(devices.values())))
        for label, rows in devices.items():
            for chunk, batch in iter_extracted_bursts(bursts, rows, radio, format_source):
                chunk_columns = {name: column[chunk] for name, column in columns.items()}
                yield batch.with_columns(label=np.full(len(batch), label), **chunk_columns)

    def _match_radio(self, path: Path, bursts: BurstTable) -> Array:
        is_match = np.ones(len(bursts), bool)
        options = ReadOptions(sf=self.radio.get("sf"), bandwidth_hz=self.radio.get("bandwidth_hz"))
        if options.sf:
            is_match &= bursts.table["sf"] == options.sf
        if options.bandwidth_hz:
            # Files of the first release may contain a data sheet's rounded value.
            is_match &= np.isclose(bursts.table["bandwidth_hz"], options.bandwidth_hz, rtol=2e-3)
        if not is_match.any():
            counts = _format_settings(bursts.table)
            raise ChirpmarkError(f"No burst in {path} matches dataset.radio. It has {counts}.")
        return is_match

    def _get_common_radio(self, path: Path, bursts: BurstTable, rows: Array) -> Radio:
        table = bursts.table[rows]
        if np.ptp(table["sf"]) or np.ptp(table["bandwidth_hz"]):
            raise create_mixed_radio_error(path, _format_settings(table))
        n_stored = int(table["n_symbols"].min())
        radio = Radio(symbols=self.radio.get("symbols") or (0,) * n_stored)
        if (any(radio.symbols) and not radio.is_auto) or radio.symbol_count > n_stored:
            raise ChirpmarkError(
                f"{path} contains bursts of {n_stored} up-chirps, so dataset.radio.symbols must be "
                f"at most {n_stored} zeros; got {self.radio['symbols']}."
            )
        return replace(get_row_radio(table[0], radio.symbol_count), symbols=radio.symbols)

    def _require_one_cluster(self, label: str, bursts: BurstTable) -> None:
        if bursts.get_recording_field("offsets_chosen").all():
            return
        if clusters := find_label_clusters(bursts):
            cfo_range = clusters[0].cfo_range
            ranges = [*self.offsets, [label, cfo_range.low_hz, cfo_range.high_hz]]
            example = json.dumps(ranges, ensure_ascii=False, separators=(",", ":"))
            raise ChirpmarkError(
                f"{format_clusters(label, clusters)} Choose one, such as "
                f"'dataset.offsets={example}', or keep them all with dataset.offsets=all."
            )


@register("dataset", "bursts")
@dataclass(kw_only=True)
class BurstFile(PreambleDataset):
    """The file that `chirpmark extract` writes."""

    def has_address_labels(self) -> bool:
        for path in self.get_paths("path"):
            with open_burst_file(path) as bursts:
                if bursts.has_flag(ADDRESS_FLAG).any():
                    return True
        return False

    def get_extraction_settings(self) -> ExtractionSettings:
        centers_hz, channels_hz, keep = set[float](), set[float](), set[str]()
        for path in self.get_paths("path"):
            with open_burst_file(path) as bursts:
                centers_hz.update(np.nan_to_num(bursts.get_recording_field("center_hz")).tolist())
                channels = bursts.table["channel_hz"]
                channels_hz.update(channels[np.isfinite(channels)].tolist())
                keep.update(["inverted"] * bool(bursts.has_flag("inverted").any()))
        center_hz = centers_hz.pop() if len(centers_hz) == 1 else None
        return ExtractionSettings(center_hz or None, sorted(channels_hz), sorted(keep))

    def read(self, path: Path) -> Iterator[Batch]:
        format_source = partial(format_row_source, normalize_unicode(path.name))
        with open_burst_file(path) as bursts:
            yield from self.iter_batches(path, bursts, format_source)


def create_mixed_radio_error(path: Path, settings: str) -> ChirpmarkError:
    return ChirpmarkError(
        f"{path} contains bursts of several radio settings, and a model takes one: {settings}. "
        "Choose with dataset.radio.sf and dataset.radio.bandwidth_hz."
    )


def _format_settings(table: Array) -> str:
    return format_setting_counts(table[["sf", "bandwidth_hz"]].tolist())
