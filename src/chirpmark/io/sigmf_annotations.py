"""SigMF metadata with one annotation for each packet, for inspectrum and IQEngine."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from chirpmark.core.atomic import atomic_path
from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.filenames import is_hdf5, is_pipe
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import Recording, open_recording, read_layout
from chirpmark.io.samples import require_format

META_SUFFIX, DATA_SUFFIX = ".sigmf-meta", ".sigmf-data"


class SigmfAnnotations:
    """The metadata of `recording`. Without a center frequency, frequencies are baseband offsets."""

    def __init__(self, recording: Recording, description: str) -> None:
        dtype = require_format(recording.sample_format).dtype
        byte_order = {"|": "", ">": "_be", "<": "_le"}[dtype.str[0]]
        self._global = {
            "core:datatype": f"c{dtype.kind}{8 * dtype.itemsize}{byte_order}",
            "core:sample_rate": recording.sample_rate_hz,
            "core:version": "1.2.0",
            "core:description": description,
        }
        self._recording = recording
        self._annotations: list[dict[str, Any]] = []

    def add_packet(
        self,
        *,
        start_sample: float,
        duration_s: float,
        offset_hz: float,
        bandwidth_hz: float,
        label: str,
        comment: str,
    ) -> None:
        """Annotate a packet whose carrier is `offset_hz` from the center frequency."""
        recording, start = self._recording, max(round(start_sample), 0)
        end = round(start_sample + duration_s * recording.sample_rate_hz)
        end = min(end, recording.n_samples or end)
        carrier_hz = (recording.find_capture((start + end) / 2).center_hz or 0.0) + offset_hz
        self._annotations.append(
            {
                "core:sample_start": start,
                "core:sample_count": end - start,
                "core:freq_lower_edge": round(carrier_hz - bandwidth_hz / 2, 1),
                "core:freq_upper_edge": round(carrier_hz + bandwidth_hz / 2, 1),
                "core:label": label,
                "core:comment": comment,
                "core:generator": "chirpmark",
            }
        )

    def save(self, path: Path) -> None:
        """Write the metadata file."""
        starts = sorted({0, *(capture.start_sample for capture in self._recording.captures)})
        document = {
            "global": self._global,
            "captures": [self._describe_capture(start) for start in starts],
            "annotations": sorted(self._annotations, key=lambda item: item["core:sample_start"]),
        }
        with atomic_path(path) as partial:
            partial.write_text(json.dumps(document, indent=2) + "\n")

    def _describe_capture(self, start_sample: int) -> dict[str, Any]:
        capture = self._recording.find_capture(start_sample)
        fields: dict[str, Any] = {"core:sample_start": start_sample}
        if capture.center_hz is not None:
            fields["core:frequency"] = capture.center_hz
        if capture.start_sample == start_sample and 0 <= capture.time_s < 1e11:
            time = datetime.fromtimestamp(capture.time_s, UTC)
            fields["core:datetime"] = time.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        return fields


def get_sigmf_paths(path: Path) -> tuple[Path, Path]:
    """Return the metadata and data paths for `path`, which may have a SigMF suffix or none."""
    name = path.stem if path.suffix.lower() in (META_SUFFIX, DATA_SUFFIX, ".sigmf") else path.name
    return path.parent / (name + META_SUFFIX), path.parent / (name + DATA_SUFFIX)


@contextmanager
def annotate_recording(
    path: Path, inputs: Sequence[str], options: ReadOptions, *, overwrite: bool = False
) -> Iterator[SigmfAnnotations]:
    """Yield the annotations of the one recording in `inputs`, and save them on exit.

    Viewers require a data file beside the metadata. It is a symbolic link to a file of raw samples,
    and a cf32 copy of any other. A pipe's samples are not saved.
    """
    if len(inputs) != 1 or Path(inputs[0]).is_dir() or is_hdf5(Path(inputs[0])):
        raise ChirpmarkError(f"SigMF output requires exactly one recording; got {list(inputs)}.")
    meta_path, data_path = get_sigmf_paths(path)
    recording, layout = open_recording(inputs[0], options), read_layout(inputs[0], options)
    is_live = is_pipe(inputs[0])
    # The data path may be a link to the input from an earlier run, so only its parent is resolved.
    sources = Path(inputs[0]), layout.path, layout.path.resolve()
    outputs = {meta_path.parent.resolve() / output.name for output in (meta_path, data_path)}
    if outputs & {source.parent.resolve() / source.name for source in sources}:
        raise ChirpmarkError(f"The SigMF output {path} would replace the input. Use another name.")
    for output in (meta_path,) if is_live else (meta_path, data_path):
        if output.exists() and not overwrite:
            raise ChirpmarkError(f"{output} exists. Use another name, or set `force`.")

    is_raw = is_live or (
        layout.spans == ((0, layout.path.stat().st_size),) and not layout.decode_container
    )
    stored = recording if is_raw else replace(recording, sample_format="cf32")
    annotations = SigmfAnnotations(stored, "LoRa packets")
    if not is_live:
        with atomic_path(data_path, durable=False) as partial:
            if is_raw:
                partial.symlink_to(
                    layout.path.resolve().relative_to(partial.parent.resolve(), walk_up=True)
                )
            else:
                with partial.open("wb") as file:
                    for chunk in recording.iter_chunks():
                        chunk.tofile(file)
    try:
        yield annotations
    finally:
        annotations.save(meta_path)
