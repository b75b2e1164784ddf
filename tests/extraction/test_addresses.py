"""Labels from decoded addresses, on simulated packets."""

import os
import threading

import numpy as np
import pytest
from helpers.files import (
    RADIO_FLAGS,
    create_burst_table,
    invoke_cli,
    parse_json_lines,
    read_index,
    write_recording,
)
from helpers.packets import PacketSpec

from chirpmark import Batch
from chirpmark.datasets.bursts import BurstFile
from chirpmark.datasets.folder import DirectoryDataset
from chirpmark.datasets.splitting import MIN_BURSTS
from chirpmark.extraction import addresses
from chirpmark.extraction.addresses import review_addresses
from chirpmark.extraction.inputs import read_inputs
from chirpmark.io.burst_file import BurstTable
from chirpmark.io.read_options import ReadOptions
from chirpmark.lora.coding import PhyHeader, encode_frame
from chirpmark.lora.link import build_lorawan_uplink

JOIN_REQUEST = bytes(9) + bytes.fromhex("0807060504030201") + bytes(6)
RADIO = {"sf": 7, "bandwidth_hz": 125e3, "sample_rate_hz": 1e6}
USABLE = ["0000000A", "0000000B", "0000000C"]


@pytest.fixture(autouse=True)
def _lower_packet_minimum(monkeypatch):
    assert addresses.MIN_PACKETS == MIN_BURSTS
    monkeypatch.setattr(addresses, "MIN_PACKETS", 5)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A and B are one radio. D is two radios with different CFOs, and E two with the same."""
    payloads = [(JOIN_REQUEST, 0), (build_lorawan_uplink("0000000F", 0, bytes(5)), 0)]
    for i in range(6):
        for address, counter, cfo_hz in (
            ("A", i, -9000),
            ("B", i, -9000),
            ("C", i % 2, 4000),  # It restarts after every second packet.
            ("D", i, 12_000 + 5000 * (i % 2)),
            ("E", i + 900 * (1 - i % 2), -2000),
        ):
            payloads.append((build_lorawan_uplink(address, counter, bytes(5)), cfo_hz))
    specs = [
        PacketSpec(
            5000 + 65_000 * i,
            offset_hz=cfo_hz + 200e3 * (i % 3 - 1),
            sync_word=0x34,
            payload=tuple(encode_frame(payload, PhyHeader(len(payload)), 7, False)),
        )
        for i, (payload, cfo_hz) in enumerate(payloads)
    ]
    return write_recording(tmp_path_factory.mktemp("network") / "network.cu8", specs)


def read_labels(dataset, path):
    return Batch.join(list(dataset.read(path))).columns["label"].tolist()


def test_extract_by_address(network, tmp_path):
    flags = "-o", tmp_path / "a.h5", "--label-by", "address", "--json", *RADIO_FLAGS
    result = invoke_cli("extract", network, *flags)
    join_request, rare, *_ = parse_json_lines(result)
    assert join_request["label"] is None
    assert (rare["label"], rare["flags"]) == ("0000000F", [])
    assert read_index(tmp_path / "a.h5").get_recording_field("label").tolist() == USABLE * 6
    for name in "0102030405060708", "0000000D", "0000000E", "0000000F", "0000000A and 0000000B":
        assert name in result.stderr
    assert "0000000C and" not in result.stderr


def test_dataset_by_address(network):
    dataset = DirectoryDataset(path=str(network), label_by="address", radio=RADIO)
    assert dataset.files(network) == dataset.files(network.parent) == [network]
    assert dataset.has_address_labels()
    assert read_labels(dataset, network) == np.repeat(USABLE, 6).tolist()


def test_whole_packet_features_are_the_same_in_training_and_inference(network):
    dataset = DirectoryDataset(label_by="address", radio=RADIO | {"symbols": "auto"})
    batch = Batch.join(list(dataset.read(network)))
    chunks = read_inputs([str(network)], ReadOptions(**RADIO), batch.radio)
    expected = {c.batch.columns["source"][0]: c.batch.columns["packet_features"][0] for c in chunks}
    assert batch.radio.is_auto and np.isfinite(batch.columns["packet_features"]).all()
    assert np.array_equal(
        batch.columns["packet_features"], [expected[source] for source in batch.columns["source"]]
    )


def test_pipe_stores_every_address_and_training_selects(network, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.cu8")
    threading.Thread(target=pipe.write_bytes, args=(network.read_bytes(),), daemon=True).start()
    invoke_cli(
        "extract", pipe, "-o", output := tmp_path / "a.h5", "--label-by=address", *RADIO_FLAGS
    )
    assert len(read_index(output)) == 31
    # A burst file has no frame counters, so the two radios of E are not separated.
    assert set(read_labels(BurstFile(path=str(output)), output)) == {*USABLE, "0000000E"}
    dataset = BurstFile(path=str(output), offsets="all")
    assert dataset.has_address_labels()
    assert "0000000D" in read_labels(dataset, output)


@pytest.mark.parametrize(("step_hz", "expected"), [(30, [("a", "b")]), (300, [])])
def test_rejoin_is_reported(step_hz, expected):
    before, after = create_burst_table("a", 5), create_burst_table("b", 5, cfo_hz=step_hz)
    assert review_addresses(BurstTable.join_tables(before, after)).aliases == expected
