"""The admission service's file: who holds a slot, who waits for one, and the hashes of their tokens."""

import fcntl
import hashlib
import sqlite3
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from runtime_host.spec import LoadError

VERSION = 1
APPLICATION = int.from_bytes(b"RHAL")
HISTORY = 1000
"""How many ended entries are kept for each model."""
QUEUED, RUNNING = "QUEUED", "RUNNING"

_TABLES = """
CREATE TABLE service (owner TEXT NOT NULL);
CREATE TABLE models (name TEXT PRIMARY KEY, capacity INTEGER NOT NULL);
CREATE TABLE tokens (
    digest BLOB PRIMARY KEY, id TEXT NOT NULL UNIQUE, execution TEXT NOT NULL, target TEXT, expires INTEGER NOT NULL
);
CREATE TABLE entries (
    execution TEXT, id TEXT, model TEXT NOT NULL, agent TEXT NOT NULL, priority REAL NOT NULL,
    enqueued INTEGER NOT NULL, state TEXT NOT NULL, slot INTEGER, lease TEXT, acquired INTEGER NOT NULL,
    expires INTEGER NOT NULL, collected INTEGER NOT NULL, PRIMARY KEY (execution, id)
);
CREATE INDEX by_state ON entries (model, state);
CREATE UNIQUE INDEX one_holder ON entries (model, slot) WHERE state = 'RUNNING';
"""


class Entry(NamedTuple):
    """One request for a slot. Its id is its execution's own. Times are milliseconds since 1970."""

    execution: str
    id: str
    model: str
    agent: str
    priority: float
    enqueued: int = 0
    state: str = QUEUED
    slot: int | None = None
    lease: str | None = None
    acquired: int = 0
    expires: int = 0
    collected: bool = False
    """Its client has been told of the lease."""

    @property
    def key(self) -> tuple[str, str]:
        return self.execution, self.id

    @property
    def live(self) -> bool:
        return self.state in (QUEUED, RUNNING)


class Grant(NamedTuple):
    """What a token stands for."""

    id: str
    execution: str
    target: str | None
    expires: int


class Ledger:
    """For one server and one thread at a time. What is changed within `transaction` is on the disk when that ends."""

    def __init__(self, file: Path) -> None:
        """Raises LoadError for a file that it cannot trust, and leaves that file as it is."""
        with ExitStack() as stack:
            try:
                file.parent.mkdir(0o700, parents=True, exist_ok=True)
                file.touch(0o600)  # SQLite gives its other files the same mode.
                lock = stack.enter_context(Path(f"{file.resolve()}.lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._database = stack.enter_context(closing(sqlite3.connect(file, check_same_thread=False)))
                self._run = self._database.execute
                self.owner = self._open()
                self._recall()
                self._doubtful = False
            except (OSError, sqlite3.Error) as error:
                reason = (
                    "another server has it" if isinstance(error, BlockingIOError) else getattr(error, "strerror", error)
                )
                raise LoadError(
                    f"The admission ledger {file} cannot be used: {reason}. Name another with --admission-ledger."
                ) from error
            self.close = stack.pop_all().close

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._doubtful:
            self._recall()
        self._doubtful = True
        with self._database:
            yield
        self._doubtful = False

    def entry(self, execution: str, request_id: str) -> Entry | None:
        row = self._run("SELECT * FROM entries WHERE execution = ? AND id = ?", (execution, request_id)).fetchone()
        return Entry(*row) if row else None

    def live(self, model: str) -> Collection[Entry]:
        return [*self._live[model].values()]

    def put(self, entry: Entry) -> None:
        """A changed entry becomes the newest row, so the history is in the order of ending."""
        self._run("DELETE FROM entries WHERE execution = ? AND id = ?", entry.key)
        self._run(f"INSERT INTO entries VALUES ({', '.join('?' * len(entry))})", entry)
        self._live[entry.model][entry.key] = entry
        if not entry.live:
            del self._live[entry.model][entry.key]
            ended = "SELECT rowid FROM entries WHERE model = ? AND state NOT IN (?, ?) ORDER BY rowid DESC"
            query = f"DELETE FROM entries WHERE rowid IN ({ended} LIMIT -1 OFFSET ?)"
            self._run(query, (entry.model, QUEUED, RUNNING, HISTORY))

    def capacities(self) -> dict[str, int]:
        return dict(self._run("SELECT * FROM models ORDER BY name").fetchall())

    def set_capacity(self, model: str, capacity: int) -> None:
        self._run("REPLACE INTO models VALUES (?, ?)", (model, capacity))

    def add_token(self, token: str, grant: Grant) -> None:
        self._run("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", (_digest(token), *grant))

    def grant(self, token: str) -> Grant | None:
        row = self._run("SELECT * FROM tokens WHERE digest = ?", (_digest(token),)).fetchone()
        return Grant(*row[1:]) if row else None

    def grants(self) -> list[Grant]:
        return [Grant(*row[1:]) for row in self._run("SELECT * FROM tokens ORDER BY rowid")]

    def drop_token(self, token_id: str) -> Grant | None:
        rows = self._run("DELETE FROM tokens WHERE id = ? RETURNING *", (token_id,)).fetchall()
        return Grant(*rows[0][1:]) if rows else None

    def drop_tokens(self, expired_before: int) -> None:
        self._run("DELETE FROM tokens WHERE expires < ?", (expired_before,))

    def _recall(self) -> None:
        """The live entries are kept in memory too, and are read again after a transaction has failed."""
        self._live: defaultdict[str, dict[tuple[str, str], Entry]] = defaultdict(dict)
        for entry in map(Entry._make, self._run("SELECT * FROM entries WHERE state IN (?, ?)", (QUEUED, RUNNING))):
            self._live[entry.model][entry.key] = entry

    def _open(self) -> str:
        """Returns the owner's id, which lasts as long as the file."""
        if not self._run("SELECT * FROM sqlite_schema").fetchall():
            marks = f"PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {VERSION};"
            owner = f"INSERT INTO service VALUES ('owner_{uuid.uuid4()}');"
            self._database.executescript(f"BEGIN; {_TABLES} {owner} {marks} COMMIT;")
        if self._value("PRAGMA application_id") != APPLICATION:
            raise sqlite3.DatabaseError("it is another program's database")
        if (version := self._value("PRAGMA user_version")) != VERSION:
            raise sqlite3.DatabaseError(f"its version is {version}, and this host reads version {VERSION}")
        if self._value("PRAGMA integrity_check") != "ok":
            raise sqlite3.DatabaseError("it is damaged")
        self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        return str(self._value("SELECT owner FROM service"))

    def _value(self, query: str) -> object:
        return next(iter(self._run(query).fetchall()), [None])[0]


def _digest(token: str) -> bytes:
    """A token has 122 random bits, so it needs no salt or slow hash."""
    return hashlib.sha256(token.encode()).digest()
