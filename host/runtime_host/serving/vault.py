"""Where receipts are kept: an SQLite file that tells its reader nothing but when they were made.

A row's name and its AES-GCM key both come from the reply's id and the API key, and neither of those is stored. So a
wrong key finds no row, and a copy of the file cannot be used to test a guess at a prompt, or at a key.
"""

import hmac
import os
import sqlite3
import time
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from runtime_host.spec import data_folder

FAULTS = (OSError, sqlite3.Error, InvalidTag)
_NONCE_BYTES = 12
_TABLES = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS receipts (name BLOB NOT NULL UNIQUE, expires REAL NOT NULL, sealed BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS by_expiry ON receipts (expires);
CREATE TABLE IF NOT EXISTS engines (model TEXT PRIMARY KEY, generation INTEGER NOT NULL);
"""


def vault_file() -> Path:
    """The name holds the format's version."""
    return data_folder() / "receipts" / "v1.sqlite3"


class Vault:
    """For one thread, though servers may share the file. Any call may raise one of FAULTS."""

    def __init__(self, file: Path, most: int, seconds: float) -> None:
        self._most, self._seconds = most, seconds
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.touch(0o600)  # SQLite gives its other files the same mode.
        self._database = sqlite3.connect(file)
        try:
            self._database.executescript(_TABLES)
            with self._database:
                self._prune()
        except sqlite3.Error:
            self.close()
            raise

    def put(self, key: str, reply_id: str, receipt: bytes) -> None:
        name, cipher = _derive(key, reply_id)
        nonce = os.urandom(_NONCE_BYTES)
        row = name, time.time() + self._seconds, nonce + cipher.encrypt(nonce, receipt, None)
        with self._database:
            self._database.execute("INSERT INTO receipts VALUES (?, ?, ?)", row)
            self._prune()

    def get(self, key: str, reply_id: str) -> bytes | None:
        name, cipher = _derive(key, reply_id)
        query = "SELECT sealed FROM receipts WHERE name = ? AND expires > ?"
        row = self._database.execute(query, (name, time.time())).fetchone()
        return cipher.decrypt(row[0][:_NONCE_BYTES], row[0][_NONCE_BYTES:], None) if row else None

    def next_generation(self, model: str) -> int:
        """Counts a model's starts, from 1."""
        query = "INSERT INTO engines VALUES (?, 1) ON CONFLICT DO UPDATE SET generation = generation + 1 RETURNING *"
        with self._database:
            [(_, generation)] = self._database.execute(query, (model,))
        return int(generation)

    def close(self) -> None:
        self._database.close()

    def _prune(self) -> None:
        self._database.execute("DELETE FROM receipts WHERE expires <= ?", (time.time(),))
        query = "DELETE FROM receipts WHERE rowid <= (SELECT max(rowid) FROM receipts) - ?"
        self._database.execute(query, (self._most,))


def _derive(key: str, reply_id: str) -> tuple[bytes, AESGCM]:
    secret = hmac.digest(reply_id.encode(errors="replace"), key.encode(), "sha512")
    return secret[:16], AESGCM(secret[32:])
