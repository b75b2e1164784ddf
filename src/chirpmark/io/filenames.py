"""Metadata in file names, and the discovery of sample files in directories."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from math import nan
from pathlib import Path

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import get_natural_sort_key, normalize_unicode
from chirpmark.io import sigmf_file
from chirpmark.io.pipe import is_pipe as is_pipe
from chirpmark.io.samples import SampleFormat, find_format

logger = logging.getLogger(__name__)

_HDF5_SUFFIXES = {".h5", ".hdf5"}
SIGMF_SUFFIXES = {".sigmf", ".sigmf-meta", ".sigmf-data"}
WAV_SUFFIXES = {".wav", ".rf64"}
ARCHIVE_SUFFIXES = {".zip", ".gz", ".tgz", ".xz", ".bz2", ".zst", ".7z", ".tar", ".npz"}
_HEADER_SUFFIXES = {*_HDF5_SUFFIXES, *SIGMF_SUFFIXES, *WAV_SUFFIXES, ".npy", ".mat", ".sdriq"}
CONTAINER_SUFFIXES = _HEADER_SUFFIXES | ARCHIVE_SUFFIXES
_DATA_SUFFIXES = {*_HEADER_SUFFIXES, *sigmf_file.DATA_SUFFIXES}
_IGNORED_NAME = re.compile(
    r".*\.(txt|md|rst|rtf|pdf|docx?|odt|xlsx?|ods|csv|tsv|log|json|jsonl|ya?ml|xml|html?|ini|db"
    r"|png|jpe?g|svg|py|sh|m|grc|ipynb|lock|bak)|readme|licen[sc]e|notes?|icon\r|.*~",
    re.IGNORECASE | re.DOTALL,
)

_GQRX = re.compile(r"gqrx_\d{8}_\d{6}_(\d{1,12})_(\d{1,12})_fc", re.IGNORECASE)
# Both numbers are required: a lone "125k" is as often the bandwidth as the sample rate.
_RTL_433 = re.compile(r"_(\d{1,5}(?:\.\d+)?)M_(\d{1,6}(?:\.\d+)?)k\b.*\.c[usf]\d+$", re.IGNORECASE)
# SDR++ is absent: its names are in the local time of an unknown zone.
_UTC_TIME = re.compile(r"_(\d{8})_(\d{6})(?:Z|_\d+_\d+_fc)")
_WAV_CENTER = re.compile(r"_(\d{1,12})(k?)Hz[_.]", re.IGNORECASE)


@dataclass(frozen=True)
class InputFile:
    """A file to read.

    Attributes
    ----------
    path : str
        As the user typed it.
    name : str
        Its path relative to the directory that the user specified, or else its base name.
    label : str
        The default device label: the top directory in `name`, or else the stem of the argument.
    label_directory : Path
        The directory that contains the file or directory from which `label` is taken.
    """

    path: str
    name: str
    label: str
    label_directory: Path = Path()


def list_inputs(paths: Sequence[str], *, any_extension: bool = False) -> list[InputFile]:
    """List each file that `paths` specify or contain, once."""
    inputs: dict[str, InputFile] = {}
    for text in map(str, paths):
        root = Path(text)
        if text != "-":
            require_path(root)
        if text == "-" or not root.is_dir():
            names, root_label = {text: root.name}, "stdin" if text == "-" else root.stem
        else:
            names, root_label = list_sample_files(root, any_extension), root.resolve().name
        if not names:
            raise ChirpmarkError(f"{text} contains no recordings or bursts. Check the path.")
        root_source = (normalize_unicode(root_label), root.absolute().parent)
        for path, name in names.items():
            top, separator, _ = (name := normalize_unicode(name)).partition("/")
            label, directory = (top, root) if separator else root_source
            inputs.setdefault(os.path.normpath(path), InputFile(path, name, label, directory))
    # A shell glob matches both files of a SigMF recording.
    described = _find_described_files(inputs)
    return [
        f for f in inputs.values() if not described or os.path.realpath(f.path) not in described
    ]


def _find_described_files(paths: Iterable[str]) -> set[str]:
    """Return the real paths of the data files of the SigMF metadata files among `paths`."""
    metadata = (Path(path) for path in paths if path.lower().endswith(".sigmf-meta"))
    return {os.path.realpath(data) for data in map(sigmf_file.find_data_file, metadata) if data}


def parse_file_name(name: str) -> tuple[SampleFormat | None, float | None, float | None]:
    """Return the sample format, sample rate and center frequency in a file's name, or None."""
    suffix = name[name.rfind(".") :].lower() if "." in name else ""
    format = find_format(suffix[1:])
    if match := _GQRX.search(name):
        return format or find_format("cf32"), float(match[2]), float(match[1])
    if match := _RTL_433.search(name):
        return format, float(f"{match[2]}e3"), float(f"{match[1]}e6")
    if suffix in WAV_SUFFIXES and (match := _WAV_CENTER.search(name)):
        return None, None, float(match[1]) * (1e3 if match[2] else 1)
    return format, None, None


def parse_start_time_s(name: str) -> float:
    """Return the Unix time in the name of a gqrx, SDR#, HDSDR or HackRF recording, or NaN."""
    if match := _UTC_TIME.search(name):
        with suppress(ValueError):
            return datetime.fromisoformat(f"{match[1]}T{match[2]}Z").timestamp()
    return nan


def is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in _HDF5_SUFFIXES


def format_source_name(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def require_path(path: Path) -> None:
    if not path.exists():
        raise ChirpmarkError(f"{path} does not exist. Check the path.")


def list_directory(directory: Path) -> list[os.DirEntry[str]]:
    """List a directory in natural sort order, without hidden entries."""
    with os.scandir(directory) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: get_natural_sort_key(normalize_unicode(entry.name)))


def is_sample_file(name: str, any_extension: bool = False) -> bool:
    """Whether a file of this name is read. `any_extension` skips only documents and the like."""
    suffix = name[name.rfind(".") :].lower() if "." in name else ""
    if suffix in _DATA_SUFFIXES or find_format(suffix[1:]):
        return True
    return any_extension and not _IGNORED_NAME.fullmatch(name)


def list_sample_files(
    directory: Path,
    any_extension: bool = False,
    *,
    quiet: bool = False,
    _ancestors: tuple[Path, ...] = (),
) -> dict[str, str]:
    """Map the path of each recording or burst under `directory` to its relative POSIX path.

    They are in natural sort order. Of a SigMF recording, only the metadata file is listed.
    """
    if (resolved := directory.resolve()) in _ancestors:  # A symbolic link cycle.
        return {}
    entries, files = list_directory(directory), dict[str, str]()
    described = _find_described_files(entry.path for entry in entries)
    for entry in entries:
        if entry.is_dir():
            subtree = list_sample_files(
                Path(entry), any_extension, quiet=quiet, _ancestors=(*_ancestors, resolved)
            )
            files |= {path: f"{entry.name}/{name}" for path, name in subtree.items()}
        elif described and os.path.realpath(entry.path) in described:
            continue
        elif is_sample_file(entry.name, any_extension):
            files[entry.path.removeprefix(f".{os.sep}")] = entry.name
        elif not quiet and not _IGNORED_NAME.fullmatch(entry.name):
            logger.warning(f"Skipped {entry.path!r}: unknown extension, and `format` is not set.")
    return files
