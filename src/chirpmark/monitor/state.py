"""The monitor's state file: profiles, history and undelivered alerts, in SQLite.

Every packet is one transaction, so a process that is killed leaves the state after some packet.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.numpy import load, save

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError

FORMAT_VERSION = 1
MAX_HISTORY_ROWS = 1_000_000
MAX_OUTBOX_ROWS = 100_000

_APPLICATION_ID = int.from_bytes(b"chmk")
_SCHEMA = (
    "CREATE TABLE profiles (address TEXT PRIMARY KEY, arrays BLOB NOT NULL)",
    "CREATE TABLE shared (id INTEGER PRIMARY KEY, arrays BLOB NOT NULL)",
    "CREATE TABLE history (id INTEGER PRIMARY KEY, address TEXT NOT NULL, time_s REAL NOT NULL,"
    " status TEXT NOT NULL, alert INTEGER NOT NULL, distance REAL, cfo_hz REAL, snr_db REAL)",
    "CREATE INDEX history_by_address ON history (address)",
    "CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, message TEXT NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

type Arrays = dict[str, Array]


class HistoryRow(NamedTuple):
    time_s: float
    status: str
    alert: bool
    distance: float | None
    cfo_hz: float | None
    snr_db: float | None


class AddressSummary(NamedTuple):
    """A profile, with the packet and alert counts of the retained history."""

    address: str
    is_learned: bool
    packet_count: int
    alert_count: int
    last_time_s: float
    cfo_hz: float

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that `chirpmark devices --json` prints."""
        has_time = 0 <= self.last_time_s < 1e11
        return {
            "address": self.address,
            "learned": self.is_learned,
            "packets": self.packet_count,
            "alerts": self.alert_count,
            "cfo_hz": round(self.cfo_hz, 1) if np.isfinite(self.cfo_hz) else None,
            "last_time": datetime.fromtimestamp(int(self.last_time_s), UTC).isoformat()
            if has_time
            else None,
        }


class StateFile:
    """An open state file, and a context manager. Changes are stored by `commit`.

    Parameters
    ----------
    path : path
    is_writer : bool, default=True
        The one process that verifies packets. It creates a missing file. Other processes may read
        the file, and rename and remove addresses, while it runs.
    """

    def __init__(self, path: str | os.PathLike[str], *, is_writer: bool = True) -> None:
        self.path = Path(path)
        with ExitStack() as stack, self._translate_errors():
            if is_writer:
                stack.enter_context(_lock_file(self.path))
            elif not self.path.is_file():
                raise ChirpmarkError(f"State file {self.path} does not exist. Check the path.")
            # An absolute path, since SQLite gives names such as ":memory:" a meaning.
            self._connection = sqlite3.connect(
                self.path.absolute(), timeout=30, autocommit=True, check_same_thread=False
            )
            stack.callback(self._connection.close)
            self._initialize_schema(is_writer)
            self._data_version = self._read_value("PRAGMA data_version")
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file. Changes since the last `commit` are discarded."""
        self._resources.close()

    def commit(self) -> None:
        if self._connection.in_transaction:
            self._execute_statement("COMMIT")

    def was_edited(self) -> bool:
        """Whether another process has changed the file since the last call.

        It starts a transaction, so the answer holds until `commit`.
        """
        self._begin_transaction()
        previous, self._data_version = self._data_version, self._read_value("PRAGMA data_version")
        return bool(previous != self._data_version)

    def load_profiles(self) -> dict[str, Arrays]:
        with self._translate_errors():
            rows = self._execute_statement("SELECT address, arrays FROM profiles ORDER BY rowid")
            return {address: load(content) for address, content in rows}

    def load_shared(self) -> Arrays:
        """Return the arrays that all addresses share, such as the receiver's drift."""
        with self._translate_errors():
            content = self._read_value("SELECT arrays FROM shared")
            return load(content) if content else {}

    def save_profile(self, address: str, arrays: Arrays) -> None:
        self._write_rows("REPLACE INTO profiles VALUES (?, ?)", address, _serialize_arrays(arrays))

    def save_shared(self, arrays: Arrays) -> None:
        self._write_rows("REPLACE INTO shared VALUES (0, ?)", _serialize_arrays(arrays))

    def delete_profile(self, address: str) -> None:
        self._write_rows("DELETE FROM profiles WHERE address = ?", address)

    def add_history(self, address: str, time_s: float, *values: Any) -> None:
        """Append a `HistoryRow`, and delete the oldest beyond `MAX_HISTORY_ROWS`."""
        statement = "INSERT INTO history VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)"
        row_id = self._write_rows(statement, address, *HistoryRow(time_s, *values))
        self._write_rows("DELETE FROM history WHERE id <= ?", row_id - MAX_HISTORY_ROWS)

    def read_history(self, address: str) -> list[HistoryRow]:
        query = f"SELECT {', '.join(HistoryRow._fields)} FROM history WHERE address = ? ORDER BY id"
        return [HistoryRow(*row) for row in self._execute_statement(query, address)]

    def read_last_time_s(self) -> float | None:
        time_s: float | None = self._read_value("SELECT time_s FROM history ORDER BY id DESC")
        return time_s

    def summarize_addresses(self) -> list[AddressSummary]:
        query = "SELECT address, count(*), sum(alert) FROM history GROUP BY address"
        counts = {row[0]: (row[1], row[2]) for row in self._execute_statement(query)}
        return [
            AddressSummary(
                address,
                bool(arrays["is_learned"]),
                *counts.get(address, (0, 0)),
                float(arrays["last_time_s"]),
                float(arrays["cfo_hz"]),
            )
            for address, arrays in sorted(self.load_profiles().items())
        ]

    def remove_address(self, address: str) -> None:
        """Delete a profile and its history. The address is learned again from its next packets."""
        self._require_address(address)
        self.delete_profile(address)
        self._write_rows("DELETE FROM history WHERE address = ?", address)

    def rename_address(self, address: str, new_address: str) -> None:
        """Move a profile and its history to `new_address`, such as a DevAddr after a rejoin."""
        self._require_address(address)
        if not new_address.strip() or self._has_profile(new_address):
            raise ChirpmarkError(f"The new name {new_address!r} is empty or in use in {self.path}.")
        for table in "profiles", "history":
            self._write_rows(
                f"UPDATE {table} SET address = ? WHERE address = ?", new_address, address
            )

    def enqueue_message(self, message: str) -> int:
        """Add a message to the outbox, which keeps the last `MAX_OUTBOX_ROWS`. Returns its id."""
        message_id = self._write_rows("INSERT INTO outbox VALUES (NULL, ?)", message)
        self._write_rows("DELETE FROM outbox WHERE id <= ?", message_id - MAX_OUTBOX_ROWS)
        return message_id

    def read_messages(self, after_id: int, limit: int) -> list[tuple[int, str]]:
        return self._execute_statement(
            "SELECT * FROM outbox WHERE id > ? ORDER BY id LIMIT ?", after_id, limit
        )

    def delete_message(self, message_id: int) -> None:
        self._write_rows("DELETE FROM outbox WHERE id = ?", message_id)

    def _initialize_schema(self, is_writer: bool) -> None:
        if is_writer and not self._read_value("SELECT count(*) FROM sqlite_master"):
            self._execute_statement("PRAGMA journal_mode = WAL")
            for statement in _SCHEMA:
                self._write_rows(statement)
            self.commit()
        if self._read_value("PRAGMA application_id") != _APPLICATION_ID:
            raise ChirpmarkError(f"{self.path} is not a state file of chirpmark's monitor.")
        if (version := self._read_value("PRAGMA user_version")) != FORMAT_VERSION:
            raise ChirpmarkError(
                f"{self.path} has format version {version}, and this chirpmark reads "
                f"{FORMAT_VERSION}. Upgrade chirpmark."
            )
        # With a write-ahead log, a power failure loses the last commits but corrupts nothing.
        self._execute_statement("PRAGMA synchronous = NORMAL")

    def _has_profile(self, address: str) -> bool:
        self._begin_transaction()
        return bool(self._read_value("SELECT 1 FROM profiles WHERE address = ?", address))

    def _require_address(self, address: str) -> None:
        if not self._has_profile(address):
            raise ChirpmarkError(f"{self.path} has no address {address!r}.")

    def _begin_transaction(self) -> None:
        if not self._connection.in_transaction:
            self._execute_statement("BEGIN IMMEDIATE")

    def _write_rows(self, statement: str, *parameters: Any) -> int:
        """Execute a statement in the current transaction, and return the last inserted row id."""
        self._begin_transaction()
        with self._translate_errors():
            return self._connection.execute(statement, parameters).lastrowid or 0

    def _execute_statement(self, statement: str, *parameters: Any) -> list[Any]:
        with self._translate_errors():
            return self._connection.execute(statement, parameters).fetchall()

    def _read_value(self, query: str, *parameters: Any) -> Any:
        with self._translate_errors():
            return (self._connection.execute(query, parameters).fetchone() or [None])[0]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, SafetensorError) as error:
            raise ChirpmarkError(f"Cannot use the state file {self.path}: {error}.") from None


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    lock = FileLock(f"{path.resolve()}.lock", timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise ChirpmarkError(f"State file {path} is in use by another monitor.") from None
    try:
        yield
    finally:
        lock.release()


def _serialize_arrays(arrays: Arrays) -> bytes:
    return save({name: np.asarray(value, order="C") for name, value in arrays.items()})
