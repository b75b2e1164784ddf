"""Publishing of the monitor's records to an MQTT broker."""

import json
import logging
import os
import queue
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from chirpmark.core.errors import ChirpmarkError
from chirpmark.monitor.state import StateFile

logger = logging.getLogger(__name__)

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_MAX_PENDING_ALERTS = 10_000
_DRAIN_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class Broker:
    host: str
    port: int
    use_tls: bool
    topic_prefix: str

    @classmethod
    def parse_url(cls, url: str) -> Broker:
        """Parse `mqtt://HOST[:PORT][/PREFIX]`, or `mqtts://` for TLS."""
        if "@" in url:
            raise ChirpmarkError(
                "The MQTT URL contains credentials, which other users could see. Set "
                "CHIRPMARK_MQTT_USERNAME and CHIRPMARK_MQTT_PASSWORD instead."
            )
        with suppress(ValueError, KeyError):
            parts = urlsplit(url, allow_fragments=False)
            port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
            prefix = unquote(parts.path).strip("/") or "chirpmark"
            is_valid_topic = prefix.isprintable() and not {"+", "#"} & set(prefix)
            if (
                parts.scheme in _DEFAULT_PORTS
                and parts.hostname
                and port
                and is_valid_topic
                and not parts.query
            ):
                return cls(parts.hostname, port, parts.scheme == "mqtts", prefix)
        raise ChirpmarkError(
            f"Expected an MQTT URL such as mqtt://host:1883/prefix, without + or #; got {url!r}."
        )


class MqttPublisher:
    """A context manager that publishes records, and reconnects in the background.

    An alert goes to `PREFIX/alert/ADDRESS` at QoS 1. It stays in the state file's outbox, without
    its payload, until the broker acknowledges it. Other records go to `PREFIX/packet/ADDRESS` at
    QoS 0, and are dropped while the broker is unreachable.
    """

    def __init__(self, broker: Broker, store: StateFile) -> None:
        self._broker, self._store = broker, store
        self._pending: dict[int, int] = {}  # The outbox id of each unacknowledged MQTT message id.
        self._acknowledged = queue.SimpleQueue[int]()
        self._last_sent_id = 0
        self._last_problem: str | None = None
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        if username := os.environ.get("CHIRPMARK_MQTT_USERNAME"):
            client.username_pw_set(username, os.environ.get("CHIRPMARK_MQTT_PASSWORD"))
        if broker.use_tls:
            client.tls_set()
        client.reconnect_delay_set(max_delay=5)
        client.on_publish = lambda client, userdata, message_id, *_: self._acknowledged.put(
            message_id
        )
        client.on_connect = lambda client, userdata, flags, reason, properties: (
            self._log_connection(
                f"refused the connection ({reason})" if reason.is_failure else None
            )
        )
        client.on_connect_fail = lambda *_: self._log_connection("is unreachable")

    def __enter__(self) -> Self:
        self._client.connect_async(self._broker.host, self._broker.port)
        self._client.loop_start()
        self._send_outbox()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with suppress(queue.Empty):
                while self._pending:
                    self._delete_delivered(self._acknowledged.get(timeout=_DRAIN_TIMEOUT_S))
                    self._store.commit()
                    self._send_outbox()
            if self._pending:
                logger.warning("Undelivered alerts remain in the state file, for the next start.")
        finally:
            self._client.disconnect()
            self._client.loop_stop()

    def publish_record(self, record: dict[str, Any]) -> None:
        """Publish `record`. An alert joins the state file's transaction, which this commits."""
        while not self._acknowledged.empty():
            self._delete_delivered(self._acknowledged.get())
        alerts = {}
        if record["alert"]:
            alerts[self._store.enqueue_message(json.dumps(record | {"payload_hex": None}))] = record
        self._store.commit()
        self._send_outbox(alerts)
        if not record["alert"] and self._client.is_connected():
            self._client.publish(self._format_topic("packet", record), json.dumps(record))

    def _send_outbox(self, complete_records: dict[int, dict[str, Any]] | None = None) -> None:
        capacity = _MAX_PENDING_ALERTS - len(self._pending)
        for outbox_id, message in self._store.read_messages(self._last_sent_id, capacity):
            record = (complete_records or {}).get(outbox_id) or json.loads(message)
            info = self._client.publish(self._format_topic("alert", record), json.dumps(record), 1)
            self._pending[info.mid], self._last_sent_id = outbox_id, outbox_id

    def _delete_delivered(self, message_id: int) -> None:
        if outbox_id := self._pending.pop(message_id, None):
            self._store.delete_message(outbox_id)

    def _format_topic(self, kind: str, record: dict[str, Any]) -> str:
        # Percent-encoded, so that a name cannot add a level or a wildcard.
        return f"{self._broker.topic_prefix}/{kind}/{quote(record['address'] or 'none', safe='')}"

    def _log_connection(self, problem: str | None) -> None:
        broker = f"The MQTT broker {self._broker.host}:{self._broker.port}"
        if problem is None:
            logger.info(f"{broker} is connected.")
        elif problem != self._last_problem:
            logger.warning(f"{broker} {problem}. Alerts are queued until it connects.")
        self._last_problem = problem
