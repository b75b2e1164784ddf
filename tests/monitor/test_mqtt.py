import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
from helpers.training import find_free_port, wait_until
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from chirpmark import ChirpmarkError
from chirpmark.monitor.mqtt import Broker, MqttPublisher
from chirpmark.monitor.state import StateFile

MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
requires_broker = pytest.mark.skipif(not MOSQUITTO, reason="Mosquitto is not installed")


class LocalBroker:
    """Mosquitto on loopback, with a subscription that persists over restarts."""

    def __init__(self, directory):
        self.port, self.config, self.messages = find_free_port(), directory / "broker.conf", []
        self.config.write_text(
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\nuser root\n"
            f"persistence true\npersistence_location {directory}/\n"
        )
        self.address = Broker.parse_url(f"mqtt://127.0.0.1:{self.port}/site")

    def is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    @contextmanager
    def serve_messages(self):
        process = subprocess.Popen([MOSQUITTO, "-c", self.config], stderr=subprocess.DEVNULL)
        client, subscriptions = Client(CallbackAPIVersion.VERSION2, "test", clean_session=False), []
        client.on_message = lambda _, __, m: self.messages.append((m.topic, json.loads(m.payload)))
        client.on_subscribe = lambda *_: subscriptions.append(True)
        try:
            wait_until(self.is_listening, process, 20)
            client.connect("127.0.0.1", self.port)
            client.subscribe("#", 1)
            client.loop_start()
            wait_until(lambda: subscriptions, process, 20)
            yield
        finally:
            client.disconnect()
            client.loop_stop()
            process.terminate()
            process.wait()


def create_record(index, alert=True, address="015F0832"):
    return {"address": address, "alert": alert, "frame_counter": index, "payload_hex": "c0ffee"}


@pytest.mark.slow
@requires_broker
def test_alerts_raised_during_an_outage_arrive_when_the_broker_returns(tmp_path):
    broker = LocalBroker(tmp_path)
    with StateFile(tmp_path / "state.db") as store:
        with MqttPublisher(broker.address, store) as publisher:
            with broker.serve_messages():
                publisher.publish_record(create_record(0, address="a/+/#"))
                wait_until(lambda: broker.messages, timeout_s=20)
                publisher.publish_record(create_record(1, alert=False))
                wait_until(lambda: len(broker.messages) == 2, timeout_s=20)
            for index in 2, 3:
                publisher.publish_record(create_record(index))
            with broker.serve_messages():
                wait_until(lambda: broker.messages[-1][1]["frame_counter"] == 3, timeout_s=30)
                time.sleep(0.1)
        assert store.read_messages(0, 10) == []
    # QoS 1 may deliver a message twice.
    assert {record["frame_counter"]: (topic, record) for topic, record in broker.messages} == {
        0: ("site/alert/a%2F%2B%2F%23", create_record(0, address="a/+/#")),
        1: ("site/packet/015F0832", create_record(1, alert=False)),
        2: ("site/alert/015F0832", create_record(2)),
        3: ("site/alert/015F0832", create_record(3)),
    }


@pytest.mark.slow
@requires_broker
def test_undelivered_alerts_survive_a_restart_without_their_payload(tmp_path):
    broker = LocalBroker(tmp_path)
    with (
        StateFile(tmp_path / "state.db") as store,
        MqttPublisher(broker.address, store) as publisher,
    ):
        publisher.publish_record(create_record(7))
    assert b"c0ffee" not in (tmp_path / "state.db").read_bytes()
    with broker.serve_messages(), StateFile(tmp_path / "state.db") as store:
        with MqttPublisher(broker.address, store):
            wait_until(lambda: broker.messages, timeout_s=20)
        assert store.read_messages(0, 10) == []
    assert broker.messages == [("site/alert/015F0832", create_record(7) | {"payload_hex": None})]


def test_url_defaults():
    assert Broker.parse_url("mqtts://localhost") == Broker("localhost", 8883, True, "chirpmark")


@pytest.mark.parametrize(
    "url",
    ["localhost", "http://localhost:80", "mqtt://", "mqtt://localhost:x", "mqtt://localhost/a/#"],
)
def test_invalid_urls_are_rejected(url):
    with pytest.raises(ChirpmarkError, match="MQTT URL"):
        Broker.parse_url(url)


def test_a_password_in_the_url_is_rejected_and_not_repeated():
    with pytest.raises(ChirpmarkError, match="CHIRPMARK_MQTT_PASSWORD") as error:
        Broker.parse_url("mqtt://user:secret@localhost")
    assert "secret" not in str(error.value)
