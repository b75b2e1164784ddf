import json
import os
import struct
import tarfile
import threading
import tracemalloc
import zlib

import h5py
import numpy as np
import pytest
import scipy.io
import sigmf
import soundfile
from helpers.files import generate_noise
from helpers.packets import encode_samples, quantize_samples
from hypothesis import given
from hypothesis import strategies as st
from sigmf.convert.wav import wav_to_sigmf

from chirpmark import ChirpmarkError
from chirpmark.cli.options import parse_hz
from chirpmark.core import limits
from chirpmark.core.text import get_natural_sort_key
from chirpmark.io.filenames import list_inputs, parse_file_name, parse_start_time_s
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import open_recording

SAMPLES = generate_noise(1000)
PAIRS = SAMPLES.view(np.float32).reshape(-1, 2)
META = {
    "global": {"core:datatype": "cf32_le", "core:sample_rate": 1e6, "core:version": "1.2.0"},
    "captures": [{"core:sample_start": 0, "core:frequency": 868.1e6}],
    "annotations": [],
}


def read_recording(path, **options):
    recording = open_recording(path, ReadOptions(**options))
    samples = np.concatenate([np.empty(0, np.complex64), *recording.iter_chunks()])
    assert samples.dtype == np.complex64
    assert recording.n_samples in (len(samples), None)
    return recording, samples


def write_sigmf(directory, meta=META, data=None, suffix=".sigmf-data"):
    (directory / f"a{suffix}").write_bytes(SAMPLES.tobytes() if data is None else data)
    (directory / "a.sigmf-meta").write_text(json.dumps(meta))
    return directory / "a.sigmf-meta"


def override_global(**fields):
    return META | {"global": META["global"] | {f"core:{k}": v for k, v in fields.items()}}


@pytest.mark.parametrize(
    ("suffix", "format"),
    [
        *((suffix, "cf32") for suffix in ("cfile", "cf32", "fc32", "CFILE")),
        *(("cu8", "cu8"), ("cs8", "cs8"), ("cs16", "cs16"), ("sc16", "cs16")),
    ],
)
def test_extension_determines_format(tmp_path, suffix, format):
    path = tmp_path / f"a, b=é.{suffix}"
    encode_samples(SAMPLES, format).tofile(path)
    _, samples = read_recording(path, sample_rate_hz=1e6)
    np.testing.assert_allclose(samples, quantize_samples(SAMPLES, format), atol=1e-6)


@pytest.mark.parametrize("name", ["a.iq", "a.bin", "a.dat", "a.raw", "a"])
def test_ambiguous_extension_requires_format(tmp_path, name):
    SAMPLES.tofile(tmp_path / name)
    with pytest.raises(ChirpmarkError, match="`format`"):
        read_recording(tmp_path / name, sample_rate_hz=1e6)
    with pytest.raises(ChirpmarkError, match="sample_rate_hz"):
        read_recording(tmp_path / name, format="cf32")
    assert np.array_equal(
        read_recording(tmp_path / name, format="cf32", sample_rate_hz=1e6)[1], SAMPLES
    )


@pytest.mark.parametrize(
    ("name", "format", "rate_hz", "center_hz"),
    [
        ("gqrx_20240131_235959_868100000_1800000_fc.raw", "cf32", 1.8e6, 868.1e6),
        ("g004_904.1M_1000k.cu8", "cu8", 1e6, 904.1e6),
        ("g001_433.92M_250k.cs16", "cs16", 250e3, 433.92e6),
        ("g001_868M_1024k (1).cu8", "cu8", 1.024e6, 868e6),
        ("baseband_868100000Hz_12-00-01_31-01-2024.wav", None, None, 868.1e6),
        ("SDRSharp_20240131_120001Z_868100000Hz_IQ.wav", None, None, 868.1e6),
        ("HackRF_20240131_120001Z_868100kHz_IQ.wav", None, None, 868.1e6),
        ("door_sf7_125k.cu8", "cu8", None, None),
    ],
)
def test_file_name_metadata(name, format, rate_hz, center_hz):
    actual, *numbers = parse_file_name(name)
    assert [actual and actual.name, *numbers] == [format, rate_hz, center_hz]


@pytest.mark.parametrize("container", ["WAV", "RF64", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_32", "FLOAT"])
def test_wav_matches_libsndfile(tmp_path, container, subtype):
    path = tmp_path / "baseband_868100000Hz_1.wav"
    soundfile.write(path, PAIRS, 2_400_000, subtype, format=container)
    recording, samples = read_recording(path)
    assert (recording.sample_rate_hz, recording.center_hz, recording.warnings) == (
        2.4e6,
        868.1e6,
        (),
    )
    # Eight-bit samples are centered on 127.5, as an RTL-SDR's are, and libsndfile's on 128.
    expected = soundfile.read(path)[0] @ [1, 1j]
    np.testing.assert_allclose(samples, expected, atol=0.012 if subtype == "PCM_U8" else 1e-7)


@pytest.mark.parametrize("declared", [0, 400, 0xFFFFFFFF, 1 << 30])
@pytest.mark.parametrize("extra", [b"", b"\x01\x02\x03"])
def test_unfinalized_wav_yields_all_complete_samples(tmp_path, declared, extra):
    soundfile.write(path := tmp_path / "a.wav", PAIRS, 1_000_000, "PCM_16")
    _, expected = read_recording(path)
    raw = bytearray(path.read_bytes() + extra)
    raw[4:8], raw[40:44] = bytes(4), struct.pack("<I", declared)
    path.write_bytes(raw)
    recording, samples = read_recording(path)
    assert np.array_equal(samples, expected)
    assert f"{declared:,}" in recording.warnings[0]


def test_wav_with_wrapped_length_and_trailing_chunk(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", PAIRS, 1_000_000, "PCM_16")
    with path.open("r+b") as file:
        file.seek(44 + 4000 + (1 << 32))  # A sparse file uses no disk space.
        file.write(b"LIST" + struct.pack("<I", 4) + b"INFO")
    assert open_recording(path, ReadOptions()).n_samples == 1000 + (1 << 30)


def test_mono_wav_is_rejected(tmp_path):
    soundfile.write(tmp_path / "a.wav", PAIRS[:, 0], 48_000)
    with pytest.raises(ChirpmarkError, match=r"a\.wav"):
        read_recording(tmp_path / "a.wav")


def test_truncated_last_sample_is_ignored(tmp_path):
    (path := tmp_path / "a.cfile").write_bytes(SAMPLES.tobytes()[:-4])
    recording, samples = read_recording(path, sample_rate_hz=1e6)
    assert np.array_equal(samples, SAMPLES[:-1])
    assert len(recording.warnings) == 1


@pytest.mark.parametrize("name", ["a.sigmf-meta", "a.sigmf-data", "b.sigmf"])
@pytest.mark.parametrize(
    ("datatype", "stored"),
    [
        ("cf32_le", PAIRS),
        ("cf64_be", PAIRS.astype(">f8")),
        ("ci16_le", encode_samples(SAMPLES, "cs16")),
        ("ci16_be", encode_samples(SAMPLES, "cs16").astype(">i2")),
        ("ci8", encode_samples(SAMPLES, "cs8")),
        ("cu8", encode_samples(SAMPLES, "cu8")),
    ],
)
def test_sigmf_matches_reference_writer(tmp_path, name, datatype, stored):
    stored.tofile(tmp_path / "a.sigmf-data")
    info = {"core:datatype": datatype, "core:sample_rate": 2_048_000}
    meta = sigmf.SigMFFile(data_file=tmp_path / "a.sigmf-data", global_info=info)
    meta.add_capture(0, {"core:frequency": 915e6})
    meta.tofile(tmp_path / "a.sigmf-meta")
    meta.archive(str(tmp_path / "b.sigmf"))
    recording, samples = read_recording(tmp_path / name)
    assert (recording.sample_rate_hz, recording.center_hz, recording.warnings) == (
        2.048e6,
        915e6,
        (),
    )
    np.testing.assert_allclose(samples, SAMPLES, atol=1.5 / 2 ** min(20, 8 * stored.itemsize - 1))


def test_sigmf_header_and_trailing_bytes_are_skipped(tmp_path):
    meta = override_global(dataset="other.xyz", trailing_bytes=7)
    meta["captures"] = [{"core:sample_start": n, "core:header_bytes": 4} for n in (0, 500)]
    data = b"head" + SAMPLES[:500].tobytes() + b"head" + SAMPLES[500:].tobytes() + b"trailer"
    (tmp_path / "other.xyz").write_bytes(data)
    assert np.array_equal(read_recording(write_sigmf(tmp_path, meta, b""))[1], SAMPLES)


def test_sigmf_dataset_outside_directory_is_rejected(tmp_path):
    (tmp_path / "inner").mkdir()
    SAMPLES.tofile(tmp_path / "x")
    with pytest.raises(ChirpmarkError, match="core:dataset"):
        read_recording(write_sigmf(tmp_path / "inner", override_global(dataset="../x")))


def test_sigmf_metadata_describes_one_file_only(tmp_path):
    write_sigmf(tmp_path)
    (tmp_path / "a.dat").write_bytes(b"what it was converted from")
    with pytest.raises(ChirpmarkError, match="`format`"):
        read_recording(tmp_path / "a.dat")


def test_nonconforming_sigmf_metadata(tmp_path):
    meta = {"global": {"core:datatype": "cf32", "core:sample_rate": "1000000"}, "captures": {}}
    write_sigmf(tmp_path, {"_metadata": meta}, suffix=".dat")
    recording, samples = read_recording(tmp_path / "a.dat")
    assert recording.sample_rate_hz == 1e6
    assert np.array_equal(samples, SAMPLES)


@pytest.mark.parametrize(
    "text",
    [
        "{'global': 1,}",
        "[" * 100_000,
        json.dumps(override_global(datatype="rf32_le")),
        json.dumps(override_global(sample_rate="1 MHz")),
        json.dumps(META) + " " * limits.MAX_METADATA_BYTES,
    ],
    ids=["syntax", "deep", "real", "unit", "too long"],
)
def test_options_replace_invalid_metadata(tmp_path, text):
    write_sigmf(tmp_path, suffix=".dat").write_text(text)
    with pytest.raises(ChirpmarkError, match=r"SigMF.*`format`"):
        read_recording(tmp_path / "a.dat")
    assert np.array_equal(
        read_recording(tmp_path / "a.dat", format="cf32", sample_rate_hz=1e6)[1], SAMPLES
    )


def test_options_override_metadata_with_warning(tmp_path):
    recording, samples = read_recording(
        write_sigmf(tmp_path), format="cs16", sample_rate_hz=2e6, center_hz=9e8
    )
    assert (recording.sample_rate_hz, recording.center_hz, len(samples)) == (2e6, 9e8, 2000)
    for warning, expected in zip(
        recording.warnings, ["cf32", "1000000 Hz", "868100000 Hz"], strict=True
    ):
        assert expected in warning


def test_sigmf_pair_is_one_input(tmp_path):
    meta = write_sigmf(tmp_path)
    assert len(list_inputs([str(tmp_path / "a.sigmf-data"), str(meta)])) == 1
    assert [file.name for file in list_inputs([str(tmp_path)])] == ["a.sigmf-meta"]


@pytest.mark.parametrize("name", ["rec.cs16", "a.cs16", "rec.wav"])
def test_sigmf_dataset_is_listed_once(tmp_path, name):
    meta = write_sigmf(tmp_path, override_global(dataset=name), suffix=".tmp")
    (tmp_path / "a.tmp").rename(tmp_path / name)
    for paths in [tmp_path], [tmp_path / name, meta], [meta, tmp_path / name]:
        assert [file.name for file in list_inputs(paths)] == ["a.sigmf-meta"]


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16"])
@pytest.mark.parametrize("mode", [{}, {"create_ncd": True}, {"create_archive": True}])
def test_wav_converted_by_sigmf(tmp_path, subtype, mode):
    soundfile.write(tmp_path / "a.wav", PAIRS, 1_000_000, subtype)
    wav_to_sigmf(tmp_path / "a.wav", tmp_path / "b", **mode)
    recording, actual = read_recording(max(tmp_path.glob("b.*")))
    assert recording.sample_rate_hz == 1e6
    assert np.array_equal(actual, read_recording(tmp_path / "a.wav")[1])


NOON_S = 1_706_702_400  # 2024-01-31T12:00:00Z
BINARY_AUXI = struct.pack("<8H16xI", 2024, 1, 3, 31, 12, 0, 0, 0, 868_100_000).ljust(164, b"\0")
XML_AUXI = f'<?xml version="1.0"?><A RadioCenterFreq="868100000" UTCSeconds="{NOON_S}"/>'


@pytest.mark.parametrize("auxi", [BINARY_AUXI, XML_AUXI.encode("utf-16")], ids=["binary", "xml"])
@pytest.mark.parametrize("offset", [36, 4044], ids=["before", "after"])
def test_wav_auxi_chunk(tmp_path, auxi, offset):
    soundfile.write(path := tmp_path / "a.wav", PAIRS, 1_000_000, "PCM_16")
    raw = path.read_bytes()
    path.write_bytes(raw[:offset] + b"auxi" + struct.pack("<I", len(auxi)) + auxi + raw[offset:])
    recording, actual = read_recording(path)
    assert (recording.center_hz, recording.find_capture(0).time_s) == (868.1e6, NOON_S)
    np.testing.assert_allclose(actual, SAMPLES, atol=1e-4)


def write_sdriq(path, bits, components, timestamp=NOON_S):
    header = struct.pack("<IQQII", 1_000_000, 868_100_000, timestamp, bits, 0)
    path.write_bytes(header + struct.pack("<I", zlib.crc32(header)) + components.tobytes())


@pytest.mark.parametrize(
    ("bits", "dtype", "timestamp"), [(16, "<i2", NOON_S), (24, "<i4", 1000 * NOON_S)]
)
def test_sdriq(tmp_path, bits, dtype, timestamp):
    write_sdriq(
        tmp_path / "a.sdriq", bits, np.rint(PAIRS * 2 ** (bits - 1)).astype(dtype), timestamp
    )
    recording, actual = read_recording(tmp_path / "a.sdriq")
    assert (recording.sample_rate_hz, recording.center_hz) == (1e6, 868.1e6)
    assert recording.find_capture(0).time_s == NOON_S
    assert recording.clip_level == 1 - 2 ** (1 - bits)
    np.testing.assert_allclose(actual, SAMPLES, atol=2 ** (1 - bits))


@pytest.mark.parametrize(
    "options", [{"do_compression": True}, {"oned_as": "column"}, {"format": "4"}]
)
def test_matlab_vector(tmp_path, options):
    variables = {"t": np.arange(1000.0), "iq": SAMPLES.astype(complex), "Fs": 2e6, "Fc": 868e6}
    scipy.io.savemat(tmp_path / "a.mat", variables, **options)
    recording, actual = read_recording(tmp_path / "a.mat")
    assert (recording.sample_rate_hz, recording.center_hz) == (2e6, 868e6)
    assert np.array_equal(actual, SAMPLES)


def test_matlab_version_7_3(tmp_path):
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["iq"] = np.rec.fromarrays(PAIRS.T.astype(float), names="real,imag")[None]
        file["sample_rate"] = [[2e6]]
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    recording, actual = read_recording(path)
    assert recording.sample_rate_hz == 2e6
    assert np.array_equal(actual, SAMPLES)


@pytest.mark.parametrize(
    "variables", [{"x": PAIRS}, {"x": SAMPLES, "y": SAMPLES}, {"x": SAMPLES.reshape(10, -1)}, None]
)
def test_ambiguous_or_corrupt_matlab_file_is_rejected(tmp_path, variables):
    scipy.io.savemat(path := tmp_path / "a.mat", variables or {"x": SAMPLES})
    if not variables:
        path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ChirpmarkError, match=r"a\.mat"):
        read_recording(path, sample_rate_hz=1e6)


@pytest.mark.parametrize(
    "name",
    ["gqrx_20240131_120000_868100000_1800000_fc.raw", "SDRSharp_20240131_120000Z_8Hz_IQ.wav"],
)
def test_start_time_in_file_name(name):
    assert parse_start_time_s(name) == NOON_S
    assert np.isnan(parse_start_time_s(name.replace("0131", "0231")))


@pytest.mark.parametrize("dtype", ["<c8", "<c16", ">c8"])
@pytest.mark.parametrize("shape", [(-1,), (1, -1), (-1, 1)])
def test_npy_recording(tmp_path, dtype, shape):
    np.save(tmp_path / "a.npy", SAMPLES.astype(dtype).reshape(shape))
    assert np.array_equal(read_recording(tmp_path / "a.npy", sample_rate_hz=1e6)[1], SAMPLES)


@pytest.mark.parametrize(
    "array", [PAIRS, np.array([{}], object), generate_noise(2, 2, 2), generate_noise(4, 4)]
)
def test_invalid_npy_is_rejected(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ChirpmarkError, match=r"a\.npy"):
        read_recording(tmp_path / "a.npy", sample_rate_hz=1e6)


def test_oversized_header_allocates_nothing(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<c8", "fortran_order": False, "shape": (1 << 40,)}
        np.lib.format.write_array_header_1_0(file, header)
    for name, kind in (("a", tarfile.REGTYPE), ("b", tarfile.GNUTYPE_LONGNAME)):
        member = tarfile.TarInfo("a.sigmf-data")
        member.size, member.type = 1 << 40, kind
        (tmp_path / f"{name}.sigmf").write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    tracemalloc.start()
    try:
        for name in ("a.npy", "a.sigmf", "b.sigmf"):
            with pytest.raises(ChirpmarkError, match=name):
                read_recording(tmp_path / name, format="cf32", sample_rate_hz=1e6)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_pipe_reassembles_split_samples(tmp_path):
    os.mkfifo(path := tmp_path / "pipe.cfile")

    def write_pipe():
        with path.open("wb", buffering=0) as pipe:
            for start in range(0, SAMPLES.nbytes, 13):
                pipe.write(SAMPLES.tobytes()[start : start + 13])

    threading.Thread(target=write_pipe, daemon=True).start()
    assert np.array_equal(read_recording(path, sample_rate_hz=1e6)[1], SAMPLES)


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("valid_files")
    soundfile.write(directory / "a.wav", PAIRS, 1_000_000, "PCM_16")
    soundfile.write(directory / "a.rf64", PAIRS, 1_000_000, "FLOAT", format="RF64")
    np.save(directory / "a.npy", SAMPLES)
    write_sdriq(directory / "a.sdriq", 16, encode_samples(SAMPLES, "cs16"))
    write_sigmf(directory)
    with tarfile.open(directory / "a.sigmf", "w", format=tarfile.GNU_FORMAT) as archive:
        for name in ("a.sigmf-meta", "a.sigmf-data"):
            archive.add(directory / name, f"a/{name}")
    (directory / "b.sigmf-data").write_bytes(SAMPLES.tobytes())
    return directory


@pytest.mark.parametrize("suffix", [".wav", ".rf64", ".npy", ".sigmf", ".sigmf-meta", ".sdriq"])
@given(seed=st.integers(0, 1 << 30))
def test_corrupt_header_yields_samples_or_error(valid_files, suffix, seed):
    rng, path = np.random.default_rng(seed), valid_files / f"b{suffix}"
    for _ in range(8):
        raw = np.fromfile(valid_files / f"a{suffix}", np.uint8)
        raw[rng.integers(0, 140, 2)] = rng.integers(0, 256, 2)
        raw[: rng.choice([len(raw), len(raw), rng.integers(200)])].tofile(path)
        try:
            assert len(read_recording(path, sample_rate_hz=1e6)[1]) <= 4 * len(SAMPLES) + 100
        except ChirpmarkError as error:
            assert str(valid_files / "b") in str(error)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@pytest.mark.parametrize(
    "key",
    ["datatype", "sample_rate", "dataset", "num_channels", "header_bytes", "trailing_bytes"],
)
@given(value=JSON_VALUES)
def test_arbitrary_sigmf_value_yields_samples_or_error(valid_files, key, value):
    meta = override_global(**{key: value}) | {"captures": [{f"core:{key}": value}]}
    (valid_files / "b.sigmf-meta").write_text(json.dumps(meta))
    try:
        _, actual = read_recording(valid_files / "b.sigmf-meta")
    except ChirpmarkError as error:
        assert value is not None or key in ("datatype", "sample_rate")
        assert "b.sigmf-" in str(error)
    else:
        skipped_bytes = int(float(value or 0)) if key.endswith("_bytes") else 0
        start = skipped_bytes if key == "header_bytes" else 0
        size = max(0, SAMPLES.nbytes - skipped_bytes) // 8 * 8
        assert actual.tobytes() == SAMPLES.tobytes()[start : start + size]


@given(st.lists(st.integers(0, 10**30), unique=True))
def test_natural_sort_order(numbers):
    names = [f"{'Bb'[n % 2]}urst{n}.cfile" for n in numbers]
    assert [int(name[5:-6]) for name in sorted(names, key=get_natural_sort_key)] == sorted(numbers)


@given(st.integers(-(10**9), 10**9), st.sampled_from(["", "Hz", "hz"]))
def test_parse_hz_accepts_units(hz, unit):
    for text in (f"{hz}", f"{hz / 1e3:.3f}k", f"{hz / 1e6:.6f}M", f"{hz:.9e}"):
        assert parse_hz(text + unit, "--center") == hz


@pytest.mark.parametrize("text", ["2,4M", "", "nan", "1e999", "M", "1 000"])
def test_parse_hz_rejects_invalid_text(text):
    with pytest.raises(ChirpmarkError, match="--center"):
        parse_hz(text, "--center")
